// Gives the CPU kernels XLA's thread pool.
#pragma once

#include <functional>
#include <optional>

#include "cpu/device.h"
#include "xla/ffi/api/ffi.h"

template <>
struct xla::ffi::CtxDecoding<jsparse::Device> {
  using Type = jsparse::Device;

  static std::optional<Type> Decode(const XLA_FFI_Api* api, XLA_FFI_ExecutionContext* context,
                                    DiagnosticEngine& diagnostic) {
    ThreadPool pool = *CtxDecoding<ThreadPool>::Decode(api, context, diagnostic);
    return Type(pool.num_threads(),
                [pool](std::function<void()> task) mutable { pool.Schedule(std::move(task)); });
  }
};

namespace jsparse {

inline auto bind_device() { return xla::ffi::Ffi::Bind().Ctx<Device>(); }

template <class... Args, class Binding, class Body>
xla::ffi::Ffi* to_handler(Binding& binding, Body body) {
  return binding.To(body).release();
}

}  // namespace jsparse
