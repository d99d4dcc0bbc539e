#include "core/products.h"
#include "ffi/products.h"

namespace jsparse {

void handle_spmm(Device device, Indices indptr, Indices indices, Indices slots,
                 ffi::AnyBuffer values, ffi::AnyBuffer x, Hint first_hint, Hint second_hint,
                 Output y, bool transpose, bool x_features_last, bool y_features_last,
                 bool allow_tf32) {
  if (y->element_count() == 0) return;
  require(values.element_type() == x.element_type() && y->element_type() == x.element_type(),
          "the operands differ in dtype");
  const Product product = decode_spmm(indptr, indices, slots, values, x, *y, transpose,
                                      x_features_last, y_features_last);
  StencilRuns stencil_runs;
  const int32_t *stored_indptr = nullptr, *stored_indices = nullptr;
  if (first_hint && second_hint && transpose) {
    const size_t patterns = indices.element_count() / product.pattern.capacity;
    require(first_hint->element_count() == patterns * (product.pattern.cols + 1) &&
                second_hint->element_count() == indices.element_count(),
            "the two orders of the pattern differ in shape");
    stored_indptr = first_hint->typed_data(), stored_indices = second_hint->typed_data();
  } else if (first_hint && second_hint) {
    stencil_runs = {static_cast<const StencilRuns::Run*>(first_hint->untyped_data()),
                    second_hint->typed_data(),
                    static_cast<int64_t>(first_hint->size_bytes() / sizeof(StencilRuns::Run)),
                    static_cast<int64_t>(second_hint->element_count())};
  }
  dispatch_float(x.element_type(), [&]<class T>() {
    spmm(device,
         Spmm<T>{product.pattern, transpose ? slots.typed_data() : nullptr, data<const T>(values),
                 product.by_col(data<const T>(x)), product.by_row(data<T>(*y)), product.batch,
                 allow_tf32, stencil_runs, stored_indptr, stored_indices});
  });
}

JSPARSE_EXPORT XLA_FFI_Error* jsparse_spmm(XLA_FFI_CallFrame* frame) {
  static const ffi::Ffi* handler =
      make_handler("spmm", bind_spmm_operands(bind_device()), handle_spmm);
  return handler->Call(frame);
}

// A target of its own, because the first release would take the stored order for stencil runs.
JSPARSE_EXPORT XLA_FFI_Error* jsparse_transposed_spmm(XLA_FFI_CallFrame* frame) {
  return jsparse_spmm(frame);
}

}  // namespace jsparse
