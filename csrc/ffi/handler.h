// What all XLA handlers share: the binding, errors, and dispatch on the element type.
#pragma once

#include <exception>
#include <new>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>

#include "core/export.h"
#include "core/types.h"
#include "xla/ffi/api/ffi.h"

// The back end's bind_device() and to_handler().
#include JSPARSE_DEVICE_BINDING

namespace jsparse {

namespace ffi = xla::ffi;
using Indices = ffi::Buffer<ffi::S32>;
using Output = ffi::Result<ffi::AnyBuffer>;

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// Makes a handler of a function that throws. An exception that reached XLA would end the process.
// The first `in_place` results overwrite as many operands.
template <class Binding, class... Args>
ffi::Ffi* make_handler(const char* op, Binding&& binding, void (*body)(Device, Args...),
                       int in_place = 0) {
  const auto guard = [op](auto call) {
    const auto message = [op](const char* what) {
      return std::string("jsparse.") + op + ": " + what;
    };
    try {
      call();
      return ffi::Error::Success();
    } catch (const std::invalid_argument& error) {
      return ffi::Error::InvalidArgument(message(error.what()));
    } catch (const std::bad_alloc&) {
      return ffi::Error(ffi::ErrorCode::kResourceExhausted, message("out of memory"));
    } catch (const std::exception& error) {
      return ffi::Error::Internal(message(error.what()));
    }
  };
  return to_handler(binding, guard, body, in_place);
}

// Calls body.template operator()<T>() for the element type T.
template <class Body>
void dispatch_float(ffi::DataType dtype, Body body) {
  switch (dtype) {
    case ffi::F32:
      return body.template operator()<float>();
    case ffi::F64:
      return body.template operator()<double>();
    case ffi::BF16:
      return body.template operator()<BFloat16>();
    case ffi::F16:
      return body.template operator()<Float16>();
    default:
      throw std::invalid_argument("expected float32, float64, bfloat16 or float16");
  }
}

template <class T>
T* data(const ffi::AnyBuffer& buffer) {
  return static_cast<T*>(buffer.untyped_data());
}

}  // namespace jsparse
