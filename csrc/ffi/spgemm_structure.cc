#include "cpu/spgemm/structure.h"
#include "ffi/stacks.h"

namespace jsparse {
namespace {

void handle_spgemm_structure(Device device, Indices left_indptr, Indices left_indices,
                             Indices right_indptr, Indices right_indices,
                             ffi::Result<Indices> indptr, ffi::Result<Indices> indices,
                             ffi::Result<Indices> needed, int64_t cols) {
  const Stack stack(needed->dimensions(), 0);
  const auto size_of = [&](const Indices& array) {
    const int64_t size = stack.indexed_size(array.dimensions(), 0);
    require(size > 0 && stack.has(array.dimensions(), {size}), "the operands' shapes do not agree");
    return size;
  };
  const int64_t rows = size_of(left_indptr) - 1, depth = size_of(right_indptr) - 1;
  const int64_t capacity = size_of(*indices);
  require(size_of(*indptr) == rows + 1, "the result has other rows than the left matrix");
  require(cols >= 0 && cols < std::numeric_limits<int32_t>::max(), "too large for 32-bit indices");
  const Pattern left = {left_indptr.typed_data(),
                        left_indices.typed_data(),
                        rows,
                        depth,
                        size_of(left_indices),
                        1,
                        1};
  const Pattern right = {right_indptr.typed_data(),
                         right_indices.typed_data(),
                         depth,
                         cols,
                         size_of(right_indices),
                         1,
                         1};
  for (int64_t item = 0; item < stack.count(); ++item) {
    needed->typed_data()[item] =
        spgemm_structure(device, left.item(item), right.item(item),
                         std::span(indptr->typed_data() + item * (rows + 1), rows + 1),
                         std::span(indices->typed_data() + item * capacity, capacity));
  }
}

}  // namespace

JSPARSE_EXPORT XLA_FFI_Error* jsparse_spgemm_structure(XLA_FFI_CallFrame* frame) {
  static const ffi::Ffi* handler = make_handler("spgemm_structure",
                                                bind_device()
                                                    .Arg<Indices>()
                                                    .Arg<Indices>()
                                                    .Arg<Indices>()
                                                    .Arg<Indices>()
                                                    .Ret<Indices>()
                                                    .Ret<Indices>()
                                                    .Ret<Indices>()
                                                    .Attr<int64_t>("cols"),
                                                handle_spgemm_structure);
  return handler->Call(frame);
}

}  // namespace jsparse
