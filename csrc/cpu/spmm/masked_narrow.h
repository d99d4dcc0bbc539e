// spmm of a matrix with a bitmask and a few finite columns. It reads the values from memory once
// and in order, which sets the speed. The lanes run along the stored rows. A few rows are taken
// together, in one pass for each few columns of x.
//
// If the result has a feature for each stored row, a task is a run of rows. If it has one for each
// stored column, a task is a block of the matrix, and the blocks' partial sums are added in order.
#pragma once

#include "core/products.h"
#include "cpu/common/device.h"
#include "cpu/common/expand.h"
#include "cpu/common/long_sums.h"
#include "cpu/common/packed_operand.h"
#include "cpu/plans/method.h"

namespace jsparse {

template <class T>
class MaskedNarrowSpmm {
  using A = Accumulator<T>;
  static constexpr int kL = kLanes<T>, kMostRows = 4;
  static constexpr int64_t kReach = MaskedMatrix<T>::kReach;

 public:
  // Returns false, and does nothing, if x is not finite.
  static bool run(const Device& device, const Spmm<T>& p, const Bitmask& mask) {
    Scratch scratch;
    const Panels passes(p.x.width, kPassColumns, 1);
    const int64_t stride = round_up(p.x.features, std::max(kL, kMostRows)),
                  size = passes.count() * passes.width * stride;
    const Panel<A> x = make_panel(scratch.take<A>(size), p.x.width, stride, p.x.features);
    std::fill_n(x.data, size, A{});
    pack(flipped(p.x), {0, p.x.width}, {0, p.x.features}, x);
    if (!all_finite(x.data, size)) return false;
    const MaskedNarrowSpmm kernel(mask, p.values, x.as_const(), passes);
    const int workers =
        device.workers_for(mask.rows * mask.cols * (3 + p.x.width) / 32 + mask.slots.size() / 2);
    if (p.slots) {
      kernel.sum_columns(device, workers, flipped(p.y), scratch);
    } else {
      kernel.sum_rows(device, workers, flipped(p.y));
    }
    return true;
  }

 private:
  MaskedNarrowSpmm(const Bitmask& mask, const T* values, Panel<const A> x, Panels passes)
      : matrix_(mask, values), x_(x), passes_(passes) {
    const int64_t row_bytes = ceil_div(mask.slots.size() * sizeof(T), mask.rows);
    lookahead_ = row_bytes * round_up(ceil_div(4096, row_bytes + 1), kMostRows);
  }

  // Reads a strip of R rows as dense vectors, and meanwhile fetches the values of later rows.
  template <int R>
  struct RowGroup {
    int64_t first_row;
    Range cols;
    RowExpander<T> rows[R];
    int64_t lookahead[R];

    JSPARSE_INLINE Vec<A> next(int i, int64_t index) {
      prefetch(rows[i].values, lookahead[i], 1);
      return rows[i].next(index);
    }
  };

  // Calls body.template operator()<C>(a RowGroup, first column) for each pass over C columns of x.
  template <class Body>
  JSPARSE_INLINE void for_each_pass(Range rows, Range cols, Body&& body) const {
    with_constant<kPassColumns>(passes_.width, [&]<int C>() __attribute__((always_inline)) {
      constexpr int R = C * kMostRows <= kRegisters / 2 ? kMostRows : kMostRows / 2;
      const int64_t passes = passes_.count();
      for (int64_t row = rows.begin; row < rows.end; row += R) {
        for (int64_t col = cols.begin; col < cols.end; col += kReach) {
          for (int64_t pass = 0; pass < passes; ++pass) {
            RowGroup<R> group = {row, {col, std::min(col + kReach, cols.end)}, {}, {}};
#pragma GCC unroll 4
            for (int i = 0; i < R; ++i) {
              group.rows[i] = row + i < rows.end ? matrix_.row(row + i, col) : matrix_.empty_row();
              // The passes share the fetching, so that memory is busy throughout.
              if (i * passes / R != pass) continue;
              group.lookahead[i] = lookahead_;
              matrix_.prefetch_mask(row + i + 4 * kMostRows, col, group.cols.size());
            }
            body.template operator()<C>(group, pass * C);
          }
        }
      }
    });
  }

  void sum_rows(const Device& device, int workers, Dense<T> y) const {
    const Panels runs(matrix_.mask.rows, kTaskRows);
    device.parallel_for(runs.count(), workers, [&](int64_t task, int) {
      const Range own = runs[task];
      double totals[kMostNarrowColumns][kTaskRows];
      std::fill_n(totals[0], passes_.count() * passes_.width * kTaskRows, 0.0);
      add_dots(own, totals);
      for (int64_t c = 0; c < passes_.total; ++c) {
        for (int64_t i = 0; i < own.size(); ++i) {
          *y.at(c, own.begin + i) = narrow<T>(A(totals[c][i]));
        }
      }
    });
  }

  static constexpr int64_t kTaskRows = 32;

  [[gnu::noinline]] void add_dots(Range rows, double (*totals)[kTaskRows]) const {
    const auto pass = [&]<int C, int R>(RowGroup<R>& group,
                                        int64_t column) __attribute__((always_inline)) {
      constexpr int kSums = (R * C + kL - 1) / kL * kL;
      Vec<A> sums[kSums] = {};
      const A* x = x_.row(column) + group.cols.begin;
      const int64_t vectors = ceil_div(group.cols.size(), kL), stride = x_.stride;
      for (int64_t v = 0; v < vectors; ++v, x += kL) {
        Vec<A> dense[R];
#pragma GCC unroll 4
        for (int i = 0; i < R; ++i) dense[i] = group.next(i, v);
#pragma GCC unroll 4
        for (int c = 0; c < C; ++c) {
          Vec<A> factors = load(x + c * stride);
#pragma GCC unroll 4
          for (int i = 0; i < R; ++i) {
            sums[c * R + i] = multiply_add(dense[i], factors, sums[c * R + i]);
          }
        }
      }
      A dots[kSums];
#pragma GCC unroll 8
      for (int i = 0; i < kSums; i += kL) store(dots + i, sum_each(sums + i));
      for (int c = 0; c < C; ++c) {
        double* own = totals[column + c] + (group.first_row - rows.begin);
        for (int i = 0; i < R; ++i) own[i] += dots[c * R + i];
      }
    };
    for_each_pass(rows, {0, matrix_.mask.cols}, pass);
  }

  void sum_columns(const Device& device, int workers, Dense<T> y, Scratch& scratch) const {
    const Bitmask& mask = matrix_.mask;
    const Panels bands(mask.rows, kTermsPerPiece, kMostRows), strips(mask.cols, kReach);
    // A load waits for a recent store to the same place in another page, so the sums of a pass's
    // columns lie a quarter of a page apart.
    constexpr int64_t kPage = 4096 / sizeof(A);
    const int64_t stride = round_up(mask.cols, kPage) + kPage / kPassColumns + kL,
                  height = passes_.count() * passes_.width;
    A* partial = scratch.take<A>(bands.count() * height * stride);
    device.parallel_for(bands.count() * strips.count(), workers, [&](int64_t task, int) {
      const int64_t band = task / strips.count();
      const Range cols = strips[task % strips.count()];
      const Panel<A> sums = make_panel(partial + band * height * stride, height, stride, stride);
      for (int64_t c = 0; c < height; ++c) {
        std::fill_n(sums.row(c) + cols.begin, round_up(cols.size(), kL), A{});
      }
      add_block(bands[band], cols, sums);
    });
    for (int64_t c = 0; c < passes_.total; ++c) {
      add_pieces(partial + c * stride, round_up(mask.cols, kL), bands.count(), height * stride);
    }
    unpack(make_panel<const A>(partial, height, stride, stride), y, {0, y.features}, {0, y.width});
  }

  [[gnu::noinline]] void add_block(Range rows, Range cols, Panel<A> sums) const {
    const auto pass = [&]<int C, int R>(RowGroup<R>& group,
                                        int64_t column) __attribute__((always_inline)) {
      Vec<A> factors[C][R];
#pragma GCC unroll 16
      for (int k = 0; k < C * R; ++k) {
        factors[k / R][k % R] = splat<Vec<A>>(x_.row(column + k / R)[group.first_row + k % R]);
      }
      A* out = sums.row(column) + group.cols.begin;
      const int64_t vectors = ceil_div(group.cols.size(), kL), stride = sums.stride;
      for (int64_t v = 0; v < vectors; ++v, out += kL) {
        Vec<A> dense[R];
#pragma GCC unroll 4
        for (int i = 0; i < R; ++i) dense[i] = group.next(i, v);
#pragma GCC unroll 4
        for (int c = 0; c < C; ++c) {
          Vec<A> sum = load(out + c * stride);
#pragma GCC unroll 4
          for (int i = 0; i < R; ++i) sum = multiply_add(dense[i], factors[c][i], sum);
          store(out + c * stride, sum);
        }
      }
    };
    for_each_pass(rows, cols, pass);
  }

  const MaskedMatrix<T> matrix_;
  Panel<const A> x_;  // a row for each column, padded with zeros
  Panels passes_;
  int64_t lookahead_;  // the bytes between a row's values and those that are fetched meanwhile
};

}  // namespace jsparse
