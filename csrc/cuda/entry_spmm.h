// spmm entry by entry: for CSR, and for the block shapes and dtypes that have no tile kernel.
//
// Entries and row ends form one list (the "merge path"), which is cut into equal spans, so hub rows
// and empty rows cost their share. A thread block takes one span and one panel of columns, and
// cuts the span again among workers. A worker is 1 to 32 lanes with one pack of columns each.
// A row's pieces are added in a fixed order: by a scan within a span, and by a second kernel across
// spans. With blocks, each row within the blocks is a CSR matrix of its own.
#pragma once

#include <bit>

#include "core/ops.h"
#include "cuda/long_sums.h"
#include "cuda/rows.h"
#include "cuda/staging.h"

namespace jsparse::cuda::entry_spmm {

inline constexpr int kThreads = 256;
inline constexpr int kWarps = kThreads / kWarpSize;
// Places on the path per worker. Odd numbers keep the workers in different banks.
inline constexpr int kMinShare = 7, kVectorShare = 15, kMaxShare = 63;

template <class T>
struct Arguments {
  Pattern pattern;
  const int32_t* slots;
  const T* values;  // null if all are 1
  Matrix<const T> x;
  Matrix<T> y;
  Batch batch;
  int64_t width;
  int lane_bits, share;
  int64_t spans, panels;
  RowMarks marks;
  int64_t first_job;  // a job is one panel of one product
  // [job, span, row within a block, 2, panel]: the span's part of the first row that ends in it,
  // and of the row that it leaves unfinished.
  Accumulator<T>* pieces;

  JSPARSE_HOST_DEVICE int lanes() const { return 1 << lane_bits; }
  JSPARSE_HOST_DEVICE int span_size() const { return (kThreads >> lane_bits) * share; }
  JSPARSE_HOST_DEVICE RowLine line() const { return {pattern.block_cols, 1}; }
};

// What both kernels know of a thread's span and columns.
template <class T, int kSize>
struct Span {
  int64_t index, inner_row;
  Item item;
  Pattern pattern;
  const int32_t* marks;
  int32_t first_row, rows;  // those that end here
  int64_t column;
  bool has_columns;
  Accumulator<T>*first_piece, *last_piece;
  T* y;
  int64_t y_pitch;

  JSPARSE_DEVICE explicit Span(const Arguments<T>& p) {
    BlockIndex block;
    inner_row = block.next(p.pattern.block_rows);
    index = block.next(p.spans);
    const int64_t job = p.first_job + block.last();
    item = p.batch.item(job / p.panels);
    pattern = p.pattern.item(item.pattern);
    marks = p.marks.of(item);
    first_row = marks[index];
    rows = marks[index + 1] - first_row;
    const int panel = p.lanes() * kSize, offset = (threadIdx.x & (p.lanes() - 1)) * kSize;
    column = job % p.panels * panel + offset;
    has_columns = column < p.width;
    first_piece = p.pieces + int64_t{blockIdx.x} * 2 * panel + offset;
    last_piece = first_piece + panel;
    y = p.y.at(item.by_row, first_row * pattern.block_rows + inner_row, column);
    y_pitch = p.y.pitch * pattern.block_rows;
  }
};

// An entry in shared memory. For a vector it is the whole product: those loads go best all at once.
template <class T, bool kVector>
struct alignas(2 * sizeof(Accumulator<T>)) Term {
  Accumulator<T> value;
  int32_t feature;  // -1 for padding
};
template <class T>
struct Term<T, true> {
  Accumulator<T> value;
};

template <class T, int kSize, bool kVector>
struct Shared {
  Accumulator<T>* warp_sums;  // [warp, panel]: each warp's unfinished row
  Term<T, kVector>* terms;    // [span]
  int32_t* warp_rows;         // [warp]: which row that is
  uint16_t* row_ends;         // [span]

  JSPARSE_HOST_DEVICE static int bytes(const Arguments<T>& p) {
    return kWarps * (p.lanes() * kSize * sizeof(*warp_sums) + sizeof(*warp_rows)) +
           p.span_size() * (sizeof(*terms) + sizeof(*row_ends));
  }

  JSPARSE_DEVICE explicit Shared(const Arguments<T>& p)
      : warp_sums(reinterpret_cast<Accumulator<T>*>(shared_memory())),
        terms(reinterpret_cast<Term<T, kVector>*>(warp_sums + kWarps * p.lanes() * kSize)),
        warp_rows(reinterpret_cast<int32_t*>(terms + p.span_size())),
        row_ends(reinterpret_cast<uint16_t*>(warp_rows + kWarps)) {}
};

// Reads `count` entries from `begin` on, counting each column of a block as an entry.
// CSR has a copy of its own, since a vector product has few instructions to spare.
template <bool kBlocks, class T, int kSize, bool kVector>
JSPARSE_DEVICE void load_terms(const Arguments<T>& p, const Span<T, kSize>& span, int64_t begin,
                               int count, Term<T, kVector>* terms) {
  constexpr int kAtOnce = kVector && !kBlocks ? 8 : 2;
  const Pattern& pattern = span.pattern;
  const unsigned block_cols = kBlocks ? pattern.block_cols : 1, capacity = pattern.capacity;
  const int64_t block_size = kBlocks ? pattern.block_size() : 1;
  const unsigned first_entry = begin / block_cols, phase = begin % block_cols;
  const unsigned first_live = pattern.start(0);
  const int32_t* slots = p.slots ? p.slots + span.item.pattern * capacity : nullptr;
  const int64_t first_value =
      span.item.values * capacity * block_size + span.inner_row * (slots ? 1 : block_cols);
  const int64_t value_stride = slots ? pattern.block_rows : 1;
  const T* x = p.x.at(span.item.by_col, 0, 0);

  for (int base = threadIdx.x; base < count; base += kAtOnce * kThreads) {
    int32_t cols[kAtOnce];
    unsigned stored_at[kAtOnce], inner_cols[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const unsigned place = phase + base + i * kThreads, entry = first_entry + place / block_cols;
      const bool live = base + i * kThreads < count && entry >= first_live;
      inner_cols[i] = place % block_cols;
      cols[i] = live ? __ldg(pattern.indices + entry) : -1;
      stored_at[i] = live && slots ? __ldg(slots + entry) : entry;
    }
    Term<T, kVector> loaded[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const bool live = pattern.has_column(cols[i]) && stored_at[i] < capacity;
      const int32_t feature =
          live ? static_cast<int32_t>(cols[i] * block_cols + inner_cols[i]) : -1;
      const int64_t value = first_value + stored_at[i] * block_size + inner_cols[i] * value_stride;
      const Pack<T, 1> stored = Pack<T, 1>::read_if(live && p.values, p.values + value);
      loaded[i].value = p.values ? widen(stored.at[0]) : 1;
      if constexpr (kVector) {
        loaded[i].value *= widen(Pack<T, 1>::read_if(live, x + feature).at[0]);
      } else {
        loaded[i].feature = feature;
      }
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (base + i * kThreads < count) terms[base + i * kThreads] = loaded[i];
    }
  }
}

// A span's merge path. Rows and entries count from the span's first.
struct Path {
  const uint16_t* row_ends;
  int rows, entries, size;

  // Only a corrupt indptr puts more rows in a span than it has places.
  JSPARSE_DEVICE int end_of(int row) const { return row_ends[lesser(row, size - 1)]; }

  // How many rows end before `place`.
  JSPARSE_DEVICE int rows_before(int place) const {
    if (place >= size) return rows;
    int low = 0, high = rows;
    while (low < high) {
      const int middle = low + (high - low) / 2;
      if (end_of(middle) < place - middle) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low;
  }
};

// What a worker has left after its walk: it has stored the rows in between.
template <class Sum>
struct Leftovers {
  int first_row, last_row;
  Sum first, last;  // `first` is set if first_row < last_row
};

template <class T, int kSize, bool kVector, class Sum = Pack<Accumulator<T>, kSize>>
JSPARSE_DEVICE Leftovers<Sum> walk(const Arguments<T>& p, const Span<T, kSize>& span,
                                   const Path& path, const Term<T, kVector>* terms) {
  const int place = (threadIdx.x >> p.lane_bits) * p.share;
  Leftovers<Sum> left = {path.rows_before(place), path.rows_before(place + p.share), {}, {}};
  const int end = lesser(place + p.share - left.last_row, path.entries);

  int row = left.first_row;
  const auto end_of_row = [&] { return row < left.last_row ? path.end_of(row) : INT32_MAX; };
  int row_end = end_of_row();
  const auto finish_rows_before = [&](int entry) {
#pragma unroll 1
    while (row_end <= entry) {
      if (row == left.first_row) {
        left.first = left.last;
      } else if (span.has_columns) {
        left.last.store(span.y + row * span.y_pitch);
      }
      left.last = {};
      ++row;
      row_end = end_of_row();
    }
  };

  if constexpr (kVector) {
    for (int entry = place - left.first_row; entry < end; ++entry) {
      finish_rows_before(entry);
      left.last.at[0] += terms[entry].value;
    }
  } else {
    constexpr int kLoadsInFlight = kSize == 1 && sizeof(T) <= 4 ? 8 : 4;
    const T* x = p.x.at(span.item.by_col, 0, span.column);
    const uint32_t packs_per_feature = p.x.pitch / kSize;
#pragma unroll 1
    for (int entry = place - left.first_row; entry < end; entry += kLoadsInFlight) {
      Accumulator<T> values[kLoadsInFlight];
      Pack<T, kSize> gathered[kLoadsInFlight];
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        const auto term = entry + i < end ? terms[entry + i] : Term<T, false>{0, -1};
        values[i] = term.value;
        const uint64_t pack = uint64_t{packs_per_feature} * static_cast<uint32_t>(term.feature);
        gathered[i] =
            Pack<T, kSize>::read_if(term.feature >= 0 && span.has_columns, x + pack * kSize);
      }
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        finish_rows_before(entry + i);
#pragma unroll
        for (int j = 0; j < kSize; ++j) left.last.at[j] += values[i] * widen(gathered[i].at[j]);
      }
    }
  }
  finish_rows_before(INT32_MAX - 1);
  return left;
}

// What the earlier workers of the thread block have added to this worker's first row.
template <class T, int kSize, bool kVector, class Sum>
JSPARSE_DEVICE Sum carried_in(const Arguments<T>& p, const Shared<T, kSize, kVector>& shared,
                              const Leftovers<Sum>& left) {
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize, lanes = p.lanes();
  Sum running = left.last;
  for (int distance = lanes; distance < kWarpSize; distance *= 2) {
    const Sum earlier = running.from_below(distance);
    const int earlier_row = __shfl_up_sync(kAllLanes, left.last_row, distance);
    if (lane >= distance && earlier_row == left.last_row) running += earlier;
  }
  Accumulator<T>* warp_sums = shared.warp_sums + (lane & (lanes - 1)) * kSize;
  if (lane >= kWarpSize - lanes) running.store(warp_sums + warp * lanes * kSize);
  if (lane == kWarpSize - 1) shared.warp_rows[warp] = left.last_row;

  Sum carried = {};
  if (lanes < kWarpSize) {
    const Sum previous = running.from_below(lanes);
    if (lane >= lanes) carried = previous;
  }
  __syncthreads();
  for (int other = warp - 1; other >= 0 && shared.warp_rows[other] == left.first_row; --other) {
    carried += Sum::load(warp_sums + other * lanes * kSize);
  }
  return carried;
}

template <class T, int kSize, bool kVector>
__global__ void __launch_bounds__(kThreads, kSize == 8 || sizeof(T) == 8 ? 3 : 4)
    multiply(const __grid_constant__ Arguments<T> p) {
  const Span<T, kSize> span(p);
  const Pattern& pattern = span.pattern;
  if (span.first_row == pattern.rows) return;  // only padding is left

  const Shared<T, kSize, kVector> shared(p);
  const int size = p.span_size();
  const int64_t begin = span.index * size - span.first_row;
  const int entries = count_before(pattern.start(pattern.rows) * pattern.block_cols, begin,
                                   greater(size - span.rows, 0));
  for (int row = threadIdx.x; row < lesser(span.rows, size); row += kThreads) {
    const int64_t end = pattern.start(span.first_row + row + 1) * pattern.block_cols;
    shared.row_ends[row] = count_before(end, begin, entries);
  }
  if (pattern.block_size() == 1) {
    load_terms<false>(p, span, begin, entries, shared.terms);
  } else {
    load_terms<true>(p, span, begin, entries, shared.terms);
  }
  __syncthreads();

  auto left = walk(p, span, Path{shared.row_ends, span.rows, entries, size}, shared.terms);
  const auto carried = carried_in(p, shared, left);
  if (!span.has_columns) return;
  if (left.first_row == left.last_row) {
    left.last += carried;
  } else {
    left.first += carried;
    if (left.first_row == 0) {
      left.first.store(span.first_piece);
    } else {
      left.first.store(span.y + left.first_row * span.y_pitch);
    }
  }
  if (static_cast<int>(threadIdx.x) >= kThreads - p.lanes()) left.last.store(span.last_piece);
}

// A thread block finishes the first row that ends in a span. Its workers share a hub's pieces.
template <class T, int kSize>
__global__ void __launch_bounds__(kThreads, 4) join(const __grid_constant__ Arguments<T> p) {
  using Sum = Pack<Accumulator<T>, kSize>;
  const Span<T, kSize> span(p);
  if (span.rows == 0) return;
  const int64_t first_span = p.line().start(span.pattern, span.first_row) / p.span_size();
  const bool began_earlier =
      first_span < span.index && span.marks[first_span + 1] == span.first_row;
  const int64_t pieces = began_earlier ? span.index - first_span : 0;
  const int worker = threadIdx.x >> p.lane_bits, workers = blockDim.x >> p.lane_bits;
  const int panel = p.lanes() * kSize;

  Sum sum = {};
  if (span.has_columns) {
    if (worker == 0) sum = Sum::read(span.first_piece);
    const int64_t stride = span.pattern.block_rows * 2 * panel;
    const auto add = [&](Range some, Sum& part) {
#pragma unroll 4
      for (int64_t piece = some.begin + worker; piece < some.end; piece += workers) {
        part += Sum::read(span.last_piece - (piece + 1) * stride);
      }
    };
    const int length = kTermsPerPiece * workers;
    // Half precision would round away the gain, and its totals would not fit in registers.
    add_terms(std::is_same_v<T, float> && pieces > length, {0, pieces}, sum, add, length);
  }
  if (pieces > 1) {
    Accumulator<T>* sums = reinterpret_cast<Accumulator<T>*>(shared_memory()) + threadIdx.x * kSize;
    sum.store(sums);
    __syncthreads();
    const int others = worker == 0 ? lesser(pieces, workers) : 0;
    for (int other = 1; other < others; ++other) sum += Sum::load(sums + other * panel);
  }
  if (worker == 0 && span.has_columns) sum.store(span.y);
}

template <class T, int kSize, bool kVector = false>
void run(const Device& device, const Spmm<T>& problem, Matrix<const T> x, Matrix<T> y) {
  const Pattern& pattern = problem.pattern;
  const Item stacks = stack_sizes(problem.batch);
  const int64_t width = problem.y.width, packs = ceil_div(width, kSize);
  Arguments<T> p = {pattern, problem.slots, problem.values, x, y, problem.batch, width};
  p.lane_bits = std::bit_width(static_cast<uint64_t>(lesser(packs, kWarpSize) - 1));
  p.panels = ceil_div(packs, p.lanes());
  const int64_t jobs = problem.batch.count() * p.panels;

  // Long spans have less to join, but a small product needs short ones to fill the card.
  const auto spans = [&] { return ceil_div(p.line().length(pattern), p.span_size()); };
  p.share = kVector ? kVectorShare : lesser((kMinShare + 1) * p.lanes() - 1, kMaxShare);
  while (p.share > kMinShare && jobs * spans() * pattern.block_rows < Device::kBlocksToFill) {
    p.share /= 2;
  }
  p.spans = spans();
  p.marks = mark_rows(device, pattern, stacks.pattern, p.line(), p.span_size(), p.spans + 1);

  // Pieces for all jobs at once would grow as entries x width, so the jobs may have to take turns.
  const int64_t blocks = p.spans * pattern.block_rows, pieces = blocks * 2 * p.lanes() * kSize;
  const int64_t budget = greater(partial_sum_budget(pattern, problem.y, problem.x, stacks),
                                 Device::kBlocksToFill * 2 * p.lanes() * kSize);
  const int64_t at_once = lesser(greater(lesser(budget / pieces, kMaxBlocks / blocks), 1), jobs);
  p.pieces = device.take<Accumulator<T>>(at_once * pieces);

  const int join_threads = greater(kWarps * p.lanes(), kWarpSize);
  const int join_bytes = join_threads * kSize * sizeof(Accumulator<T>);
  for (p.first_job = 0; p.first_job < jobs; p.first_job += at_once) {
    const int64_t grid = lesser(at_once, jobs - p.first_job) * blocks;
    launch<multiply<T, kSize, kVector>>(device,
                                        {grid, kThreads, Shared<T, kSize, kVector>::bytes(p)}, p);
    launch<join<T, kSize>>(device, {grid, join_threads, join_bytes}, p);
  }
}

template <class T>
void run(const Device& device, const Spmm<T>& problem) {
  if (problem.x.features > INT32_MAX || problem.x.width > INT32_MAX) {
    throw std::invalid_argument("on a GPU, each axis of this dense operand must be below 2^31");
  }
  if (problem.y.width == 1) {
    return run<T, 1, true>(device, problem, in_place(problem.x), in_place(problem.y));
  }
  const Item stacks = stack_sizes(problem.batch);
  const Pattern& pattern = problem.pattern;
  const int64_t rows_read = problem.batch.count() * pattern.capacity * pattern.block_size();
  if (problem.y.features_first() && is_read_unpacked(problem.x, stacks.by_col, rows_read)) {
    return run<T, 1>(device, problem, in_place(problem.x), in_place(problem.y));
  }
  // With features last, a gather would use one element of each 32-byte sector that it fetches.
  const Matrix<const T> x = with_packed_rows(device, problem.x, stacks.by_col);
  write_packed_rows(device, problem.y, stacks.by_row,
                    [&](Matrix<T> y) { run<T, kPackSize<T>>(device, problem, x, y); });
}

}  // namespace jsparse::cuda::entry_spmm
