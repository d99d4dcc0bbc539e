// A task is a run of the result's rows, so no sum is shared between tasks. The right matrix's
// values are read many times, so they are first copied into the order in which they are walked.
#include "core/spgemm.h"

#include "cpu/common/device.h"
#include "cpu/common/row_plan.h"
#include "cpu/common/workers.h"
#include "cpu/spgemm/bsr.h"
#include "cpu/spgemm/csr.h"

namespace jsparse {
namespace {

constexpr int64_t kElementsPerTask = 4096;

template <class A>
bool is_in_walked_order(const Spgemm<A>& p) {
  return !p.right.slots && (!p.right_by_columns || p.right.pattern.block_size() == 1);
}

// Copies the right matrix's blocks, each as [depth, columns]. Padding gets zeros.
template <class A>
void pack_right(const Device& device, const Spgemm<A>& p, A* packed) {
  const Walk<const A> right = p.right;
  const int64_t depth = p.left.pattern.block_cols, cols = p.out.pattern.block_cols;
  int64_t depth_stride = right.row_stride(), col_stride = right.col_stride();
  if (p.right_by_columns) std::swap(depth_stride, col_stride);
  const int64_t capacity = right.pattern.capacity, size = depth * cols;
  const int64_t run = ceil_div(kElementsPerTask, size);
  device.parallel_for(
      ceil_div(capacity, run), device.workers_for(4 * capacity * size), [&](int64_t task, int) {
        for (int64_t e = task * run; e < std::min((task + 1) * run, capacity); ++e) {
          const A* from = right.block(e);
          if (size == 1) {
            packed[e] = from ? *from : A{};
            continue;
          }
          for (int64_t k = 0; k < depth; ++k) {
            for (int64_t j = 0; j < cols; ++j) {
              packed[e * size + k * cols + j] = from ? from[k * depth_stride + j * col_stride] : 0;
            }
          }
        }
      });
}

// Clears the slots that no row will write.
template <class A>
void clear_padding(const Walk<A>& out) {
  const Pattern& pattern = out.pattern;
  const int64_t size = pattern.block_size(),
                first = out.slots ? pattern.capacity : pattern.start(0);
  std::fill_n(out.values, first * size, A{});
  std::fill(out.values + std::max(first, pattern.start(pattern.rows)) * size,
            out.values + pattern.capacity * size, A{});
}

template <class Rows, class A>
void multiply(const Device& device, const Spgemm<A>& all) {
  const Pattern &out = all.out.pattern, &left = all.left.pattern, &right = all.right.pattern;
  // About the elementary products, if all rows of the right matrix were as long.
  const double products = 1.0 * (all.right_by_columns ? out : left).capacity * right.capacity /
                          std::max<int64_t>(right.rows, 1);
  const double each = 2 + out.block_size() * left.block_cols / 4;
  const int count = device.workers_for(std::min(products * each + 4.0 * out.capacity, 1e12));
  Scratch scratch;
  Workers<Rows> workers(count, scratch);
  A* packed =
      is_in_walked_order(all) ? nullptr : scratch.take<A>(right.capacity * right.block_size());
  for (int64_t item = 0; item < all.count; ++item) {
    Spgemm<A> p = all.item(item);
    clear_padding(p.out);
    if (packed) pack_right(device, p, packed), p.right.values = packed;
    const auto work_before = [&](int64_t row) {
      return p.out.pattern.start(row) + p.left.pattern.start(row) + row;
    };
    const int64_t grain = ceil_div(kElementsPerTask, out.block_size());
    const int64_t tasks = ceil_div(out.capacity + left.capacity + out.rows, grain);
    const auto cut = [&](int64_t task) {
      return first_row(0, out.rows, [&](int64_t row) { return work_before(row) >= task * grain; });
    };
    device.parallel_for(tasks, count, [&](int64_t task, int worker) {
      const int64_t end = task + 1 == tasks ? out.rows : cut(task + 1);
      for (int64_t row = cut(task); row < end; ++row) workers.get(worker, p).run(p, row);
    });
  }
}

}  // namespace

template <class A>
void spgemm(const Device& device, const Spgemm<A>& p) {
  const Pattern& out = p.out.pattern;
  prefer_huge_pages(p.out.values, p.count * out.capacity * out.block_size() * sizeof(A));
  if (out.block_size() * p.left.pattern.block_cols == 1) {
    multiply<CsrSpgemmRows<A>>(device, p);
  } else {
    multiply<BsrSpgemmRows<A>>(device, p);
  }
}

template void spgemm(const Device&, const Spgemm<float>&);
template void spgemm(const Device&, const Spgemm<double>&);

}  // namespace jsparse
