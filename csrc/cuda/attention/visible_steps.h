// Finds which of a warp's rows see each column of a step. A column that no row of the thread block
// sees is not wanted, so it is never read, and a step without a wanted column is skipped.
#pragma once

#include "cuda/attention/plan.h"
#include "cuda/attention/steps.h"

namespace jsparse::cuda::fused_attention {

inline constexpr unsigned kAllRows = (1 << kWarpRows) - 1;

// With segments or a mask, the whole thread block must make each call.
template <class Config>
class VisibleSteps {
  using Columns = Step<Config::kStep>;
  static constexpr int kLanes = Columns::kLanes, kTurns = Columns::kTurns;

 public:
  JSPARSE_DEVICE VisibleSteps(const OwnRows<Config>& rows, int query_head, int part)
      : rows_(rows), query_head_(query_head), steps_(iterator(part)) {}

  JSPARSE_DEVICE bool next(Columns& step) {
    while (steps_.next(step)) {
#pragma unroll
      for (int i = 0; i < kTurns; ++i) {
        const int other = step.positions.own[i];
        step.seen_by.own[i] = other < 0 ? 0
                                        : rows_.band().template rows_that_see<unsigned>(
                                              other, rows_.warp_first(), rows_.warp_rows());
      }
      if (!rows_.plan.in.has_irregular_mask()) return true;
      if (rows_.plan.own.segments) mask_segments(step);
      if (rows_.plan.in.mask.data) read_mask(step);
      if (drop_unseen_columns(step)) return true;
    }
    return false;
  }

 private:
  JSPARSE_DEVICE StepIterator<Config::kStep> iterator(int part_number) {
    const auto& plan = rows_.plan;
    Range wanted = rows_.band().seen_by({rows_.first(), rows_.end()});
    wanted = Part{part_number, plan.parts}.of(wanted, kKeysPerPart);
    if (plan.own.segments && wanted.size() > 0) wanted = near_own_segments(wanted);
    const Pattern& stack = plan.in.pattern;
    return {stack.indptr ? stack.item(plan.in.pattern_number(rows_.item(), query_head_)) : stack,
            rows_.block_row(), wanted, Config::kByKeys ? rows_.offset() : 0};
  }

  JSPARSE_DEVICE int32_t own_id(int position) const {
    return __ldg(rows_.plan.own.segments + int64_t{rows_.item()} * rows_.plan.own.length +
                 position);
  }
  JSPARSE_DEVICE int32_t other_id(int position) const {
    return __ldg(rows_.plan.other.segments + int64_t{rows_.item()} * rows_.plan.other.length +
                 position);
  }

  // Combines two words from each warp. Calls alternate between two buffers, so one barrier does.
  template <class Combine>
  JSPARSE_DEVICE uint2 among_warps(uint2 own, Combine combine) {
    uint2* words = Config::exchange() + (buffer_ ^= 1) * Config::kMaxWarps;
    if (lane() == 0) words[threadIdx.x / kWarpSize] = own;
    __syncthreads();
#pragma unroll 1
    for (unsigned warp = 0; warp < blockDim.x / kWarpSize; ++warp) {
      const uint2 theirs = words[warp];
      own = {combine(own.x, theirs.x), combine(own.y, theirs.y)};
    }
    return own;
  }

  JSPARSE_DEVICE static unsigned warp_least(unsigned value) {
#pragma unroll
    for (int bit = 1; bit < kWarpSize; bit *= 2) {
      value = lesser(value, __shfl_xor_sync(kAllLanes, value, bit));
    }
    return value;
  }

  // Narrows `wanted` to the first and last position whose id is among the span of the own ids. This
  // reads one id for each position, which is far less than stepping past it would take.
  JSPARSE_DEVICE Range near_own_segments(Range wanted) {
    // A greatest is found as the least of the complements.
    unsigned least = ~0u, not_most = ~0u;
#pragma unroll 1
    for (int i = rows_.first() + lane(); i < rows_.end(); i += kWarpSize) {
      const unsigned id = own_id(i);
      least = lesser(least, id), not_most = lesser(not_most, ~id);
    }
    least = warp_least(least);
    const unsigned span = ~warp_least(not_most) - least;

    unsigned first = ~0u, not_end = ~0u;
#pragma unroll 4
    for (unsigned i = wanted.begin + threadIdx.x; i < wanted.end; i += blockDim.x) {
      if (other_id(i) - least <= span) first = lesser(first, i), not_end = ~(i + 1);
    }
    const uint2 found = among_warps({warp_least(first), warp_least(not_end)},
                                    [](unsigned a, unsigned b) { return lesser(a, b); });
    return found.x == ~0u ? Range{} : Range{found.x, ~found.y};
  }

  JSPARSE_DEVICE void mask_segments(Columns& step) const {
    if (rows_.warp_rows() == 0) return;
    const int32_t own = own_id(rows_.warp_first() + lesser(lane(), rows_.warp_rows() - 1));
    const bool is_one_segment = !__ballot_sync(kAllLanes, own != __shfl_sync(kAllLanes, own, 0));
#pragma unroll
    for (int i = 0; i < kTurns; ++i) {
      const int32_t id = step.seen_by.own[i] ? other_id(step.positions.own[i]) : 0;
      unsigned same = id == own ? kAllRows : 0;
      if (!is_one_segment) {
        same = 0;
#pragma unroll 4
        for (int row = 0; row < kWarpRows; ++row) {
          same |= unsigned{id == __shfl_sync(kAllLanes, own, row)} << row;
        }
      }
      step.seen_by.own[i] &= same;
    }
  }

  JSPARSE_DEVICE void read_mask(Columns& step) const {
    const PairArray<const uint8_t>& mask = rows_.plan.in.mask;
    const int64_t corner = rows_.row_offset(mask, query_head_, rows_.warp_first());
    const int64_t stride = Config::kByKeys ? mask.key_stride : mask.query_stride;
#pragma unroll
    for (int i = 0; i < kTurns; ++i) {
      const int64_t column = corner + rows_.column_offset(mask, query_head_, step.positions.own[i],
                                                          step.entries.own[i]);
      unsigned kept = 0;
#pragma unroll 4
      for (int row = 0; row < kWarpRows; ++row) {
        const bool is_seen = step.seen_by.own[i] >> row & 1;
        kept |= unsigned{is_seen && __ldg(mask.data + column + row * stride)} << row;
      }
      step.seen_by.own[i] = kept;
    }
  }

  // Returns whether any column is left.
  JSPARSE_DEVICE bool drop_unseen_columns(Columns& step) {
    const uint2 seen = among_warps({__ballot_sync(kAllLanes, step.seen_by.own[0]),
                                    __ballot_sync(kAllLanes, step.seen_by.own[kTurns - 1])},
                                   [](unsigned a, unsigned b) { return a | b; });
#pragma unroll
    for (int i = 0; i < kTurns; ++i) {
      if (!((i ? seen.y : seen.x) >> lane() & 1)) step.positions.own[i] = -1;
    }
    return seen.x | seen.y;
  }

  static_assert(kTurns <= 2, "the warps exchange two words");

  const OwnRows<Config>& rows_;
  int query_head_, buffer_ = 0;
  StepIterator<Config::kStep> steps_;
};

}  // namespace jsparse::cuda::fused_attention
