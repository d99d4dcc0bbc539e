// Checks attention's operands, for both versions of its targets.
//
// The dense operands all have the same batch axes. The index arrays have either all of those axes
// or none. Their next axis holds either one pattern or a pattern for each head.
#pragma once

#include <optional>

#include "core/attention.h"
#include "ffi/stacks.h"

namespace jsparse {

using OptionalBuffer = std::optional<ffi::AnyBuffer>;

template <class E>
E* data_or_null(const OptionalBuffer& buffer) {
  return buffer ? data<E>(*buffer) : nullptr;
}

struct AttentionOperands {
  ffi::AnyBuffer key_lengths, q, k, v;
  int64_t block_rows, block_cols, columns;
  double scale;
  bool causal, allow_tf32;
  double soft_cap = 0, dropout_rate = 0;
  OptionalBuffer indptr = {}, indices = {}, limits = {}, query_segments = {}, key_segments = {};
  OptionalBuffer mask = {}, bias = {}, slopes = {}, seeds = {};

  Stack batch() const { return Stack(q.dimensions(), 3); }
  int64_t queries() const { return batch().indexed_size(q.dimensions(), 0); }
  int64_t keys() const { return batch().indexed_size(k.dimensions(), 0); }
  int64_t heads() const { return batch().size(q.dimensions(), 1); }
  int64_t value_dim() const { return batch().size(v.dimensions(), 2); }
  ffi::DataType sum_type() const { return q.element_type() == ffi::F64 ? ffi::F64 : ffi::F32; }

  // True of a buffer that is absent, too.
  bool has(const OptionalBuffer& buffer, ffi::DataType dtype,
           std::initializer_list<int64_t> core) const {
    return !buffer || (buffer->element_type() == dtype && batch().has(buffer->dimensions(), core));
  }
  bool is_like_output(const ffi::AnyBuffer& buffer) const {
    return has(buffer, q.element_type(), {queries(), heads(), value_dim()});
  }
  bool has_one_per_query(const OptionalBuffer& buffer) const {
    return has(buffer, sum_type(), {heads(), queries()});
  }

  template <class T>
  AttentionInputs<T> decode() const {
    using A = Accumulator<T>;
    const int64_t key_heads = batch().size(k.dimensions(), 1),
                  dim = batch().size(q.dimensions(), 2);
    require(std::min({queries(), keys(), heads(), key_heads, dim, value_dim()}) > 0,
            "an operand is empty");
    require(has(k, q.element_type(), {keys(), key_heads, dim}) &&
                has(v, q.element_type(), {keys(), key_heads, value_dim()}) &&
                heads() % key_heads == 0,
            "the keys and values do not match the queries");
    require(has(key_lengths, ffi::S32, {}) && has(limits, ffi::S32, {4}),
            "the lengths do not match the batch");
    require(has(query_segments, ffi::S32, {queries()}) && has(key_segments, ffi::S32, {keys()}),
            "the segment ids do not match the sequences");
    require(has(slopes, sum_type(), {heads()}) && has(seeds, ffi::U32, {heads(), 2}),
            "the slopes or the seeds do not match the heads");
    require(soft_cap >= 0 && dropout_rate >= 0 && dropout_rate < 1 && (seeds || !dropout_rate),
            "the soft cap or the dropout rate is out of range");

    AttentionInputs<T> in = {};
    in.batch = batch().count(), in.queries = queries(), in.keys = keys();
    in.heads = heads(), in.key_heads = key_heads, in.dim = dim, in.value_dim = value_dim();
    in.q = data<const T>(q), in.k = data<const T>(k), in.v = data<const T>(v);
    in.key_lengths = data<const int32_t>(key_lengths);
    in.scale = scale, in.causal = causal, in.allow_tf32 = allow_tf32;
    in.rule = ScoreRule<A>::of(soft_cap, dropout_rate);
    in.limits = data_or_null<const SequenceLimits>(limits);
    in.query_segments = data_or_null<const int32_t>(query_segments);
    in.key_segments = data_or_null<const int32_t>(key_segments);
    in.slopes = data_or_null<const A>(slopes);
    in.seeds = data_or_null<const uint32_t>(seeds);
    if (indptr) {
      decode_pattern(in);
    } else {
      in.pattern = {nullptr, nullptr, 1, 1, 1, in.queries, in.keys};
    }
    if (mask) in.mask = decode_pairs<const uint8_t>(*mask, ffi::PRED, in.pattern);
    if (bias) in.bias = decode_pairs<const A>(*bias, sum_type(), in.pattern);
    return in;
  }

 private:
  template <class T>
  void decode_pattern(AttentionInputs<T>& in) const {
    const Dimensions sizes = indptr->dimensions();
    const Stack stack(sizes, 2);
    const int64_t patterns = stack.size(sizes, 0), rows = stack.indexed_size(sizes, 1) - 1;
    const int64_t capacity = stack.indexed_size(indices->dimensions(), 1);
    const bool shared = sizes.size() == 2;
    require((shared || batch().has(sizes, {patterns, rows + 1})) &&
                (patterns == 1 || patterns == in.heads),
            "the patterns do not match the batch and the heads");
    require(indptr->element_type() == ffi::S32 && indices->element_type() == ffi::S32 &&
                capacity > 0 && stack.has(indices->dimensions(), {patterns, capacity}),
            "indptr and indices do not match");
    require(std::min({block_rows, block_cols, columns}) > 0 &&
                std::max({block_rows, block_cols, columns}) <= std::numeric_limits<int32_t>::max(),
            "the pattern's sizes are out of range");
    require(rows * block_rows >= in.queries && columns * block_cols >= in.keys,
            "the pattern does not cover the lengths");
    in.pattern = {data<const int32_t>(*indptr),
                  data<const int32_t>(*indices),
                  rows,
                  columns,
                  capacity,
                  block_rows,
                  block_cols};
    in.pattern_batch_stride = shared ? 0 : patterns;
    in.pattern_head_stride = patterns == 1 ? 0 : 1;
  }

  // After its batch axes come [heads, queries, keys], of which any may be 1, or [1 or heads,
  // capacity, block rows, block columns]. One run of the batch axes is whole, and the others are 1.
  template <class E>
  PairArray<E> decode_pairs(const ffi::AnyBuffer& buffer, ffi::DataType dtype,
                            const Pattern& pattern) const {
    constexpr const char* kMismatch = "the mask or the bias does not match the scores";
    const Dimensions sizes = buffer.dimensions(), full = q.dimensions();
    const size_t rank = full.size() - 3;
    const bool in_blocks = indptr && sizes.size() == rank + 4;
    require(buffer.element_type() == dtype && (in_blocks || sizes.size() == rank + 3), kMismatch);

    PairArray<E> array = {};
    array.data = data<E>(buffer);
    int64_t stride = 1, axis = sizes.size();
    const auto next_stride = [&](int64_t whole, bool may_broadcast) {
      const int64_t size = sizes[--axis];
      require(size == whole || (size == 1 && may_broadcast), kMismatch);
      return size == 1 ? 0 : std::exchange(stride, stride * size);
    };
    array.key_stride = next_stride(in_blocks ? block_cols : keys(), !in_blocks);
    array.query_stride = next_stride(in_blocks ? block_rows : queries(), !in_blocks);
    if (in_blocks) {
      array.slot_stride = next_stride(pattern.capacity, false);
      array.block_rows = block_rows, array.block_cols = block_cols;
    }
    array.head_stride = next_stride(heads(), true);
    array.item_stride = stride, array.repeats = array.items = 1;
    for (bool run_has_ended = false; axis-- > 0;) {
      if (sizes[axis] != full[axis]) {
        require(sizes[axis] == 1, kMismatch);
        array.items == 1 ? void(array.repeats *= full[axis]) : void(run_has_ended = true);
      } else {
        require(!run_has_ended || sizes[axis] == 1, kMismatch);
        array.items *= sizes[axis];
      }
    }
    return array;
  }
};

}  // namespace jsparse
