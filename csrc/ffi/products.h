// Decodes and checks the operands of a product. Python has checked them already, but a serialised
// program has not been through it, and the kernels trust these sizes.
#pragma once

#include <cstdint>
#include <optional>

#include "core/operands.h"
#include "ffi/handler.h"

namespace jsparse {

using Dimensions = ffi::Span<const int64_t>;

// The dimensions of a product's operands: batch axes, aligned on the right, then their own.
struct ProductDimensions {
  Dimensions indptr, indices;  // [rows + 1], [capacity]
  Dimensions values;           // [capacity, block rows, block columns], as stored
  Dimensions by_row, by_col;   // two each, in the order of their layouts
  Layout by_row_layout, by_col_layout;
  bool blocks_transposed;
};

struct Product {
  Pattern pattern;
  int64_t width;
  Layout by_row_layout, by_col_layout;
  // Inner axes that only add columns to both dense operands have become part of `width`.
  Batch batch;

  // Checks that no two batch items share a result, for an op whose result is `by_row`.
  void require_result_per_item() const {
    for (int i = 0; i < batch.rank; ++i) {
      require(batch.axes[i].stride.by_row != 0, "the result lacks a batch axis");
    }
  }

  template <class T>
  Dense<T> by_row(T* data) const {
    return {data, pattern.rows * pattern.block_rows, width, by_row_layout};
  }
  template <class T>
  Dense<T> by_col(T* data) const {
    return {data, pattern.cols * pattern.block_cols, width, by_col_layout};
  }
};

// Broadcasts the batch axes. Those of size 1 are dropped, and neighbours that move together merged.
Batch decode_batch(const ProductDimensions& dimensions);

Product decode_product(const int32_t* indptr, const int32_t* indices, ProductDimensions dimensions);

inline Layout layout(bool features_last) {
  return features_last ? Layout::kFeaturesLast : Layout::kFeaturesFirst;
}

// Checks the shapes of a real or a complex spmm, whose operands are those of handle_spmm.
Product decode_spmm(Indices indptr, Indices indices, Indices slots, ffi::AnyBuffer values,
                    ffi::AnyBuffer x, ffi::AnyBuffer y, bool transpose, bool x_features_last,
                    bool y_features_last);

using Hint = std::optional<Indices>;

// If `transpose` is set, indptr and indices are the transposed pattern's, and the hints are those
// of the pattern as it is stored. Otherwise `slots` is not read, and the hints are the runs and
// offsets of StencilRuns.
void handle_spmm(Device device, Indices indptr, Indices indices, Indices slots,
                 ffi::AnyBuffer values, ffi::AnyBuffer x, Hint first_hint, Hint second_hint,
                 Output y, bool transpose, bool x_features_last, bool y_features_last,
                 bool allow_tf32);

// Adds the arguments of handle_spmm after the device.
template <class Binding>
auto bind_spmm_operands(Binding binding) {
  return std::move(binding)
      .template Arg<Indices>()
      .template Arg<Indices>()
      .template Arg<Indices>()
      .template Arg<ffi::AnyBuffer>()
      .template Arg<ffi::AnyBuffer>()
      .template OptionalArg<Indices>()
      .template OptionalArg<Indices>()
      .template Ret<ffi::AnyBuffer>()
      .template Attr<bool>("transpose")
      .template Attr<bool>("x_features_last")
      .template Attr<bool>("y_features_last")
      .template Attr<bool>("allow_tf32");
}

// Batch axes that the result lacks are summed.
void handle_sddmm(Device device, Indices indptr, Indices indices, ffi::AnyBuffer a,
                  ffi::AnyBuffer b, Output values, bool a_features_last, bool b_features_last,
                  bool allow_tf32);

// Adds the arguments of handle_sddmm after the device.
template <class Binding>
auto bind_sddmm_operands(Binding binding) {
  return std::move(binding)
      .template Arg<Indices>()
      .template Arg<Indices>()
      .template Arg<ffi::AnyBuffer>()
      .template Arg<ffi::AnyBuffer>()
      .template Ret<ffi::AnyBuffer>()
      .template Attr<bool>("a_features_last")
      .template Attr<bool>("b_features_last")
      .template Attr<bool>("allow_tf32");
}

}  // namespace jsparse
