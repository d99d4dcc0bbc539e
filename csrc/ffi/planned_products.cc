// The CPU products on a static pattern. An attribute gives the pattern's digest, under which its
// plans (cpu/plans/plans.h) are shared. XLA keeps them as the call's state, so they live until the
// last program that uses them is freed.
#include <memory>
#include <mutex>
#include <string>
#include <string_view>

#include "cpu/plans/plans.h"
#include "ffi/products.h"

namespace jsparse {
namespace {

struct PlansState {
  static inline ffi::TypeId id = {};
  std::shared_ptr<Plans> plans;
};

void handle_planned_spmm(Device device, PlansState* state, std::string_view, Indices indptr,
                         Indices indices, Indices slots, ffi::AnyBuffer values, ffi::AnyBuffer x,
                         Hint first_hint, Hint second_hint, Output y, bool transpose,
                         bool x_features_last, bool y_features_last, bool allow_tf32) {
  device.static_plans = state->plans.get();
  handle_spmm(device, indptr, indices, slots, values, x, first_hint, second_hint, y, transpose,
              x_features_last, y_features_last, allow_tf32);
}

void handle_planned_sddmm(Device device, PlansState* state, std::string_view, Indices indptr,
                          Indices indices, ffi::AnyBuffer a, ffi::AnyBuffer b, Output values,
                          bool a_features_last, bool b_features_last, bool allow_tf32) {
  device.static_plans = state->plans.get();
  handle_sddmm(device, indptr, indices, a, b, values, a_features_last, b_features_last, allow_tf32);
}

// XLA must know the state's type before it registers a handler, which it does by calling it.
// `jax.ffi.register_ffi_type` would be too late: a starting JAX registers the handlers first.
XLA_FFI_Error* call_with_state(const ffi::Ffi* handler, XLA_FFI_CallFrame* frame) {
  static std::once_flag once;
  XLA_FFI_Error* error = nullptr;
  std::call_once(once, [&] {
    static constexpr XLA_FFI_TypeInfo kInfo = ffi::MakeTypeInfo<PlansState>();
    // A process may load several of our libraries.
    static const auto name = "jsparse_plans_" + std::to_string(reinterpret_cast<uintptr_t>(&once));
    error = ffi::Ffi::RegisterTypeId(frame->api, name, &PlansState::id, &kInfo);
  });
  return error ? error : handler->Call(frame);
}

auto bind_plans() {
  return bind_device().Ctx<ffi::State<PlansState>>().Attr<std::string_view>("pattern_digest");
}

}  // namespace

// XLA calls this once for each planned product in a program, when it loads the program.
JSPARSE_EXPORT XLA_FFI_Error* jsparse_instantiate_plans(XLA_FFI_CallFrame* frame) {
  const auto instantiate =
      [](ffi::Dictionary attributes) -> ffi::ErrorOr<std::unique_ptr<PlansState>> {
    const auto digest = attributes.get<std::string_view>("pattern_digest");
    if (digest.has_error()) return ffi::Unexpected(digest.error());
    return std::make_unique<PlansState>(PlansState{Plans::of_static_pattern(*digest)});
  };
  static const ffi::Ffi* handler = ffi::Ffi::BindInstantiate().Attrs().To(instantiate).release();
  return call_with_state(handler, frame);
}

JSPARSE_EXPORT XLA_FFI_Error* jsparse_planned_spmm(XLA_FFI_CallFrame* frame) {
  static const ffi::Ffi* handler =
      make_handler("spmm", bind_spmm_operands(bind_plans()), handle_planned_spmm);
  return call_with_state(handler, frame);
}

JSPARSE_EXPORT XLA_FFI_Error* jsparse_planned_sddmm(XLA_FFI_CallFrame* frame) {
  static const ffi::Ffi* handler =
      make_handler("sddmm", bind_sddmm_operands(bind_plans()), handle_planned_sddmm);
  return call_with_state(handler, frame);
}

}  // namespace jsparse
