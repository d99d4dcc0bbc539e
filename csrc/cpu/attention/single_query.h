// Attention's products for a single query, for which the tiled products would leave all lanes but
// one idle. Here the lanes run along dim, and keys and values are read in place.
#pragma once

#include "cpu/attention/tiles.h"

namespace jsparse {

inline bool is_long_run(const KeyTile& keys) { return keys.is_run && keys.count == kTileKeys; }

// The rows of one head are too short and too far apart for the processor to fetch them ahead.
// Neighbouring keys are the likeliest to come next, so this asks for some of those.
template <class T>
JSPARSE_INLINE void prefetch_later_keys(const T* row, int count, HeadRows<const T> from) {
  constexpr int64_t kKeysAhead = 16;
  for (int64_t j = kKeysAhead; j < kKeysAhead + count; ++j) {
    prefetch<Cache::kL2>(row, j * from.stride * sizeof(T), from.dim * sizeof(T));
  }
}

// dots[j] = row . from[key j]. The last vector is filled up with copies of the last dot.
template <class T, class A>
[[gnu::noinline]] void dot_with_keys(A* dots, const A* row, HeadRows<const T> from,
                                     const KeyTile& keys) {
  constexpr int N = kLanes<A>;
  const PartialVector<T> tail = from.tail();
  for (int64_t first = 0; first < keys.count; first += N) {
    const T* rows[N];
    for (int j = 0; j < N; ++j) rows[j] = from[keys.positions[first + j]];
    if (is_long_run(keys)) prefetch_later_keys(rows[0], N, from);
    Vec<A> sums[N] = {};
    int64_t column = 0;
    for (; column + N <= from.dim; column += N) {
      const Vec<A> own = load(row + column);
#pragma GCC unroll 16
      for (int j = 0; j < N; ++j) sums[j] = multiply_add(own, load(rows[j] + column), sums[j]);
    }
    for (int j = 0; column < from.dim && j < N; ++j) {
      sums[j] = multiply_add(load(row + column), tail.load(rows[j] + column), sums[j]);
    }
    store(dots + first, sum_each(sums));
  }
}

// row += the sum of weights[j] from[key j].
template <class T, class A>
[[gnu::noinline]] void add_weighted_keys(A* row, const A* weights, HeadRows<const T> from,
                                         const KeyTile& keys) {
  constexpr int N = kLanes<A>;
  int64_t column = 0;
  const auto sweep = [&]<int V>(auto read) {
    Vec<A> sums[V] = {};
    const bool prefetches = is_long_run(keys) && column == 0;
    for (int64_t j = 0; j < keys.count; ++j) {
      const T* own = from[keys.positions[j]] + column;
      if (prefetches) prefetch_later_keys(own, 1, from);
      const auto weight = splat<Vec<A>>(weights[j]);
#pragma GCC unroll 8
      for (int v = 0; v < V; ++v) sums[v] = multiply_add(weight, read(own + v * N), sums[v]);
    }
    for (int v = 0; v < V; ++v, column += N) store(row + column, load(row + column) + sums[v]);
  };
  const auto whole = [](const T* at) { return load(at); };
  while (column + 8 * N <= from.dim) sweep.template operator()<8>(whole);
  while (column + 2 * N <= from.dim) sweep.template operator()<2>(whole);
  while (column < from.dim) {
    const PartialVector<T> part(std::min<int64_t>(from.dim - column, N), from.end);
    sweep.template operator()<1>([&](const T* at) { return part.load(at); });
  }
}

}  // namespace jsparse
