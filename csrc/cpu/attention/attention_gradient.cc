// Attention's gradient, in one pass or two.
//
// If there are enough key heads to keep the workers busy, a task takes one key head. It loops once
// over the query tiles, and five products per tile give dq, dk and dv.
//
// Otherwise, dk and dv get a task for each range of keys, and dq gets a task for each query tile.
// That takes seven products, since both passes must recompute the weights and their gradients.
// Either way, every sum has the same terms in the same order, so the bits are the same.
//
// The gradient of a bias with a row for each query comes from the pass for dq. A task of that pass
// then takes its tile in all the heads that share the bias.
#include <optional>

#include "cpu/attention/key_source.h"
#include "cpu/attention/scores.h"
#include "cpu/attention/single_query.h"
#include "cpu/common/device.h"

namespace jsparse {
namespace {

// Accumulates the gradient of a range of one head's keys or values in scratch. In the result itself
// the rows are heads * dim apart, which is often a power of two and leaves most of the cache
// unused.
template <class A>
class KeySums {
 public:
  KeySums(ScratchMatrix<A> sums, Range keys) : sums_(sums), keys_(keys) {
    std::fill(sums[0], sums[keys.size()], A{});
  }

  void add(ScratchMatrix<A> terms, const KeyTile& keys) const {
    add(keys, [=](int64_t j, int64_t d) { return load(terms[j] + d); });
  }

  void add(const A* weights, const A* row, const KeyTile& keys) const {
    add(keys, [=](int64_t j, int64_t d) { return weights[j] * load(row + d); });
  }

  template <class T>
  void write(HeadRows<T> result) const {
    for (int64_t j = 0; j < keys_.size(); ++j) result.write(keys_.begin + j, sums_[j], A{1});
  }

 private:
  template <class Term>
  void add(const KeyTile& keys, Term term) const {
    const ScratchMatrix<A> sums = sums_;
    for (int64_t j = 0; j < keys.count; ++j) {
      A* sum = sums[keys.positions[j] - keys_.begin];
      for (int64_t d = 0; d < sums.stride; d += kLanes<A>) {
        store(sum + d, load(sum + d) + term(j, d));
      }
    }
  }

  ScratchMatrix<A> sums_;
  Range keys_;
};

template <class T>
class Worker {
  using A = Accumulator<T>;
  using V = Vec<A>;

 public:
  Worker(const AttentionGradient<T>& problem, int workers, int64_t most_keys)
      : problem_(problem),
        in_(problem.in),
        scale_(static_cast<A>(in_.scale)),
        // A task that goes from head to head would copy the keys for every tile.
        source_(in_, workers, scratch_, most_keys > 0 || problem.groups().size() == 1),
        matrices_(scratch_, in_),
        rule_(in_, matrices_) {
    const int64_t dim = in_.dim, value_dim = in_.value_dim;
    q_rows_ = matrices_.rows(dim), dout_rows_ = matrices_.rows(value_dim);
    rows_ = matrices_.rows(std::max(dim, value_dim));
    q_ = matrices_.columns(dim), dq_ = matrices_.columns(dim), dout_ = matrices_.columns(value_dim);
    weights_ = matrices_.scores(), dscores_ = matrices_.scores();
    if (most_keys == 0) return;
    dk_ = matrices_.rows(dim, most_keys), dv_ = matrices_.rows(value_dim, most_keys);
  }

  void write_dq(const Head<T>& head, QueryTile tile) {
    visit(head, tile, {0, in_.keys}, {true, nullptr});
  }

  // Writes dk and dv for some keys of one key head. `with_dq` needs all of its keys.
  void write_dk_dv(int64_t item, int64_t key_head, Range keys, bool with_dq) {
    const int64_t group = in_.heads / in_.key_heads;
    const Head<T> first = {in_, item, key_head * group};
    const Sums sums = {{dk_, keys}, {dv_, keys}};
    const QueryTiles tiles(in_);
    for (int64_t number = first.number; number < first.number + group; ++number) {
      const Head<T> head = {in_, item, number};
      if (problem_.dkey_bias) std::fill_n(dkey_bias(head) + keys.begin, keys.size(), A{});
      for (int64_t tile = 0, count = tiles.count(); tile < count; ++tile) {
        visit(head, tiles.at(head, tile), keys, {with_dq, &sums});
      }
    }
    sums.dk.write(first.like_k(problem_.dk));
    sums.dv.write(first.like_v(problem_.dv));
  }

 private:
  struct Sums {
    KeySums<A> dk, dv;
  };

  // Which sides' gradients a visit adds to.
  struct Wanted {
    bool queries;
    const Sums* keys;
  };

  A* dkey_bias(const Head<T>& head) const {
    return problem_.dkey_bias + head.flat_number() * in_.keys;
  }

  void visit(const Head<T>& head, QueryTile tile, Range among, Wanted wanted) {
    const Range queries = tile.elements;
    if (queries.size() <= 0) return;
    KeyTiles tiles(head, tile, among);
    if (!wanted.queries && !tiles.any_left()) return;
    source_.move_to(head);
    rule_.move_to(head, queries);
    read_queries(head, queries);
    slope_sums_ = V{};
    queries.size() == 1 ? visit_single_query(head, tiles, wanted)
                        : visit_tile(head, queries.size(), tiles, wanted);
    if (!wanted.queries) return;

    const HeadRows<T> dq = head.like_q(problem_.dq);
    for (int64_t i = queries.begin; i < queries.end; ++i) {
      is_blind(head, i) ? dq.clear(i) : dq.write(i, rows_[i - queries.begin], scale_);
      if (!problem_.dslopes) continue;
      head.per_query(problem_.dslopes)[i] = i == queries.begin ? sum(slope_sums_) : 0;
    }
  }

  // These two leave each query's dq in its row of `rows_`.
  void visit_tile(const Head<T>& head, int64_t size, KeyTiles<T>& tiles, Wanted wanted) {
    const int64_t dim = in_.dim, value_dim = in_.value_dim;
    to_columns(q_, q_rows_, size, dim);
    to_columns(dout_, dout_rows_, size, value_dim);
    if (wanted.queries) clear_columns(dq_, dim);
    for (KeyTile keys; tiles.next(keys);) {
      const auto v = key_rows(rows_, source_.v, keys);
      multiply(Into::kReplace, dscores_, as_is(v), dout_, {keys.count, value_dim, size});
      const auto k = key_rows(rows_, source_.k, keys);
      multiply(Into::kReplace, weights_, as_is(k), q_, {keys.count, dim, size});
      differentiate(head, size, keys, wanted);
      if (wanted.queries) {
        multiply(Into::kAdd, dq_, transposed(k), dscores_, {dim, keys.count, size});
      }
      if (!wanted.keys) continue;
      multiply(Into::kReplace, rows_, as_is(dscores_), q_rows_, {keys.count, size, dim});
      wanted.keys->dk.add(rows_, keys);
      multiply(Into::kReplace, rows_, as_is(weights_), dout_rows_, {keys.count, size, value_dim});
      wanted.keys->dv.add(rows_, keys);
    }
    if (wanted.queries) transpose(rows_, dq_, dim, size);
  }

  void visit_single_query(const Head<T>& head, KeyTiles<T>& tiles, Wanted wanted) {
    A *q = q_rows_[0], *dout = dout_rows_[0], *dq = rows_[0];
    A *weights = weights_.data, *dscores = dscores_.data;
    for (A* statistic : {shifts_, remainders_, means_}) store(statistic, splat<V>(*statistic));
    std::fill_n(dq, rows_.stride, A{});
    for (KeyTile keys; tiles.next(keys);) {
      dot_with_keys(dscores, dout, source_.v, keys);
      dot_with_keys(weights, q, source_.k, keys);
      differentiate(head, 1, keys, wanted);
      if (wanted.queries) add_weighted_keys(dq, dscores, source_.k, keys);
      if (!wanted.keys) continue;
      wanted.keys->dk.add(dscores, q, keys);
      wanted.keys->dv.add(weights, dout, keys);
    }
  }

  // Turns the products in `weights_` into weights, and the weights' gradients in `dscores_` into
  // those of the products.
  void differentiate(const Head<T>& head, int64_t queries, const KeyTile& keys, Wanted wanted) {
    if (in_.modifies_scores()) {
      differentiate_modified(keys);
      if (wanted.queries && problem_.dbias) rule_.add_to_bias(problem_.dbias, keys);
      if (wanted.keys && problem_.dkey_bias) rule_.add_to_key_bias(dkey_bias(head), keys);
      return;
    }
    rule_.mask(weights_.data, keys);
    A *weights = weights_.data, *gradients = dscores_.data;
    const int64_t step = queries == 1 ? kLanes<A> : weights_.stride;
    const int64_t end = queries == 1 ? keys.count : keys.count * step;
    for (int64_t i = 0; i < queries; i += kLanes<A>) {
      const V shift = load(shifts_ + i), mean = load(means_ + i);
      for (int64_t at = i; at < end; at += step) {
        const V weight = exp_nonpositive(load(weights + at) - shift);
        store(weights + at, weight);
        store(gradients + at, score_gradient(weight, splat<V>(1), load(gradients + at), mean));
      }
    }
  }

  void differentiate_modified(const KeyTile& keys) {
    A *weights = weights_.data, *gradients = dscores_.data, *for_bias = rule_.bias_gradients();
    const ScoreRule<A> rule = in_.rule;
    V slope_sums = {};
    rule_.for_each_score(
        weights, keys, [&](const auto& pairs, Score<V> score) __attribute__((always_inline)) {
          const int64_t at = pairs.at, i = pairs.query;
          const V weight = exp_nonpositive(score.value - load(shifts_ + i) - load(remainders_ + i));
          const V factor = TileScores<T>::dropout_factor(rule, pairs);
          const V gradient = score_gradient(weight, factor, load(gradients + at), load(means_ + i));
          const auto if_visible = [&](V x) { return pairs.visible ? x : V{}; };
          store(weights + at, if_visible(weight * factor));
          store(gradients + at, if_visible(gradient * score.derivative));
          if (for_bias) store(for_bias + at, if_visible(gradient));
          slope_sums -= if_visible(gradient) * pairs.distance();
        });
    slope_sums_ += slope_sums;
  }

  bool is_blind(const Head<T>& head, int64_t query) const {
    return head.per_query(problem_.log_sum_exp)[query] ==
           log_sum_exp_of_no_keys(problem_.remainders);
  }

  // Reads the rows of q and dout, and their softmax's statistics. The weighted mean of the weights'
  // gradients equals dout . out. A query that sees no key may hold NaN, so it gets zeros.
  void read_queries(const Head<T>& head, Range queries) {
    const HeadRows<const T> q = head.like_q(in_.q), out = head.like_out(problem_.out);
    const HeadRows<const T> dout = head.like_out(problem_.dout);
    for (int64_t i = 0, query = queries.begin; query < queries.end; ++i, ++query) {
      if (is_blind(head, query)) {
        std::fill_n(q_rows_[i], q_rows_.stride, A{});
        std::fill_n(dout_rows_[i], dout_rows_.stride, A{});
        shifts_[i] = remainders_[i] = means_[i] = 0;
        continue;
      }
      q.read(query, q_rows_[i], scale_);
      dout.read(query, dout_rows_[i], A{1});
      V dot = {};
      out.read(query, [&](int64_t column, V elements) {
        dot = multiply_add(elements, load(dout_rows_[i] + column), dot);
      });
      means_[i] = sum(dot), shifts_[i] = head.per_query(problem_.log_sum_exp)[query];
      remainders_[i] = problem_.remainders ? head.per_query(problem_.remainders)[query] : 0;
    }
  }

  const AttentionGradient<T>& problem_;
  const AttentionInputs<T>& in_;
  const A scale_;
  Scratch scratch_;
  KeySource<T> source_;
  ScratchMatrices<A> matrices_;
  TileScores<T> rule_;
  ScratchMatrix<A> q_rows_, dout_rows_, rows_, q_, dout_, dq_, weights_, dscores_;
  ScratchMatrix<A> dk_ = {}, dv_ = {};
  A shifts_[kTileQueries] = {}, remainders_[kTileQueries] = {}, means_[kTileQueries] = {};
  V slope_sums_ = {};
};

}  // namespace

template <class T>
void attention_gradient(const Device& device, const AttentionGradient<T>& problem) {
  constexpr int64_t kRangesPerWorker = 4;
  const AttentionInputs<T>& in = problem.in;
  const int count = device.workers_for(5 * product_cycles(in));
  const int64_t key_heads = in.batch * in.key_heads;
  const BiasGroups groups = problem.groups();
  const bool one_pass = groups.size() == 1 && 5 * round_up(key_heads, count) <= 7 * key_heads;
  const int64_t wanted = one_pass ? 1 : ceil_div(kRangesPerWorker * count, key_heads);
  const int64_t range = std::min(round_up(ceil_div(in.keys, wanted), kTileKeys), in.keys);
  const int64_t ranges = ceil_div(in.keys, range);
  const QueryTiles tiles(in);

  prefer_huge_pages(problem.dq, in.batch * in.queries * in.heads * in.dim * sizeof(T));
  prefer_huge_pages(problem.dk, key_heads * in.keys * in.dim * sizeof(T));
  prefer_huge_pages(problem.dv, key_heads * in.keys * in.value_dim * sizeof(T));
  if (problem.dbias) {
    prefer_huge_pages(problem.dbias, problem.dbias_size() * sizeof(*problem.dbias));
    std::fill_n(problem.dbias, problem.dbias_size(), 0);
  }
  const auto run = [&](int64_t tasks, int64_t most_keys, auto body) {
    std::vector<std::optional<Worker<T>>> workers(count);
    device.parallel_for(tasks, count, [&](int64_t task, int worker) {
      if (!workers[worker]) workers[worker].emplace(problem, count, most_keys);
      body(*workers[worker], task);
    });
  };
  run(key_heads * ranges, range, [&](Worker<T>& worker, int64_t task) {
    const int64_t head = task / ranges, begin = task % ranges * range;
    worker.write_dk_dv(head / in.key_heads, head % in.key_heads,
                       {begin, std::min(begin + range, in.keys)}, one_pass);
  });
  if (one_pass) return;
  run(groups.count() * tiles.tasks(), 0, [&](Worker<T>& worker, int64_t task) {
    const Range own = tiles.of_task(task % tiles.tasks());
    for (int64_t member = 0; member < groups.size(); ++member) {
      const Head<T> head = Head<T>::numbered(in, groups.member(task / tiles.tasks(), member));
      for (int64_t tile = own.begin; tile < own.end; ++tile) {
        worker.write_dq(head, tiles.at(head, tile));
      }
    }
  });
}

template void attention_gradient(const Device&, const AttentionGradient<float>&);
template void attention_gradient(const Device&, const AttentionGradient<double>&);
template void attention_gradient(const Device&, const AttentionGradient<BFloat16>&);
template void attention_gradient(const Device&, const AttentionGradient<Float16>&);

}  // namespace jsparse
