#include "cpu/group.h"

#include <algorithm>
#include <limits>

#include "ffi/handler.h"

namespace jsparse {
namespace {

void handle_group(Device device, Indices keys, ffi::Result<Indices> offsets,
                  ffi::Result<Indices> order) {
  if (offsets->element_count() == 0) return;
  const auto shape = keys.dimensions(), offsets_shape = offsets->dimensions();
  require(shape.size() >= 1 && std::ranges::equal(order->dimensions(), shape) &&
              offsets_shape.size() == shape.size() &&
              std::equal(shape.begin(), shape.end() - 1, offsets_shape.begin()),
          "the results do not match the keys");
  const int64_t size = shape.back(), groups = offsets_shape.back() - 1;
  require(std::max(size, groups) <= std::numeric_limits<int32_t>::max(),
          "too large for 32-bit indices");
  const int64_t lists = static_cast<int64_t>(offsets->element_count()) / (groups + 1);
  group(device,
        {keys.typed_data(), offsets->typed_data(), order->typed_data(), lists, size, groups});
}

}  // namespace

JSPARSE_EXPORT XLA_FFI_Error* jsparse_group(XLA_FFI_CallFrame* frame) {
  static const ffi::Ffi* handler = make_handler(
      "group", bind_device().Arg<Indices>().Ret<Indices>().Ret<Indices>(), handle_group);
  return handler->Call(frame);
}

}  // namespace jsparse
