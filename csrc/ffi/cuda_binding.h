// Gives the CUDA kernels XLA's stream, and a first result to use as scratch memory.
#pragma once

#include <optional>

#include "cuda/device.h"
#include "ffi/detached.h"
#include "xla/ffi/api/ffi.h"

template <>
struct xla::ffi::CtxDecoding<jsparse::Device> {
  using Type = jsparse::Device;

  static std::optional<Type> Decode(const XLA_FFI_Api* api, XLA_FFI_ExecutionContext* context,
                                    DiagnosticEngine& diagnostic) {
    if (const Type* device = jsparse::detached_device(api, context)) return *device;
    const auto stream = CtxDecoding<PlatformStream<void*>>::Decode(api, context, diagnostic);
    return stream ? std::optional(Type(*stream)) : std::nullopt;
  }
};

namespace jsparse {

using ScratchBuffer = xla::ffi::Buffer<xla::ffi::U8>;

inline auto bind_device() { return xla::ffi::Ffi::Bind().Ctx<Device>().Ret<ScratchBuffer>(); }

template <class... Args, class Binding, class Body>
xla::ffi::Ffi* to_handler(Binding& binding, Body body) {
  auto with_scratch = [body](Device device, xla::ffi::Result<ScratchBuffer> scratch, Args... args) {
    device.set_scratch(scratch->untyped_data(), scratch->size_bytes());
    return body(device, args...);
  };
  // Ops only enqueue work, and it depends on nothing but shapes, so a CUDA graph can hold it.
  return binding.To(with_scratch, {xla::ffi::Traits::kCmdBufferCompatible}).release();
}

}  // namespace jsparse
