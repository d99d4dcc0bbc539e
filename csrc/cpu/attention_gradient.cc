// With enough key heads for the workers, a task is one of them: it goes once over its query tiles,
// and five products per tile give all three gradients. With too few, dq gets a task per query
// tile, and dk and dv a task per range of keys. That takes seven products, since both need the
// weights. Every sum has the same terms in the same order either way, so the bits are the same.
#include <optional>

#include "cpu/attention_tiles.h"
#include "cpu/device.h"

namespace jsparse {
namespace {

// Turns scores into weights, and the weights' gradients into the scores'.
template <class A>
void differentiate_softmax(Sheet<A> scores, Sheet<A> gradients, int64_t keys, int64_t queries,
                           const A* log_sums, const A* means) {
  for (int64_t i = 0; i < queries; i += kLanes<A>) {
    const Vec<A> log_sum = load(log_sums + i), mean = load(means + i);
    const Vec<A> shift = log_sum == -kInfinity<A> ? Vec<A>{} : log_sum;
    for (int64_t j = 0; j < keys; ++j) {
      const Vec<A> weight = exp_nonpositive(load(scores[j] + i) - shift);
      store(scores[j] + i, weight);
      store(gradients[j] + i, weight * (load(gradients[j] + i) - mean));
    }
  }
}

// The gradient of a range of one head's keys or values, while it is being summed. A half type's
// is kept in `spare`, so that it is rounded only once.
template <class T>
class KeySums {
  using A = Accumulator<T>;

 public:
  static constexpr bool kInPlace = std::is_same_v<T, A>;

  KeySums(HeadRows<T> result, Range keys, A* spare) : result_(result), keys_(keys) {
    if constexpr (kInPlace) {
      sums_ = {result[keys.begin], result.stride, result.dim};
    } else {
      sums_ = {spare, result.dim, result.dim};
    }
    for (int64_t j = 0; j < keys.size(); ++j) std::fill_n(sums_[j], sums_.dim, A{});
  }

  void add(Sheet<A> terms, const KeyTile& keys) const {
    const int64_t dim = sums_.dim;
    for (int64_t j = 0; j < keys.count; ++j) {
      A* __restrict sum = sums_[keys.positions[j] - keys_.begin];
      const A* __restrict term = terms[j];
      for (int64_t d = 0; d < dim; ++d) sum[d] += term[d];
    }
  }

  void finish() const {
    for (int64_t j = 0; !kInPlace && j < keys_.size(); ++j) {
      const Prefix<A> tail(sums_.dim % kLanes<A>);
      write_row(result_[keys_.begin + j], sums_.dim, [&](int64_t column) {
        const A* from = sums_[j] + column;
        return column + kLanes<A> <= sums_.dim ? load(from) : tail.load(from);
      });
    }
  }

 private:
  HeadRows<T> result_;
  HeadRows<A> sums_;
  Range keys_;
};

template <class T>
class Worker {
  using A = Accumulator<T>;

 public:
  Worker(const AttentionGradient<T>& problem, int64_t most_keys) : problem_(problem) {
    Sheets<A> sheets(scratch_, problem.in.pattern.block_rows, problem.in.dim);
    for (Sheet<A>* sheet : {&q_rows_, &dout_rows_, &rows_}) *sheet = sheets.rows();
    for (Sheet<A>* sheet : {&q_, &dout_, &dq_}) *sheet = sheets.columns();
    weights_ = sheets.scores(), dscores_ = sheets.scores();
    if (KeySums<T>::kInPlace) return;
    for (A*& spare : spares_) spare = scratch_.take<A>(most_keys * problem.in.dim);
  }

  void write_dq(const Head<T>& head, Range queries) {
    visit(head, queries, {0, problem_.in.keys}, true, nullptr);
  }

  // Writes dk and dv for some keys of one key head. `with_dq` needs all of its keys.
  void write_dk_dv(int64_t item, int64_t key_head, Range keys, bool with_dq) {
    const AttentionInputs<T>& in = problem_.in;
    const int64_t group = in.heads / in.key_heads;
    const Head<T> first = {in, item, key_head * group};
    const Sums sums = {{first.of_keys(problem_.dk), keys, spares_[0]},
                       {first.of_keys(problem_.dv), keys, spares_[1]}};
    const QueryTiles tiles(in.pattern, in.queries);
    for (int64_t head = first.number; head < first.number + group; ++head) {
      for (int64_t tile = 0, count = tiles.count(); tile < count; ++tile) {
        visit({in, item, head}, tiles[tile], keys, with_dq, &sums);
      }
    }
    sums.dk.finish(), sums.dv.finish();
  }

 private:
  struct Sums {
    KeySums<T> dk, dv;
  };

  void visit(const Head<T>& head, Range queries, Range among, bool with_dq, const Sums* sums) {
    const AttentionInputs<T>& in = problem_.in;
    const int64_t size = queries.size(), dim = in.dim;
    KeyTiles tiles(head, queries, among);
    KeyTile keys;
    if (tiles.next(keys)) read_queries(head, queries);
    if (with_dq) clear_columns(dq_, dim);
    for (; keys.count > 0; tiles.next(keys)) {
      gather_keys(rows_, head.of_keys(in.v), keys);
      multiply(Into::kReplace, dscores_, as_is(rows_), dout_, {keys.count, dim, size});
      gather_keys(rows_, head.of_keys(in.k), keys);
      score(weights_, rows_, keys, q_, queries, dim, in.causal);
      differentiate_softmax(weights_, dscores_, keys.count, size, log_sums_, means_);
      if (with_dq) multiply(Into::kAdd, dq_, transposed(rows_), dscores_, {dim, keys.count, size});
      if (!sums) continue;
      multiply(Into::kReplace, rows_, as_is(dscores_), q_rows_, {keys.count, size, dim});
      sums->dk.add(rows_, keys);
      multiply(Into::kReplace, rows_, as_is(weights_), dout_rows_, {keys.count, size, dim});
      sums->dv.add(rows_, keys);
    }
    if (!with_dq) return;
    scatter_queries(head.of_queries(problem_.dq), rows_, dq_, queries,
                    [&](int64_t) { return static_cast<A>(in.scale); });
  }

  void read_queries(const Head<T>& head, Range queries) {
    const AttentionInputs<T>& in = problem_.in;
    gather_queries(q_rows_, q_, head.of_queries(in.q), queries, static_cast<A>(in.scale));
    gather_queries(dout_rows_, dout_, head.of_queries(problem_.dout), queries, A{1});
    std::copy_n(head.of_log_sums(problem_.log_sum) + queries.begin, queries.size(), log_sums_);
    // The weighted mean of the weights' gradients, which the softmax subtracts, is dout . out.
    const HeadRows<const T> out = head.of_queries(problem_.out);
    for (int64_t i = 0; i < queries.size(); ++i) {
      Vec<A> dot = {};
      read_row(out[queries.begin + i], in.dim, [&](int64_t column, Vec<A> elements) {
        dot = multiply_add(elements, load(dout_rows_[i] + column), dot);
      });
      means_[i] = sum(dot);
    }
  }

  const AttentionGradient<T>& problem_;
  Scratch scratch_;
  Sheet<A> q_rows_, dout_rows_, rows_, q_, dout_, dq_, weights_, dscores_;
  A* spares_[2] = {};
  A log_sums_[kTileQueries] = {}, means_[kTileQueries] = {};
};

}  // namespace

template <class T>
void attention_gradient(const Device& device, const AttentionGradient<T>& problem) {
  constexpr int64_t kRangesPerWorker = 4;
  const AttentionInputs<T>& in = problem.in;
  const int count = device.workers_for(5 * product_cycles(in));
  const int64_t key_heads = in.batch * in.key_heads;
  const bool one_pass = 5 * round_up(key_heads, count) <= 7 * key_heads;
  const int64_t wanted = one_pass ? 1 : ceil_div(kRangesPerWorker * count, key_heads);
  const int64_t range = std::min(round_up(ceil_div(in.keys, wanted), kTileKeys), in.keys);
  const int64_t ranges = ceil_div(in.keys, range);
  const QueryTiles tiles(in.pattern, in.queries);
  const int64_t per_head = tiles.count();

  prefer_huge_pages(problem.dq, in.batch * in.queries * in.heads * in.dim * sizeof(T));
  for (T* result : {problem.dk, problem.dv}) {
    prefer_huge_pages(result, key_heads * in.keys * in.dim * sizeof(T));
  }
  const auto run = [&](int64_t tasks, auto body) {
    std::vector<std::optional<Worker<T>>> workers(count);
    device.parallel_for(tasks, count, [&](int64_t task, int worker) {
      if (!workers[worker]) workers[worker].emplace(problem, range);
      body(*workers[worker], task);
    });
  };
  run(key_heads * ranges, [&](Worker<T>& worker, int64_t task) {
    const int64_t head = task / ranges, begin = task % ranges * range;
    worker.write_dk_dv(head / in.key_heads, head % in.key_heads,
                       {begin, std::min(begin + range, in.keys)}, one_pass);
  });
  if (one_pass) return;
  run(in.batch * in.heads * per_head, [&](Worker<T>& worker, int64_t task) {
    const int64_t head = task / per_head;
    worker.write_dq({in, head / in.heads, head % in.heads}, tiles[task % per_head]);
  });
}

template void attention_gradient(const Device&, const AttentionGradient<float>&);
template void attention_gradient(const Device&, const AttentionGradient<double>&);
template void attention_gradient(const Device&, const AttentionGradient<BFloat16>&);
template void attention_gradient(const Device&, const AttentionGradient<Float16>&);

}  // namespace jsparse
