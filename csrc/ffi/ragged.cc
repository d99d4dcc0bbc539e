// The batch axes of the operands broadcast. ragged_outer sums over those that its result lacks.
#include "core/ragged.h"

#include "ffi/products.h"

namespace jsparse {
namespace {

struct RaggedOperands {
  RaggedShape shape;
  Batch batch;
};

RaggedOperands decode_ragged(Indices offsets, ffi::AnyBuffer x, ffi::AnyBuffer weights,
                             ffi::AnyBuffer y, ffi::DataType result, bool transposed,
                             bool allow_tf32) {
  const Dimensions of_offsets = offsets.dimensions(), of_weights = weights.dimensions();
  const Dimensions of_x = x.dimensions(), of_y = y.dimensions();
  require(
      of_offsets.size() >= 1 && of_weights.size() >= 3 && std::min(of_x.size(), of_y.size()) >= 2,
      "an operand has too few axes");
  const int64_t groups = of_offsets.back() - 1, rows = of_x.last(2)[0];
  const int64_t x_width = of_x.back(), y_width = of_y.back();
  const int64_t expected[] = {groups, transposed ? y_width : x_width,
                              transposed ? x_width : y_width};
  require(of_y.last(2)[0] == rows && std::ranges::equal(of_weights.last(3), expected),
          "the operands' sizes do not match");
  require(std::min({rows, x_width, y_width}) > 0, "an operand is empty");
  require(std::max({rows, groups}) <= std::numeric_limits<int32_t>::max(),
          "too large for 32-bit indices");
  const bool is_half = x.element_type() == ffi::BF16 || x.element_type() == ffi::F16;
  require(result == x.element_type() || (is_half && result == ffi::F32),
          "the result's dtype does not go with the operands'");
  return {{{offsets.typed_data(), groups, rows},
           x_width,
           y_width,
           result != x.element_type(),
           allow_tf32},
          decode_batch({of_offsets, of_offsets, of_weights, of_y, of_x, {}, {}, false})};
}

void handle_ragged_dot(Device device, Indices offsets, ffi::AnyBuffer x, ffi::AnyBuffer weights,
                       Output y, bool transposed, bool allow_tf32) {
  if (y->element_count() == 0) return;
  const RaggedOperands operands =
      decode_ragged(offsets, x, weights, *y, y->element_type(), transposed, allow_tf32);
  require(weights.element_type() == x.element_type(), "the operands differ in dtype");
  require(operands.batch.count() * operands.shape.groups.rows * operands.shape.y_width ==
              static_cast<int64_t>(y->element_count()),
          "the result lacks a batch axis");
  dispatch_float(x.element_type(), [&]<class T>() {
    ragged_dot(device, RaggedDot<T>{operands.shape, data<const T>(x), data<const T>(weights),
                                    transposed, y->untyped_data(), operands.batch});
  });
}

void handle_ragged_outer(Device device, Indices offsets, ffi::AnyBuffer x, ffi::AnyBuffer y,
                         Output weights, bool allow_tf32) {
  if (weights->element_count() == 0) return;
  const RaggedOperands operands =
      decode_ragged(offsets, x, *weights, y, weights->element_type(), false, allow_tf32);
  require(y.element_type() == x.element_type(), "the operands differ in dtype");
  Batch kept, summed;
  for (int i = 0; i < operands.batch.rank; ++i) {
    Batch& own = operands.batch.axes[i].stride.values == 0 ? summed : kept;
    own.axes[own.rank++] = operands.batch.axes[i];
  }
  require(summed.count() > 0, "an operand is empty");
  dispatch_float(x.element_type(), [&]<class T>() {
    ragged_outer(device, RaggedOuter<T>{operands.shape, data<const T>(x), data<const T>(y),
                                        weights->untyped_data(), kept, summed});
  });
}

auto bind_ragged_operands() {
  return bind_device()
      .Arg<Indices>()
      .Arg<ffi::AnyBuffer>()
      .Arg<ffi::AnyBuffer>()
      .Ret<ffi::AnyBuffer>();
}

}  // namespace

JSPARSE_EXPORT XLA_FFI_Error* jsparse_ragged_dot(XLA_FFI_CallFrame* frame) {
  static const ffi::Ffi* handler = make_handler(
      "ragged_dot", bind_ragged_operands().Attr<bool>("transposed").Attr<bool>("allow_tf32"),
      handle_ragged_dot);
  return handler->Call(frame);
}

JSPARSE_EXPORT XLA_FFI_Error* jsparse_ragged_outer(XLA_FFI_CallFrame* frame) {
  static const ffi::Ffi* handler = make_handler(
      "ragged_outer", bind_ragged_operands().Attr<bool>("allow_tf32"), handle_ragged_outer);
  return handler->Call(frame);
}

}  // namespace jsparse
