// Forms a long sum in pieces (see core/long_sums.h), by calling an ordinary kernel once per piece.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "core/long_sums.h"
#include "core/operands.h"
#include "cpu/common/load_store.h"

namespace jsparse {

// Leaves the sums of all `terms` in `sums`. Each call of sum_piece(range) gets at most `length`
// terms, and must overwrite `sums` with their sums.
template <class A, class SumPiece>
void sum_in_pieces(Range terms, int64_t length, std::span<A> sums, SumPiece sum_piece) {
  std::vector<double> totals(sums.size());
  for (int64_t begin = terms.begin; begin < terms.end; begin += length) {
    sum_piece(Range{begin, std::min(begin + length, terms.end)});
    for (size_t i = 0; i < sums.size(); ++i) totals[i] += sums[i];
  }
  std::ranges::copy(totals, sums.begin());
}

// Leaves in the first of `count` pieces, which lie `stride` apart, the sums of them all. Each piece
// has `size` elements, in whole vectors.
template <class A>
void add_pieces(A* pieces, int64_t size, int64_t count, int64_t stride) {
  using Totals = Vec<double, kLanes<A>>;
  for (int64_t i = 0; i < size; i += kLanes<A>) {
    Totals totals = {};
    for (int64_t piece = 0; piece < count; ++piece) {
      totals += __builtin_convertvector(load(pieces + piece * stride + i), Totals);
    }
    store(pieces + i, __builtin_convertvector(totals, Vec<A>));
  }
}

// Like `sum_in_pieces`, for a kernel that keeps adding terms to `sums`, a few at a time. Unless the
// sum is long, it is a single piece.
template <class A>
class PiecewiseSums {
 public:
  PiecewiseSums(std::span<A> sums, bool is_long) : sums_(sums), totals_(is_long * sums.size()) {}

  // Whether the kernel must overwrite the sums with its next terms.
  bool starts_piece() const { return starts_piece_; }

  // Says that the kernel has added at most this many terms to each sum.
  void added(int64_t terms) {
    terms_ += terms;
    starts_piece_ = !totals_.empty() && terms_ >= kTermsPerPiece;
    if (starts_piece_) end_piece();
  }

  // Leaves the sums of all terms in `sums`.
  void finish() {
    if (!starts_piece_) end_piece();
    std::ranges::copy(totals_, sums_.begin());
  }

 private:
  void end_piece() {
    for (size_t i = 0; i < totals_.size(); ++i) totals_[i] += sums_[i];
    terms_ = 0;
  }

  std::span<A> sums_;
  std::vector<double> totals_;
  int64_t terms_ = 0;
  bool starts_piece_ = true;
};

}  // namespace jsparse
