// Turns a warp's products for one step into scores, and differentiates them.
//
// All passes must round a score alike. Otherwise a large score could differ enough from the one in
// its log-sum-exp to spoil its weight. For the same reason, the scaling is never fused with the
// subtraction.
#pragma once

#include "cuda/attention/visible_steps.h"

namespace jsparse::cuda::fused_attention {

inline constexpr double kLog2E = 1.44269504088896340736;

JSPARSE_DEVICE float base_two_exp(float x) { return power_of_two(x); }
JSPARSE_DEVICE double base_two_exp(double x) { return std::exp2(x); }

// Plain scores are kept in units of log 2, so that the scale is folded into exp2 and a weight takes
// no other multiplication. Modified ones stay in natural units, since a bias may be so large that
// converting it would overflow.
template <class A>
struct ScoreUnits {
  bool natural;

  JSPARSE_DEVICE A exp(A x) const { return base_two_exp(natural ? x * A(kLog2E) : x); }
  JSPARSE_DEVICE A log(A x) const { return natural ? std::log(x) : std::log2(x); }
  JSPARSE_DEVICE A to_natural(A x) const { return natural ? x : rounded_product(x, A(1 / kLog2E)); }
  JSPARSE_DEVICE A from_natural(A x) const { return natural ? x : rounded_product(x, A(kLog2E)); }
};

template <class Config>
JSPARSE_DEVICE ScoreUnits<typename Config::A> units_of() {
  return {Config::kModifiesScores};
}

// The `Math` of core/score_rule.h.
template <class A>
struct ScalarMath {
  JSPARSE_HOST_DEVICE static A tanh(A x) { return std::tanh(x); }
  JSPARSE_HOST_DEVICE static A multiply_add(A a, A b, A c) { return std::fma(a, b, c); }
  JSPARSE_HOST_DEVICE static A to_real(uint32_t word) { return static_cast<int32_t>(word); }
};

// The whole warp must call each method.
template <class Config>
class StepScores {
 public:
  using A = typename Config::A;
  using Scores = Fragments<A, Config::kStep>;

  // One of a thread's elements.
  struct Pair {
    int j, r;
    bool visible;
    int query, key;
    int64_t in_bias;
  };

  JSPARSE_DEVICE StepScores(const OwnRows<Config>& rows, int query_head,
                            const Step<Config::kStep>& step)
      : rows_(rows), plan_(rows.plan), query_head_(query_head), step_(step) {}

  // Gives minus infinity where a pair is masked.
  JSPARSE_DEVICE void to_scores(Scores& products) const {
    if constexpr (Config::kModifiesScores) {
      for_each_score(products, [&](const Pair& pair, Score<A> score) {
        products[pair.j][pair.r] = pair.visible ? score.value : -INFINITY;
      });
    } else {
      scale(products);
      for_each_masked([&](int j, int r) { products[j][r] = -INFINITY; });
    }
  }

  JSPARSE_DEVICE void drop(Scores& weights) const {
    if (!Config::kModifiesScores || !plan_.in.rule.drops()) return;
    for_each_pair([&](const Pair& pair) { weights[pair.j][pair.r] *= dropout_factor(pair); });
  }

  // Turns the products into weights, and the weights' gradients into those of the scores.
  // stats(j, r) gives the statistics of an element's query.
  template <class Stats>
  JSPARSE_DEVICE void differentiate(Scores& products, Scores& gradients, Stats stats) const {
    scale(products);
    for_each_masked([&](int j, int r) { products[j][r] = -INFINITY, gradients[j][r] = 0; });
    for_each_element<Config::kStep>([&](int j, int r) {
      const SoftmaxStats<A> own = stats(j, r);
      products[j][r] = units_of<Config>().exp(products[j][r] - own.shift);
      gradients[j][r] = score_gradient<A>(products[j][r], 1, gradients[j][r], own.mean);
    });
  }

  // The same for modified scores, but it calls finish(pair, weight, gradient, derivative) with the
  // weight after dropout, the score's gradient, and its derivative with respect to the product.
  template <class Stats, class Finish>
  JSPARSE_DEVICE void differentiate(const Scores& products, const Scores& gradients, Stats stats,
                                    Finish finish) const {
    const int64_t first_query = rows_.first_query(query_head_);
    for_each_score(products, [&](const Pair& pair, Score<A> score) {
      const SoftmaxStats<A> own = stats(pair.j, pair.r);
      const A remainder =
          pair.visible && plan_.remainders ? __ldg(plan_.remainders + first_query + pair.query) : 0;
      const A weight = units_of<Config>().exp(score.value - own.shift - remainder);
      const A factor = plan_.in.rule.drops() ? dropout_factor(pair) : 1;
      const A gradient = score_gradient(weight, factor, gradients[pair.j][pair.r], own.mean);
      const auto if_visible = [&](A x) { return pair.visible ? x : 0; };
      finish(pair, if_visible(weight * factor), if_visible(gradient), if_visible(score.derivative));
    });
  }

  JSPARSE_DEVICE A distance(const Pair& pair) const {
    return std::fabs(ScalarMath<A>::to_real(unsigned(pair.query) + rows_.offset() - pair.key));
  }

  template <class Visit>
  JSPARSE_DEVICE void for_each_pair(Visit visit) const {
    const PairArray<const A>& bias = plan_.in.bias;
    PerColumn<int64_t, Config::kStep> columns = {};
    int64_t in_bias[2] = {};
    if (bias.data) {
#pragma unroll
      for (int i = 0; i < columns.kTurns; ++i) {
        columns.own[i] =
            rows_.column_offset(bias, query_head_, step_.positions.own[i], step_.entries.own[i]);
      }
      in_bias[0] = rows_.row_offset(bias, query_head_, rows_.position(0));
      in_bias[1] = in_bias[0] + 8 * (kByKeys ? bias.key_stride : bias.query_stride);
    }
    for_each_column([&](int j, int odd, int turn, int lane) {
      const int other = step_.positions.of(turn, lane);
      const unsigned seen_by = step_.seen_by.of(turn, lane);
      const int64_t column = columns.of(turn, lane);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int own = rows_.position(half);
        visit(Pair{j, 2 * half + odd, (seen_by >> own_row(half) & 1) != 0, kByKeys ? other : own,
                   kByKeys ? own : other, in_bias[half] + column});
      }
    });
  }

 private:
  static constexpr bool kByKeys = Config::kByKeys;

  // Calls visit(j, odd, turn, lane) for each of a thread's columns, with the lane that holds it.
  template <class Visit>
  JSPARSE_DEVICE static void for_each_column(Visit visit) {
    for_each_element<Config::kStep>([&](int j, int r) {
      if (r < 2) visit(j, r, 8 * j / kWarpSize, own_column(j, r) % kWarpSize);
    });
  }

  JSPARSE_DEVICE void scale(Scores& products) const {
    for_each_element<Config::kStep>([&](int j, int r) {
      products[j][r] = rounded_product(products[j][r], plan_.base_two_scale);
    });
  }

  // A step in which the warp's rows see every column costs one vote.
  template <class Visit>
  JSPARSE_DEVICE void for_each_masked(Visit visit) const {
    bool partial = false;
#pragma unroll
    for (const unsigned seen_by : step_.seen_by.own) partial |= seen_by != kAllRows;
    if (!__ballot_sync(kAllLanes, partial)) return;
    for_each_column([&](int j, int odd, int turn, int lane) {
      const unsigned seen_by = step_.seen_by.of(turn, lane) >> own_row(0);
      if (!(seen_by & 1)) visit(j, odd);
      if (!(seen_by >> 8 & 1)) visit(j, 2 + odd);
    });
  }

  template <class Visit>
  JSPARSE_DEVICE void for_each_score(const Scores& products, Visit visit) const {
    const AttentionInputs<typename Config::T>& in = plan_.in;
    const A slope = in.slopes ? __ldg(in.slopes + rows_.head_number(query_head_)) : 0;
    for_each_pair([&](const Pair& pair) {
      const A bias = pair.visible && in.bias.data ? __ldg(in.bias.data + pair.in_bias) : 0;
      const A product = rounded_product(products[pair.j][pair.r], plan_.scale);
      visit(pair, in.rule.template score<ScalarMath<A>>(product, bias, slope, distance(pair)));
    });
  }

  JSPARSE_DEVICE A dropout_factor(const Pair& pair) const {
    const uint32_t* seed = plan_.in.seeds + 2 * rows_.head_number(query_head_);
    return plan_.in.rule.template dropout_factor<ScalarMath<A>, A, uint32_t>(
        row_noise(seed, unsigned(pair.query) + rows_.offset()), pair.key);
  }

  const OwnRows<Config>& rows_;
  const Plan<typename Config::T>& plan_;
  int query_head_;
  const Step<Config::kStep>& step_;
};

}  // namespace jsparse::cuda::fused_attention
