// spmm for 1 x 1 blocks, with lanes along the width. An output row stays in registers while its
// entries go by in order.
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

}  // namespace jsparse
