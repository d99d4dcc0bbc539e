// Checks operands that all have the same batch axes.
#pragma once

#include <algorithm>
#include <functional>
#include <initializer_list>
#include <limits>
#include <numeric>

#include "ffi/products.h"

namespace jsparse {

class Stack {
 public:
  // From one operand, which has `core_rank` axes of its own.
  Stack(Dimensions dimensions, size_t core_rank) : batch_(dimensions.begin(), 0) {
    require(dimensions.size() >= core_rank, "an operand has too few axes");
    batch_ = Dimensions(dimensions.begin(), dimensions.size() - core_rank);
  }

  int64_t count() const {
    return std::accumulate(batch_.begin(), batch_.end(), int64_t{1}, std::multiplies());
  }

  // The size of an operand's own axis number `axis`.
  int64_t size(Dimensions dimensions, size_t axis) const {
    require(batch_.size() + axis < dimensions.size(), "an operand has too few axes");
    return dimensions[batch_.size() + axis];
  }

  // The same, for an axis that int32 indices count along.
  int64_t indexed_size(Dimensions dimensions, size_t axis) const {
    require(size(dimensions, axis) <= std::numeric_limits<int32_t>::max(),
            "too large for 32-bit indices");
    return size(dimensions, axis);
  }

  // Whether these are the batch axes and then `core`.
  bool has(Dimensions dimensions, std::initializer_list<int64_t> core) const {
    return dimensions.size() == batch_.size() + core.size() &&
           std::equal(batch_.begin(), batch_.end(), dimensions.begin()) &&
           std::equal(core.begin(), core.end(), dimensions.begin() + batch_.size());
  }

 private:
  Dimensions batch_;
};

}  // namespace jsparse
