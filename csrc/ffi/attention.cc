// Attention has two versions of each target. The first takes a pattern, the keys' lengths and a
// causal flag. The second takes every option, as operands that follow the fixed ones.
#include "ffi/attention_operands.h"

namespace jsparse {
namespace {

// The bits of the attribute `given`, in the order of their operands. They are also those of
// `wanted`, which says which gradients follow dq, dk and dv. The remainders are a result of the
// forward pass, and the last operand of the gradient.
enum AttentionOption {
  kPattern = 1,
  kSegments = 2,
  kMask = 4,
  kBias = 8,
  kSlopes = 16,
  kSeeds = 32,
  kRemainders = 64,
};

struct GradientBuffers {
  ffi::AnyBuffer out, log_sum_exp, dout, dq, dk, dv;
  OptionalBuffer column_indptr = {}, column_indices = {}, column_slots = {};
  OptionalBuffer remainders = {}, dbias = {}, dslopes = {};
};

bool alike(const ffi::AnyBuffer& a, const ffi::AnyBuffer& b) {
  return a.element_type() == b.element_type() && std::ranges::equal(a.dimensions(), b.dimensions());
}

void check_results(const AttentionOperands& operands, const ffi::AnyBuffer& out,
                   const ffi::AnyBuffer& log_sum_exp, const OptionalBuffer& remainders) {
  require(operands.is_like_output(out), "the output does not match the queries");
  require(operands.has_one_per_query(log_sum_exp) && operands.has_one_per_query(remainders),
          "the log-sums do not match the queries");
}

void run_attention(const Device& device, const AttentionOperands& operands, ffi::AnyBuffer out,
                   ffi::AnyBuffer log_sum_exp, OptionalBuffer remainders) {
  if (operands.batch().count() == 0) return;
  check_results(operands, out, log_sum_exp, remainders);
  dispatch_float(operands.q.element_type(), [&]<class T>() {
    using A = Accumulator<T>;
    attention(device, Attention<T>{operands.decode<T>(), data<T>(out), data<A>(log_sum_exp),
                                   data_or_null<A>(remainders)});
  });
}

Pattern decode_column_order(const AttentionOperands& operands, const GradientBuffers& buffers,
                            const Pattern& by_row) {
  if (operands.indptr) {
    const Dimensions sizes = operands.indptr->dimensions();
    const Stack stack(sizes, 2);
    require(buffers.column_indptr->element_type() == ffi::S32 &&
                stack.has(buffers.column_indptr->dimensions(),
                          {stack.size(sizes, 0), by_row.cols + 1}) &&
                alike(*buffers.column_indices, *operands.indices) &&
                (!buffers.column_slots || alike(*buffers.column_slots, *operands.indices)),
            "the column order does not match the pattern");
  }
  return {data_or_null<const int32_t>(buffers.column_indptr),
          data_or_null<const int32_t>(buffers.column_indices),
          by_row.cols,
          by_row.rows,
          by_row.capacity,
          by_row.block_cols,
          by_row.block_rows};
}

template <class T>
void decode_bias_gradient(const AttentionOperands& operands, const ffi::AnyBuffer& dbias,
                          AttentionGradient<T>& problem) {
  const AttentionInputs<T>& in = problem.in;
  require(operands.bias && alike(dbias, *operands.bias), "the bias does not match its gradient");
  if (operands.has(dbias, operands.sum_type(), {in.heads, 1, in.keys})) {
    problem.dkey_bias = data<Accumulator<T>>(dbias);
    return;
  }
  require(in.bias.in_blocks() || (in.bias.query_stride && (in.bias.key_stride || in.keys == 1)),
          "the bias is broadcast too far to have a gradient");
  problem.dbias = data<Accumulator<T>>(dbias);
}

void run_attention_gradient(const Device& device, const AttentionOperands& operands,
                            const GradientBuffers& buffers) {
  if (operands.batch().count() == 0) {
    require(!buffers.dbias || buffers.dbias->element_count() == 0, "an empty batch shares a bias");
    return;
  }
  check_results(operands, buffers.out, buffers.log_sum_exp, buffers.remainders);
  require(alike(buffers.dout, buffers.out) && alike(buffers.dq, operands.q) &&
              alike(buffers.dk, operands.k) && alike(buffers.dv, operands.v) &&
              operands.has_one_per_query(buffers.dslopes),
          "the gradients do not match the operands");
  dispatch_float(operands.q.element_type(), [&]<class T>() {
    using A = Accumulator<T>;
    AttentionGradient<T> problem = {};
    problem.in = operands.decode<T>();
    problem.by_column = decode_column_order(operands, buffers, problem.in.pattern);
    if (problem.in.mask.in_blocks() || problem.in.bias.in_blocks()) {
      problem.column_slots = data_or_null<const int32_t>(buffers.column_slots);
    }
    problem.out = data<const T>(buffers.out), problem.dout = data<const T>(buffers.dout);
    problem.log_sum_exp = data<const A>(buffers.log_sum_exp);
    problem.remainders = data_or_null<const A>(buffers.remainders);
    problem.dq = data<T>(buffers.dq);
    problem.dk = data<T>(buffers.dk);
    problem.dv = data<T>(buffers.dv);
    problem.dslopes = data_or_null<A>(buffers.dslopes);
    if (buffers.dbias) decode_bias_gradient(operands, *buffers.dbias, problem);
    attention_gradient(device, problem);
  });
}

// Hands out a call's optional operands, or its optional results, in order.
template <class Remaining>
class OptionalBuffers {
 public:
  OptionalBuffers(Remaining buffers, int64_t options) : buffers_(buffers), options_(options) {}

  OptionalBuffer next(AttentionOption option) {
    if (!(options_ & option)) return {};
    auto buffer = buffers_.template get<ffi::AnyBuffer>(taken_++);
    require(buffer.has_value(), "an operand or a result is missing");
    if constexpr (std::is_same_v<Remaining, ffi::RemainingRets>) {
      return **buffer;
    } else {
      return *buffer;
    }
  }

 private:
  Remaining buffers_;
  int64_t options_;
  size_t taken_ = 0;
};

void take_options(OptionalBuffers<ffi::RemainingArgs>& rest, AttentionOperands& operands) {
  operands.indptr = rest.next(kPattern), operands.indices = rest.next(kPattern);
  operands.query_segments = rest.next(kSegments), operands.key_segments = rest.next(kSegments);
  operands.mask = rest.next(kMask), operands.bias = rest.next(kBias);
  operands.slopes = rest.next(kSlopes), operands.seeds = rest.next(kSeeds);
}

using Array = ffi::AnyBuffer;

void handle_attention(Device device, Array indptr, Array indices, Array key_lengths, Array q,
                      Array k, Array v, Output out, Output log_sum_exp, int64_t block_rows,
                      int64_t block_cols, int64_t columns, double scale, bool causal,
                      bool allow_tf32) {
  AttentionOperands operands = {key_lengths, q,       k,     v,      block_rows,
                                block_cols,  columns, scale, causal, allow_tf32};
  operands.indptr = indptr, operands.indices = indices;
  run_attention(device, operands, *out, *log_sum_exp, {});
}

void handle_attention_gradient(Device device, Array indptr, Array indices, Array column_indptr,
                               Array column_indices, Array key_lengths, Array q, Array k, Array v,
                               Array out, Array log_sum_exp, Array dout, Output dq, Output dk,
                               Output dv, int64_t block_rows, int64_t block_cols, int64_t columns,
                               double scale, bool causal, bool allow_tf32) {
  AttentionOperands operands = {key_lengths, q,       k,     v,      block_rows,
                                block_cols,  columns, scale, causal, allow_tf32};
  operands.indptr = indptr, operands.indices = indices;
  run_attention_gradient(device, operands,
                         {out, log_sum_exp, dout, *dq, *dk, *dv, column_indptr, column_indices});
}

void handle_attention_v2(Device device, Array key_lengths, Array limits, Array q, Array k, Array v,
                         ffi::RemainingArgs options, Output out, Output log_sum_exp,
                         ffi::RemainingRets results, int64_t block_rows, int64_t block_cols,
                         int64_t columns, double scale, bool causal, bool allow_tf32,
                         double soft_cap, double dropout_rate, int64_t given) {
  AttentionOperands operands = {key_lengths, q,     k,      v,          block_rows, block_cols,
                                columns,     scale, causal, allow_tf32, soft_cap,   dropout_rate};
  operands.limits = limits;
  OptionalBuffers rest(options, given);
  take_options(rest, operands);
  run_attention(device, operands, *out, *log_sum_exp,
                OptionalBuffers(results, given).next(kRemainders));
}

// The column order's three arrays follow the options.
void handle_attention_gradient_v2(Device device, Array key_lengths, Array limits, Array q, Array k,
                                  Array v, Array out, Array log_sum_exp, Array dout,
                                  ffi::RemainingArgs options, Output dq, Output dk, Output dv,
                                  ffi::RemainingRets gradients, int64_t block_rows,
                                  int64_t block_cols, int64_t columns, double scale, bool causal,
                                  bool allow_tf32, double soft_cap, double dropout_rate,
                                  int64_t given, int64_t wanted) {
  AttentionOperands operands = {key_lengths, q,     k,      v,          block_rows, block_cols,
                                columns,     scale, causal, allow_tf32, soft_cap,   dropout_rate};
  operands.limits = limits;
  OptionalBuffers rest(options, given);
  take_options(rest, operands);
  OptionalBuffers results(gradients, wanted);
  run_attention_gradient(
      device, operands,
      {out, log_sum_exp, dout, *dq, *dk, *dv, rest.next(kPattern), rest.next(kPattern),
       rest.next(kPattern), rest.next(kRemainders), results.next(kBias), results.next(kSlopes)});
}

template <int kCount, class Binding>
auto with_operands(Binding&& binding) {
  if constexpr (kCount == 1) {
    return std::move(binding).template Arg<Array>();
  } else {
    return with_operands<kCount - 1>(std::move(binding).template Arg<Array>());
  }
}

template <int kCount, class Binding>
auto with_results(Binding&& binding) {
  if constexpr (kCount == 1) {
    return std::move(binding).template Ret<Array>();
  } else {
    return with_results<kCount - 1>(std::move(binding).template Ret<Array>());
  }
}

template <class Binding>
auto with_attributes(Binding&& binding) {
  return std::move(binding)
      .template Attr<int64_t>("block_rows")
      .template Attr<int64_t>("block_cols")
      .template Attr<int64_t>("columns")
      .template Attr<double>("scale")
      .template Attr<bool>("causal")
      .template Attr<bool>("allow_tf32");
}

template <class Binding>
auto with_attributes_v2(Binding&& binding) {
  return with_attributes(std::move(binding))
      .template Attr<double>("soft_cap")
      .template Attr<double>("dropout_rate")
      .template Attr<int64_t>("given");
}

}  // namespace

JSPARSE_EXPORT XLA_FFI_Error* jsparse_attention(XLA_FFI_CallFrame* frame) {
  static const ffi::Ffi* handler =
      make_handler("attention", with_attributes(with_results<2>(with_operands<6>(bind_device()))),
                   handle_attention);
  return handler->Call(frame);
}

JSPARSE_EXPORT XLA_FFI_Error* jsparse_attention_gradient(XLA_FFI_CallFrame* frame) {
  static const ffi::Ffi* handler = make_handler(
      "attention_gradient", with_attributes(with_results<3>(with_operands<11>(bind_device()))),
      handle_attention_gradient);
  return handler->Call(frame);
}

JSPARSE_EXPORT XLA_FFI_Error* jsparse_attention_v2(XLA_FFI_CallFrame* frame) {
  static const ffi::Ffi* handler = make_handler(
      "attention",
      with_attributes_v2(
          with_results<2>(with_operands<5>(bind_device()).RemainingArgs()).RemainingRets()),
      handle_attention_v2);
  return handler->Call(frame);
}

JSPARSE_EXPORT XLA_FFI_Error* jsparse_attention_gradient_v2(XLA_FFI_CallFrame* frame) {
  static const ffi::Ffi* handler = make_handler(
      "attention_gradient",
      with_attributes_v2(
          with_results<3>(with_operands<8>(bind_device()).RemainingArgs()).RemainingRets())
          .Attr<int64_t>("wanted"),
      handle_attention_gradient_v2);
  return handler->Call(frame);
}

}  // namespace jsparse
