// A task is a run of rows. A vector of columns stays in registers while a row's entries go by; the
// first pass brings the rows of x into the cache for the others.
#include "core/tables.h"
#include "cpu/device.h"
#include "cpu/elements.h"

namespace jsparse {
namespace {

constexpr int kEntriesAhead = 24;

// x and y have their features first.
template <class T>
void find_winners(const Spmm<T>& p, int32_t* winners, Range rows) {
  using V = Wide<T>;
  using Entries = decltype(V{} < V{});
  const Pattern pattern = p.pattern;
  const int64_t width = p.x.width, row_bytes = width * sizeof(T);
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const Range entries = {pattern.start(row), pattern.start(row + 1)};
    for (int64_t column = 0; column < width; column += kLanes<T>) {
      const int64_t count = std::min<int64_t>(width - column, kLanes<T>);
      const Prefix<T> part(count, p.x.data + p.x.size());
      V best = {}, picked = {};
      Entries winner = Entries{} - 1;
      for (int64_t e = entries.begin; e < entries.end; ++e) {
        if (column == 0) {
          const int32_t ahead = pattern.indices[std::min(e + kEntriesAhead, pattern.capacity - 1)];
          prefetch<Cache::kL2>(p.x.data, ahead * row_bytes, std::min<int64_t>(row_bytes, 512));
        }
        if (!pattern.has_column(pattern.indices[e])) continue;
        const V element = part.load(p.x.data + pattern.indices[e] * width + column);
        const V candidate = widen(p.values[e]) * element;
        const Entries wins = beats(candidate, best, winner);
        best = wins ? candidate : best;
        picked = wins ? element : picked;
        winner = wins ? Entries{} + static_cast<int32_t>(e) : winner;
      }
      part.store(p.y.data + row * width + column, picked);
      for (int i = 0; i < count; ++i) winners[row * width + column + i] = winner[i];
    }
  }
}

}  // namespace

template <class T>
void row_max(const Device& device, const RowMax<T>& problem) {
  constexpr int64_t kEntriesPerTask = 2048;
  const Spmm<T>& all = problem.product;
  const Pattern& pattern = all.pattern;
  // With features last, each column is a problem of its own, of width 1.
  const int64_t slices = all.x.features_first() ? 1 : all.x.width;
  const int64_t runs = std::min(pattern.rows, ceil_div(pattern.capacity, kEntriesPerTask));
  const int64_t problems = all.batch.count() * slices;
  const int64_t cycles = 8 * pattern.capacity * ceil_div(all.x.width / slices, kLanes<T>);
  device.parallel_for(problems * runs, device.workers_for(problems * cycles),
                      [&](int64_t task, int) {
                        const int64_t run = task % runs, slice = task / runs % slices;
                        Spmm<T> p = all.item(task / runs / slices);
                        p.x.width = p.y.width = all.x.width / slices;
                        p.x = p.x.item(slice), p.y = p.y.item(slice);
                        find_winners(p, problem.winners + (p.y.data - all.y.data),
                                     {pattern.rows * run / runs, pattern.rows * (run + 1) / runs});
                      });
}

template void row_max(const Device&, const RowMax<float>&);
template void row_max(const Device&, const RowMax<double>&);
template void row_max(const Device&, const RowMax<BFloat16>&);
template void row_max(const Device&, const RowMax<Float16>&);

}  // namespace jsparse
