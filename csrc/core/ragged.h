// Dense products in which each run of rows has a matrix of its own. These ops follow the rules in
// core/ops.h.
//
// In their batches, an Item's `pattern` counts the offsets, `values` the weights, `by_col` counts x
// and `by_row` counts y.
#pragma once

#include "core/ops.h"

namespace jsparse {

// Group g has the rows from offsets[g] to offsets[g + 1]. The offsets never decrease. If they did,
// results would be wrong, but every access would still be in bounds.
struct Groups {
  const int32_t* offsets;  // a stack of [count + 1]
  int64_t count, rows;

  // For g in [-1, count + 1]. Groups -1 and `count` are the rows before and after all others.
  JSPARSE_HOST_DEVICE int64_t start(const Item& item, int64_t g) const {
    if (g < 0 || g > count) return g < 0 ? 0 : rows;
    return clamped(offsets[item.pattern * (count + 1) + g], 0, rows);
  }
  JSPARSE_HOST_DEVICE Range rows_of(const Item& item, int64_t g) const {
    const int64_t begin = start(item, g);
    return {begin, greater(start(item, g + 1), begin)};
  }
  JSPARSE_HOST_DEVICE bool has(int64_t g) const { return g >= 0 && g < count; }
};

// A result has the operands' type, or else that of their sums. No size but `groups.count` is 0.
struct RaggedShape {
  Groups groups;
  int64_t x_width, y_width;
  bool result_is_wide, allow_tf32;
};

// y[rows of g] = x[rows of g] weights[g], and zeros in the rows of no group.
template <class T>
struct RaggedDot : RaggedShape {
  const T* x;        // [rows, x_width]
  const T* weights;  // [groups, x_width, y_width], or if transposed, [groups, y_width, x_width]
  bool transposed;
  void* y;  // [rows, y_width]
  Batch batch;
};

template <class T>
void ragged_dot(const Device& device, const RaggedDot<T>& problem);

// weights[g] = x[rows of g]^T y[rows of g], summed over the axes of `summed`.
template <class T>
struct RaggedOuter : RaggedShape {
  const T *x, *y;
  void* weights;  // [groups, x_width, y_width]
  Batch batch, summed;
};

template <class T>
void ragged_outer(const Device& device, const RaggedOuter<T>& problem);

}  // namespace jsparse
