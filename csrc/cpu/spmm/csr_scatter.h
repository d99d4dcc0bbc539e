// A transposed spmm for 1 x 1 blocks and a few columns, with lanes along the width. It walks the
// matrix as it is stored, so that it reads the values in order, and adds each term to its sum.
//
// A task is a chunk of the stored rows, with partial sums of its own. These are added in order.
#pragma once

#include "core/products.h"
#include "cpu/common/device.h"
#include "cpu/common/long_sums.h"
#include "cpu/common/panel.h"
#include "cpu/common/row_plan.h"
#include "cpu/common/scratch.h"
#include "cpu/plans/entries.h"

namespace jsparse {

template <class T>
class CsrScatterSpmm {
  using A = Accumulator<T>;

 public:
  // Returns false, and does nothing, if the pattern is corrupt. The width is at most one vector.
  static bool run(const Device& device, const Spmm<T>& p) {
    if (!has_rising_offsets(p.stored())) return false;
    if (first_long_row<A>(p.pattern, {0, p.pattern.rows}) < p.pattern.rows) {
      run<double>(device, p);
    } else {
      run<A>(device, p);
    }
    return true;
  }

 private:
  template <class Sum>
  static void run(const Device& device, const Spmm<T>& p) {
    if (p.x.width == 1) return run<Sum, 1>(device, p);
    with_lanes_for<T>(p.x.width, [&]<int N>() { run<Sum, N>(device, p); });
  }

  template <class Sum, int N>
  static void run(const Device& device, const Spmm<T>& p) {
    constexpr int64_t kMostTasks = 64, kLeastTaskEntries = 16'384, kEntriesPerPartialVector = 128;
    const Pattern stored = p.stored();
    const int64_t work = stored.start(stored.rows) + stored.rows,
                  size = round_up(stored.cols * N, kLanes<T>);
    const RowPlan plan(stored, std::max({ceil_div(work, kMostTasks), kLeastTaskEntries,
                                         size / kLanes<T> * kEntriesPerPartialVector}));
    const int64_t tasks = plan.chunks.size();

    Scratch scratch;
    const Panel<A> x = make_panel(scratch.take<A>(stored.rows * N), stored.rows, N, N);
    pack(p.x, {0, stored.rows}, {0, p.x.width}, x);
    Sum* partial = scratch.take<Sum>(tasks * size);
    device.parallel_for(tasks, device.workers_for(2 * work), [&](int64_t task, int) {
      std::fill_n(partial + task * size, size, Sum{});
      scatter<N>(stored, plan.chunks[task], p.values, x.data, partial + task * size);
    });
    add_pieces(partial, size, tasks, size);
    A* totals = scratch.take<A>(size);
    std::copy_n(partial, size, totals);
    unpack(make_panel<const A>(totals, stored.cols, N, N), p.y, {0, stored.cols}, {0, p.y.width});
  }

  template <int N, class Sum>
  [[gnu::noinline]] static void scatter(const Pattern stored, Chunk chunk, const T* values,
                                        const A* x, Sum* sums) {
    using Lanes = std::conditional_t<N == 1, Sum, Vec<Sum, N>>;
    constexpr int64_t kAhead = 512, kRun = 16;  // entries
    for (int64_t row = chunk.rows.begin; row < chunk.rows.end; ++row) {
      Sum own[N];
      std::copy_n(x + row * N, N, own);
      const auto factors = std::bit_cast<Lanes>(own);
      const auto add = [&](int64_t e) __attribute__((always_inline)) {
        const uint32_t col = stored.indices[e];
        if (!stored.has_column(col)) [[unlikely]]
          return;
        Lanes sum;
        std::memcpy(&sum, sums + size_t{col} * N, sizeof(sum));
        sum += Sum{widen(values[e])} * factors;
        std::memcpy(sums + size_t{col} * N, &sum, sizeof(sum));
      };
      auto [e, end] = chunk.entries(stored, row);
      for (;; e += kRun) {
        prefetch(stored.indices, (e + kAhead) * sizeof(int32_t), 1);
        prefetch(values, (e + kAhead) * sizeof(T), 1);
        if (e + kRun > end) break;
#pragma GCC unroll 16
        for (int i = 0; i < kRun; ++i) add(e + i);
      }
      for (; e < end; ++e) add(e);
    }
  }
};

}  // namespace jsparse
