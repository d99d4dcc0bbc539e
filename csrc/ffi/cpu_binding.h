// Gives the CPU kernels XLA's thread pool.
#pragma once

#include <functional>
#include <initializer_list>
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
inline constexpr std::initializer_list<xla::ffi::Traits> kHandlerTraits = {};
}
