// What attention does to the score of one query and one key, and to its weight.
// jsparse/_primitives/attention/unfused.py gives the same formulas.
//
// V is an A or a vector of A, and `Words` holds as many uint32_t. A back end supplies a type
// `Math`, with the functions tanh(x), multiply_add(a, b, c) and to_real(words).
#pragma once

#include "core/noise.h"

namespace jsparse {

template <class V>
struct Score {
  V value;
  V derivative;  // with respect to the product
};

template <class A>
struct ScoreRule {
  static constexpr int kDropoutBits = 24;  // so that a float holds them exactly

  A soft_cap, inverse_cap;  // 0 if there is none
  A drop_below, kept_gain;  // 0 and 1 without dropout

  static ScoreRule of(double soft_cap, double dropout_rate) {
    return {static_cast<A>(soft_cap), static_cast<A>(soft_cap ? 1 / soft_cap : 0),
            static_cast<A>(dropout_rate * (1 << kDropoutBits)),
            static_cast<A>(1 / (1 - dropout_rate))};
  }

  JSPARSE_HOST_DEVICE bool drops() const { return drop_below > 0; }

  // soft_cap(product) + bias - slope * distance, where `product` is scale * q.k. Every rounding is
  // explicit, so that the gradient finds the very score that went into the log-sum-exp.
  template <class Math, class V>
  JSPARSE_HOST_DEVICE Score<V> score(V product, V bias, A slope, V distance) const {
    Score<V> result = {product + bias, 1 - V{}};
    if (soft_cap > 0) {
      const V squashed = Math::tanh(product * inverse_cap);
      result = {Math::multiply_add(soft_cap - V{}, squashed, bias), 1 - squashed * squashed};
    }
    result.value = Math::multiply_add(-slope - V{}, distance, result.value);
    return result;
  }

  // What dropout multiplies a weight by. `query_noise` is the row_noise of the query's position.
  template <class Math, class V, class Words>
  JSPARSE_HOST_DEVICE V dropout_factor(Words query_noise, Words key) const {
    const V draw = Math::to_real(element_noise(query_noise, key) >> (32 - kDropoutBits));
    return draw < drop_below ? V{} : kept_gain - V{};
  }
};

// The gradient of a score, from that of its weight after dropout. `mean` is dout . out.
template <class V>
JSPARSE_HOST_DEVICE V score_gradient(V weight, V dropout_factor, V weight_gradient, V mean) {
  return weight * (dropout_factor * weight_gradient - mean);
}

}  // namespace jsparse
