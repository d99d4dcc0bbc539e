// The product of two sparse matrices, sampled on a third pattern. It follows the rules in
// core/ops.h. Each pattern's rows must be sorted and without duplicates for the result to be right.
#pragma once

#include "core/ops.h"

namespace jsparse {

// A matrix, as a kernel walks it: by its stored rows, or as its transpose.
template <class A>
struct Walk {
  Pattern pattern;       // of what is walked, as is the shape of its blocks
  const int32_t* slots;  // for a transpose, the slot of each entry; otherwise null
  A* values;
  // How far each array moves from one item of a batch to the next.
  int64_t indptr_step, indices_step, slots_step, values_step;

  JSPARSE_HOST_DEVICE Range row(int64_t index) const {
    return {pattern.start(index), pattern.start(index + 1)};
  }

  // An entry's stored block, or null if the entry is padding.
  JSPARSE_HOST_DEVICE A* block(int64_t entry) const {
    const int64_t slot = slots ? slots[entry] : entry;
    const bool live =
        pattern.has_column(pattern.indices[entry]) && slot >= 0 && slot < pattern.capacity;
    return live ? values + slot * pattern.block_size() : nullptr;
  }

  // The strides of a stored block along the rows and the columns of what is walked.
  JSPARSE_HOST_DEVICE int64_t row_stride() const { return slots ? 1 : pattern.block_cols; }
  JSPARSE_HOST_DEVICE int64_t col_stride() const { return slots ? pattern.block_rows : 1; }

  JSPARSE_HOST_DEVICE Walk item(int64_t index) const {
    Walk result = *this;
    result.pattern.indptr += index * indptr_step;
    result.pattern.indices += index * indices_step;
    result.slots += slots ? index * slots_step : 0;
    result.values += index * values_step;
    return result;
  }
};

// out = left @ right, or with `right_by_columns`, out = left @ right^T. A is float or double.
template <class A>
struct Spgemm {
  Walk<A> out;
  Walk<const A> left, right;
  bool right_by_columns;
  int64_t count;  // of the batch's items

  JSPARSE_HOST_DEVICE Spgemm item(int64_t index) const {
    return {out.item(index), left.item(index), right.item(index), right_by_columns, 1};
  }
};

template <class A>
void spgemm(const Device& device, const Spgemm<A>& problem);

}  // namespace jsparse
