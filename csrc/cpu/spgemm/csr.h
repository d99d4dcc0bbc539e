// The rows of spgemm for 1 x 1 blocks. A worker keeps one row as a dense vector.
//
// If the right matrix is walked by rows, that vector holds the sums of a row of the result, as in
// Gustavson's method. If it is walked by columns, the vector holds a row of the left matrix, and
// each entry of the result is a dot product with it.
#pragma once

#include <algorithm>
#include <bit>

#include "core/long_sums.h"
#include "core/spgemm.h"
#include "cpu/common/scratch.h"

namespace jsparse {

// The right matrix's values must be in the order in which it is walked.
template <class A>
class CsrSpgemmRows {
  using Bits = std::conditional_t<sizeof(A) == 4, uint32_t, uint64_t>;
  // An absent entry has a mask of zeros, so that it turns no infinity into NaN.
  struct Factor {
    A value;
    Bits mask;
  };

 public:
  CsrSpgemmRows(Scratch& scratch, const Spgemm<A>& p) : scratch_(scratch) {
    if (p.right_by_columns) {
      factors_ = zeros<Factor>(p.left.pattern.cols);
    } else {
      sums_ = zeros<A>(p.out.pattern.cols);
    }
  }

  void run(const Spgemm<A>& p, int64_t row) {
    if (p.right_by_columns) return take_dots(p, row);
    if (!is_long_sum<A>(p.left.row(row).size())) return add_rows(p, row, sums_);
    if (!long_sums_) long_sums_ = zeros<double>(p.out.pattern.cols);
    add_rows(p, row, long_sums_);
  }

 private:
  template <class T>
  T* zeros(int64_t count) {
    T* data = scratch_.take<T>(count);
    std::fill_n(data, count, T{});
    return data;
  }

  // The columns that the result lacks collect sums too, which nothing reads.
  template <class Sum>
  static void add_rows(const Spgemm<A>& p, int64_t row, Sum* __restrict sums) {
    const Pattern out = p.out.pattern, right = p.right.pattern;
    const Range results = p.out.row(row), entries = p.left.row(row);
    if (results.size() <= 0) return;
    for (int64_t e = results.begin; e < results.end; ++e) {
      if (out.has_column(out.indices[e])) sums[out.indices[e]] = 0;
    }
    const A* __restrict values = p.right.values;
    for (int64_t e = entries.begin; e < entries.end; ++e) {
      const A* value = p.left.block(e);
      if (!value) continue;
      const Sum factor = *value;
      const Range terms = p.right.row(p.left.pattern.indices[e]);
#pragma GCC unroll 4
      for (int64_t t = terms.begin; t < terms.end; ++t) {
        const uint32_t col = right.indices[t];
        if (right.has_column(col)) [[likely]] {
          sums[col] += factor * values[t];
        }
      }
    }
    for (int64_t e = results.begin; e < results.end; ++e) {
      store(p.out, e, [&](int32_t col) { return static_cast<A>(sums[col]); });
    }
  }

  void take_dots(const Spgemm<A>& p, int64_t row) {
    const Range results = p.out.row(row), entries = p.left.row(row);
    if (results.size() <= 0) return;
    const auto spread = [&](Bits mask) {
      for (int64_t e = entries.begin; e < entries.end; ++e) {
        if (const A* value = p.left.block(e)) factors_[p.left.pattern.indices[e]] = {*value, mask};
      }
    };
    spread(~Bits{});
    for (int64_t e = results.begin; e < results.end; ++e) {
      store(p.out, e, [&](int32_t col) {
        const Range terms = p.right.row(col);
        return is_long_sum<A>(terms.size()) ? dot<double>(p.right, terms) : dot<A>(p.right, terms);
      });
    }
    spread(0);
  }

  template <class Sum>
  A dot(const Walk<const A>& right, Range terms) const {
    const Pattern pattern = right.pattern;
    const auto term = [&](int64_t t) {
      const uint32_t col = pattern.indices[t];
      if (!pattern.has_column(col)) [[unlikely]] {
        return A{};
      }
      const Factor factor = factors_[col];
      return std::bit_cast<A>(std::bit_cast<Bits>(factor.value * right.values[t]) & factor.mask);
    };
    Sum even = 0, odd = 0;
    int64_t t = terms.begin;
    for (; t + 1 < terms.end; t += 2) even += term(t), odd += term(t + 1);
    if (t < terms.end) even += term(t);
    return static_cast<A>(even + odd);
  }

  template <class Result>
  static void store(const Walk<A>& out, int64_t entry, Result result) {
    if (A* to = out.block(entry)) {
      *to = result(out.pattern.indices[entry]);
    } else if (!out.slots) {
      out.values[entry] = 0;
    }
  }

  Scratch& scratch_;
  Factor* factors_ = nullptr;
  A* sums_ = nullptr;
  double* long_sums_ = nullptr;
};

}  // namespace jsparse
