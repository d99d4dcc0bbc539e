// spmm for 1 x 1 blocks and a single column, where memory sets the speed.
//
// Most rows take scalar loads, since gather instructions are no faster. The rows of a stencil run
// are taken a vector's worth at a time, with a lane for each: their columns are then neighbours in
// x, and their indices need not be read at all. Both ways add in the same order.
#pragma once

#include "cpu/spmm_csr.h"

namespace jsparse {

template <class T>
class CsrVectorSpmm {
  using A = Accumulator<T>;
  static constexpr int kL = kLanes<T>;
  // A row's entry j goes to sum j % kChains, which hides the latency of adding.
  static constexpr int kChains = 4;

 public:
  using Plan = PanelPlan;
  static constexpr bool kWritesExactWidth = true;

  static Plan plan(const Spmm<T>&) { return {Panels(1, 1, 1)}; }
  static int64_t cycles_per_entry(const Spmm<T>&, int64_t) { return 2; }

  CsrVectorSpmm(const Spmm<T>&, const Plan&, int64_t, Scratch&) {}

  void multiply(const Spmm<T>& p, Range, Chunk chunk, Panel<A> out) {
    if (p.slots) return scalar_rows<true>(p, chunk, chunk.rows, out.data);
    const StencilRuns& runs = p.stencil_runs;
    int64_t done = chunk.rows.begin;
    const auto scalars_until = [&](int64_t row) {
      scalar_rows<false>(p, chunk, {done, row}, out.data + (done - chunk.rows.begin));
    };
    int64_t i = first_row(0, runs.count, [&](int64_t run) { return runs[run].end > done; });
    for (; i < runs.count && runs[i].begin < chunk.rows.end; ++i) {
      const Range rows = {std::max(runs[i].begin, done), std::min(runs[i].end, chunk.rows.end)};
      if (rows.size() < kL || !stays_in_bounds(p.pattern, rows)) continue;
      scalars_until(rows.begin);
      stencil_rows(p, rows, out.data + (rows.begin - chunk.rows.begin));
      done = rows.end;
    }
    scalars_until(chunk.rows.end);
  }

 private:
  template <class Sum>
  JSPARSE_INLINE static Sum total(const Sum (&sums)[kChains]) {
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }

  template <bool Permuted>
  [[gnu::noinline]] static void scalar_rows(const Spmm<T>& p, Chunk chunk, Range rows, A* out) {
    constexpr int64_t kAhead = 256;  // entries; the hardware's prefetcher stops at each page
    const Pattern pattern = p.pattern;
    const EntryValues<T, Permuted> values(p);
    const T* x = p.x.data;
    const auto add = [&](int64_t e, A& sum) __attribute__((always_inline)) {
      const uint32_t col = pattern.indices[e];
      if (pattern.has_column(col) && values.has(e)) [[likely]] {
        sum = multiply_add(values[e], widen(x[col]), sum);
      }
    };
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      A sums[kChains] = {};
      auto [e, end] = chunk.entries(pattern, row);
      prefetch(pattern.indices, (e + kAhead) * sizeof(int32_t), 2 * kLineBytes);
      if (!Permuted) prefetch(p.values, (e + kAhead) * sizeof(T), 2 * kLineBytes);
      for (; e + kChains <= end; e += kChains) {
#pragma GCC unroll 4
        for (int j = 0; j < kChains; ++j) add(e + j, sums[j]);
      }
#pragma GCC unroll 4
      for (int j = 0; j < kChains - 1; ++j) {
        if (e + j >= end) break;
        add(e + j, sums[j]);
      }
      out[row - rows.begin] = total(sums);
    }
  }

  // Whether rows that follow the first one's pattern would read only what they may.
  static bool stays_in_bounds(const Pattern& pattern, Range rows) {
    const Range first = {pattern.start(rows.begin), pattern.start(rows.begin + 1)};
    if (first.size() < 0 || first.begin + first.size() * rows.size() > pattern.capacity) return false;
    uint32_t last_column = 0;
    for (int64_t e = first.begin; e < first.end; ++e) {
      last_column = std::max<uint32_t>(last_column, pattern.indices[e]);
    }
    return last_column + rows.size() <= pattern.cols;
  }

  [[gnu::noinline]] static void stencil_rows(const Spmm<T>& p, Range rows, A* out) {
    const int64_t start = p.pattern.start(rows.begin);
    const int64_t length = p.pattern.start(rows.begin + 1) - start;
    const int32_t* cols = p.pattern.indices + start;
    constexpr int kStep = std::max(kL, kChains);
    for (int64_t next = 0; next < rows.size(); next += kL) {
      const int64_t shift = std::min(next, rows.size() - kL);  // the last group overlaps
      const T* values = p.values + start + shift * length;
      const T* x = p.x.data + shift;
      prefetch(values, 2 * kL * length * sizeof(T), kL * length * sizeof(T));
      Vec<A> sums[kChains] = {};
      for (int64_t step = 0; step < length; step += kStep) {
#pragma GCC unroll 2
        for (int part = 0; part < kStep; part += kL) {
          const int64_t first = step + part, count = std::min<int64_t>(length - first, kL);
          if (count <= 0) break;
          const Prefix<T> lanes(count, p.values + p.pattern.capacity);
          Vec<A> square[kL];
#pragma GCC unroll 16
          for (int i = 0; i < kL; ++i) square[i] = lanes.load(values + i * length + first);
          transpose(square);
#pragma GCC unroll 16
          for (int j = 0; j < kL; ++j) {
            Vec<A>& sum = sums[(part + j) % kChains];
            if (j < count) sum = multiply_add(square[j], load(x + cols[first + j]), sum);
          }
        }
      }
      store(out + shift, total(sums));
    }
  }
};

}  // namespace jsparse
