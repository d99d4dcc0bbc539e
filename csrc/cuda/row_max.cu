// A fold over each row's candidates. See row_fold.h for how the work is divided.
#include "core/tables.h"
#include "cuda/pack.h"
#include "cuda/row_fold.h"

namespace jsparse {
namespace cuda {
namespace {

template <class T>
struct FindWinners {
  struct State {
    Accumulator<T> product = 0;
    T element = {};
    int32_t entry = -1;

    JSPARSE_DEVICE void append(const State& later) {
      if (later.entry >= 0 && beats(later.product, product, entry)) *this = later;
    }
  };

  struct Product {
    Pattern pattern;
    const T* values;
    Dense<const T> x;
    Dense<T> y;
    int32_t* winners;

    JSPARSE_DEVICE State term(int64_t entry, int64_t column) const {
      const int32_t col = pattern.indices[entry];
      const bool live = pattern.has_column(col);
      const T element = Pack<T, 1>::read_if(live, x.at(live ? col : 0, column)).at[0];
      return {widen(values[entry]) * widen(element), element,
              live ? static_cast<int32_t>(entry) : -1};
    }

    JSPARSE_DEVICE void write(int64_t row, int64_t column, const State& best) const {
      T* out = y.at(row, column);
      *out = best.element;
      winners[out - y.data] = best.entry;
    }
  };

  RowMax<T> problem;

  JSPARSE_DEVICE Product item(int64_t index) const {
    const Spmm<T> p = problem.product.item(index);
    return {p.pattern, p.values, p.x, p.y, problem.winners + (p.y.data - problem.product.y.data)};
  }
};

}  // namespace
}  // namespace cuda

template <class T>
void row_max(const Device& device, const RowMax<T>& problem) {
  const Spmm<T>& all = problem.product;
  cuda::row_fold::run(device, cuda::FindWinners<T>{problem}, all.pattern, all.y.width,
                      all.batch.count());
}

template void row_max(const Device&, const RowMax<float>&);
template void row_max(const Device&, const RowMax<double>&);
template void row_max(const Device&, const RowMax<BFloat16>&);
template void row_max(const Device&, const RowMax<Float16>&);

}  // namespace jsparse
