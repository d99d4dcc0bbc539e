// The shapes of attention's tiles, and where they lie in shared memory.
#pragma once

#include <cmath>

#include "cuda/common/pack.h"

namespace jsparse::cuda::fused_attention {

enum class Pass { kForward, kQueryGradient, kKeyGradient };

inline constexpr int kWarpRows = 16;
inline constexpr int kLinePacks = 8;  // a cache line, and one pass over the banks
// A long row is split in multiples of this many keys.
inline constexpr int kKeysPerPart = 256;

// What the gradient needs to know of one query's softmax. It is the size of a pack, so that
// cp.async can fetch it.
template <class A>
struct alignas(kPackBytes) SoftmaxStats {
  A shift;  // the log-sum-exp in the scores' units, or 0 if the query sees no key
  A mean;   // the weighted mean of the weights' gradients, which equals dout . out
};

// A tile's row holds kWidth elements of one head at one position. One variant of each kernel
// applies all of core/score_rule.h, and the other none of it.
template <class T_, int kWidth_, Pass kPass, bool kModifiesScores_, bool kTensorCores_>
struct Tiles {
  using T = T_;
  using A = Accumulator<T>;
  static constexpr int kWidth = kWidth_;
  static constexpr bool kByKeys = kPass == Pass::kKeyGradient;
  static constexpr bool kModifiesScores = kModifiesScores_, kTensorCores = kTensorCores_;
  static constexpr int kRowPacks = kWidth / kPackSize<T>, kRowBytes = kRowPacks * kPackBytes;

  // The operands that a warp owns rows of: q; q and dout; or k and v.
  static constexpr int kOwned = kPass == Pass::kForward ? 1 : 2;
  // The positions of the other side in a step: as many as registers and shared memory allow.
  static constexpr int kPlainStep = sizeof(T) == 2 && kOwned == 1 ? 64
                                    : sizeof(T) == 8 && kByKeys   ? 8
                                                                  : 8192 / kRowBytes;
  static constexpr int kStep =
      kModifiesScores ? greater(kPlainStep / 2, kTensorCores ? 16 : 8) : kPlainStep;

  static constexpr int kOwnBytes = kWarpRows * kRowBytes, kStepBytes = kStep * kRowBytes;
  static constexpr int kStageBytes = 2 * kStepBytes + (kByKeys ? kStep * kPackBytes : 0);
  static constexpr int kWarpBytes = kOwned * kOwnBytes;
  static constexpr int kExchangeBytes = 128, kDescriptionBytes = 128;
  static constexpr int kCommonBytes = 2 * kStageBytes + kExchangeBytes + kDescriptionBytes;
  // Eight warps share each step's copies, where that fits on every card.
  static constexpr int kMaxWarps = kCommonBytes + 8 * kWarpBytes <= kMaxSharedBytes ? 8 : 4;
  static_assert(kCommonBytes + kMaxWarps * kWarpBytes <= kMaxSharedBytes,
                "a thread block must fit on every card");
  // The threads that must fit on a multiprocessor, which limits the registers of each.
  static constexpr int kResidentThreads =
      kOwned == 1 && kRowBytes == 128 && !kModifiesScores ? 384 : 256;

  static constexpr int shared_bytes(int warps) { return kCommonBytes + warps * kWarpBytes; }

  JSPARSE_DEVICE static char* step_tile(int stage, int operand) {
    return shared_memory() + stage * kStageBytes + operand * kStepBytes;
  }
  JSPARSE_DEVICE static SoftmaxStats<A>* step_stats(int stage) {
    return reinterpret_cast<SoftmaxStats<A>*>(step_tile(stage, 2));
  }
  JSPARSE_DEVICE static char* own_tile(int operand) {
    return shared_memory() + kCommonBytes + threadIdx.x / kWarpSize * kWarpBytes +
           operand * kOwnBytes;
  }
  // Two buffers, with two words for each warp.
  JSPARSE_DEVICE static uint2* exchange() { return reinterpret_cast<uint2*>(step_tile(2, 0)); }
  JSPARSE_DEVICE static char* description() { return step_tile(2, 0) + kExchangeBytes; }

  // A pack's byte offset in a tile. Packs are swizzled within each line, so that the same pack of 8
  // rows lies in 8 different banks.
  JSPARSE_DEVICE static unsigned offset(unsigned row, unsigned pack) {
    return row * kRowBytes + (pack ^ row % kLinePacks) * kPackBytes;
  }

  // The address of the pack that is `packs` to the right of, and `rows` below, the one at offset
  // `base`. `rows` is a multiple of 8, and `packs` shares no bits with the base's pack. Constant
  // arguments mostly fold into the instruction.
  JSPARSE_DEVICE static char* at(char* tile, unsigned base, unsigned rows, unsigned packs) {
    return tile + (base ^ packs % kLinePacks * kPackBytes) +
           (rows * kRowPacks + packs / kLinePacks * kLinePacks) * kPackBytes;
  }
};

// A warp's matrix of 16 rows in registers, laid out like the result of mma. The lanes form 8 quads
// of 4. Element [j][r] is in the row own_row(r / 2) and the column own_column(j, r % 2).
template <class A, int kColumns>
using Fragments = A[kColumns / 8][4];

JSPARSE_DEVICE int lane() { return threadIdx.x % kWarpSize; }
JSPARSE_DEVICE int lane_in_quad() { return threadIdx.x % 4; }
JSPARSE_DEVICE int own_row(int half) { return lane() / 4 + 8 * half; }
JSPARSE_DEVICE int own_column(int j, int odd) { return 8 * j + 2 * lane_in_quad() + odd; }

// Calls visit(j, r) for each of a thread's elements.
template <int kColumns, class Visit>
JSPARSE_DEVICE void for_each_element(Visit visit) {
#pragma unroll
  for (int j = 0; j < kColumns / 8; ++j) {
#pragma unroll
    for (int r = 0; r < 4; ++r) visit(j, r);
  }
}

// Reductions over the four lanes that share a row. All four get the same bits.
template <class A>
JSPARSE_DEVICE A row_total(A value) {
  value += __shfl_xor_sync(kAllLanes, value, 1);
  return value + __shfl_xor_sync(kAllLanes, value, 2);
}
template <class A>
JSPARSE_DEVICE A row_maximum(A value) {
  value = std::fmax(value, __shfl_xor_sync(kAllLanes, value, 1));
  return std::fmax(value, __shfl_xor_sync(kAllLanes, value, 2));
}

}  // namespace jsparse::cuda::fused_attention
