// Chooses how to compute a CSR product, by estimating the cycles that each kernel would take.
//
// The estimates were fitted to timings of pruned layers. They use only the problem's sizes, and not
// the number of threads, so the choice and the result's bits are the same on every run.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "cpu/common/device.h"
#include "cpu/common/tile_geometry.h"
#include "cpu/plans/plans.h"

namespace jsparse {

enum class Method {
  kIndexed,  // walks the pattern's arrays, and needs no plan
  kTiled,
  kMasked,
  kMaskedNarrow,
  kColumnRuns,
  kScattered,  // walks the stored order of a transposed product, and needs no plan either
};

// The narrow masked kernel takes this many columns in each pass, and in all.
inline constexpr int kPassColumns = 4, kMostNarrowColumns = 32;

// The methods, fastest first. A method can fail, but kIndexed never does.
using Ranking = std::array<Method, 6>;

template <class T>
class CostModel {
  static constexpr double kL = kLanes<T>;

 public:
  // `walks_transpose` is whether the values are reached through slots. `plan_uses` is how many
  // products a plan would serve, or 0 for a static pattern, whose plans are kept.
  CostModel(const Pattern& pattern, bool walks_transpose, Dense<const T> by_col, int64_t plan_uses)
      : walks_transpose_(walks_transpose),
        features_first_(by_col.features_first()),
        rows_(pattern.rows),
        width_(by_col.width),
        vectors_(ceil_div(by_col.width, kLanes<T>)),
        entries_(std::max<int64_t>(pattern.start(pattern.rows) - pattern.start(0), 1)),
        dense_vectors_(1.0 * round_up(pattern.rows, Bitmask::kStrip) *
                       round_up(pattern.cols, Bitmask::kStrip) / kL),
        copying_((pattern.rows + pattern.cols) * vectors_ * 4 + kSetupCycles),
        planned_entries_(plan_uses ? entries_ / plan_uses : 0) {
    const int64_t tile_cols = tile_shape<T>(pattern, by_col.width).cols;
    tile_rows_ = 1.0 * pattern.rows * ceil_div(pattern.cols, tile_cols);
  }

  // With `has_stencils`, the indexed kernel for a vector reads no indices.
  Ranking spmm(bool has_stencils, bool has_stored_order) const {
    // Reading the values through slots misses the cache more often as they outgrow it.
    const double misses = walks_transpose_ * std::min(entries_ * sizeof(T) / (kL2Bytes / 2), 2.5);
    // Transposing a few columns costs little, and leaves them in the cache.
    const bool is_narrow = width_ <= kMostNarrowColumns;
    const double each = width_ == 1 ? (has_stencils ? 0.5 : 2.5)
                                    : 2 + vectors_ * (features_first_ || is_narrow ? 1.4 : 2);
    const double masking = entries_ * (0.5 + kExpandCycles) +
                           planned_entries_ * (walks_transpose_ && !has_stored_order ? 8 : 5);
    const double expanding = std::ceil(width_ / kPassColumns) * (walks_transpose_ ? 2.6 : 2.1);
    const bool scatters =
        has_stored_order && vectors_ == 1 && rows_ * width_ * sizeof(T) <= kL2Bytes / 2;
    // Sums that take a whole line each miss the L1 cache more often.
    const double scattering = width_ * sizeof(Accumulator<T>) > kLineBytes / 2 ? 3.2 : 2.2;
    return rank({
        entries_ * (each + misses * (2 + vectors_ / 2)),
        tiled(entries_ * (3.5 + 0.9 * vectors_) + tile_rows_ * 9 * vectors_),
        dense_vectors_ * ((walks_transpose_ ? 7 : 11) + 0.58 * width_) + masking + copying_,
        is_narrow ? dense_vectors_ * (expanding + 0.6 * width_) + masking + kSetupCycles : kNever,
        width_ == 1 && !walks_transpose_ ? entries_ * 1.5 + planned_entries_ * 8 : kNever,
        scatters ? entries_ * scattering + copying_ : kNever,
    });
  }

  Ranking sddmm() const {
    const double each = width_ == 1 ? 2.5 : 4 + vectors_ * (features_first_ ? 2.5 : 4);
    return rank({
        entries_ * each,
        tiled(entries_ * (5 + 1.3 * vectors_) + tile_rows_ * 6 * vectors_),
        dense_vectors_ * (14 + 0.62 * width_) + entries_ * (1 + kExpandCycles) +
            planned_entries_ * 5 + (width_ == 1 ? kSetupCycles : copying_),
        kNever,
        kNever,
        kNever,
    });
  }

 private:
  static constexpr double kSetupCycles = 10'000, kNever = std::numeric_limits<double>::infinity();
  // For each entry, where the processor has no instruction that expands a vector.
#if defined(__AVX2__) || defined(__aarch64__)
  static constexpr double kExpandCycles = 0;
#else
  static constexpr double kExpandCycles = 4;
#endif

  double tiled(double multiplying) const { return multiplying + copying_ + planned_entries_ * 20; }

  // `cycles` has an estimate for each Method, in their order.
  static Ranking rank(const std::array<double, Ranking{}.size()>& cycles) {
    Ranking ranking;
    for (size_t i = 0; i < ranking.size(); ++i) ranking[i] = static_cast<Method>(i);
    std::ranges::sort(ranking, {}, [&](Method method) { return cycles[static_cast<int>(method)]; });
    return ranking;
  }

  bool walks_transpose_, features_first_;
  double rows_, width_, vectors_, entries_;
  double dense_vectors_;  // in the whole matrix, zeros included
  double copying_;        // the cycles that packing the dense operands takes
  double planned_entries_;
  double tile_rows_;  // in all tiles together
};

// Whether the product is of a kind that has planned kernels. They take a batch's items one after
// the other, so each item must be large enough to keep the workers busy.
inline bool may_plan(const Pattern& pattern, const Batch& batch, int64_t width) {
  constexpr int64_t kLeastEntries = 1024, kLeastItemMultiplications = 1 << 20;
  if (pattern.block_size() > 1 || pattern.capacity < kLeastEntries) return false;
  if (pattern.rows == 0 || pattern.cols == 0 || width == 0) return false;
  return batch.count() == 1 || pattern.capacity * width >= kLeastItemMultiplications;
}

inline bool has_several_patterns(const Batch& batch) {
  return batch.item(batch.count() - 1).pattern > 0;
}

// The `plan_uses` of a CostModel.
inline int64_t plan_uses(const Device& device, const Batch& batch) {
  return has_several_patterns(batch) ? 1 : device.static_plans ? 0 : batch.count();
}

// Calls product(item, the plans of its pattern) for each item of the batch.
template <class Product>
void for_each_item(const Device& device, const Batch& batch, Product product) {
  Plans of_call;
  Plans& shared = device.static_plans ? *device.static_plans : of_call;
  for (int64_t item = 0; item < batch.count(); ++item) {
    Plans own;
    product(item, has_several_patterns(batch) ? own : shared);
  }
}

}  // namespace jsparse
