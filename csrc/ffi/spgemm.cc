#include "core/spgemm.h"

#include <utility>

#include "ffi/stacks.h"

namespace jsparse {
namespace {

// One of spgemm's matrices. Each of its arrays has the result's batch axes, or none.
struct WalkedOperand {
  Indices indptr, indices, slots;
  const ffi::AnyBuffer& values;
  bool transposed;

  template <class A>
  Walk<A> decode(const Stack& stack, int64_t cols) const {
    const Dimensions shape = values.dimensions();
    require(shape.size() >= 3 && indptr.dimensions().size() > 0, "an operand has too few axes");
    const int64_t capacity = shape[shape.size() - 3], offsets = indptr.dimensions().back();
    int64_t height = shape[shape.size() - 2], width = shape.back();
    require(offsets > 0 && capacity > 0, "a pattern needs an offset and a slot");
    require(std::max({offsets, capacity, cols}) <= std::numeric_limits<int32_t>::max(),
            "too large for 32-bit indices");
    const auto step = [&](Dimensions dimensions, std::initializer_list<int64_t> core) {
      if (std::ranges::equal(dimensions, core)) return int64_t{0};
      require(stack.has(dimensions, core), "the operands' shapes do not agree");
      return std::accumulate(core.begin(), core.end(), int64_t{1}, std::multiplies());
    };
    const int64_t values_step = step(shape, {capacity, height, width});
    if (transposed) std::swap(height, width);
    return {{indptr.typed_data(), indices.typed_data(), offsets - 1, cols, capacity, height, width},
            transposed ? slots.typed_data() : nullptr,
            data<A>(values),
            step(indptr.dimensions(), {offsets}),
            step(indices.dimensions(), {capacity}),
            step(slots.dimensions(), {capacity}),
            values_step};
  }
};

// `depth` and `cols` are the product's sizes, in blocks.
void handle_spgemm(Device device, Indices out_indptr, Indices out_indices, Indices out_slots,
                   Indices left_indptr, Indices left_indices, Indices left_slots,
                   ffi::AnyBuffer left, Indices right_indptr, Indices right_indices,
                   Indices right_slots, ffi::AnyBuffer right, Output out, int64_t depth,
                   int64_t cols, bool out_transposed, bool left_transposed, bool right_transposed,
                   bool right_by_columns) {
  if (out->element_count() == 0) return;
  require(left.element_type() == out->element_type() && right.element_type() == out->element_type(),
          "the operands differ in dtype");
  require(depth >= 0 && cols >= 0, "a size is negative");
  const Stack stack(out->dimensions(), 3);
  const auto run = [&]<class A>() {
    const Spgemm<A> p = {
        WalkedOperand{out_indptr, out_indices, out_slots, *out, out_transposed}.decode<A>(stack,
                                                                                          cols),
        WalkedOperand{left_indptr, left_indices, left_slots, left, left_transposed}.decode<const A>(
            stack, depth),
        WalkedOperand{right_indptr, right_indices, right_slots, right, right_transposed}
            .decode<const A>(stack, right_by_columns ? depth : cols),
        right_by_columns, stack.count()};
    const Pattern &o = p.out.pattern, &l = p.left.pattern, &r = p.right.pattern;
    require(l.rows == o.rows && r.rows == (right_by_columns ? cols : depth),
            "the matrices' shapes do not agree");
    require(l.block_rows == o.block_rows &&
                r.block_rows == (right_by_columns ? o.block_cols : l.block_cols) &&
                r.block_cols == (right_by_columns ? l.block_cols : o.block_cols),
            "the matrices' blocks do not agree");
    spgemm(device, p);
  };
  if (out->element_type() == ffi::F64) return run.operator()<double>();
  require(out->element_type() == ffi::F32, "expected float32 or float64");
  run.operator()<float>();
}

}  // namespace

JSPARSE_EXPORT XLA_FFI_Error* jsparse_spgemm(XLA_FFI_CallFrame* frame) {
  static const ffi::Ffi* handler = make_handler("spgemm",
                                                bind_device()
                                                    .Arg<Indices>()
                                                    .Arg<Indices>()
                                                    .Arg<Indices>()
                                                    .Arg<Indices>()
                                                    .Arg<Indices>()
                                                    .Arg<Indices>()
                                                    .Arg<ffi::AnyBuffer>()
                                                    .Arg<Indices>()
                                                    .Arg<Indices>()
                                                    .Arg<Indices>()
                                                    .Arg<ffi::AnyBuffer>()
                                                    .Ret<ffi::AnyBuffer>()
                                                    .Attr<int64_t>("depth")
                                                    .Attr<int64_t>("cols")
                                                    .Attr<bool>("out_transposed")
                                                    .Attr<bool>("left_transposed")
                                                    .Attr<bool>("right_transposed")
                                                    .Attr<bool>("right_by_columns"),
                                                handle_spgemm);
  return handler->Call(frame);
}

}  // namespace jsparse
