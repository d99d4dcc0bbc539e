// A thread takes one element of the result, which is the dot product of a row of the left matrix
// and a column of the right one. It walks the shorter of those two sorted lists, and searches the
// other. Neighbouring threads share the row, and in a block they share the whole search.
#include "core/long_sums.h"
#include "core/spgemm.h"
#include "cuda/common/row_marks.h"

namespace jsparse {
namespace cuda {
namespace {

constexpr int kThreads = 256;

template <class A>
struct SpgemmJob {
  Spgemm<A> problem;
  int64_t blocks;  // per item
};

// The first entry in `range` whose column is not below `col`. It is usually near the start, so the
// search doubles its step from there.
JSPARSE_DEVICE int64_t gallop(const int32_t* indices, Range range, int32_t col) {
  int64_t low = range.begin, high = range.begin;
  for (int64_t step = 1; high < range.end && indices[high] < col; step *= 2) {
    low = high + 1;
    high = lesser(high + step, range.end);
  }
  while (low < high) {
    const int64_t middle = (low + high) / 2;
    indices[middle] < col ? low = middle + 1 : high = middle;
  }
  return low;
}

// Row `line` of each block in one row of a matrix.
template <class A>
struct Line {
  Walk<const A> walk;
  Range entries;
  int64_t line;

  JSPARSE_DEVICE A at(const A* block, int64_t k) const {
    return block[line * walk.row_stride() + k * walk.col_stride()];
  }
};

template <class Sum, class A>
JSPARSE_DEVICE A dot(const Line<A>& walked, const Line<A>& searched) {
  Sum sum = 0;
  Range rest = searched.entries;
  for (int64_t e = walked.entries.begin; e < walked.entries.end && rest.size() > 0; ++e) {
    const int32_t col = walked.walk.pattern.indices[e];
    rest.begin = gallop(searched.walk.pattern.indices, rest, col);
    if (rest.size() == 0 || searched.walk.pattern.indices[rest.begin] != col) continue;
    const A *first = walked.walk.block(e), *second = searched.walk.block(rest.begin++);
    for (int64_t k = 0; first && second && k < walked.walk.pattern.block_cols; ++k) {
      sum += walked.at(first, k) * searched.at(second, k);
    }
  }
  return static_cast<A>(sum);
}

template <class A>
__global__ void __launch_bounds__(kThreads) take_dots(const __grid_constant__ SpgemmJob<A> job) {
  BlockIndex block;
  const int64_t element = block.next(job.blocks) * kThreads + threadIdx.x;
  const Spgemm<A> p = job.problem.item(block.last());
  const Pattern& out = p.out.pattern;
  const int64_t entry = element / out.block_size(), within = element % out.block_size();
  if (entry >= out.capacity) return;
  const int64_t row = FlatRows{}.row_at(out, entry);
  A result = 0;
  if (row < out.rows && entry >= out.start(row) && out.has_column(out.indices[entry])) {
    const Line<A> left = {p.left, p.left.row(row), within / out.block_cols},
                  right = {p.right, p.right.row(out.indices[entry]), within % out.block_cols};
    const auto sum = [](const Line<A>& shorter, const Line<A>& longer) {
      return is_long_sum<A>(shorter.entries.size(), shorter.walk.pattern.block_cols)
                 ? dot<double>(shorter, longer)
                 : dot<A>(shorter, longer);
    };
    result = left.entries.size() <= right.entries.size() ? sum(left, right) : sum(right, left);
  }
  p.out.values[element] = result;
}

}  // namespace
}  // namespace cuda

template <class A>
void spgemm(const Device& device, const Spgemm<A>& problem) {
  using namespace cuda;
  if (!problem.right_by_columns || problem.out.slots) {
    throw std::invalid_argument("CUDA takes the result by rows and the right matrix by columns");
  }
  const Pattern& out = problem.out.pattern;
  const int64_t blocks = ceil_div(out.capacity * out.block_size(), kThreads);
  launch<take_dots<A>>(device, {blocks * problem.count, kThreads}, SpgemmJob<A>{problem, blocks});
}

template void spgemm(const Device&, const Spgemm<float>&);
template void spgemm(const Device&, const Spgemm<double>&);

}  // namespace jsparse
