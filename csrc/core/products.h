// The sparse products. They follow the rules in core/ops.h.
#pragma once

#include "core/ops.h"

namespace jsparse {

// A compressed copy of a banded or grid pattern, in which most rows repeat the row above, shifted
// right by one column. A kernel may ignore it. Like the indices, it is not trusted to stay in
// bounds.
struct StencilRuns {
  // Consecutive rows that share one stencil. They have one length, and their entries are adjacent.
  struct Run {
    int32_t first_row, end_row, first_entry;
    int32_t stencil, length;  // the run's part of `offsets`
  };

  const Run* runs = nullptr;         // in row order
  const int32_t* offsets = nullptr;  // column minus row
  int64_t count = 0, offset_count = 0;
};

// y = A x. A transposed product is given the transposed pattern and `slots`, so values never move.
template <class T>
struct Spmm {
  Pattern pattern;
  // Null: entry e's block is values[e], stored [block_rows, block_cols].
  // Otherwise [capacity], stacked like the pattern: entry e's block is values[slots[e]], stored
  // [block_cols, block_rows]. An entry whose slot is out of range is padding.
  const int32_t* slots;
  const T* values;
  Dense<const T> x;  // by_col
  Dense<T> y;        // by_row
  Batch batch;
  bool allow_tf32;
  StencilRuns stencil_runs = {};
  // With `slots`, the pattern as it is stored, stacked alike. It may be absent, and a kernel may
  // ignore it.
  const int32_t *stored_indptr = nullptr, *stored_indices = nullptr;

  Pattern stored() const {
    return {stored_indptr,    stored_indices,     pattern.cols,      pattern.rows,
            pattern.capacity, pattern.block_cols, pattern.block_rows};
  }

  JSPARSE_HOST_DEVICE Spmm item(int64_t index) const {
    const Item at = batch.item(index);
    return {pattern.item(at.pattern),
            slots ? slots + at.pattern * pattern.capacity : nullptr,
            values + at.values * pattern.capacity * pattern.block_size(),
            x.item(at.by_col),
            y.item(at.by_row),
            {},
            allow_tf32,
            stencil_runs,
            stored_indptr ? stored_indptr + at.pattern * (pattern.cols + 1) : nullptr,
            stored_indptr ? stored_indices + at.pattern * pattern.capacity : nullptr};
  }
};

template <class T>
void spmm(const Device& device, const Spmm<T>& problem);

// values = (a b^T) on the pattern, and zero in padding slots. Out is T or Accumulator<T>.
template <class T, class Out>
struct Sddmm {
  Pattern pattern;
  Dense<const T> a;  // by_row
  Dense<const T> b;  // by_col, as wide as a; the width may be 0
  Out* values;
  Batch batch;   // one result each
  Batch summed;  // axes summed into each result; only a and b have them, and a size may be 0
  bool allow_tf32;
};

template <class T, class Out>
void sddmm(const Device& device, const Sddmm<T, Out>& problem);

}  // namespace jsparse
