// Which keys a query sees, and how attention's kernels cut the queries and keys into tasks.
#pragma once

#include "core/operands.h"

namespace jsparse {

// The diagonals of one sequence's score matrix that its lengths, window and causal mask leave. Row
// i sees column j if both exist, and lowest <= j - i <= highest.
template <class Int>
struct Band {
  Int rows, cols;
  Int lowest, highest;  // in [-rows, cols]

  JSPARSE_HOST_DEVICE Band transposed() const { return {cols, rows, -highest, -lowest}; }

  // Exactly the columns that at least one of these rows sees. Its size may be negative.
  JSPARSE_HOST_DEVICE Range seen_by(Range own) const {
    const int64_t end = lesser(own.end, rows);
    if (end <= own.begin) return {};
    return {greater(own.begin + lowest, 0), lesser(end + highest, cols)};
  }

  // Bit i says whether row first + i sees `col`, for i < count. `col` must exist.
  template <class Bits>
  JSPARSE_HOST_DEVICE Bits rows_that_see(Int col, Int first, Int count) const {
    const Int begin = greater<Int>(col - highest - first, 0);
    const Int end = lesser<Int>(lesser<Int>(col - lowest + 1, rows) - first, count);
    return begin < end ? ~Bits{} >> (8 * sizeof(Bits) - (end - begin)) << begin : 0;
  }
};

// Cuts a sequence into tiles of up to `size` elements, each within one block row of a pattern.
// Element i is in the pattern's row i + offset. The number of tiles does not depend on the offset,
// so some may be empty.
class RowTiles {
 public:
  struct Tile {
    Range elements;
    int64_t block_row;  // may lie outside the pattern
  };

  RowTiles() = default;
  JSPARSE_HOST_DEVICE RowTiles(int64_t length, int64_t height, int64_t size, bool has_offset)
      : length_(length),
        height_(height),
        size_(size),
        per_row_(ceil_div(lesser(height, length), size)),
        block_rows_(ceil_div(length + (has_offset ? height - 1 : 0), height)) {}

  JSPARSE_HOST_DEVICE int64_t count() const { return block_rows_ * per_row_; }

  JSPARSE_HOST_DEVICE Tile at(int64_t tile, int64_t offset) const {
    const int64_t first_row = offset ? (offset < 0 ? offset - height_ + 1 : offset) / height_ : 0;
    const int64_t row = per_row_ == 1 ? tile : tile / per_row_, in_row = tile - row * per_row_;
    const int64_t block_row = first_row + row, top = block_row * height_ - offset;
    const int64_t end = lesser(top + height_, length_);
    const int64_t begin = lesser(greater(top, 0) + in_row * size_, end);
    return {{begin, lesser(begin + size_, end)}, block_row};
  }

 private:
  int64_t length_, height_, size_, per_row_, block_rows_;
};

// One of the pieces into which a long row is split when there are few queries.
struct Part {
  int64_t number = 0, count = 1;

  // Its share of `whole`. Shares are multiples of `unit`, so the last ones may be empty.
  JSPARSE_HOST_DEVICE Range of(Range whole, int64_t unit) const {
    if (count == 1 || whole.size() <= 0) return whole;
    const int64_t size = round_up(ceil_div(whole.size(), count), unit);
    const int64_t begin = lesser(whole.begin + number * size, whole.end);
    return {begin, lesser(begin + size, whole.end)};
  }
};

// A mask or a bias: an element for each pair of a query and a key. It is dense, or has a block for
// each slot of the pattern. A stride is 0 along an axis that is broadcast.
template <class E>
struct PairArray {
  E* data;  // null if there is none
  // The batch's item b uses the array's item b / repeats % items.
  int64_t repeats, items;
  int64_t item_stride, head_stride, slot_stride, query_stride, key_stride;
  int64_t block_rows, block_cols;  // 0 if it is dense

  JSPARSE_HOST_DEVICE bool in_blocks() const { return block_rows > 0; }

  // An element lies at the sum of these four offsets.
  JSPARSE_HOST_DEVICE int64_t head_offset(int64_t item, int64_t head) const {
    return item / repeats % items * item_stride + head * head_stride;
  }
  JSPARSE_HOST_DEVICE int64_t query_offset(uint32_t query, uint32_t position) const {
    return (in_blocks() ? position % static_cast<uint32_t>(block_rows) : query) * query_stride;
  }
  JSPARSE_HOST_DEVICE int64_t key_offset(uint32_t key) const {
    return (in_blocks() ? key % static_cast<uint32_t>(block_cols) : key) * key_stride;
  }
  JSPARSE_HOST_DEVICE int64_t slot_offset(int64_t slot) const { return slot * slot_stride; }
};

}  // namespace jsparse
