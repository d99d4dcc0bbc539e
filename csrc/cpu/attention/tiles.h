// How both attention kernels cut a head into tiles, and move its rows to and from scratch memory.
//
// A query tile is up to 64 queries of one block row. The keys that it sees are gathered 64 at a
// time, from any of the row's blocks, so every block shape gives the same dense products.
//
// Scores are stored as [key, query]. With the queries in the lanes, a softmax needs no sum across
// lanes, and keys need no transposing. If a block row has too few queries to fill the lanes, each
// query is a tile of its own, and uses the products in single_query.h.
#pragma once

#include "cpu/attention/arithmetic.h"
#include "cpu/attention/key_tiles.h"
#include "cpu/common/scratch.h"

namespace jsparse {

template <class T>
int64_t tile_height(const AttentionInputs<T>& in) {
  const int64_t height = std::min(in.pattern.block_rows, in.queries);
  return 2 * height < kLanes<T> ? 1 : std::min(height, kTileQueries);
}

class QueryTiles {
 public:
  template <class T>
  explicit QueryTiles(const AttentionInputs<T>& in)
      : follows_offset_(in.has_pattern() && in.limits),
        tiles_(in.queries, in.pattern.block_rows, tile_height(in), follows_offset_),
        per_task_(ceil_div(16, tile_height(in))) {}

  int64_t count() const { return tiles_.count(); }

  // Short tiles are too little work to hand out one by one, so a task takes several.
  int64_t tasks() const { return ceil_div(count(), per_task_); }
  Range of_task(int64_t task) const {
    return {task * per_task_, std::min((task + 1) * per_task_, count())};
  }

  template <class T>
  QueryTile at(const Head<T>& head, int64_t tile) const {
    return tiles_.at(tile, follows_offset_ ? head.in.offset(head.item) : 0);
  }

 private:
  bool follows_offset_;
  RowTiles tiles_;
  int64_t per_task_;
};

// About how many keys a tile of this sequence sees.
template <class T>
int64_t keys_per_tile(const AttentionInputs<T>& in, int64_t item) {
  const Band band = in.band(item);
  const int64_t in_band = std::min(band.highest - band.lowest + tile_height(in),
                                   std::max<int64_t>(band.seen_by({0, in.queries}).size(), 0));
  return std::min(in_band, ceil_div(in.pattern.capacity * in.pattern.block_cols, in.pattern.rows));
}

// About how long one product over all tiles takes.
template <class T>
int64_t product_cycles(const AttentionInputs<T>& in) {
  constexpr double kCyclesToFetch = 0.25;  // an element of a key, for a tile
  const int64_t height = tile_height(in);
  const double per_key = (ceil_div(height, kLanes<T>) / 2.0 + kCyclesToFetch) * in.queries / height;
  double per_element = 0;
  for (int64_t item = 0; item < in.batch; ++item) {
    per_element += per_key * keys_per_tile(in, item) + in.queries;
  }
  return static_cast<int64_t>(std::min(per_element * in.heads * (in.dim + in.value_dim) / 2, 1e15));
}

// Allocates one worker's matrices, each in one of the three shapes that the kernels use.
template <class A>
class ScratchMatrices {
 public:
  template <class T>
  ScratchMatrices(Scratch& scratch, const AttentionInputs<T>& in)
      : scratch_(scratch), queries_(round_up(tile_height(in), kLanes<A>)) {}

  // [position, dim], [dim, query] and [key, query].
  ScratchMatrix<A> rows(int64_t dim, int64_t count = std::max(kTileQueries, kTileKeys)) {
    return take(count, round_up(dim, kLanes<A>));
  }
  ScratchMatrix<A> columns(int64_t dim) { return take(round_up(dim, kLanes<A>), queries_); }
  ScratchMatrix<A> scores() { return take(kTileKeys, queries_); }

 private:
  ScratchMatrix<A> take(int64_t rows, int64_t stride) {
    return {scratch_.take<A>(rows * stride), stride};
  }

  Scratch& scratch_;
  int64_t queries_;
};

// The tile's keys or values as a matrix. They are read in place if that is as good as a copy, and
// are otherwise gathered into `room`.
template <class T, class A>
ScratchMatrix<const A> key_rows(ScratchMatrix<A> room, HeadRows<const T> from,
                                const KeyTile& keys) {
  if constexpr (std::is_same_v<T, A>) {
    if (keys.is_run && from.stride <= 2 * from.dim) return {from[keys.positions[0]], from.stride};
  }
  for (int64_t j = 0; j < keys.count; ++j) {
    from.read(keys.positions[j], [row = room[j]](int64_t i, Vec<A> own) { store(row + i, own); });
  }
  return {room.data, room.stride};
}

// Transposes a tile's rows. The spare lanes get zeros.
template <class A>
void to_columns(ScratchMatrix<A> columns, ScratchMatrix<A> rows, int64_t queries, int64_t dim) {
  std::fill(rows[queries], rows[round_up(queries, kLanes<A>)], A{});
  transpose(columns, rows, queries, dim);
}

template <class A>
void clear_columns(ScratchMatrix<A> columns, int64_t dim) {
  std::fill(columns[0], columns[round_up(dim, kLanes<A>)], A{});
}

}  // namespace jsparse
