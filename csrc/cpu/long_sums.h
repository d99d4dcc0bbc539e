// Forms a long sum in pieces, as core/long_sums.h says, around a kernel that knows nothing of them.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "core/long_sums.h"
#include "core/operands.h"

namespace jsparse {

// Leaves the sums of all `terms` in `sums`, which sum_piece(`length` terms or fewer) overwrites.
template <class A, class SumPiece>
void sum_in_pieces(Range terms, int64_t length, std::span<A> sums, SumPiece sum_piece) {
  std::vector<double> totals(sums.size());
  for (int64_t begin = terms.begin; begin < terms.end; begin += length) {
    sum_piece(Range{begin, std::min(begin + length, terms.end)});
    for (size_t i = 0; i < sums.size(); ++i) totals[i] += sums[i];
  }
  std::ranges::copy(totals, sums.begin());
}

}  // namespace jsparse
