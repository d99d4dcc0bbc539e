// spmm for 1 x 1 blocks. An output row stays in registers while its entries go by in order.
#pragma once

#include "core/ops.h"
#include "cpu/gather_source.h"
#include "cpu/row_plan.h"

namespace jsparse {

// Finds an entry's value. `Permuted` is whether the product has slots.
template <class T, bool Permuted>
struct EntryValues {
  const T* values;
  const int32_t* slots;
  int64_t capacity;

  explicit EntryValues(const Spmm<T>& p)
      : values(p.values), slots(p.slots), capacity(p.pattern.capacity) {}

  JSPARSE_INLINE bool has(int64_t entry) const {
    return !Permuted || static_cast<uint32_t>(slots[entry]) < capacity;
  }
  JSPARSE_INLINE Accumulator<T> operator[](int64_t entry) const {
    return widen(values[Permuted ? slots[entry] : entry]);
  }
  JSPARSE_INLINE void prefetch_after(int64_t entry) const {
    if constexpr (Permuted) {
      const int64_t ahead = std::min(entry + 32, capacity - 1);
      if (has(ahead)) prefetch(values + slots[ahead], 0, 1);
    }
  }
};

// Runs lanes along the width.
template <class T>
class CsrSpmm {
  using A = Accumulator<T>;

 public:
  using Plan = GatherPlan<T>;
  static constexpr bool kWritesExactWidth = true;

  static Plan plan(const Spmm<T>& p) { return Plan(p.pattern, p.x); }
  static int64_t cycles_per_entry(const Spmm<T>&, int64_t width) {
    return 2 + 2 * ceil_div(width, kLanes<T>);
  }

  CsrSpmm(const Spmm<T>& p, const Plan& plan, int64_t sharers, Scratch& scratch)
      : source_(plan, p.x, plan.packs(sharers), scratch) {}

  void multiply(const Spmm<T>& p, Range columns, Chunk chunk, Panel<A> out) {
    source_.with_panel(p.x, columns, [&](auto x) {
      with_constant<kMaxRowVectors>(ceil_div(x.width, kLanes<T>), [&]<int V>() {
        if (p.slots) return rows<V, true>(p, x, chunk, out, source_.is_far());
        rows<V, false>(p, x, chunk, out, source_.is_far());
      });
    });
  }

 private:
  template <int V, bool Permuted, class S>
  [[gnu::noinline]] static void rows(const Spmm<T>& p, Panel<const S> x, Chunk chunk, Panel<A> out,
                                     bool is_far) {
    const Pattern pattern = p.pattern;
    const EntryValues<T, Permuted> values(p);
    const RowReader<V, S> reader(x, pattern);
    const Prefix<A> tail(x.width - reader.kLast);
    for (int64_t row = chunk.rows.begin; row < chunk.rows.end; ++row) {
      Vec<A> sums[V] = {};
      const Range entries = chunk.entries(pattern, row);
      for (int64_t e = entries.begin; e < entries.end; ++e) {
        if (is_far) reader.prefetch_after(e), values.prefetch_after(e);
        const int32_t col = pattern.indices[e];
        if (!pattern.has_column(col) || !values.has(e)) [[unlikely]]
          continue;
        const Vec<A> weight = splat<Vec<A>>(values[e]);
        const S* source = reader.row(col);
#pragma GCC unroll 8
        for (int v = 0; v < V; ++v)
          sums[v] = multiply_add(weight, reader.vector(source, v), sums[v]);
      }
      A* target = out.row(row - chunk.rows.begin);
#pragma GCC unroll 8
      for (int v = 0; v < V - 1; ++v) store(target + v * kLanes<A>, sums[v]);
      tail.store(target + reader.kLast, sums[V - 1]);
    }
  }

  GatherSource<T> source_;
};

// For a single column. Scalar loads keep up with memory, and gather instructions are no faster.
template <class T>
class CsrSpmv {
  using A = Accumulator<T>;

 public:
  struct Plan {
    Panels panels;
    int limit_workers(int workers) const { return workers; }
  };
  static constexpr bool kWritesExactWidth = true;

  static Plan plan(const Spmm<T>&) { return {Panels(1, 1, 1)}; }
  static int64_t cycles_per_entry(const Spmm<T>&, int64_t) { return 2; }

  CsrSpmv(const Spmm<T>&, const Plan&, int64_t, Scratch&) {}

  void multiply(const Spmm<T>& p, Range, Chunk chunk, Panel<A> out) {
    p.slots ? rows<true>(p, chunk, out.data) : rows<false>(p, chunk, out.data);
  }

 private:
  template <bool Permuted>
  [[gnu::noinline]] static void rows(const Spmm<T>& p, Chunk chunk, A* out) {
    constexpr int kChains = 4;  // independent sums, to hide the latency of adding
    const Pattern pattern = p.pattern;
    const EntryValues<T, Permuted> values(p);
    const T* x = p.x.data;
    const auto add = [&](int64_t e, A& sum) {
      const int32_t col = pattern.indices[e];
      if (pattern.has_column(col) && values.has(e)) [[likely]] {
        sum = multiply_add(values[e], widen(x[static_cast<uint32_t>(col)]), sum);
      }
    };
    for (int64_t row = chunk.rows.begin; row < chunk.rows.end; ++row) {
      A sums[kChains] = {};
      auto [e, end] = chunk.entries(pattern, row);
      for (; e + kChains <= end; e += kChains) {
#pragma GCC unroll 4
        for (int i = 0; i < kChains; ++i) add(e + i, sums[i]);
      }
      for (; e < end; ++e) add(e, sums[0]);
      out[row - chunk.rows.begin] = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    }
  }
};

}  // namespace jsparse
