// Finds the keys that a tile of queries sees. A key that none of them sees is left out, so it costs
// no arithmetic, and a NaN in it reaches no result.
#pragma once

#include <algorithm>

#include "cpu/attention/head.h"

namespace jsparse {

inline constexpr int64_t kTileQueries = 64, kTileKeys = 64;
// A long row is split in multiples of this many keys.
inline constexpr int64_t kKeysPerPart = 1024;

inline constexpr int64_t kKeysAtOnce = 4;

using QueryTile = RowTiles::Tile;
using QueryBits = uint64_t;  // one for each query of a tile

struct KeyTile {
  int64_t count = 0;
  bool is_run;                                   // the keys follow each other
  int64_t positions[kTileKeys + kLanes<float>];  // followed by a vector's worth of the last
  int32_t slots[kTileKeys + kKeysAtOnce];        // of their blocks in the pattern
  // Unless every query sees every key: which queries see each key. At least one does.
  bool is_partial;
  QueryBits seen_by[kTileKeys];
};

// Yields the keys in `among` that some of a tile's queries see, in the pattern's order.
template <class T>
class KeyTiles {
 public:
  KeyTiles(const Head<T>& head, QueryTile tile, Range among, Part part = {})
      : head_(head), queries_(tile.elements), band_(head.in.band(head.item)) {
    const AttentionInputs<T>& in = head.in;
    const Range seen = band_.seen_by(queries_);
    walk_.among = {std::max(among.begin, seen.begin), std::min(among.end, seen.end)};
    if (!in.has_pattern()) {
      walk_.block = part.of(walk_.among, kKeysPerPart);
    } else if (walk_.among.size() > 0 && tile.block_row >= 0 && tile.block_row < in.pattern.rows) {
      const Pattern pattern = in.pattern.item(in.pattern_number(head.item, head.number));
      walk_.indices = pattern.indices, walk_.width = pattern.block_cols;
      walk_.entries = {pattern.start(tile.block_row), pattern.start(tile.block_row + 1)};
      if (part.count > 1) walk_.entries = part.of(walk_.entries, entries_per_part());
    }
    if (in.key_segments && walk_.among.size() > 0) {
      query_ids_ = in.query_segments + head.item * in.queries + queries_.begin;
      const auto [least, most] = std::minmax_element(query_ids_, query_ids_ + queries_.size());
      least_id_ = *least, id_span_ = static_cast<uint32_t>(*most) - least_id_;
      last_id_ = *least, in_last_segment_ = queries_in_segment(last_id_);
    }
  }

  // Before any key is taken: the most parts of kKeysPerPart into which the keys can be split.
  int64_t units() const {
    if (!walk_.indices) return ceil_div(walk_.block.size(), kKeysPerPart);
    return ceil_div(walk_.entries.size(), entries_per_part());
  }

  bool any_left() {
    if (!head_.in.has_irregular_mask()) return walk_.any_left();
    for (;; ++run_.begin) {
      if (run_.size() <= 0 && !next_run()) return false;
      if (run_bits_[run_.begin - run_first_]) return true;
    }
  }

  // Fills `tile` with the next keys. Returns false if none were left.
  bool next(KeyTile& tile) {
    head_.in.has_irregular_mask() ? take_seen_keys(tile) : take_keys_in_band(tile);
    const int64_t count = tile.count;
    if (count == 0) return false;
    std::fill_n(tile.positions + count, kLanes<T>, int64_t{tile.positions[count - 1]});
    int64_t gaps = tile.positions[count - 1] - tile.positions[0] - (count - 1);
    if (gaps == 0) {
      for (int64_t j = 1; j < count; ++j) gaps |= tile.positions[j] - tile.positions[0] - j;
    }
    tile.is_run = gaps == 0;
    return true;
  }

 private:
  // Goes through a block row's keys. Without a pattern, they are all one block.
  struct BlockWalk {
    const int32_t* indices = nullptr;
    int64_t width = 0;
    Range among = {}, entries = {}, block = {};

    int32_t slot() const { return static_cast<int32_t>(entries.begin - 1); }

    // A column out of range needs no check of its own: it has no key in `among`.
    bool any_left() {
      while (block.size() <= 0 && entries.size() > 0) {
        const int64_t first = indices[entries.begin++] * width;
        block = {std::max(first, among.begin), std::min(first + width, among.end)};
      }
      return block.size() > 0;
    }
  };

  int64_t entries_per_part() const { return ceil_div(kKeysPerPart, walk_.width); }

  void take_keys_in_band(KeyTile& tile) {
    BlockWalk walk = walk_;  // a local copy, which the stores to `tile` cannot alias
    int64_t count = 0;
    if (walk.width == 1) {
      // any_left() may have taken the first entry already.
      walk.entries.begin -= walk.block.size() > 0, walk.block = {};
      for (; count < kTileKeys && walk.entries.size() > 0; ++walk.entries.begin) {
        const int64_t key = walk.indices[walk.entries.begin];
        tile.slots[count] = walk.entries.begin, tile.positions[count] = key;
        count += key >= walk.among.begin && key < walk.among.end;
      }
    }
    // Writing a few positions too many lets a short block take one pass, with no loop.
    while (count < kTileKeys && walk.any_left()) {
      const int64_t taken = std::min({walk.block.size(), kTileKeys - count, kKeysAtOnce});
      for (int j = 0; j < kKeysAtOnce; ++j) {
        tile.slots[count + j] = walk.slot(), tile.positions[count + j] = walk.block.begin + j;
      }
      count += taken, walk.block.begin += taken;
    }
    walk_ = walk, tile.count = count, tile.is_partial = false;
    if (queries_.size() == 1) return;

    // Every query sees the keys that the first and the last both see.
    const int64_t begin = queries_.end - 1 + band_.lowest, last = queries_.begin + band_.highest;
    int64_t outside = band_.rows - queries_.end;
    for (int64_t j = 0; j < count; ++j) {
      outside |= (tile.positions[j] - begin) | (last - tile.positions[j]);
    }
    tile.is_partial = outside < 0;
    for (int64_t j = 0; outside < 0 && j < count; ++j) tile.seen_by[j] = in_band(tile.positions[j]);
  }

  void take_seen_keys(KeyTile& tile) {
    const QueryBits all = ~QueryBits{} >> (kTileQueries - queries_.size());
    tile.is_partial = false;
    for (tile.count = 0; tile.count < kTileKeys && any_left(); ++tile.count) {
      tile.slots[tile.count] = walk_.slot();
      tile.seen_by[tile.count] = run_bits_[run_.begin - run_first_];
      tile.is_partial |= tile.seen_by[tile.count] != all;
      tile.positions[tile.count] = run_.begin++;
    }
  }

  QueryBits in_band(int64_t key) const {
    return band_.template rows_that_see<QueryBits>(key, queries_.begin, queries_.size());
  }

  // Moves on to the next run of up to 64 neighbouring keys that may be seen, and finds its bits.
  bool next_run() {
    while (walk_.any_left()) {
      const Range run = {walk_.block.begin,
                         std::min(walk_.block.end, walk_.block.begin + kTileKeys)};
      walk_.block.begin = run.end;
      if (query_ids_ && !may_share_a_segment(run)) continue;
      if (!head_.in.mask.data) {
        std::fill_n(run_bits_, run.size(), ~QueryBits{});
      } else if (!read_mask(run)) {
        continue;
      }
      for (int64_t j = 0; j < run.size(); ++j) run_bits_[j] &= in_band(run.begin + j);
      if (query_ids_) mask_segments(run);
      run_ = run, run_first_ = run.begin;
      return true;
    }
    return false;
  }

  const int32_t* key_ids(Range run) const {
    return head_.in.key_segments + head_.item * head_.in.keys + run.begin;
  }

  bool may_share_a_segment(Range run) const {
    const int32_t* ids = key_ids(run);
    uint32_t nearest = ~0u;
    for (int64_t j = 0; j < run.size(); ++j) nearest = std::min(nearest, ids[j] - least_id_);
    return nearest <= id_span_;
  }

  QueryBits queries_in_segment(int32_t id) const {
    QueryBits bits = 0;
    for (int64_t i = 0; i < queries_.size(); ++i) bits |= QueryBits{query_ids_[i] == id} << i;
    return bits;
  }

  void mask_segments(Range run) {
    const int32_t* ids = key_ids(run);
    for (int64_t j = 0; j < run.size(); ++j) {
      if (ids[j] != last_id_) last_id_ = ids[j], in_last_segment_ = queries_in_segment(ids[j]);
      run_bits_[j] &= in_last_segment_;
    }
  }

  // A quick test for kTileKeys keys, since most runs of a sparse mask are empty.
  static bool hides_whole_run(const uint8_t* corner, int64_t rows, int64_t stride) {
    Vec<uint64_t, kVectorBytes / 8> any = {}, words;
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t j = 0; j < kTileKeys; j += kVectorBytes) {
        std::memcpy(&words, corner + i * stride + j, kVectorBytes);
        any |= words;
      }
    }
    uint64_t total = 0;
    for (int n = 0; n < kVectorBytes / 8; ++n) total |= any[n];
    return total == 0;
  }

  // Transposes the mask's bytes into `run_bits_`. Returns whether any is set.
  bool read_mask(Range run) {
    const PairArray<const uint8_t>& mask = head_.in.mask;
    const uint8_t* corner =
        mask.data + mask.head_offset(head_.item, head_.number) + mask.slot_offset(walk_.slot()) +
        mask.query_offset(queries_.begin, queries_.begin + head_.in.offset(head_.item)) +
        mask.key_offset(run.begin);
    const int64_t rows = mask.query_stride ? queries_.size() : 1;
    const int64_t cols = mask.key_stride ? run.size() : 1;
    if (cols == kTileKeys && hides_whole_run(corner, rows, mask.query_stride)) return false;
    uint8_t bytes[kTileQueries / 8][kTileKeys] = {}, any = 0;
    for (int64_t i = 0; i < rows; ++i) {
      const uint8_t *row = corner + i * mask.query_stride, bit = 1 << i % 8;
      for (int64_t j = 0; j < cols; ++j) bytes[i / 8][j] |= row[j] ? bit : 0;
    }
    for (int64_t group = 0; 8 * group < rows; ++group) {
      for (const uint8_t byte : bytes[group]) any |= byte;
    }
    if (!any) return false;
    for (int64_t j = 0; j < cols; ++j) {
      QueryBits bits = 0;
      for (int group = 0; group < kTileQueries / 8; ++group) {
        bits |= QueryBits{bytes[group][j]} << 8 * group;
      }
      run_bits_[j] = mask.query_stride ? bits : -bits;
    }
    std::fill(run_bits_ + cols, run_bits_ + run.size(), run_bits_[0]);
    return true;
  }

  const Head<T> head_;
  const Range queries_;
  const Band<int64_t> band_;
  BlockWalk walk_;

  Range run_ = {};  // what is left of it
  int64_t run_first_ = 0;
  QueryBits run_bits_[kTileKeys];

  const int32_t* query_ids_ = nullptr;
  uint32_t least_id_ = 0, id_span_ = 0;
  int32_t last_id_ = 0;
  QueryBits in_last_segment_ = 0;
};

}  // namespace jsparse
