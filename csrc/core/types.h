// Element types, shared by every back end.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#ifdef __CUDACC__
#define JSPARSE_HOST_DEVICE __host__ __device__
#else
#define JSPARSE_HOST_DEVICE
#endif

namespace jsparse {

// Storage only: each back end converts these with its own instructions.
struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

// The type in which sums of T are formed.
template <class T>
using Accumulator = std::conditional_t<std::is_same_v<T, double>, double, float>;

// Like std::bit_cast, but callable from CUDA kernels.
template <class To, class From>
JSPARSE_HOST_DEVICE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(to));
  return to;
}

// std::min, std::max and std::clamp are host functions.
template <class T>
JSPARSE_HOST_DEVICE constexpr T lesser(T a, std::type_identity_t<T> b) {
  return b < a ? b : a;
}
template <class T>
JSPARSE_HOST_DEVICE constexpr T greater(T a, std::type_identity_t<T> b) {
  return a < b ? b : a;
}
JSPARSE_HOST_DEVICE constexpr int64_t clamped(int64_t x, int64_t low, int64_t high) {
  return lesser(greater(x, low), high);
}

JSPARSE_HOST_DEVICE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
JSPARSE_HOST_DEVICE constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

}  // namespace jsparse
