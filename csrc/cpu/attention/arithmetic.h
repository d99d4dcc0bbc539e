// Attention's arithmetic, on small matrices in scratch memory whose rows are whole vectors.
#pragma once

#include <algorithm>
#include <array>
#include <limits>
#include <numbers>

#include "cpu/common/register_tile.h"

namespace jsparse {

template <class A>
inline constexpr A kInfinity = std::numeric_limits<A>::infinity();

// e^x as power * (1 + rest * series), for x <= 0.
template <class V>
class Exponential {
  using A = Lane<V>;
  using Limits = std::numeric_limits<A>;

 public:
  JSPARSE_INLINE explicit Exponential(V x) : x_(x) {
    using Bits = Vec<std::conditional_t<sizeof(A) == 4, uint32_t, uint64_t>, kSize<V>>;
    const V rounded = multiply_add(x, splat<V>(std::numbers::log2e_v<A>), splat<V>(kRounder));
    const V n = rounded - kRounder;
    power_ = V(Bits(rounded) << kFraction);
    rest_ = multiply_add(n, splat<V>(-kLow), multiply_add(n, splat<V>(-kHigh), x));
    series_ = splat<V>(kSeries[kDegree]);
#pragma GCC unroll 16
    for (int i = kDegree - 1; i > 0; --i) {
      series_ = multiply_add(series_, rest_, splat<V>(kSeries[i]));
    }
  }

  // To about an ulp. What would be subnormal is 0, and NaN stays NaN.
  JSPARSE_INLINE V value() const {
    return x_ < kLeast ? V{} : multiply_add(series_, rest_, splat<V>(1)) * power_;
  }

  // e^x - 1, without the cancellation near 0.
  JSPARSE_INLINE V minus_one() const {
    return x_ < kLeast ? splat<V>(-1) : multiply_add(series_ * rest_, power_, power_ - 1);
  }

 private:
  static constexpr int kFraction = Limits::digits - 1, kDegree = sizeof(A) == 4 ? 7 : 13;
  // Adding this rounds to an integer, and leaves it in the low bits with the exponent's bias.
  static constexpr A kRounder = A(3ull << (kFraction - 1)) + (Limits::max_exponent - 1);
  // ln 2 in two parts, the first so short that its multiples are exact.
  static constexpr A kHigh = sizeof(A) == 4 ? 0x1.62e4p-1 : 0x1.62e42feep-1;
  static constexpr A kLow = sizeof(A) == 4 ? 0x1.7f7d1cf79abcap-20 : 0x1.a39ef35793c76p-33;
  static constexpr A kLeast = Limits::min_exponent * kHigh;
  static constexpr auto kSeries = [] {
    std::array<double, kDegree + 1> terms = {1};
    for (int i = 1; i <= kDegree; ++i) terms[i] = terms[i - 1] / i;
    return terms;
  }();

  V x_, power_, rest_, series_;
};

template <class V>
JSPARSE_INLINE V exp_nonpositive(V x) {
  return Exponential<V>(x).value();
}

// The `Math` of core/score_rule.h.
template <class A>
struct VectorMath {
  using V = Vec<A>;
  using Words = Vec<uint32_t, kLanes<A>>;

  JSPARSE_INLINE static V tanh(V x) {
    const V below_one = Exponential<V>(x < 0 ? x + x : -x - x).minus_one();
    const V negative = below_one / (2 + below_one);
    return x < 0 ? negative : -negative;
  }
  JSPARSE_INLINE static V multiply_add(V a, V b, V c) { return jsparse::multiply_add(a, b, c); }
  // The words count as signed.
  JSPARSE_INLINE static V to_real(Words words) {
    return __builtin_convertvector(Vec<int32_t, kLanes<A>>(words), V);
  }
};

template <class V>
JSPARSE_INLINE V larger(V a, V b) {
  return a > b ? a : b;
}

// What to subtract from a query's scores before exp: the largest of them, or 0 if that is minus
// infinity, whose subtraction would give NaN.
template <class V>
JSPARSE_INLINE V shift_for(V largest) {
  return largest == -kInfinity<float> ? V{} : largest;
}

// A row-major matrix. Rows are padded to whole vectors, and so is their number.
template <class A>
struct ScratchMatrix {
  A* data;
  int64_t stride;

  A* operator[](int64_t row) const { return data + row * stride; }
};

// The left operand of a product. It is read an element at a time, so a transpose is free.
template <class A>
struct LeftOperand {
  const A* data;
  int64_t row_stride, step;
};

template <class A>
LeftOperand<std::remove_const_t<A>> as_is(ScratchMatrix<A> matrix) {
  return {matrix.data, matrix.stride, 1};
}

template <class A>
LeftOperand<std::remove_const_t<A>> transposed(ScratchMatrix<A> matrix) {
  return {matrix.data, 1, matrix.stride};
}

struct Extent {
  int64_t rows, depth, columns;
};

enum class Into { kReplace, kAdd };

// result (+)= left right. Each element is summed on its own and in order, so its bits do not
// depend on where it lies in the matrix.
template <class A>
[[gnu::noinline]] void multiply(Into into, ScratchMatrix<A> result, LeftOperand<A> left,
                                ScratchMatrix<A> right, Extent extent) {
  constexpr int N = kLanes<A>;
  for (int64_t column = 0; column < extent.columns;) {
    const int64_t vectors = next_tile_vectors(ceil_div(extent.columns - column, N));
    with_constant<kTileVectors>(vectors, [&]<int V>() {
      const A* strips[V];
      for (int v = 0; v < V; ++v) strips[v] = right.data + column + v * N;
      // Fewer than 8 sums would wait for each other's multiplications.
      for_each_row_tile<V == 1 ? 8 : kTileRows>(extent.rows, [&]<int R>(int64_t row) {
        Tile<A, R, V> tile = {};
        tile.accumulate(left.data + row * left.row_stride, left.row_stride, left.step, strips,
                        right.stride, extent.depth);
        A* corner = result[row] + column;
        tile.for_each([&](Vec<A> sum, int i, int v) {
          A* to = corner + i * result.stride + v * N;
          store(to, into == Into::kAdd ? load(to) + sum : sum);
        });
      });
    });
    column += vectors * N;
  }
}

// `from` is [rows, columns].
template <class A>
[[gnu::noinline]] void transpose(ScratchMatrix<A> to, ScratchMatrix<A> from, int64_t rows,
                                 int64_t columns) {
  constexpr int N = kLanes<A>;
  for (int64_t row = 0; row < rows; row += N) {
    for (int64_t column = 0; column < columns; column += N) {
      Vec<A> square[N];
#pragma GCC unroll 16
      for (int i = 0; i < N; ++i) square[i] = load(from[row + i] + column);
      transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < N; ++i) store(to[column + i] + row, square[i]);
    }
  }
}

}  // namespace jsparse
