// One thread per element of the output. An entry's thread goes along its row's winners, which its
// neighbours read too. A dense element's thread goes down its column of the pattern, so a warp
// reads neighbouring winners, and loads a few before it compares any.
#include "core/credit.h"
#include "cuda/rows.h"

namespace jsparse {
namespace cuda {
namespace {

constexpr int kThreads = 256, kInFlight = 4;

template <class A>
struct GiveCredit {
  Credit<A> problem;
  int64_t blocks;  // per item
};

template <class A>
JSPARSE_DEVICE A entry_sum(const Credit<A>& p, int64_t entry) {
  const int64_t row = RowLine{}.row_at(p.pattern, entry);
  A sum = 0;
  if (row == p.pattern.rows) return sum;
  for (int64_t i = row * p.width; i < (row + 1) * p.width; ++i) {
    if (p.winners[i] == entry) sum += p.cotangent[i];
  }
  return sum;
}

template <class A>
JSPARSE_DEVICE A dense_sum(const Credit<A>& p, int64_t row, int64_t column) {
  A sum = 0;
  const int64_t end = p.pattern.start(row + 1);
  for (int64_t first = p.pattern.start(row); first < end; first += kInFlight) {
    A terms[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int32_t col = first + i < end ? p.pattern.indices[first + i] : -1;
      const int64_t at = col * p.width + column;
      if (p.pattern.has_column(col) && p.winners[at] == p.slots[first + i]) {
        terms[i] = p.cotangent[at];
      }
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) sum += terms[i];
  }
  return sum;
}

template <class A>
__global__ void __launch_bounds__(kThreads) give_credit(const __grid_constant__ GiveCredit<A> job) {
  BlockIndex block;
  const int64_t element = block.next(job.blocks) * kThreads + threadIdx.x;
  if (element >= job.problem.out_size()) return;
  const Credit<A> p = job.problem.item(block.last());
  p.out[element] =
      p.slots ? dense_sum(p, element / p.width, element % p.width) : entry_sum(p, element);
}

}  // namespace
}  // namespace cuda

template <class A>
void credit(const Device& device, const Credit<A>& problem) {
  using namespace cuda;
  const int64_t blocks = ceil_div(problem.out_size(), kThreads);
  launch<give_credit<A>>(device, {blocks * problem.batch.count(), kThreads},
                         GiveCredit<A>{problem, blocks});
}

template void credit(const Device&, const Credit<float>&);
template void credit(const Device&, const Credit<double>&);

}  // namespace jsparse
