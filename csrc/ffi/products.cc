#include "ffi/products.h"

#include <algorithm>
#include <array>
#include <limits>
#include <utility>

namespace jsparse {
namespace {

int64_t from_end(Dimensions dimensions, size_t position) {
  return position < dimensions.size() ? dimensions[dimensions.size() - 1 - position] : 1;
}

std::pair<int64_t, int64_t> features_and_width(Dimensions dimensions, Layout layout) {
  const int64_t outer = from_end(dimensions, 1), inner = from_end(dimensions, 0);
  return layout == Layout::kFeaturesFirst ? std::pair(outer, inner) : std::pair(inner, outer);
}

// Whether `outer` carries on where `inner` ends, for every operand.
bool continues(const Batch::Axis& inner, const Item& outer) {
  return outer.pattern == inner.stride.pattern * inner.size &&
         outer.values == inner.stride.values * inner.size &&
         outer.by_row == inner.stride.by_row * inner.size &&
         outer.by_col == inner.stride.by_col * inner.size;
}

// A stack of [width, features] matrices is one wider matrix, and so is a stack of vectors.
void fold_batch_into_width(Product& product) {
  if (product.batch.rank == 0) return;
  const Batch::Axis& inner = product.batch.axes[product.batch.rank - 1];
  const bool only_dense_moves = inner.stride.pattern == 0 && inner.stride.values == 0 &&
                                inner.stride.by_row != 0 && inner.stride.by_col != 0;
  const bool stacks = product.width == 1 || (product.by_row_layout == Layout::kFeaturesLast &&
                                             product.by_col_layout == Layout::kFeaturesLast);
  if (!only_dense_moves || !stacks || inner.size == 0) return;
  product.width *= inner.size;
  product.by_row_layout = product.by_col_layout = Layout::kFeaturesLast;
  --product.batch.rank;
  for (int i = 0; i < product.batch.rank; ++i) {
    product.batch.axes[i].stride.by_row /= inner.size;
    product.batch.axes[i].stride.by_col /= inner.size;
  }
}

}  // namespace

Batch decode_batch(const ProductDimensions& d) {
  const size_t rank = std::max({d.indptr.size() - 1, d.indices.size() - 1, d.values.size() - 3,
                                d.by_row.size() - 2, d.by_col.size() - 2});
  Batch batch;  // innermost first, until the end
  std::array<int64_t, 4> span = {1, 1, 1, 1};
  for (size_t axis = 0; axis < rank; ++axis) {
    const std::array<int64_t, 4> sizes = {
        from_end(d.indptr, axis + 1), from_end(d.values, axis + 3), from_end(d.by_row, axis + 2),
        from_end(d.by_col, axis + 2)};
    require(from_end(d.indices, axis + 1) == sizes[0], "indptr and indices differ in batch shape");
    int64_t size = 1;
    std::array<int64_t, 4> strides = {};
    for (size_t operand = 0; operand < sizes.size(); ++operand) {
      if (sizes[operand] == 1) continue;
      require(size == 1 || size == sizes[operand], "the batch axes do not broadcast");
      size = sizes[operand];
      // A stride of 0 must mean "shared", even beyond an empty axis.
      strides[operand] = span[operand];
      span[operand] *= std::max<int64_t>(size, 1);
    }
    if (size == 1) continue;
    const Item stride = {strides[0], strides[1], strides[2], strides[3]};
    if (batch.rank > 0 && continues(batch.axes[batch.rank - 1], stride)) {
      batch.axes[batch.rank - 1].size *= size;
    } else {
      require(batch.rank < Batch::kMaxRank, "more than 8 batch axes that cannot be merged");
      batch.axes[batch.rank++] = {size, stride};
    }
  }
  std::reverse(batch.axes, batch.axes + batch.rank);
  return batch;
}

Product decode_product(const int32_t* indptr, const int32_t* indices, ProductDimensions d) {
  require(d.indptr.size() >= 1 && d.indices.size() >= 1 && d.values.size() >= 3 &&
              d.by_row.size() >= 2 && d.by_col.size() >= 2,
          "an operand has too few axes");
  int64_t block_rows = from_end(d.values, 1), block_cols = from_end(d.values, 0);
  if (d.blocks_transposed) std::swap(block_rows, block_cols);
  const int64_t rows = from_end(d.indptr, 0) - 1, capacity = from_end(d.indices, 0);
  const auto [row_features, width] = features_and_width(d.by_row, d.by_row_layout);
  const auto [col_features, col_width] = features_and_width(d.by_col, d.by_col_layout);

  require(block_rows > 0 && block_cols > 0, "blocks must not be empty");
  require(capacity > 0 && from_end(d.values, 2) == capacity, "values must fill the capacity");
  require(rows >= 0 && row_features == rows * block_rows && col_features % block_cols == 0,
          "the dense operands do not match the pattern");
  require(width == col_width, "the dense operands differ in width");
  const int64_t cols = col_features / block_cols;
  require(std::max({rows, cols, capacity}) <= std::numeric_limits<int32_t>::max(),
          "the pattern is too large for 32-bit indices");

  Product product = {{indptr, indices, rows, cols, capacity, block_rows, block_cols},
                     width,
                     d.by_row_layout,
                     d.by_col_layout,
                     decode_batch(d)};
  fold_batch_into_width(product);
  // A vector has both layouts; the kernels expect this one.
  if (product.width == 1) product.by_row_layout = product.by_col_layout = Layout::kFeaturesFirst;
  return product;
}

Product decode_spmm(Indices indptr, Indices indices, Indices slots, ffi::AnyBuffer values,
                    ffi::AnyBuffer x, ffi::AnyBuffer y, bool transpose, bool x_features_last,
                    bool y_features_last) {
  require(std::ranges::equal(slots.dimensions(), indices.dimensions()),
          "slots and indices differ in shape");
  const Product product = decode_product(
      indptr.typed_data(), indices.typed_data(),
      {indptr.dimensions(), indices.dimensions(), values.dimensions(), y.dimensions(),
       x.dimensions(), layout(y_features_last), layout(x_features_last), transpose});
  product.require_result_per_item();
  return product;
}

}  // namespace jsparse
