// A dense matrix product on the register tiles, blocked for the caches as in Goto and van de
// Geijn's "Anatomy of High-Performance Matrix Multiplication".
//
// The right operand is cut into strips, each as wide as a register tile and deep enough to fill the
// L1 cache. All rows of the left operand, which stay in the L2 cache, pass over one strip at a
// time. Meanwhile the next strips are fetched from memory.
#pragma once

#include "cpu/common/panel.h"
#include "cpu/common/register_tile.h"
#include "cpu/common/scratch.h"

namespace jsparse {

template <class T>
class DenseProduct {
  using A = Accumulator<T>;
  static constexpr int N = kLanes<A>;

 public:
  static constexpr int64_t kStrip = kTileVectors * N, kMostRows = 256;

  // left is [rows, depth] and right is [depth, columns], each in either layout.
  struct Factors {
    Dense<const T> left, right;
    Range rows, depth, columns;
  };

  explicit DenseProduct(Scratch& scratch)
      : left_(scratch.take<A>(kMostRows * kLeftStride)),
        strips_(scratch.take<A>(kMostDepth * kBlockColumns)) {}

  // Writes the product to `sums`, or adds it. The depth must not be empty.
  void multiply(Panel<A> sums, bool adds, const Factors& f) const {
    const bool streams = f.rows.size() <= kFewRows && f.right.features_first();
    const Panels depths(f.depth.size(), kMostDepth, N);
    for (int64_t i = 0; i < depths.count(); ++i, adds = true) {
      const Range depth = shifted(depths[i], f.depth.begin);
      const Panel<A> left = make_panel(left_, f.rows.size(), kLeftStride, depth.size());
      pack(f.left, f.rows, depth, left);
      Factors part = f;
      part.depth = depth;
      if (streams) part.columns.begin += stream(sums, adds, left, part);
      const Range next_depth =
          i + 1 < depths.count() ? shifted(depths[i + 1], f.depth.begin) : Range{};
      Panel<A> rest = sums;
      rest.data += part.columns.begin - f.columns.begin;
      multiply_blocks(rest, adds, left, part, next_depth);
    }
  }

 private:
  static constexpr int64_t kMostDepth = kL1Bytes * 3 / 4 / (kStrip * sizeof(A));
  // The padding keeps rows out of each other's cache sets.
  static constexpr int64_t kLeftStride = kMostDepth + N;
  static constexpr int64_t kBlockColumns = 4 * kStrip;
  // With up to this many rows, copying a strip would take about as long as using it.
  static constexpr int64_t kFewRows = 2 * kTileRows;

  static Range shifted(Range range, int64_t by) { return {range.begin + by, range.end + by}; }

  // Hands out the lines of a part of the right operand, a few for each tile.
  class Prefetcher {
   public:
    Prefetcher(Dense<const T> from, Range depth, Range columns, int64_t tiles)
        : part_(view(from, depth, columns)),
          rows_(std::min(depth.size(), columns.size()) <= 0
                    ? 0
                    : (from.features_first() ? depth : columns).size()),
          bytes_(part_.width * sizeof(T) + kLineBytes / 2),
          per_tile_(ceil_div(rows_ * ceil_div(bytes_, kLineBytes), tiles)) {}

    JSPARSE_INLINE void fetch_some() {
      for (int64_t i = 0; i < per_tile_ && row_ < rows_; ++i) {
        prefetch<Cache::kL2>(part_.row(row_), offset_, 1);
        if ((offset_ += kLineBytes) >= bytes_) offset_ = 0, ++row_;
      }
    }

   private:
    Panel<const T> part_;
    int64_t rows_, bytes_, per_tile_, row_ = 0, offset_ = 0;
  };

  void multiply_blocks(Panel<A> sums, bool adds, Panel<A> left, const Factors& f,
                       Range next_depth) const {
    const Panels blocks(f.columns.size(), kBlockColumns);
    const int64_t depth = f.depth.size(), rows = f.rows.size();
    for (int64_t b = 0; b < blocks.count(); ++b) {
      const Range block = blocks[b];
      pack_strips(f.right, f.depth, shifted(block, f.columns.begin));
      const bool is_last = b + 1 == blocks.count();
      Prefetcher next(f.right, is_last ? next_depth : f.depth,
                      shifted(blocks[is_last ? 0 : b + 1], f.columns.begin),
                      ceil_div(block.size(), kStrip) * ceil_div(rows, kTileRows));
      for (int64_t column = 0; column < block.size(); column += kStrip) {
        const int64_t width = std::min(kStrip, block.size() - column);
        const Panel<A> to = {sums.data + block.begin + column, sums.stride, width, sums.end};
        with_constant<kTileVectors>(ceil_div(width, N), [&]<int V>() {
          multiply_strip<V>(to, adds, left, rows, strips_ + column * depth, next);
        });
      }
    }
  }

  void pack_strips(Dense<const T> from, Range depth, Range columns) const {
    const int64_t whole = from.features_first() ? columns.size() / kStrip * kStrip : 0;
    // Row by row, which is how the operand lies in memory.
    for (int64_t k = 0; whole > 0 && k < depth.size(); ++k) {
      const T* row = from.at(depth.begin + k, columns.begin);
      for (int64_t column = 0; column < whole; column += kStrip) {
        A* to = strips_ + column * depth.size() + k * kStrip;
        for (int v = 0; v < kTileVectors; ++v) store(to + v * N, load(row + column + v * N));
      }
    }
    for (int64_t column = whole; column < columns.size(); column += kStrip) {
      const Range own = {column, std::min(column + kStrip, columns.size())};
      pack(from, depth, shifted(own, columns.begin),
           make_panel(strips_ + column * depth.size(), depth.size(), kStrip,
                      round_up(own.size(), N)));
    }
  }

  template <int V>
  [[gnu::noinline]] static void multiply_strip(Panel<A> sums, bool adds, Panel<A> left,
                                               int64_t rows, const A* strip, Prefetcher& next) {
    const A* vectors[V];
    for (int v = 0; v < V; ++v) vectors[v] = strip + v * N;
    const PartialVector<A> last(sums.width - (V - 1) * N);
    const bool is_whole = sums.width == V * N;
    for_each_row_tile<V == 1 ? 8 : kTileRows>(rows, [&]<int R>(int64_t row) {
      next.fetch_some();
      for (int i = 0; i < R; ++i) prefetch(sums.row(row + i), 0, (V + 1) * kVectorBytes);
      Tile<A, R, V> tile = {};
      tile.accumulate(left.row(row), kLeftStride, 1, vectors, kStrip, left.width);
      tile.for_each([&](Vec<A> sum, int i, int v) __attribute__((always_inline)) {
        A* to = sums.row(row + i) + v * N;
        if (v < V - 1 || is_whole) return store(to, adds ? load(to) + sum : sum);
        last.store(to, adds ? last.load(to) + sum : sum);
      });
    });
  }

  // For few rows. It reads the right operand in place and in order, a few rows at a time, and keeps
  // the sums in the L1 cache. Returns how many columns it took, which is all the whole strips.
  [[gnu::noinline]] static int64_t stream(Panel<A> sums, bool adds, Panel<A> left,
                                          const Factors& f) {
    constexpr int64_t kRowsAtOnce = 8;
    const int64_t whole = f.columns.size() / kStrip * kStrip, stride = f.right.width;
    for (int64_t k = 0; k < f.depth.size(); k += kRowsAtOnce, adds = true) {
      const int64_t depth = std::min(kRowsAtOnce, f.depth.size() - k);
      const T* corner = f.right.at(f.depth.begin + k, f.columns.begin);
      for (int64_t column = 0; column < whole; column += kStrip) {
        const T* vectors[kTileVectors];
        for (int v = 0; v < kTileVectors; ++v) vectors[v] = corner + column + v * N;
        for (int64_t i = kRowsAtOnce; i < 2 * kRowsAtOnce; ++i) {
          prefetch<Cache::kL2>(vectors[0], i * stride * sizeof(T), kStrip * sizeof(T));
        }
        for_each_row_tile(f.rows.size(), [&]<int R>(int64_t row) {
          Tile<A, R, kTileVectors> tile = {};
          tile.accumulate(left.row(row) + k, left.stride, 1, vectors, stride, depth);
          tile.for_each([&](Vec<A> sum, int i, int v) __attribute__((always_inline)) {
            A* to = sums.row(row + i) + column + v * N;
            store(to, adds ? load(to) + sum : sum);
          });
        });
      }
    }
    return whole;
  }

  A *left_, *strips_;
};

}  // namespace jsparse
