// The gradients of a row-wise maximum. The op keeps the promises of ops.h.
#pragma once

#include "core/ops.h"

namespace jsparse {

// Adds each element of `cotangent` to what won it: to the entry, or to the element of the dense
// operand that the entry read. Blocks are 1 x 1, and A is float or double.
template <class A>
struct Credit {
  // For entries, the matrix's pattern and no slots. For the dense operand, its transpose, whose
  // entry e is the matrix's entry slots[e].
  Pattern pattern;
  const int32_t* slots;
  const int32_t* winners;  // [the matrix's rows, width], as row_max gives them
  const A* cotangent;      // likewise
  A* out;                  // [capacity], or [the matrix's columns, width]
  int64_t width;
  Batch batch;  // only the pattern may be shared

  JSPARSE_HOST_DEVICE int64_t out_size() const {
    return slots ? pattern.rows * width : pattern.capacity;
  }

  JSPARSE_HOST_DEVICE Credit item(int64_t index) const {
    const int64_t own = batch.item(index).pattern;
    const int64_t before = index * (slots ? pattern.cols : pattern.rows) * width;
    return {pattern.item(own),
            slots ? slots + own * pattern.capacity : nullptr,
            winners + before,
            cotangent + before,
            out + index * out_size(),
            width,
            {}};
  }
};

template <class A>
void credit(const Device& device, const Credit<A>& problem);

}  // namespace jsparse
