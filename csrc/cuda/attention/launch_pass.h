// The host's part of an attention pass: it pads the operands, chooses the tiles and sizes the grid.
#pragma once

#include <stdexcept>

#include "cuda/attention/block_task.h"
#include "cuda/common/staging.h"

namespace jsparse::cuda::fused_attention {

// `data` itself, or a copy in which each head is padded with zeros to whole packs.
template <class T>
Operand<T> packed(const Device& device, const T* data, int64_t batch, int64_t length, int64_t heads,
                  int64_t dim) {
  // The kernels count these in 32 bits, and a last block may reach almost as far again.
  const int64_t packs = ceil_div(dim, kPackSize<T>), pitch = heads * packs * kPackBytes;
  if (greater(length, pitch) >= 1 << 30) {
    throw std::invalid_argument(
        "on a GPU, the lengths and the bytes of one position's heads must each be below 2^30");
  }
  const Dense<const T> dense = {data, batch * length * heads, dim, Layout::kFeaturesFirst};
  return {data ? with_packed_rows(device, dense, 1).data : nullptr, static_cast<int>(packs),
          static_cast<int>(pitch)};
}

template <class T>
Side<T> query_side(const Device& device, const AttentionInputs<T>& in, const T* dout) {
  return {{packed(device, in.q, in.batch, in.queries, in.heads, in.dim),
           packed(device, dout, in.batch, in.queries, in.heads, in.value_dim)},
          in.query_segments,
          static_cast<int>(in.queries),
          static_cast<int>(in.heads)};
}

template <class T>
Side<T> key_side(const Device& device, const AttentionInputs<T>& in) {
  return {{packed(device, in.k, in.batch, in.keys, in.key_heads, in.dim),
           packed(device, in.v, in.batch, in.keys, in.key_heads, in.value_dim)},
          in.key_segments,
          static_cast<int>(in.keys),
          static_cast<int>(in.key_heads)};
}

// The plan and the grid of a pass whose results have `result_dim` elements. Rows are not split yet.
template <class Config, class T = typename Config::T>
struct PassLayout {
  Plan<T> plan;
  int warps;

  // The rows of in.pattern are the own side.
  PassLayout(const AttentionInputs<T>& in, const Side<T>& own, const Side<T>& other,
             int64_t result_dim)
      : plan{in, own, other} {
    // A block row's tiles are made as even as they can be.
    const int64_t strips = ceil_div(lesser(in.pattern.block_rows, own.length), kWarpRows);
    warps = ceil_div(strips, ceil_div(strips, Config::kMaxWarps));
    const bool has_offset = !Config::kByKeys && in.has_pattern() && in.limits;
    plan.tiles = RowTiles(own.length, in.pattern.block_rows, warps * kWarpRows, has_offset);
    plan.chunks = ceil_div(greater(in.dim, in.value_dim), Config::kWidth);
    plan.result_chunks = ceil_div(result_dim, Config::kWidth);
    plan.parts = 1;
    plan.group = in.heads / in.key_heads;
    plan.scale = in.scale, plan.base_two_scale = in.scale * kLog2E;
  }

  Grid grid(int64_t heads) const {
    return {heads * plan.tiles.count() * plan.parts * plan.result_chunks, warps * kWarpSize,
            Config::shared_bytes(warps)};
  }
};

// Calls run.operator()<width, modifies scores, tensor cores>() with the tiles that suit the inputs.
// float64 has one width, the largest that fits in registers.
template <class T, bool kModifies = false, bool kTensorCores = sizeof(T) == 2, class Run>
void with_tiles(const AttentionInputs<T>& in, Run run) {
  if constexpr (!kModifies) {
    if (in.modifies_scores()) return with_tiles<T, true, kTensorCores>(in, run);
  }
  if constexpr (std::is_same_v<T, float> && !kTensorCores) {
    if (in.allow_tf32) return with_tiles<T, kModifies, true>(in, run);
  }
  if constexpr (sizeof(T) <= 4) {
    if (greater(in.dim, in.value_dim) > 64) {
      return run.template operator()<128, kModifies, kTensorCores>();
    }
  }
  run.template operator()<sizeof(T) == 8 && kModifies ? 32 : 64, kModifies, kTensorCores>();
}

}  // namespace jsparse::cuda::fused_attention
