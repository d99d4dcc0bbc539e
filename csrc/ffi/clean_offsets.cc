#include <algorithm>
#include <limits>

#include "core/tables.h"
#include "ffi/handler.h"

namespace jsparse {
namespace {

void handle_clean_offsets(Device device, Indices given, ffi::Result<Indices> clean, int64_t limit) {
  require(
      given.dimensions().size() >= 1 && std::ranges::equal(given.dimensions(), clean->dimensions()),
      "the result does not match the offsets");
  if (given.element_count() == 0) return;
  const int64_t length = given.dimensions().back(), count = given.element_count();
  limit = std::clamp<int64_t>(limit, 0, std::numeric_limits<int32_t>::max());
  clean_offsets(device, {given.typed_data(), clean->typed_data(), count / length, length,
                         static_cast<int32_t>(limit)});
}

}  // namespace

JSPARSE_EXPORT XLA_FFI_Error* jsparse_clean_offsets(XLA_FFI_CallFrame* frame) {
  static const ffi::Ffi* handler = make_handler(
      "clean_offsets", bind_device().Arg<Indices>().Ret<Indices>().Attr<int64_t>("limit"),
      handle_clean_offsets);
  return handler->Call(frame);
}

}  // namespace jsparse
