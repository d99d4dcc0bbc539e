// Attention's forward pass. A task takes one tile of queries in one head, and loops over the tiles
// of keys that they see, with an online softmax.
//
// With few queries there would be too few tasks, so long rows are split into parts, whose results
// are then merged. The parts follow from the row alone, and never from the number of threads.
#include <cmath>
#include <optional>

#include "cpu/attention/key_source.h"
#include "cpu/attention/scores.h"
#include "cpu/attention/single_query.h"
#include "cpu/common/device.h"

namespace jsparse {
namespace {

// For each query of a tile, the largest score so far, and the sum of exp(score - largest).
template <class A>
struct OnlineSoftmax {
  A largest[kTileQueries], total[kTileQueries];

  explicit OnlineSoftmax(int64_t queries) {
    for (int64_t i = 0; i < queries; i += kLanes<A>) {
      store(largest + i, splat<Vec<A>>(-kInfinity<A>));
      store(total + i, Vec<A>{});
    }
  }

  // Turns `scores` into weights in place. Also rescales `sums`, the weighted values so far, to the
  // new largest score.
  void update(ScratchMatrix<A> scores, int64_t keys, int64_t queries, ScratchMatrix<A> sums,
              int64_t dim) {
    using V = Vec<A>;
    for (int64_t i = 0; i < queries; i += kLanes<A>) {
      const V before = load(largest + i);
      V now = before;
      for (int64_t j = 0; j < keys; ++j) now = larger(load(scores[j] + i), now);
      const V shift = shift_for(now);
      V added = {};
      for (int64_t j = 0; j < keys; ++j) {
        const V weight = exp_nonpositive(load(scores[j] + i) - shift);
        store(scores[j] + i, weight);
        added += weight;
      }
      const V rescale = exp_nonpositive(before - shift);
      for (int64_t d = 0; d < dim; ++d) store(sums[d] + i, load(sums[d] + i) * rescale);
      store(largest + i, now);
      store(total + i, multiply_add(load(total + i), rescale, added));
    }
  }

  // The same for a single query, whose scores and `sums` are rows.
  void update(A* scores, int64_t keys, A* sums, int64_t dim) {
    using V = Vec<A>;
    std::fill(scores + keys, scores + round_up(keys, kLanes<A>), -kInfinity<A>);
    V peaks = splat<V>(largest[0]), added = {};
    for (int64_t j = 0; j < keys; j += kLanes<A>) peaks = larger(load(scores + j), peaks);
    A now = peaks[0];
    for (int i = 1; i < kLanes<A>; ++i) now = larger<A>(peaks[i], now);
    const A shift = shift_for(now);
    for (int64_t j = 0; j < keys; j += kLanes<A>) {
      const V weights = exp_nonpositive(load(scores + j) - shift);
      store(scores + j, weights);
      added += weights;
    }
    const V rescale = exp_nonpositive(splat<V>(largest[0] - shift));
    for (int64_t d = 0; d < dim; d += kLanes<A>) store(sums + d, load(sums + d) * rescale);
    largest[0] = now, total[0] = total[0] * rescale[0] + sum(added);
  }
};

// What one query has gathered from its keys, or from a part of them.
template <class A>
struct RowResult {
  A largest, total;
  const A* sums;  // padded to whole vectors
};

template <class T, class A>
void write_row(const Attention<T>& problem, const Head<T>& head, int64_t query, RowResult<A> row) {
  const HeadRows<T> out = head.like_out(problem.out);
  row.total == 0 ? out.clear(query) : out.write(query, row.sums, 1 / row.total);
  const A log_total = std::log(row.total), log_sum_exp = row.largest + log_total;
  head.per_query(problem.log_sum_exp)[query] =
      row.total == 0 ? log_sum_exp_of_no_keys(problem.remainders) : log_sum_exp;
  if (!problem.remainders) return;
  head.per_query(problem.remainders)[query] =
      row.total == 0 ? 0 : row.largest - log_sum_exp + log_total;
}

// The results of the parts of each row.
template <class T>
class SplitRows {
  using A = Accumulator<T>;

 public:
  static constexpr int64_t kMostQueries = kTileQueries, kMostParts = 32;

  // How many parts may have keys. Each row is cut as if into kMostParts, whatever the others need.
  static int64_t parts_needed(const AttentionInputs<T>& in) {
    if (in.queries > kMostQueries || in.keys <= kKeysPerPart) return 1;
    int64_t most = 1;
    const QueryTiles tiles(in);
    for (int64_t flat = 0; flat < in.batch * in.heads; ++flat) {
      const Head<T> head = Head<T>::numbered(in, flat);
      for (int64_t tile = 0; tile < tiles.count(); ++tile) {
        most = std::max(most, KeyTiles(head, tiles.at(head, tile), {0, in.keys}).units());
      }
    }
    return std::min(most, kMostParts);
  }

  SplitRows(const AttentionInputs<T>& in, int64_t parts)
      : queries_(in.queries),
        parts_(parts),
        width_(round_up(in.value_dim, kLanes<A>)),
        memory_(allocate(in.batch * in.heads * in.queries * parts * (width_ + 2) * sizeof(A))) {}

  void keep(const Head<T>& head, int64_t query, int64_t part, RowResult<A> row) const {
    A* own = at(head, query, part);
    std::copy_n(row.sums, width_, own);
    own[width_] = row.largest, own[width_ + 1] = row.total;
  }

  // Overwrites the first part's sums.
  RowResult<A> merge(const Head<T>& head, int64_t query) const {
    A largest = -kInfinity<A>, total = 0, *sums = at(head, query, 0);
    for (int64_t part = 0; part < parts_; ++part) {
      largest = larger(at(head, query, part)[width_], largest);
    }
    for (int64_t part = 0; part < parts_; ++part) {
      const A* own = at(head, query, part);
      const A weight = std::exp(own[width_] - shift_for(largest));
      total += weight * own[width_ + 1];
      for (int64_t d = 0; d < width_; d += kLanes<A>) {
        store(sums + d, weight * load(own + d) + (part ? load(sums + d) : Vec<A>{}));
      }
    }
    return {largest, total, sums};
  }

 private:
  A* at(const Head<T>& head, int64_t query, int64_t part) const {
    const int64_t row = (head.flat_number() * queries_ + query) * parts_ + part;
    return static_cast<A*>(memory_.get()) + row * (width_ + 2);
  }

  int64_t queries_, parts_, width_;
  Memory memory_;
};

template <class T>
class Worker {
  using A = Accumulator<T>;

 public:
  // A task that takes part of a row would read too few of the keys to repay a copy of them all.
  Worker(const AttentionInputs<T>& in, int workers, bool takes_whole_rows)
      : in_(in),
        source_(in, workers, scratch_, takes_whole_rows),
        matrices_(scratch_, in),
        rule_(in, matrices_) {
    rows_ = matrices_.rows(std::max(in.dim, in.value_dim)), scores_ = matrices_.scores();
    q_ = matrices_.columns(in.dim), sums_ = matrices_.columns(in.value_dim);
  }

  // Calls finish(query, result) for each query of the tile.
  template <class Finish>
  void attend(const Head<T>& head, QueryTile tile, Part part, Finish finish) {
    const Range queries = tile.elements;
    if (queries.size() <= 0) return;
    source_.move_to(head);
    rule_.move_to(head, queries);
    OnlineSoftmax<A> softmax(queries.size());
    KeyTiles tiles(head, tile, {0, in_.keys}, part);
    queries.size() == 1 ? sum_single_query(head, queries.begin, tiles, softmax)
                        : sum_tile(head, queries, tiles, softmax);
    for (int64_t i = 0; i < queries.size(); ++i) {
      finish(queries.begin + i, RowResult<A>{softmax.largest[i], softmax.total[i], rows_[i]});
    }
  }

 private:
  // These two leave each query's sums in its row of `rows_`.
  void sum_tile(const Head<T>& head, Range queries, KeyTiles<T>& tiles, OnlineSoftmax<A>& softmax) {
    const int64_t size = queries.size(), value_dim = in_.value_dim;
    const HeadRows<const T> q = head.like_q(in_.q);
    for (int64_t i = 0; i < size; ++i) q.read(queries.begin + i, rows_[i], A(in_.scale));
    to_columns(q_, rows_, size, in_.dim);
    clear_columns(sums_, value_dim);
    for (KeyTile keys; tiles.next(keys);) {
      const auto k = key_rows(rows_, source_.k, keys);
      multiply(Into::kReplace, scores_, as_is(k), q_, {keys.count, in_.dim, size});
      rule_.modify_and_mask(scores_.data, keys);
      softmax.update(scores_, keys.count, size, sums_, value_dim);
      rule_.drop(scores_.data, keys);
      const auto v = key_rows(rows_, source_.v, keys);
      multiply(Into::kAdd, sums_, transposed(v), scores_, {value_dim, keys.count, size});
    }
    transpose(rows_, sums_, value_dim, size);
  }

  void sum_single_query(const Head<T>& head, int64_t query, KeyTiles<T>& tiles,
                        OnlineSoftmax<A>& softmax) {
    A *sums = rows_[0], *q = rows_[1], *scores = scores_.data;
    head.like_q(in_.q).read(query, q, static_cast<A>(in_.scale));
    std::fill_n(sums, rows_.stride, A{});
    for (KeyTile keys; tiles.next(keys);) {
      dot_with_keys(scores, q, source_.k, keys);
      rule_.modify_and_mask(scores, keys);
      softmax.update(scores, keys.count, sums, in_.value_dim);
      rule_.drop(scores, keys);
      add_weighted_keys(sums, scores, source_.v, keys);
    }
  }

  const AttentionInputs<T>& in_;
  Scratch scratch_;
  KeySource<T> source_;
  ScratchMatrices<A> matrices_;
  TileScores<T> rule_;
  ScratchMatrix<A> rows_, scores_, q_, sums_;
};

}  // namespace

template <class T>
void attention(const Device& device, const Attention<T>& problem) {
  using A = Accumulator<T>;
  const AttentionInputs<T>& in = problem.in;
  const QueryTiles tiles(in);
  const int64_t heads = in.batch * in.heads, parts = SplitRows<T>::parts_needed(in);
  std::optional<SplitRows<T>> split;
  if (parts > 1) split.emplace(in, parts);
  const int count = device.workers_for(2 * product_cycles(in));
  std::vector<std::optional<Worker<T>>> workers(count);
  prefer_huge_pages(problem.out, heads * in.queries * in.value_dim * sizeof(T));

  // The heads of one part follow each other, since their keys lie side by side.
  device.parallel_for(heads * parts * tiles.tasks(), count, [&](int64_t task, int worker) {
    if (!workers[worker]) workers[worker].emplace(in, count, !split);
    const int64_t rest = task / tiles.tasks();
    const Head<T> head = {in, rest / in.heads / parts, rest % in.heads};
    const Part part = {rest / in.heads % parts, split ? SplitRows<T>::kMostParts : 1};
    const auto finish = [&](int64_t query, RowResult<A> row) {
      split ? split->keep(head, query, part.number, row) : write_row(problem, head, query, row);
    };
    const Range own = tiles.of_task(task % tiles.tasks());
    for (int64_t tile = own.begin; tile < own.end; ++tile) {
      workers[worker]->attend(head, tiles.at(head, tile), part, finish);
    }
  });
  if (!split) return;
  const int mergers = device.workers_for(heads * in.queries * parts * in.value_dim);
  device.parallel_for(heads, mergers, [&](int64_t flat, int) {
    const Head<T> head = Head<T>::numbered(in, flat);
    for (int64_t i = 0; i < in.queries; ++i) write_row(problem, head, i, split->merge(head, i));
  });
}

template void attention(const Device&, const Attention<float>&);
template void attention(const Device&, const Attention<double>&);
template void attention(const Device&, const Attention<BFloat16>&);
template void attention(const Device&, const Attention<Float16>&);

}  // namespace jsparse
