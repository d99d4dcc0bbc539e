// A task of either op is a rectangle of the result that belongs to one group: up to 256 rows by
// about 1,000 columns. It is a dense product. How the result is cut depends only on the sizes.
#include "core/ragged.h"

#include <vector>

#include "cpu/common/device.h"
#include "cpu/common/workers.h"
#include "cpu/ragged/dense_product.h"

namespace jsparse {
namespace {

// Rows of one matrix of the result.
struct RowBlock {
  Item item;
  int64_t group, matrix;
  Range rows;
};

// A stack of matrices.
struct Result {
  void* data;
  int64_t rows, width;
  bool is_wide;
};

template <class T>
class Worker {
  using A = Accumulator<T>;

 public:
  using Factors = typename DenseProduct<T>::Factors;

  Worker(Scratch& scratch, const Result& result, int64_t most_columns)
      : product_(scratch), result_(result) {
    if (sizeof(T) == sizeof(A) || result.is_wide) return;
    unrounded_ = scratch.take<A>(DenseProduct<T>::kMostRows * most_columns);
  }

  // Writes the sum of the products that for_each_term(add) passes to `add`.
  template <class Terms>
  void write(const RowBlock& block, Range columns, Terms for_each_term) const {
    const int64_t rows = block.rows.size();
    const Panel<A> sums = unrounded_ ? make_panel(unrounded_, rows, columns.size(), columns.size())
                                     : view(matrix<A>(block), block.rows, columns);
    bool any = false;
    for_each_term([&](Dense<const T> left, Dense<const T> right, Range depth) {
      if (depth.size() == 0) return;
      product_.multiply(sums, std::exchange(any, true), {left, right, block.rows, depth, columns});
    });
    for (int64_t i = 0; !any && i < rows; ++i) std::fill_n(sums.row(i), sums.width, A{});
    if (unrounded_) unpack(sums.as_const(), matrix<T>(block), block.rows, columns);
  }

 private:
  template <class E>
  Dense<E> matrix(const RowBlock& block) const {
    const Dense<E> first = {static_cast<E*>(result_.data), result_.rows, result_.width,
                            Layout::kFeaturesFirst};
    return first.item(block.matrix);
  }

  DenseProduct<T> product_;
  Result result_;
  A* unrounded_ = nullptr;
};

template <class T>
void cut_into_blocks(std::vector<RowBlock>& blocks, RowBlock whole) {
  const Panels parts(whole.rows.size(), DenseProduct<T>::kMostRows, kTileRows);
  for (int64_t i = 0, first = whole.rows.begin; i < parts.count(); ++i) {
    whole.rows = {first + parts[i].begin, first + parts[i].end};
    blocks.push_back(whole);
  }
}

// terms(block, add) passes each product of a block to `add`. `depth` is about their total depth.
template <class T, class Terms>
void write_blocks(const Device& device, const Result& result, int64_t matrices,
                  const std::vector<RowBlock>& blocks, double depth, Terms terms) {
  constexpr int64_t kTasksWanted = 16, kStrip = DenseProduct<T>::kStrip;
  const int64_t wanted = ceil_div(result.width, ceil_div(kTasksWanted, std::ssize(blocks)));
  const Panels panels(result.width, std::clamp(wanted, 8 * kStrip, round_up(1024, kStrip)), kStrip);
  const int64_t size = matrices * result.rows * result.width;
  // Reading a weight from memory takes as long as using it for several rows.
  const double rows = matrices * result.rows + 8.0 * blocks.size();
  const int count =
      device.workers_for(std::min(rows * result.width * (depth + 8) / (2 * kLanes<T>), 1e15));
  prefer_huge_pages(result.data, size * (result.is_wide ? sizeof(Accumulator<T>) : sizeof(T)));
  Scratch scratch;
  Workers<Worker<T>> workers(count, scratch);
  device.parallel_for(blocks.size() * panels.count(), count, [&](int64_t task, int id) {
    const RowBlock& block = blocks[task / panels.count()];
    workers.get(id, result, panels.width)
        .write(block, panels[task % panels.count()], [&](auto add) { terms(block, add); });
  });
}

}  // namespace

template <class T>
void ragged_dot(const Device& device, const RaggedDot<T>& problem) {
  const Groups& groups = problem.groups;
  std::vector<RowBlock> blocks;
  for (int64_t index = 0; index < problem.batch.count(); ++index) {
    const Item item = problem.batch.item(index);
    for (int64_t g = -1; g <= groups.count; ++g) {
      cut_into_blocks<T>(blocks, {item, g, item.by_row, groups.rows_of(item, g)});
    }
  }
  const Dense<const T> x = {problem.x, groups.rows, problem.x_width, Layout::kFeaturesFirst};
  const Dense<const T> weights = {
      problem.weights, problem.x_width, problem.y_width,
      problem.transposed ? Layout::kFeaturesLast : Layout::kFeaturesFirst};
  const Result result = {problem.y, groups.rows, problem.y_width, problem.result_is_wide};
  write_blocks<T>(device, result, problem.batch.count(), blocks, problem.x_width,
                  [&](const RowBlock& block, auto add) {
                    if (!groups.has(block.group)) return;
                    add(x.item(block.item.by_col),
                        weights.item(block.item.values * groups.count + block.group),
                        Range{0, problem.x_width});
                  });
}

template <class T>
void ragged_outer(const Device& device, const RaggedOuter<T>& problem) {
  const Groups& groups = problem.groups;
  std::vector<RowBlock> blocks;
  for (int64_t index = 0; index < problem.batch.count(); ++index) {
    const Item item = problem.batch.item(index);
    for (int64_t g = 0; g < groups.count; ++g) {
      cut_into_blocks<T>(blocks, {item, g, item.values * groups.count + g, {0, problem.x_width}});
    }
  }
  const Dense<const T> x_transposed = {problem.x, problem.x_width, groups.rows,
                                       Layout::kFeaturesLast};
  const Dense<const T> y = {problem.y, groups.rows, problem.y_width, Layout::kFeaturesFirst};
  const Result result = {problem.weights, problem.x_width, problem.y_width, problem.result_is_wide};
  const double depth = double(groups.rows) * problem.summed.count() / groups.count;
  write_blocks<T>(device, result, problem.batch.count() * groups.count, blocks, depth,
                  [&](const RowBlock& block, auto add) {
                    for (int64_t term = 0; term < problem.summed.count(); ++term) {
                      const Item item = problem.summed.item(term, block.item);
                      add(x_transposed.item(item.by_col), y.item(item.by_row),
                          groups.rows_of(item, block.group));
                    }
                  });
}

template void ragged_dot(const Device&, const RaggedDot<float>&);
template void ragged_dot(const Device&, const RaggedDot<double>&);
template void ragged_dot(const Device&, const RaggedDot<BFloat16>&);
template void ragged_dot(const Device&, const RaggedDot<Float16>&);
template void ragged_outer(const Device&, const RaggedOuter<float>&);
template void ragged_outer(const Device&, const RaggedOuter<double>&);
template void ragged_outer(const Device&, const RaggedOuter<BFloat16>&);
template void ragged_outer(const Device&, const RaggedOuter<Float16>&);

}  // namespace jsparse
