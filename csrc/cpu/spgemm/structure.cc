// A task is a run of rows. One pass counts each row's distinct columns, and a second writes them.
#include "cpu/spgemm/structure.h"

#include <algorithm>
#include <limits>
#include <vector>

#include "cpu/common/device.h"

namespace jsparse {
namespace {

class RowColumns {
 public:
  // The distinct columns of one row of the product, in no order.
  std::span<int32_t> find(const Pattern left, const Pattern right, int64_t row) {
    // The list has a spare place, to which a column that was already seen is written.
    is_seen_.resize(right.cols), columns_.resize(right.cols + 1);
    uint8_t* __restrict is_seen = is_seen_.data();
    int32_t* __restrict columns = columns_.data();
    size_t count = 0;
    for (int64_t e = left.start(row), end = left.start(row + 1); e < end; ++e) {
      const int32_t k = left.indices[e];
      if (!left.has_column(k)) continue;
      for (int64_t t = right.start(k), last = right.start(k + 1); t < last; ++t) {
        const int32_t col = right.indices[t];
        if (!right.has_column(col)) continue;
        columns[count] = col;
        count += !is_seen[col];
        is_seen[col] = true;
      }
    }
    for (size_t i = 0; i < count; ++i) is_seen[columns[i]] = false;
    return {columns, count};
  }

 private:
  std::vector<uint8_t> is_seen_;
  std::vector<int32_t> columns_;
};

}  // namespace

int32_t spgemm_structure(const Device& device, const Pattern& left, const Pattern& right,
                         std::span<int32_t> indptr, std::span<int32_t> indices) {
  constexpr int64_t kRowsPerTask = 64;
  const int64_t terms = left.capacity * ceil_div(right.capacity, std::max<int64_t>(right.rows, 1));
  std::vector<RowColumns> workers(device.workers_for(terms));
  const auto for_each_row = [&](auto body) {
    device.parallel_for(ceil_div(left.rows, kRowsPerTask), workers.size(),
                        [&](int64_t task, int worker) {
                          const int64_t end = std::min((task + 1) * kRowsPerTask, left.rows);
                          for (int64_t row = task * kRowsPerTask; row < end; ++row)
                            body(row, workers[worker]);
                        });
  };
  for_each_row(
      [&](int64_t row, RowColumns& own) { indptr[row + 1] = own.find(left, right, row).size(); });
  int64_t total = indptr[0] = 0;
  for (int32_t& offset : indptr.subspan(1)) {
    total += offset;
    offset = std::min<int64_t>(total, indices.size());
  }
  for_each_row([&](int64_t row, RowColumns& own) {
    if (indptr[row] == indptr[row + 1]) return;
    const std::span<int32_t> columns = own.find(left, right, row);
    std::ranges::sort(columns);
    std::copy_n(columns.begin(), indptr[row + 1] - indptr[row], indices.begin() + indptr[row]);
  });
  std::ranges::fill(indices.subspan(indptr.back()), -1);
  return std::min<int64_t>(total, std::numeric_limits<int32_t>::max());
}

}  // namespace jsparse
