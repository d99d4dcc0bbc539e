// Too small a job for a kernel of its own. XLA's running maximum on the CPU is several parallel
// stages, which cost a small lookup as much as the lookup itself.
#include <algorithm>

#include "ffi/handler.h"

namespace jsparse {
namespace {

void handle_clean_offsets(Device, Indices given, ffi::Result<Indices> clean, int64_t limit) {
  require(
      given.dimensions().size() >= 1 && std::ranges::equal(given.dimensions(), clean->dimensions()),
      "the result does not match the offsets");
  const size_t length = given.dimensions().back(), count = given.element_count();
  const int32_t* from = given.typed_data();
  int32_t* to = clean->typed_data();
  for (size_t first = 0; first < count; first += length) {
    int64_t highest = 0;
    for (size_t i = first; i < first + length; ++i) {
      highest = std::max(highest, std::min<int64_t>(from[i], limit));
      to[i] = static_cast<int32_t>(highest);
    }
  }
}

}  // namespace

JSPARSE_EXPORT XLA_FFI_Error* jsparse_clean_offsets(XLA_FFI_CallFrame* frame) {
  static const ffi::Ffi* handler = make_handler(
      "clean_offsets", bind_device().Arg<Indices>().Ret<Indices>().Attr<int64_t>("limit"),
      handle_clean_offsets);
  return handler->Call(frame);
}

}  // namespace jsparse
