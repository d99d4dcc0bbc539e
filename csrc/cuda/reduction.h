// The sum that an sddmm forms, over the width and the summed batch axes. When the pattern alone has
// too little work to fill the card, the sum is split into parts, which a second kernel adds in
// order.
#pragma once

#include "core/ops.h"
#include "cuda/staging.h"

namespace jsparse::cuda {

template <class T>
struct Reduction {
  Batch summed;
  int64_t width;
  int64_t steps_per_item, steps, steps_per_part, parts;
  // Where sums go, [part, result]. One of the two is null.
  T* rounded;
  Accumulator<T>* unrounded;
  int64_t results;

  JSPARSE_DEVICE Range steps_of(int64_t part) const {
    return {part * steps_per_part, lesser((part + 1) * steps_per_part, steps)};
  }

  template <int kSize>
  JSPARSE_DEVICE void store(int64_t part, int64_t result,
                            const Pack<Accumulator<T>, kSize>& sums) const {
    if (sizeof(T) == 2 && rounded) {
      sums.store(rounded + result);
    } else {
      sums.store(unrounded + part * results + result);
    }
  }

  void clear(const Device& device) const {
    if (rounded) return fill_with_zeros(device, rounded, results);
    fill_with_zeros(device, unrounded, parts * results);
  }
};

template <class Out>
struct AddParts {
  static constexpr int kThreads = 256;
  const Accumulator<Out>* sums;
  int64_t parts, results;
  Out* out;
};

// One thread per result.
template <class Out>
__global__ void __launch_bounds__(AddParts<Out>::kThreads)
    add_parts(const __grid_constant__ AddParts<Out> p) {
  const int64_t result = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (result >= p.results) return;
  Accumulator<Out> sum = 0;
#pragma unroll 4
  for (int64_t part = 0; part < p.parts; ++part) sum += __ldg(p.sums + part * p.results + result);
  p.out[result] = narrow<Out>(sum);
}

template <class T, class Out>
int64_t result_count(const Sddmm<T, Out>& problem) {
  return problem.batch.count() * problem.pattern.capacity * problem.pattern.block_size();
}

// Calls run(reduction) for a kernel that has `blocks` thread blocks per part, and that covers
// `step` columns at a time.
template <class T, class Out, class Run>
void reduce(const Device& device, const Sddmm<T, Out>& problem, int64_t blocks, int step, Run run) {
  constexpr int64_t kMinStepsPerPart = 8;
  Reduction<T> r = {problem.summed, problem.a.width, ceil_div(problem.a.width, step)};
  r.steps = r.steps_per_item * problem.summed.count();
  r.results = result_count(problem);
  const int64_t budget = partial_sum_budget(problem.pattern, problem.a, problem.b,
                                            stack_sizes(problem.batch, problem.summed));
  const int64_t most = lesser(r.steps / kMinStepsPerPart, budget / r.results);
  r.steps_per_part = ceil_div(r.steps, greater(lesser(Device::kBlocksToFill / blocks, most), 1));
  r.parts = ceil_div(r.steps, r.steps_per_part);

  if (r.parts > 1) {
    r.unrounded = device.take<Accumulator<T>>(r.parts * r.results);
  } else if constexpr (sizeof(Out) == 2) {
    r.rounded = problem.values;
  } else {
    r.unrounded = problem.values;
  }
  run(r);
  if (r.parts == 1) return;
  constexpr int kThreads = AddParts<Out>::kThreads;
  launch<add_parts<Out>>(device, {ceil_div(r.results, kThreads), kThreads},
                         AddParts<Out>{r.unrounded, r.parts, r.results, problem.values});
}

}  // namespace jsparse::cuda
