// What a thread block of either ragged op computes: a tile of the result, of up to 128 rows in one
// group, as a sum of dense products.
#pragma once

#include "core/ragged.h"
#include "cuda/common/staging.h"
#include "cuda/common/tile_layout.h"

namespace jsparse::cuda::ragged {

// In ragged_dot the left operand is x and the right is the weights. In ragged_outer they are x and
// y, and the depth runs down their rows.
template <class T>
struct Arguments {
  Groups groups;
  Batch batch, summed;
  Matrix<const T> left, right;
  bool is_outer, right_is_transposed;
  int64_t x_width, y_width;
  void* result;
  bool result_is_wide;
  int64_t terms, row_tiles, column_tiles;
  int stages;
};

// One product of a tile's sum, from its first row and column on.
template <class T>
struct Term {
  const T *left, *right;
  int64_t depth;
};

template <class T>
class ResultTile {
 public:
  int rows, columns;  // none if the thread block has no work

  JSPARSE_DEVICE ResultTile(const Arguments<T>& p, int width) : p_(p) {
    BlockIndex block;
    column_ = block.next(p.column_tiles) * width;
    const int64_t tile = block.next(p.row_tiles);
    item_ = p.batch.item(block.last());
    int64_t end = p.x_width;
    if (p.is_outer) {
      const unsigned per_group = ceil_div(p.x_width, kTileLength), number = tile;
      group_ = number / per_group, row_ = int64_t{number % per_group} * kTileLength;
    } else {
      group_ = group_at(tile);
      const Range own = p.groups.rows_of(item_, group_);
      row_ = own.begin + (tile - first_tile(group_)) * kTileLength, end = own.end;
    }
    rows = count_before(end, row_, kTileLength), columns = count_before(p.y_width, column_, width);
  }

  JSPARSE_DEVICE Term<T> term(int64_t number) const {
    if (p_.is_outer) {
      const Item item = p_.summed.item(number, item_);
      const Range own = p_.groups.rows_of(item, group_);
      return {p_.left.at(item.by_col, own.begin, row_),
              p_.right.at(item.by_row, own.begin, column_), own.size()};
    }
    if (!p_.groups.has(group_)) return {};
    const int64_t matrix = item_.values * p_.groups.count + group_;
    return {
        p_.left.at(item_.by_col, row_, 0),
        p_.right_is_transposed ? p_.right.at(matrix, column_, 0) : p_.right.at(matrix, 0, column_),
        p_.x_width};
  }

  // The tile's first element in the result.
  JSPARSE_DEVICE int64_t corner() const {
    const int64_t above = p_.is_outer ? (item_.values * p_.groups.count + group_) * p_.x_width
                                      : item_.by_row * p_.groups.rows;
    return (above + row_) * p_.y_width + column_;
  }

 private:
  // The groups' tiles are numbered without a pass over all groups, by leaving one tile of slack for
  // each. The rows before and after all groups count as two more, which get zeros.
  JSPARSE_DEVICE int64_t first_tile(int64_t group) const {
    return p_.groups.start(item_, group) / kTileLength + group + 1;
  }

  JSPARSE_DEVICE int64_t group_at(int64_t tile) const {
    int64_t low = -1, high = p_.groups.count;
    while (low < high) {
      const int64_t middle = low + (high - low + 1) / 2;
      first_tile(middle) <= tile ? low = middle : high = middle - 1;
    }
    return low;
  }

  const Arguments<T>& p_;
  Item item_;
  int64_t group_, row_, column_;
};

}  // namespace jsparse::cuda::ragged
