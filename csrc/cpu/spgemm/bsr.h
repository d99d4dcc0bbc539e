// The rows of spgemm for larger blocks. A worker keeps a dense map from columns to the entries of
// one row: of the result if the right matrix is walked by rows, and otherwise of the left matrix.
// Each pair of blocks is multiplied in register tiles, and added to the row's sums in float64.
#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "core/spgemm.h"
#include "cpu/common/load_store.h"
#include "cpu/common/scratch.h"

namespace jsparse {

// The right matrix's blocks must be in the order in which it is walked, each as [depth, columns].
template <class A>
class BsrSpgemmRows {
 public:
  BsrSpgemmRows(Scratch& scratch, const Spgemm<A>& p) {
    const int64_t size = p.right_by_columns ? p.left.pattern.cols : p.out.pattern.cols;
    entry_at_ = scratch.take<int32_t>(size);
    std::fill_n(entry_at_, size, -1);
  }

  void run(const Spgemm<A>& p, int64_t row) {
    const Range results = p.out.row(row), entries = p.left.row(row);
    if (results.size() <= 0) return;
    const int64_t size = p.out.pattern.block_size();
    sums_.assign(results.size() * size, 0);
    // One of the two rows is looked up, and each entry of the other names a row of `right`.
    const bool dots = p.right_by_columns;
    const Pattern &mapped = dots ? p.left.pattern : p.out.pattern,
                  &walked = dots ? p.out.pattern : p.left.pattern;
    const Range own = dots ? results : entries;
    map(mapped, dots ? entries : results, true);
    for (int64_t e = own.begin; e < own.end; ++e) {
      if (!walked.has_column(walked.indices[e])) continue;
      const Range terms = p.right.row(walked.indices[e]);
      for (int64_t t = terms.begin; t < terms.end; ++t) {
        const int32_t col = p.right.pattern.indices[t];
        const int64_t found = p.right.pattern.has_column(col) ? entry_at_[col] : -1;
        if (const A* left = found < 0 ? nullptr : p.left.block(dots ? found : e)) {
          add_product(p, left, p.right.values + t * p.right.pattern.block_size(),
                      sums_.data() + ((dots ? e : found) - results.begin) * size);
        }
      }
    }
    map(mapped, dots ? entries : results, false);
    for (int64_t e = results.begin; e < results.end; ++e) {
      store_block(p.out, e, sums_.data() + (e - results.begin) * size);
    }
  }

 private:
  void map(const Pattern& pattern, Range entries, bool present) {
    for (int64_t e = entries.begin; e < entries.end; ++e) {
      if (pattern.has_column(pattern.indices[e])) entry_at_[pattern.indices[e]] = present ? e : -1;
    }
  }

  static void add_product(const Spgemm<A>& p, const A* left, const A* right, double* sums) {
    constexpr int kL = kLanes<A>, kTileRows = 8;
    const int64_t rows = p.out.pattern.block_rows, cols = p.out.pattern.block_cols;
    const auto add_columns = [&]<int N>(int64_t col) {
      int64_t row = 0;
      for (; row + kTileRows <= rows; row += kTileRows) {
        add_tile<kTileRows, N>(p, left, right, sums, row, col);
      }
      for (; row < rows; ++row) add_tile<1, N>(p, left, right, sums, row, col);
    };
    int64_t col = 0;
    for (; col + kL <= cols; col += kL) add_columns.template operator()<kL>(col);
    if constexpr (kL > 8) {
      for (; col + 8 <= cols; col += 8) add_columns.template operator()<8>(col);
    }
    for (; col < cols; ++col) add_columns.template operator()<1>(col);
  }

  template <int R, int N>
  static void add_tile(const Spgemm<A>& p, const A* left, const A* right, double* sums, int64_t row,
                       int64_t col) {
    using Lanes = std::conditional_t<N == 1, A, Vec<A, N>>;
    const int64_t depth = p.left.pattern.block_cols, cols = p.out.pattern.block_cols;
    const int64_t row_stride = p.left.row_stride(), col_stride = p.left.col_stride();
    Lanes tile[R] = {};
    for (int64_t k = 0; k < depth; ++k) {
      Lanes factors;
      std::memcpy(&factors, right + k * cols + col, sizeof(factors));
#pragma GCC unroll 8
      for (int i = 0; i < R; ++i)
        tile[i] += left[(row + i) * row_stride + k * col_stride] * factors;
    }
#pragma GCC unroll 8
    for (int i = 0; i < R; ++i) {
      const auto terms = std::bit_cast<std::array<A, N>>(tile[i]);
      for (int j = 0; j < N; ++j) sums[(row + i) * cols + col + j] += terms[j];
    }
  }

  static void store_block(const Walk<A>& out, int64_t entry, const double* sums) {
    const int64_t rows = out.pattern.block_rows, cols = out.pattern.block_cols;
    A* to = out.slots ? out.block(entry) : out.values + entry * rows * cols;
    for (int64_t i = 0; to && i < rows; ++i) {
      for (int64_t j = 0; j < cols; ++j) {
        to[i * out.row_stride() + j * out.col_stride()] = static_cast<A>(sums[i * cols + j]);
      }
    }
  }

  int32_t* entry_at_;
  std::vector<double> sums_;
};

}  // namespace jsparse
