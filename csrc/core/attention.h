// Attention. These ops follow the rules in core/ops.h.
#pragma once

#include <cfloat>
#include <cmath>

#include "core/ops.h"
#include "core/score_rule.h"
#include "core/visibility.h"

namespace jsparse {

// One sequence's settings. None is trusted to be in range.
struct SequenceLimits {
  int32_t queries;        // later queries see nothing
  int32_t offset;         // the position of query 0
  int32_t before, after;  // the window around a query's position
};

// A query sees a key if the pattern, the band, the segments and the mask all allow it. A key that
// no query of a tile sees never enters that tile's sums. No size is 0.
//
// The pattern's rows are the queries' positions, and its columns are the keys. A block that is
// stored twice counts twice.
template <class T>
struct AttentionInputs {
  using A = Accumulator<T>;
  static constexpr int64_t kLargestOffset = 1 << 30;

  Pattern pattern;  // a stack; its arrays are null if there is none
  int64_t pattern_batch_stride, pattern_head_stride;  // 0 where it is shared
  int64_t batch, queries, keys;
  int64_t heads, key_heads;  // head h uses key head h / (heads / key_heads)
  int64_t dim, value_dim;
  const T* q;                  // [batch, queries, heads, dim]
  const T *k, *v;              // [batch, keys, key_heads, dim or value_dim]
  const int32_t* key_lengths;  // [batch]: later keys are masked. Not trusted to be in range.
  double scale;
  bool causal;  // a query sees no key after its position
  bool allow_tf32;
  ScoreRule<A> rule;

  // Each of these may be null.
  const SequenceLimits* limits;                  // [batch]
  const int32_t *query_segments, *key_segments;  // [batch, queries] and [batch, keys]
  PairArray<const uint8_t> mask;
  PairArray<const A> bias;
  const A* slopes;        // [batch, heads]
  const uint32_t* seeds;  // [batch, heads, 2], if the rule drops

  JSPARSE_HOST_DEVICE bool has_pattern() const { return pattern.indptr; }

  JSPARSE_HOST_DEVICE int64_t pattern_number(int64_t item, int64_t head) const {
    return item * pattern_batch_stride + head * pattern_head_stride;
  }

  JSPARSE_HOST_DEVICE int64_t offset(int64_t item) const {
    return limits ? clamped(limits[item].offset, -kLargestOffset, kLargestOffset) : 0;
  }

  // Its rows are the queries.
  JSPARSE_HOST_DEVICE Band<int64_t> band(int64_t item) const {
    int64_t rows = queries, lowest = -queries, highest = keys;
    if (limits) {
      rows = clamped(limits[item].queries, 0, queries);
      lowest = offset(item) - limits[item].before, highest = offset(item) + limits[item].after;
    }
    if (causal) highest = lesser(highest, offset(item));
    const int64_t cols = clamped(key_lengths[item], 0, keys);
    if (lowest > highest) return {};
    return {rows, cols, clamped(lowest, -rows, cols), clamped(highest, -rows, cols)};
  }

  // Whether it takes more than the band to tell which pairs of a block are masked.
  JSPARSE_HOST_DEVICE bool has_irregular_mask() const { return key_segments || mask.data; }

  // Whether the weights are more than the softmax of scale * q.k.
  JSPARSE_HOST_DEVICE bool modifies_scores() const {
    return bias.data || slopes || rule.soft_cap > 0 || rule.drops();
  }
};

// The log_sum_exp of a query that sees no key. Where it serves only the gradient it is finite, so
// that `jax_debug_infs` does not take it for a fault.
template <class A>
JSPARSE_HOST_DEVICE A log_sum_exp_of_no_keys(const A* remainders) {
  return remainders ? -INFINITY : sizeof(A) == sizeof(float) ? -FLT_MAX : -DBL_MAX;
}

// A query that sees no key gets zeros.
//
// Under a large bias, rounding the log-sum-exp loses the logarithm of the number of keys. The
// remainder holds what was lost, in units of the back end's choice. If it is null, then log_sum_exp
// is in such units too, and serves only the gradient.
template <class T>
struct Attention {
  AttentionInputs<T> in;
  T* out;                                   // [batch, queries, heads, value_dim]
  Accumulator<T>*log_sum_exp, *remainders;  // [batch, heads, queries]
};

template <class T>
void attention(const Device& device, const Attention<T>& problem);

// The heads that share the rows of one bias. They add to the same gradient, so one task takes them
// all, in turn.
struct BiasGroups {
  int64_t batch, heads;
  int64_t repeats, items, bias_heads;

  JSPARSE_HOST_DEVICE int64_t count() const { return items * bias_heads; }
  JSPARSE_HOST_DEVICE int64_t size() const { return batch * heads / count(); }

  // The number, item * heads + head, of a group's member.
  JSPARSE_HOST_DEVICE int64_t member(int64_t group, int64_t number) const {
    const int64_t sharing_heads = heads / bias_heads, turn = number / sharing_heads;
    const int64_t item = (turn / repeats * items + group / bias_heads) * repeats + turn % repeats;
    return item * heads + group % bias_heads + number % sharing_heads;
  }
};

template <class T>
struct AttentionGradient {
  using A = Accumulator<T>;

  AttentionInputs<T> in;
  Pattern by_column;  // the transposed pattern, stacked alike; its block sides are swapped
  const int32_t* column_slots;  // the slots of its entries; null unless an array is in blocks
  const T* out;
  const A *log_sum_exp, *remainders;
  const T* dout;
  T *dq, *dk, *dv;

  // Each of these is null unless it is wanted.
  A* dbias;      // like a bias that has a row for each query. Heads that share it have one tiling.
  A* dkey_bias;  // [batch, heads, keys], for a bias that all queries share
  A* dslopes;    // [batch, heads, queries]: terms, whose sum is a head's gradient

  JSPARSE_HOST_DEVICE int64_t dbias_size() const { return in.bias.items * in.bias.item_stride; }

  JSPARSE_HOST_DEVICE BiasGroups groups() const {
    if (!dbias) return {in.batch, in.heads, 1, in.batch, in.heads};
    return {in.batch, in.heads, in.bias.repeats, in.bias.items, in.bias.head_stride ? in.heads : 1};
  }
};

template <class T>
void attention_gradient(const Device& device, const AttentionGradient<T>& problem);

}  // namespace jsparse
