// Lays the blocks of a pattern's row side by side, and cuts their columns into equal steps. So the
// kernels need not know the block shape: a step may hold part of a block, or many blocks.
#pragma once

#include "core/operands.h"
#include "cuda/common/launch.h"

namespace jsparse::cuda::fused_attention {

// A value for each of a step's kSize columns. Column c is held by lane c % kLanes, in turn
// c / kLanes.
template <class Value, int kSize>
struct PerColumn {
  static constexpr int kLanes = lesser(kSize, kWarpSize), kTurns = kSize / kLanes;

  Value own[kTurns];

  // The whole warp must call this, with a constant `turn`.
  JSPARSE_DEVICE Value of(int turn, int lane) const {
    return __shfl_sync(kAllLanes, own[turn], lane);
  }
};

template <int kSize>
struct Step {
  static constexpr int kLanes = PerColumn<int, kSize>::kLanes, kTurns = kSize / kLanes;

  PerColumn<int, kSize> positions;     // in the sequence, or -1 for a column that is not wanted
  PerColumn<unsigned, kSize> entries;  // of the pattern's row
  PerColumn<unsigned, kSize> seen_by;  // a bit for each of the warp's rows
};

// Iterates over the steps of one block row. Each warp of a thread block has its own copy.
template <int kSize>
class StepIterator {
 public:
  // The pattern's column c is position c - offset, and only the positions in `wanted` count. If the
  // pattern has no arrays, those positions are the row's one block.
  JSPARSE_DEVICE StepIterator(const Pattern& pattern, int64_t row, Range wanted, int64_t offset)
      : indices_(pattern.indices), low_(wanted.begin), count_(greater(wanted.size(), 0)) {
    Range entries = {0, count_ > 0};
    int64_t reach = count_;
    origin_ = low_, side_ = greater(count_, 1);
    if (indices_) {
      // Blocks are cut off at the last wanted position, so that every position fits 32 bits.
      reach = wanted.end + offset;
      const bool is_empty = count_ == 0 || reach <= 0 || row < 0 || row >= pattern.rows;
      entries = is_empty ? Range{} : Range{pattern.start(row), pattern.start(row + 1)};
      origin_ = -offset, side_ = clamped(reach, 1, pattern.block_cols);
    }
    cols_ = lesser(pattern.cols, (static_cast<unsigned>(reach) + side_ - 1) / side_);
    whole_blocks_ = kSize / side_, end_ = entries.end;
#pragma unroll
    for (int i = 0; i < kTurns; ++i) {
      const unsigned place = i * kLanes + threadIdx.x % kLanes;
      move_to(i, entries.begin + place / side_, place % side_);
    }
  }

  // Finds the positions and entries of the next step that has a wanted position, if there is one.
  JSPARSE_DEVICE bool next(Step<kSize>& step) {
    while (__ballot_sync(kAllLanes, entry_[0] < end_)) {
      bool any = false;
#pragma unroll
      for (int i = 0; i < kTurns; ++i) {
        const unsigned position = col_[i] * side_ + inner_[i] + origin_;
        const bool wanted = col_[i] < cols_ && position - low_ < count_;
        step.positions.own[i] = wanted ? static_cast<int>(position) : -1;
        step.entries.own[i] = entry_[i];
        any |= wanted;
        const unsigned inner = inner_[i] + (kSize - whole_blocks_ * side_);
        const bool carry = inner >= side_;
        move_to(i, entry_[i] + whole_blocks_ + carry, carry ? inner - side_ : inner);
      }
      if (__ballot_sync(kAllLanes, any)) return true;
    }
    return false;
  }

 private:
  static constexpr int kLanes = Step<kSize>::kLanes, kTurns = Step<kSize>::kTurns;

  // The index is read a step before it is used, which hides the wait for it.
  JSPARSE_DEVICE void move_to(int i, unsigned entry, unsigned inner) {
    entry_[i] = entry;
    inner_[i] = inner;
    col_[i] = entry >= end_ ? -1 : indices_ ? __ldg(indices_ + entry) : 0;
  }

  const int32_t* indices_;
  unsigned low_, count_, origin_, side_, cols_, whole_blocks_, end_;
  unsigned entry_[kTurns], inner_[kTurns], col_[kTurns];
};

}  // namespace jsparse::cuda::fused_attention
