// Masks a tile's scores, and applies core/score_rule.h to them. Both kernels use this, so that the
// gradient's scores have exactly the bits from which the forward pass computed the log-sum-exp.
//
// The lanes run along the queries, or along the keys if the tile has a single query.
#pragma once

#include "cpu/attention/tiles.h"

namespace jsparse {

template <class T>
class TileScores {
  using A = Accumulator<T>;
  using V = Vec<A>;
  using Math = VectorMath<A>;
  using Words = typename Math::Words;
  using Flags = decltype(V{} < V{});
  static constexpr int N = kLanes<A>;

 public:
  // One vector of pairs of a query and a key.
  struct Pairs {
    int64_t at;     // in a matrix of scores
    int64_t query;  // the first, counted within the tile
    Flags visible;
    Words query_positions, query_noise, keys;

    JSPARSE_INLINE V distance() const {
      const V difference = Math::to_real(query_positions - keys);
      return difference < 0 ? -difference : difference;
    }
  };

  TileScores(const AttentionInputs<T>& in, ScratchMatrices<A>& matrices) : in_(in) {
    stride_ = round_up(tile_height(in), N);
    if (in.bias.data) bias_ = matrices.scores(), bias_rows_ = matrices.rows(kTileKeys);
  }

  void move_to(const Head<T>& head, Range queries) {
    queries_ = queries, all_ = ~QueryBits{} >> (kTileQueries - queries.size());
    if (!in_.modifies_scores()) return;
    first_position_ = queries.begin + in_.offset(head.item);
    slope_ = in_.slopes ? in_.slopes[head.flat_number()] : 0;
    if (in_.bias.data) {
      bias_corner_ = in_.bias.head_offset(head.item, head.number) +
                     in_.bias.query_offset(queries.begin, first_position_);
    }
    for (int64_t i = 0; in_.rule.drops() && i < queries.size(); ++i) {
      query_noise_[i] = row_noise(in_.seeds + 2 * head.flat_number(), first_position_ + i);
    }
  }

  // Sets the scores of the pairs that are not seen to minus infinity.
  void mask(A* scores, const KeyTile& keys) const {
    if (!keys.is_partial) return;
    const int64_t count = keys.count, size = queries_.size(), stride = stride_;
    for (int64_t j = 0; j < count; ++j) {
      const QueryBits seen_by = keys.seen_by[j];
      if (seen_by == all_) continue;
      for (int64_t i = 0; i < size; i += N) {
        A* at = scores + j * stride + i;
        store(at, lanes_of(seen_by >> i) ? load(at) : splat<V>(-kInfinity<A>));
      }
    }
  }

  // Turns the products scale * q.k into masked scores.
  void modify_and_mask(A* scores, const KeyTile& keys) {
    if (in_.bias.data || in_.slopes || in_.rule.soft_cap > 0) {
      for_each_score(scores, keys, [scores](const Pairs& pairs, Score<V> score) {
        store(scores + pairs.at, score.value);
      });
    }
    mask(scores, keys);
  }

  void drop(A* weights, const KeyTile& keys) const {
    if (!in_.rule.drops()) return;
    const ScoreRule<A> rule = in_.rule;
    for_each(keys, [=](const Pairs& pairs) {
      store(weights + pairs.at, load(weights + pairs.at) * dropout_factor(rule, pairs));
    });
  }

  JSPARSE_INLINE static V dropout_factor(const ScoreRule<A>& rule, const Pairs& pairs) {
    if (!rule.drops()) return splat<V>(1);
    return rule.template dropout_factor<Math, V>(pairs.query_noise, pairs.keys);
  }

  // Calls body(pairs, score) for each vector of products. The scores are not masked.
  template <class Body>
  JSPARSE_INLINE void for_each_score(const A* products, const KeyTile& keys, Body body) {
    if (in_.bias.data) read_bias(keys);
    const ScoreRule<A> rule = in_.rule;
    const A *bias = bias_.data, slope = slope_;
    for_each(keys, [&](const Pairs& pairs) __attribute__((always_inline)) {
      body(pairs,
           rule.template score<Math>(load(products + pairs.at), bias ? load(bias + pairs.at) : V{},
                                     slope, pairs.distance()));
    });
  }

  // Where for_each_score's body may leave the gradients of the scores, for the next two methods.
  A* bias_gradients() const { return bias_.data; }

  void add_to_bias(A* dbias, const KeyTile& keys) const {
    const bool single = queries_.size() == 1;
    if (!single) transpose(bias_rows_, bias_, keys.count, queries_.size());
    for_each_bias_run(keys, [&](int64_t i, int64_t j, int64_t offset, int64_t count) {
      const A* terms = (single ? bias_.data : bias_rows_[i]) + j;
      for (int64_t n = 0; n < count; ++n) dbias[offset + n] += terms[n];
    });
  }

  void add_to_key_bias(A* dbias, const KeyTile& keys) const {
    for (int64_t j = 0; j < keys.count; ++j) {
      V total = {};
      if (queries_.size() == 1) total[0] = bias_.data[j];
      for (int64_t i = 0; queries_.size() > 1 && i < queries_.size(); i += N) {
        total += load(bias_[j] + i);
      }
      dbias[keys.positions[j]] += sum(total);
    }
  }

 private:
  template <class Vector>
  JSPARSE_INLINE static Vector lane_numbers() {
    return []<int... I>(std::integer_sequence<int, I...>) {
      return Vector{I...};
    }(std::make_integer_sequence<int, N>{});
  }

  JSPARSE_INLINE static Flags lanes_of(QueryBits bits) {
    return (splat<Flags>(bits & 0xffff) & (1 << lane_numbers<Flags>())) != 0;
  }

  template <class Body>
  JSPARSE_INLINE void for_each(const KeyTile& keys, Body body) const {
    const Words first = splat<Words>(first_position_);
    const int64_t count = keys.count;
    if (queries_.size() == 1) {
      for (int64_t j = 0; j < count; j += N) {
        Words positions = {};
        for (int n = 0; n < N; ++n) positions[n] = keys.positions[j + n];
        body(Pairs{j, 0, lane_numbers<Flags>() < static_cast<Lane<Flags>>(count - j), first,
                   splat<Words>(query_noise_[0]), positions});
      }
      return;
    }
    for (int64_t i = 0, stride = stride_; i < queries_.size(); i += N) {
      const Words positions = first + lane_numbers<Words>() + static_cast<uint32_t>(i);
      Words noise;
      std::memcpy(&noise, query_noise_ + i, sizeof(noise));
      for (int64_t j = 0; j < count; ++j) {
        const QueryBits seen_by = keys.is_partial ? keys.seen_by[j] : all_;
        body(Pairs{j * stride + i, i, lanes_of(seen_by >> i), positions, noise,
                   splat<Words>(keys.positions[j])});
      }
    }
  }

  // Calls body(query, first key, offset, count) for each run of the tile's elements in the bias.
  template <class Body>
  void for_each_bias_run(const KeyTile& keys, Body body) const {
    const PairArray<const A>& bias = in_.bias;
    int64_t offsets[kTileKeys];
    for (int64_t j = 0; j < keys.count; ++j) {
      offsets[j] = bias.slot_offset(keys.slots[j]) + bias.key_offset(keys.positions[j]);
    }
    for (int64_t j = 0, end = 1; j < keys.count; j = end++) {
      while (end < keys.count && offsets[end] == offsets[end - 1] + 1) ++end;
      for (int64_t i = 0; i < queries_.size(); ++i) {
        body(i, j, bias_corner_ + i * bias.query_stride + offsets[j], end - j);
      }
    }
  }

  void read_bias(const KeyTile& keys) const {
    const bool single = queries_.size() == 1;
    for_each_bias_run(keys, [&](int64_t i, int64_t j, int64_t offset, int64_t count) {
      std::copy_n(in_.bias.data + offset, count, (single ? bias_.data : bias_rows_[i]) + j);
    });
    if (!single) transpose(bias_, bias_rows_, queries_.size(), keys.count);
  }

  const AttentionInputs<T>& in_;
  int64_t stride_;
  ScratchMatrix<A> bias_ = {}, bias_rows_ = {};  // [key, query] and [query, key]
  Range queries_ = {};
  QueryBits all_ = 0;
  int64_t first_position_ = 0, bias_corner_ = 0;
  A slope_ = 0;
  uint32_t query_noise_[kTileQueries] = {};
};

}  // namespace jsparse
