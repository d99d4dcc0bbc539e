// The two products that a warp forms in attention: on the tensor cores, or in full precision.
//
//   add_scores:    scores [16, step] += own [16, width] tile^T
//   add_weighted:  sums [16, width] += weights [16, step] tile
#pragma once

#include "cuda/attention/tiles.h"

namespace jsparse::cuda::fused_attention {

template <class Config>
struct TensorCoreMath {
  using T = typename Config::T;
  using Scores = Fragments<float, Config::kStep>;
  using Sums = Fragments<float, Config::kWidth>;

  // Where the pair sums[j][2 half], sums[j][2 half + 1] is in its row.
  JSPARSE_DEVICE static int sum_column(int j) { return own_column(j, 0); }

  // Loads four matrices without transposing them, which ldmatrix can do for tf32 as well.
  JSPARSE_DEVICE static void load(uint32_t (&out)[4], const char* row) {
    load_matrices<false>(out, row);
    if constexpr (sizeof(T) == 4) {
#pragma unroll
      for (uint32_t& bits : out) bits = to_tf32(bits);
    }
  }

  // The whole width is multiplied, zeros included, which keeps the code free of branches.
  JSPARSE_DEVICE static void add_scores(Scores& scores, char* own, char* tile, int) {
    const unsigned a_base = Config::offset(lane() % 16, lane() / 16);
    const unsigned b_base = Config::offset(lane() / 16 * 8 + lane() % 8, lane() / 8 % 2);
#pragma unroll
    for (int pack = 0; pack < Config::kRowPacks; pack += 2) {
      uint32_t a[4], b[4];
      load(a, Config::at(own, a_base, 0, pack));
#pragma unroll
      for (int j = 0; j < Config::kStep / 8; j += 2) {
        load(b, Config::at(tile, b_base, 8 * j, pack));
        mma<T>(scores[j], a, b[0], b[1]);
        mma<T>(scores[j + 1], a, b[2], b[3]);
      }
    }
  }

  // Two results of mma side by side are laid out like its left operand, so no weight changes lane.
  JSPARSE_DEVICE static void add_weighted(Sums& sums, const Scores& weights, char* tile) {
    const unsigned base = Config::offset(lane() % 16, lane() / 16);
#pragma unroll
    for (int j = 0; j < Config::kStep / 8; j += 2) {
      uint32_t a[4], b[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* pair = weights[j + i / 2] + i % 2 * 2;
        a[i] = narrow<T>(pair[0]).bits | uint32_t{narrow<T>(pair[1]).bits} << 16;
      }
#pragma unroll
      for (int pack = 0; pack < Config::kRowPacks; pack += 2) {
        load_matrices<true>(b, Config::at(tile, base, 8 * j, pack));
        mma<T>(sums[pack], a, b[0], b[1]);
        mma<T>(sums[pack + 1], a, b[2], b[3]);
      }
    }
  }
};

// ldmatrix cannot transpose 32-bit elements. But the order of mma's depth and columns is free, so
// both are permuted: then no weight changes lane, and each load is a pack that serves four mma.
template <class Config>
struct Tf32Math : TensorCoreMath<Config> {
  using Scores = Fragments<float, Config::kStep>;
  using Sums = Fragments<float, Config::kWidth>;

  // A row's four lanes have 8 neighbouring columns each, in every line of 32.
  JSPARSE_DEVICE static int sum_column(int j) {
    return j / 4 * 32 + lane_in_quad() * 8 + j % 4 * 2;
  }

  JSPARSE_DEVICE static uint32_t rounded(float x) { return to_tf32(bit_cast<uint32_t>(x)); }

  JSPARSE_DEVICE static void add_weighted(Sums& sums, const Scores& weights, char* tile) {
    const unsigned bases[2] = {Config::offset(own_column(0, 0), lane() / 4),
                               Config::offset(own_column(0, 1), lane() / 4)};
#pragma unroll
    for (int j = 0; j < Config::kStep / 8; ++j) {
      const float* held = weights[j];
      const uint32_t a[4] = {rounded(held[0]), rounded(held[2]), rounded(held[1]),
                             rounded(held[3])};
#pragma unroll
      for (int line = 0; line < Config::kRowPacks / kLinePacks; ++line) {
        Pack<float, 4> b[2];
#pragma unroll
        for (int odd = 0; odd < 2; ++odd) {
          b[odd] = Pack<float, 4>::load(reinterpret_cast<const float*>(
              Config::at(tile, bases[odd], 8 * j, line * kLinePacks)));
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          // This thread's columns i and i + 4 of the line.
          float *left = sums[4 * line + i / 2] + i % 2, *right = sums[4 * line + 2 + i / 2] + i % 2;
          float own[4] = {left[0], right[0], left[2], right[2]};
          mma<float>(own, a, rounded(b[0].at[i]), rounded(b[1].at[i]));
          left[0] = own[0], right[0] = own[1], left[2] = own[2], right[2] = own[3];
        }
      }
    }
  }
};

// The products in full float32 or float64, without tensor cores. Every load is a whole pack, which
// serves both of a thread's rows and is shared by 8 lanes.
template <class Config>
struct ExactMath {
  using T = typename Config::T;
  using Scores = Fragments<T, Config::kStep>;
  using Sums = Fragments<T, Config::kWidth>;
  static constexpr int kPack = kPackSize<T>, kPairs = kPack / 2;

  // A row's four lanes take its packs in turn.
  JSPARSE_DEVICE static int sum_column(int j) {
    return (j / kPairs * 4 + lane_in_quad()) * kPack + j % kPairs * 2;
  }

  JSPARSE_DEVICE static Pack<T, kPack> load(const char* address) {
    return Pack<T, kPack>::load(reinterpret_cast<const T*>(address));
  }

  JSPARSE_DEVICE static void add_scores(Scores& scores, char* own, char* tile, int packs) {
#pragma unroll 2
    for (int pack = 0; pack < packs; ++pack) {
      const unsigned a_base = Config::offset(own_row(0), pack);
      const Pack<T, kPack> a[2] = {load(own + a_base), load(Config::at(own, a_base, 8, 0))};
#pragma unroll
      for (int odd = 0; odd < 2; ++odd) {
        const unsigned b_base = Config::offset(own_column(0, odd), pack);
#pragma unroll
        for (int j = 0; j < Config::kStep / 8; ++j) {
          const Pack<T, kPack> b = load(Config::at(tile, b_base, 8 * j, 0));
#pragma unroll
          for (int i = 0; i < kPack; ++i) {
            scores[j][odd] += a[0].at[i] * b.at[i];
            scores[j][2 + odd] += a[1].at[i] * b.at[i];
          }
        }
      }
    }
  }

  JSPARSE_DEVICE static void add_weighted(Sums& sums, const Scores& weights, char* tile) {
#pragma unroll 1
    for (int row = 0; row < 8; ++row) {
      const unsigned base = Config::offset(row, lane_in_quad());
#pragma unroll
      for (int j = 0; j < Config::kStep / 8; ++j) {
        const T* held = weights[j];
        const T upper = __shfl_sync(kAllLanes, row % 2 ? held[1] : held[0], row / 2, 4);
        const T lower = __shfl_sync(kAllLanes, row % 2 ? held[3] : held[2], row / 2, 4);
#pragma unroll
        for (int turn = 0; turn < Config::kRowPacks / 4; ++turn) {
          const Pack<T, kPack> b = load(Config::at(tile, base, 8 * j, 4 * turn));
#pragma unroll
          for (int i = 0; i < kPack; ++i) {
            sums[turn * kPairs + i / 2][i % 2] += upper * b.at[i];
            sums[turn * kPairs + i / 2][2 + i % 2] += lower * b.at[i];
          }
        }
      }
    }
  }
};

template <class Config>
using Math = std::conditional_t<
    !Config::kTensorCores, ExactMath<Config>,
    std::conditional_t<sizeof(typename Config::T) == 4, Tf32Math<Config>, TensorCoreMath<Config>>>;

}  // namespace jsparse::cuda::fused_attention
