// The register tile that the block-sparse and dense kernels share: R rows by V vectors of N lanes,
// which grows by one outer product at each step.
#pragma once

#include "cpu/common/load_store.h"

namespace jsparse {

// The largest tile leaves registers for V loaded vectors and one broadcast.
inline constexpr int kTileRows = kRegisters / 4;
inline constexpr int kTileVectors = 3;

template <class A, int R, int V, int N = kLanes<A>>
struct Tile {
  Vec<A, N> sums[R][V];

  // Calls body(sum, i, v) for each register.
  template <class Body>
  JSPARSE_INLINE void for_each(Body&& body) {
#pragma GCC unroll 8
    for (int i = 0; i < R; ++i) {
#pragma GCC unroll 4
      for (int v = 0; v < V; ++v) body(sums[i][v], i, v);
    }
  }

  // sums[i][v] += left[i * row_stride + k * left_step] * right[v][k * right_step], for each k.
  template <class T>
  JSPARSE_INLINE void accumulate(const A* left, int64_t row_stride, int64_t left_step,
                                 const T* const (&right)[V], int64_t right_step, int64_t depth) {
#pragma GCC unroll 2
    for (int64_t k = 0; k < depth; ++k) {
      Vec<A, N> vectors[V];
#pragma GCC unroll 4
      for (int v = 0; v < V; ++v) vectors[v] = load<T, N>(right[v] + k * right_step);
#pragma GCC unroll 8
      for (int i = 0; i < R; ++i) {
        const auto scalar = splat<Vec<A, N>>(left[i * row_stride + k * left_step]);
#pragma GCC unroll 4
        for (int v = 0; v < V; ++v) sums[i][v] = multiply_add(scalar, vectors[v], sums[i][v]);
      }
    }
  }
};

// Covers `rows` rows with tiles, tallest first: body.template operator()<R>(first row).
template <int R = kTileRows, class Body>
JSPARSE_INLINE void for_each_row_tile(int64_t rows, Body&& body, int64_t row = 0) {
  for (; row + R <= rows; row += R) body.template operator()<R>(row);
  if constexpr (R > 1) for_each_row_tile<R / 2>(rows, body, row);
}

// How many of the `left` remaining vectors the next tile takes. It avoids leaving just one, since
// a tile of one vector does a load for every multiplication.
constexpr int64_t next_tile_vectors(int64_t left) {
  return left == kTileVectors + 1 ? 2 : left < kTileVectors ? left : kTileVectors;
}

}  // namespace jsparse
