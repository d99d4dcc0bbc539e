// A task is one query tile of one head. It keeps a running softmax while its key tiles go by.
#include <cmath>
#include <optional>

#include "cpu/attention_tiles.h"
#include "cpu/device.h"

namespace jsparse {
namespace {

// For each query of a tile, the largest score so far, and the sum of exp(score - largest).
template <class A>
struct RunningSoftmax {
  A largest[kTileQueries], total[kTileQueries] = {};

  RunningSoftmax() { std::ranges::fill(largest, -kInfinity<A>); }

  // Turns scores into weights, and brings the `sums` of earlier weighted values to their scale.
  void absorb(Sheet<A> scores, int64_t keys, int64_t queries, Sheet<A> sums, int64_t dim) {
    using V = Vec<A>;
    const auto larger = [](V a, V b) { return a > b ? a : b; };
    for (int64_t i = 0; i < queries; i += kLanes<A>) {
      const V before = load(largest + i);
      V now = before;
      for (int64_t j = 0; j < keys; ++j) now = larger(load(scores[j] + i), now);
      const V shift = now == -kInfinity<A> ? V{} : now;
      V added = {};
      for (int64_t j = 0; j < keys; ++j) {
        const V weight = exp_nonpositive(load(scores[j] + i) - shift);
        store(scores[j] + i, weight);
        added += weight;
      }
      const V shrink = exp_nonpositive(before - shift);
      for (int64_t d = 0; d < dim; ++d) store(sums[d] + i, load(sums[d] + i) * shrink);
      store(largest + i, now);
      store(total + i, multiply_add(load(total + i), shrink, added));
    }
  }
};

template <class T>
class Worker {
  using A = Accumulator<T>;

 public:
  explicit Worker(const Attention<T>& problem) : problem_(problem) {
    Sheets<A> sheets(scratch_, problem.in.pattern.block_rows, problem.in.dim);
    rows_ = sheets.rows(), scores_ = sheets.scores();
    q_ = sheets.columns(), sums_ = sheets.columns();
  }

  void attend(const Head<T>& head, Range queries) {
    const AttentionInputs<T>& in = problem_.in;
    gather_queries(rows_, q_, head.of_queries(in.q), queries, static_cast<A>(in.scale));
    clear_columns(sums_, in.dim);
    RunningSoftmax<A> softmax;
    KeyTile keys;
    for (KeyTiles tiles(head, queries, {0, in.keys}); tiles.next(keys);) {
      gather_keys(rows_, head.of_keys(in.k), keys);
      score(scores_, rows_, keys, q_, queries, in.dim, in.causal);
      softmax.absorb(scores_, keys.count, queries.size(), sums_, in.dim);
      gather_keys(rows_, head.of_keys(in.v), keys);
      multiply(Into::kAdd, sums_, transposed(rows_), scores_, {in.dim, keys.count, queries.size()});
    }
    scatter_queries(head.of_queries(problem_.out), rows_, sums_, queries,
                    [&](int64_t i) { return softmax.total[i] == 0 ? 0 : 1 / softmax.total[i]; });
    A* log_sum = head.of_log_sums(problem_.log_sum) + queries.begin;
    for (int64_t i = 0; i < queries.size(); ++i) {
      log_sum[i] = softmax.largest[i] + std::log(softmax.total[i]);
    }
  }

 private:
  const Attention<T>& problem_;
  Scratch scratch_;
  Sheet<A> rows_, scores_, q_, sums_;
};

}  // namespace

template <class T>
void attention(const Device& device, const Attention<T>& problem) {
  const AttentionInputs<T>& in = problem.in;
  const QueryTiles tiles(in.pattern, in.queries);
  const int64_t per_head = tiles.count();
  const int count = device.workers_for(2 * product_cycles(in));
  std::vector<std::optional<Worker<T>>> workers(count);
  prefer_huge_pages(problem.out, in.batch * in.queries * in.heads * in.dim * sizeof(T));
  device.parallel_for(in.batch * in.heads * per_head, count, [&](int64_t task, int worker) {
    if (!workers[worker]) workers[worker].emplace(problem);
    const int64_t head = task / per_head;
    workers[worker]->attend({in, head / in.heads, head % in.heads}, tiles[task % per_head]);
  });
}

template void attention(const Device&, const Attention<float>&);
template void attention(const Device&, const Attention<double>&);
template void attention(const Device&, const Attention<BFloat16>&);
template void attention(const Device&, const Attention<Float16>&);

}  // namespace jsparse
