// An entry has a thread, which goes along its row's winners; its neighbours read them too. The
// dense operand's credit is a fold down each column of the pattern, divided as row_fold.h says.
#include "core/credit.h"
#include "core/long_sums.h"
#include "cuda/pack.h"
#include "cuda/row_fold.h"

namespace jsparse {
namespace cuda {
namespace {

constexpr int kThreads = 256;

template <class A>
struct CreditEntries {
  Credit<A> problem;
  int64_t blocks;  // per item
};

template <class A>
__global__ void __launch_bounds__(kThreads)
    credit_entries(const __grid_constant__ CreditEntries<A> job) {
  BlockIndex block;
  const int64_t entry = block.next(job.blocks) * kThreads + threadIdx.x;
  if (entry >= job.problem.pattern.capacity) return;
  const Credit<A> p = job.problem.item(block.last());
  const int64_t row = RowLine{}.row_at(p.pattern, entry);
  const auto add_to = [&](auto sum) {
    for (int64_t i = row * p.width; row < p.pattern.rows && i < (row + 1) * p.width; ++i) {
      if (p.winners[i] == entry) sum += p.cotangent[i];
    }
    return static_cast<A>(sum);
  };
  p.out[entry] = is_long_dense_sum<A>(p.width) ? add_to(double{}) : add_to(A{});
}

template <class A>
struct CreditDense : Credit<A> {
  struct State {
    A sum = 0;

    JSPARSE_DEVICE void append(const State& later) { sum += later.sum; }
  };

  // With one sum to a thread, float64 throughout takes fewer registers than pieces would.
  struct LongState {
    double sum = 0;

    JSPARSE_DEVICE static bool is_needed(int64_t entries) { return is_long_sum<A>(entries); }
    JSPARSE_DEVICE void append(const State& later) { sum += later.sum; }
    JSPARSE_DEVICE State rounded() const { return {static_cast<A>(sum)}; }
  };

  JSPARSE_DEVICE CreditDense item(int64_t index) const { return {Credit<A>::item(index)}; }

  JSPARSE_DEVICE State term(int64_t entry, int64_t column) const {
    const int32_t col = this->pattern.indices[entry], slot = this->slots[entry];
    const bool live = this->pattern.has_column(col);
    const int64_t at = (live ? col : 0) * this->width + column;
    const bool won = live & (Pack<int32_t, 1>::read_if(live, this->winners + at).at[0] == slot);
    return {Pack<A, 1>::read_if(won, this->cotangent + at).at[0]};
  }

  JSPARSE_DEVICE void write(int64_t row, int64_t column, const State& state) const {
    this->out[row * this->width + column] = state.sum;
  }
};

}  // namespace
}  // namespace cuda

template <class A>
void credit(const Device& device, const Credit<A>& problem) {
  using namespace cuda;
  const int64_t items = problem.batch.count();
  if (problem.slots) {
    return row_fold::run(device, CreditDense<A>{problem}, problem.pattern, problem.width, items);
  }
  const int64_t blocks = ceil_div(problem.pattern.capacity, kThreads);
  launch<credit_entries<A>>(device, {blocks * items, kThreads}, CreditEntries<A>{problem, blocks});
}

template void credit(const Device&, const Credit<float>&);
template void credit(const Device&, const Credit<double>&);

}  // namespace jsparse
