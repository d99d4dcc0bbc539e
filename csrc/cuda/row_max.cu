// One thread per element of the result, so that a warp reads neighbouring columns of each row of x.
// It loads a few entries before it compares any, to keep several rows in flight.
#include "core/tables.h"
#include "cuda/pack.h"

namespace jsparse {
namespace cuda {
namespace {

constexpr int kThreads = 256, kInFlight = 4;

template <class T>
struct FindWinners {
  RowMax<T> problem;
  int64_t blocks;  // per product
};

template <class T>
__global__ void __launch_bounds__(kThreads)
    find_winners(const __grid_constant__ FindWinners<T> job) {
  using A = Accumulator<T>;
  const Spmm<T>& all = job.problem.product;
  BlockIndex block;
  const int64_t element = block.next(job.blocks) * kThreads + threadIdx.x;
  if (element >= all.y.size()) return;
  const int64_t row = element / all.y.width, column = element % all.y.width;
  const Item item = all.batch.item(block.last());
  const Pattern pattern = all.pattern.item(item.pattern);
  const T* values = all.values + item.values * pattern.capacity;
  const Dense<const T> x = all.x.item(item.by_col);

  A best = 0;
  T picked = {};
  int32_t winner = -1;
  const int64_t end = pattern.start(row + 1);
  for (int64_t first = pattern.start(row); first < end; first += kInFlight) {
    T elements[kInFlight] = {};
    bool live[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int32_t col = first + i < end ? pattern.indices[first + i] : -1;
      live[i] = pattern.has_column(col);
      if (live[i]) elements[i] = *x.at(col, column);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (!live[i]) continue;
      const A candidate = widen(values[first + i]) * widen(elements[i]);
      if (!beats(candidate, best, winner)) continue;
      best = candidate, picked = elements[i], winner = static_cast<int32_t>(first + i);
    }
  }
  T* out = all.y.item(item.by_row).at(row, column);
  *out = picked;
  job.problem.winners[out - all.y.data] = winner;
}

}  // namespace
}  // namespace cuda

template <class T>
void row_max(const Device& device, const RowMax<T>& problem) {
  using namespace cuda;
  const int64_t blocks = ceil_div(problem.product.y.size(), kThreads);
  launch<find_winners<T>>(device, {blocks * problem.product.batch.count(), kThreads},
                          FindWinners<T>{problem, blocks});
}

template void row_max(const Device&, const RowMax<float>&);
template void row_max(const Device&, const RowMax<double>&);
template void row_max(const Device&, const RowMax<BFloat16>&);
template void row_max(const Device&, const RowMax<Float16>&);

}  // namespace jsparse
