// Finds rows by position, which is how the kernels share out work with no help from the host.
#pragma once

#include "core/operands.h"
#include "cuda/launch.h"

namespace jsparse::cuda {

// Lays a pattern's rows end to end: `per_entry` places for each entry, then `per_row` more.
struct RowLine {
  int64_t per_entry = 1, per_row = 0;

  JSPARSE_HOST_DEVICE int64_t length(const Pattern& pattern) const {
    return pattern.capacity * per_entry + pattern.rows * per_row;
  }

  JSPARSE_DEVICE int64_t start(const Pattern& pattern, int64_t row) const {
    return pattern.start(row) * per_entry + row * per_row;
  }

  // The row at `place`: 0 before the first row, and `rows` after the last.
  //
  // Whatever indptr holds, the result never falls as `place` rises, and `place` is within the
  // row's own bounds. That gives each row and entry one owner even in a corrupt pattern.
  JSPARSE_DEVICE int32_t row_at(const Pattern& pattern, int64_t place) const {
    return row_at(pattern, place, 0, static_cast<int32_t>(pattern.rows));
  }

  // The same, when it is known to be in [low, high].
  JSPARSE_DEVICE int32_t row_at(const Pattern& pattern, int64_t place, int32_t low,
                                int32_t high) const {
    while (low < high) {
      const int32_t middle = low + (high - low) / 2;
      if (start(pattern, middle + 1) <= place) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low;
  }
};

// The rows at places 0, step, 2 step, ... of each pattern in a stack.
struct RowMarks {
  const int32_t* rows = nullptr;
  int64_t count = 0;  // per pattern

  JSPARSE_DEVICE const int32_t* of(const Item& item) const { return rows + item.pattern * count; }
};

// Launches a kernel to find them, unless the program holds them, as it does for a static pattern.
RowMarks mark_rows(const Device& device, const Pattern& pattern, int64_t patterns, RowLine line,
                   int64_t step, int64_t count);

}  // namespace jsparse::cuda
