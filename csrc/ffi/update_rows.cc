#include "core/tables.h"
#include "ffi/stacks.h"

namespace jsparse {
namespace {

using Array = ffi::AnyBuffer;

// The result is the operand's own buffer. An empty one stands for state that is not kept.
template <class A>
Variable<A> as_variable(const Array& operand, const Array& result, ffi::DataType wide,
                        uint32_t stream) {
  if (result.element_count() == 0) return {nullptr, Storage::kWide, stream};
  require(operand.untyped_data() == result.untyped_data(), "a result does not alias its operand");
  const ffi::DataType dtype = result.element_type();
  require(dtype == wide || (wide == ffi::F32 && (dtype == ffi::BF16 || dtype == ffi::F16)),
          "a variable's dtype does not go with the gradient's");
  const Storage half = dtype == ffi::BF16 ? Storage::kBFloat16 : Storage::kFloat16;
  return {data<char>(result), dtype == wide ? Storage::kWide : half, stream};
}

void handle_update_rows(Device device, Array old_param, Array old_first, Array old_second,
                        Array old_row_count, Indices old_last_seen, Indices row_ids, Indices starts,
                        Indices sources, Array weights, Array values, Array coefficients,
                        Indices step, ffi::Buffer<ffi::U32> seed, Output param, Output first,
                        Output second, Output row_count, ffi::Result<Indices> last_seen) {
  if (param->element_count() == 0) return;
  const Stack stack(param->dimensions(), 2);
  const int64_t rows = stack.indexed_size(param->dimensions(), 0);
  const int64_t dim = stack.size(param->dimensions(), 1);
  const Pattern pattern = {starts.typed_data(),
                           sources.typed_data(),
                           stack.indexed_size(row_ids.dimensions(), 0),
                           stack.indexed_size(values.dimensions(), 0),
                           stack.indexed_size(sources.dimensions(), 0),
                           1,
                           1};
  const auto absent_or = [&](const auto& array, std::initializer_list<int64_t> core) {
    return array.element_count() == 0 || stack.has(array.dimensions(), core);
  };
  const bool row_wise = stack.has(second->dimensions(), {rows});
  require(absent_or(*first, {rows, dim}) && (row_wise || absent_or(*second, {rows, dim})) &&
              absent_or(*row_count, {rows}) && absent_or(*last_seen, {rows}) &&
              row_count->element_count() == last_seen->element_count(),
          "the state does not match the table");
  require(pattern.capacity > 0 && stack.has(row_ids.dimensions(), {pattern.rows}) &&
              stack.has(starts.dimensions(), {pattern.rows + 1}) &&
              stack.has(sources.dimensions(), {pattern.capacity}) &&
              stack.has(weights.dimensions(), {pattern.capacity}) &&
              stack.has(values.dimensions(), {pattern.cols, dim}),
          "the gradient does not match the table");
  require(stack.has(coefficients.dimensions(), {sizeof(Coefficients<float>) / sizeof(float)}) &&
              stack.has(step.dimensions(), {}) && absent_or(seed, {2}),
          "the coefficients, step or seed have the wrong shape");
  const ffi::DataType wide = values.element_type();
  require((wide == ffi::F32 || wide == ffi::F64) && weights.element_type() == wide &&
              coefficients.element_type() == wide && row_count->element_type() == wide,
          "the gradient, coefficients and counts must all be float32, or all float64");
  require(last_seen->element_count() == 0 || old_last_seen.typed_data() == last_seen->typed_data(),
          "a result does not alias its operand");

  const auto run = [&]<class A>(const A* gradient) {
    const Variable<A> moment = as_variable<A>(old_second, *second, wide, 2), absent = {};
    A* counts = reinterpret_cast<A*>(as_variable<A>(old_row_count, *row_count, wide, 3).data);
    update_rows(device, UpdateRows<A>{
                            as_variable<A>(old_param, *param, wide, 0),
                            as_variable<A>(old_first, *first, wide, 1), row_wise ? absent : moment,
                            row_wise ? moment : absent, counts, last_seen->typed_data(), rows, dim,
                            row_ids.typed_data(), pattern, data<const A>(weights), gradient,
                            data<const Coefficients<A>>(coefficients), step.typed_data(),
                            seed.element_count() ? seed.typed_data() : nullptr, stack.count()});
  };
  wide == ffi::F32 ? run(data<const float>(values)) : run(data<const double>(values));
}

}  // namespace

JSPARSE_EXPORT XLA_FFI_Error* jsparse_update_rows(XLA_FFI_CallFrame* frame) {
  static const ffi::Ffi* handler = make_handler("update_rows",
                                                bind_device()
                                                    .Arg<Array>()
                                                    .Arg<Array>()
                                                    .Arg<Array>()
                                                    .Arg<Array>()
                                                    .Arg<Indices>()
                                                    .Arg<Indices>()
                                                    .Arg<Indices>()
                                                    .Arg<Indices>()
                                                    .Arg<Array>()
                                                    .Arg<Array>()
                                                    .Arg<Array>()
                                                    .Arg<Indices>()
                                                    .Arg<ffi::Buffer<ffi::U32>>()
                                                    .Ret<Array>()
                                                    .Ret<Array>()
                                                    .Ret<Array>()
                                                    .Ret<Array>()
                                                    .Ret<Indices>(),
                                                handle_update_rows, /*in_place=*/5);
  return handler->Call(frame);
}

}  // namespace jsparse
