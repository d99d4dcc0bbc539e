// ragged_dot and ragged_outer, in one kernel. A thread block computes a [128, side] tile of the
// result with the BSR kernels' pipeline. Thread blocks that run together share their rows of x and
// their group's weights, so the L2 cache serves most reads.
//
// That pipeline has no float64. There a thread computes 4 x 4 results straight from global memory.
#include "cuda/common/operand_sizes.h"
#include "cuda/common/tile_product.h"
#include "cuda/ragged/tiles.h"

namespace jsparse {
namespace cuda::ragged {
namespace {

template <class Out, class Product>
JSPARSE_DEVICE void store(const Product& product, Out* corner, int64_t pitch, int rows,
                          int columns) {
  product.template store<false>([&](int row, int column, const typename Product::Result& sums) {
    if (row >= rows || column >= columns) return;
    Out* run = corner + row * pitch + column;
    if (pitch % 4 == 0) return sums.store(run);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (column + i < columns) run[i] = narrow<Out>(sums.at[i]);
    }
  });
}

template <class Config, class T = typename Config::T>
__global__ void __launch_bounds__(kTileThreads, Config::kBlocksPerMultiprocessor)
    multiply(const __grid_constant__ Arguments<T> p) {
  constexpr int kSide = Config::kSide, kDepth = Config::kDepth;
  using Product = TileProduct<Config, OperandTile<Config, kTileLength, kTileLength, kDepth>,
                              OperandTile<Config, kSide, kSide, kDepth>>;
  const ResultTile<T> tile(p, kSide);
  if (tile.rows == 0) return;

  Product product(p.stages);
#pragma unroll 1
  for (int64_t number = 0; number < p.terms; ++number) {
    Term<T> term = tile.term(number);
    __syncthreads();  // the previous term's last step has been read
    product.add(!p.is_outer, p.right_is_transposed, ceil_div(term.depth, kDepth), tile.rows, [&] {
      const int depth = lesser(term.depth, kDepth);
      const typename Product::Patches patches = {{term.left, p.left.pitch, tile.rows, depth},
                                                 {term.right, p.right.pitch, tile.columns, depth}};
      term.left += kDepth * (p.is_outer ? p.left.pitch : 1);
      term.right += kDepth * (p.right_is_transposed ? 1 : p.right.pitch);
      term.depth -= kDepth;
      return patches;
    });
  }
  const auto store_as = [&]<class Out>(Out* result) {
    store(product, result + tile.corner(), p.y_width, tile.rows, tile.columns);
  };
  if (sizeof(T) == 2 && p.result_is_wide) return store_as(static_cast<float*>(p.result));
  store_as(static_cast<T*>(p.result));
}

constexpr int kThreadSide = 4, kFloat64Width = 32, kThreadsAcross = kFloat64Width / kThreadSide;
constexpr int kThreadsDown = kTileLength / kThreadSide;

__global__ void __launch_bounds__(kThreadsDown* kThreadsAcross)
    multiply_float64(const __grid_constant__ Arguments<double> p) {
  const ResultTile<double> tile(p, kFloat64Width);
  const int row = threadIdx.x / kThreadsAcross * kThreadSide;
  const int column = threadIdx.x % kThreadsAcross * kThreadSide;
  if (row >= tile.rows || column >= tile.columns) return;
  const int64_t row_stride = p.is_outer ? 1 : p.left.pitch,
                left_step = p.is_outer ? p.left.pitch : 1;
  const int64_t column_stride = p.right_is_transposed ? p.right.pitch : 1;
  const int64_t right_step = p.right_is_transposed ? 1 : p.right.pitch;

  double sums[kThreadSide][kThreadSide] = {};
#pragma unroll 1
  for (int64_t number = 0; number < p.terms; ++number) {
    const Term<double> term = tile.term(number);
#pragma unroll 2
    for (int64_t k = 0; k < term.depth; ++k) {
      double left[kThreadSide], right[kThreadSide];
#pragma unroll
      for (int i = 0; i < kThreadSide; ++i) {
        left[i] = __ldg(term.left + lesser(row + i, tile.rows - 1) * row_stride + k * left_step);
        right[i] = __ldg(term.right + lesser(column + i, tile.columns - 1) * column_stride +
                         k * right_step);
      }
#pragma unroll
      for (int i = 0; i < kThreadSide * kThreadSide; ++i) {
        sums[i / kThreadSide][i % kThreadSide] += left[i / kThreadSide] * right[i % kThreadSide];
      }
    }
  }
  double* corner = static_cast<double*>(p.result) + tile.corner();
#pragma unroll
  for (int i = 0; i < kThreadSide * kThreadSide; ++i) {
    const int m = row + i / kThreadSide, n = column + i % kThreadSide;
    if (m < tile.rows && n < tile.columns)
      corner[m * p.y_width + n] = sums[i / kThreadSide][i % kThreadSide];
  }
}

// A stack of row-major matrices. The pipeline needs a copy of one whose rows are not whole packs.
template <class T>
Matrix<const T> operand(const Device& device, const T* data, int64_t items, int64_t rows,
                        int64_t width) {
  const Dense<const T> dense = {data, rows, width, Layout::kFeaturesFirst};
  return sizeof(T) == 8 ? in_place(dense) : with_packed_rows(device, dense, items);
}

template <class T>
Arguments<T> arguments_for(const RaggedShape& shape, const Batch& batch, void* result) {
  Arguments<T> p = {};
  p.groups = shape.groups, p.x_width = shape.x_width, p.y_width = shape.y_width;
  p.batch = batch, p.result = result, p.result_is_wide = shape.result_is_wide;
  return p;
}

template <class T>
void run(const Device& device, Arguments<T> p, bool allow_tf32) {
  p.terms = p.summed.count();
  const auto blocks_of_width = [&](int width) {
    p.column_tiles = ceil_div(p.y_width, width);
    return p.batch.count() * p.row_tiles * p.column_tiles;
  };
  const auto run_tiles = [&]<class Config>(Config) {
    fit_to_card<Config>(device, [&]<class Fitted>(Fitted, int stages) {
      const Grid grid = {blocks_of_width(Fitted::kSide), kTileThreads,
                         Fitted::shared_bytes(stages)};
      p.stages = stages;
      launch<multiply<Fitted>>(device, grid, p);
    });
  };
  if constexpr (sizeof(T) == 8) {
    const Grid grid = {blocks_of_width(kFloat64Width), kThreadsDown * kThreadsAcross};
    launch<multiply_float64>(device, grid, p);
  } else {
    if constexpr (sizeof(T) == 4) {
      if (!allow_tf32) return run_tiles(TileConfig<T, 64, false>{});
    }
    run_tiles(TileConfig<T, 128, true>{});
  }
}

}  // namespace
}  // namespace cuda::ragged

template <class T>
void ragged_dot(const Device& device, const RaggedDot<T>& problem) {
  using namespace cuda::ragged;
  const Groups& groups = problem.groups;
  const Item stacks = cuda::stack_sizes(problem.batch);
  const int64_t height = problem.transposed ? problem.y_width : problem.x_width;
  const int64_t width = problem.transposed ? problem.x_width : problem.y_width;
  Arguments<T> p = arguments_for<T>(problem, problem.batch, problem.y);
  p.left = operand(device, problem.x, stacks.by_col, groups.rows, problem.x_width);
  p.right = operand(device, problem.weights, stacks.values * groups.count, height, width);
  p.right_is_transposed = problem.transposed;
  p.row_tiles = groups.rows / cuda::kTileLength + groups.count + 2;
  run(device, p, problem.allow_tf32);
}

template <class T>
void ragged_outer(const Device& device, const RaggedOuter<T>& problem) {
  using namespace cuda::ragged;
  const Groups& groups = problem.groups;
  const Item stacks = cuda::stack_sizes(problem.batch, problem.summed);
  Arguments<T> p = arguments_for<T>(problem, problem.batch, problem.weights);
  p.left = operand(device, problem.x, stacks.by_col, groups.rows, problem.x_width);
  p.right = operand(device, problem.y, stacks.by_row, groups.rows, problem.y_width);
  p.is_outer = true, p.summed = problem.summed;
  p.row_tiles = groups.count * ceil_div(problem.x_width, cuda::kTileLength);
  run(device, p, problem.allow_tf32);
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
