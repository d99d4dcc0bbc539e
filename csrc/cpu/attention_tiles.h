// How both attention kernels cut up a head, and move its rows to and from scratch memory.
//
// A query tile is up to 64 queries of one block row. The keys that it sees are gathered 64 at a
// time, from any of the row's blocks, so every block shape gives the same dense products. Keys
// past the length are left out, and so are never read. Scores are held [key, query]: with the
// queries in the lanes, a softmax needs no sum across lanes, and keys need no transposing.
#pragma once

#include "core/attention.h"
#include "cpu/attention_math.h"
#include "cpu/scratch.h"

namespace jsparse {

inline constexpr int64_t kTileQueries = 64, kTileKeys = 64;

// One head of a [batch, length, heads, dim] array.
template <class T>
struct HeadRows {
  T* data;
  int64_t stride, dim;

  T* operator[](int64_t position) const { return data + position * stride; }
};

template <class T>
struct Head {
  const AttentionInputs<T>& in;
  int64_t item, number;

  template <class E>
  HeadRows<E> of_queries(E* array) const {
    return {array + (item * in.queries * in.heads + number) * in.dim, in.heads * in.dim, in.dim};
  }

  template <class E>
  HeadRows<E> of_keys(E* array) const {
    const int64_t key_head = number / (in.heads / in.key_heads);
    return {array + (item * in.keys * in.key_heads + key_head) * in.dim, in.key_heads * in.dim,
            in.dim};
  }

  template <class E>
  E* of_log_sums(E* array) const {
    return array + (item * in.heads + number) * in.queries;
  }
};

class QueryTiles {
 public:
  QueryTiles(const Pattern& pattern, int64_t queries)
      : height_(pattern.block_rows), queries_(queries), per_row_(ceil_div(height_, kTileQueries)) {}

  int64_t count() const {
    return queries_ / height_ * per_row_ + ceil_div(queries_ % height_, kTileQueries);
  }

  Range operator[](int64_t tile) const {
    const int64_t top = tile / per_row_ * height_, begin = top + tile % per_row_ * kTileQueries;
    return {begin, std::min({begin + kTileQueries, top + height_, queries_})};
  }

 private:
  int64_t height_, queries_, per_row_;
};

// About how long one product over all stored blocks takes.
template <class T>
int64_t product_cycles(const AttentionInputs<T>& in) {
  const double per_block =
      double(ceil_div(std::min(in.pattern.block_rows, in.queries), kLanes<T>)) *
      std::min(in.pattern.block_cols, in.keys) * in.dim / 2;
  const double per_head = per_block * in.pattern.capacity + in.queries * in.dim;
  return static_cast<int64_t>(std::min(per_head * in.batch * in.heads, 1e15));
}

struct KeyTile {
  int64_t count = 0;
  int64_t positions[kTileKeys];
};

// Yields the keys in `among` that some of a tile's queries see, in the pattern's order.
class KeyTiles {
 public:
  template <class T>
  KeyTiles(const Head<T>& head, Range queries, Range among)
      : pattern_(head.in.pattern.item(head.in.pattern_number(head.item, head.number))),
        among_{among.begin, std::min({among.end, head.in.key_length(head.item),
                                      head.in.causal ? queries.end : among.end})} {
    const int64_t row = queries.begin / pattern_.block_rows;
    entries_ = {pattern_.start(row), pattern_.start(row + 1)};
  }

  // Returns whether there were any left.
  bool next(KeyTile& tile) {
    int64_t count = 0;
    while (count < kTileKeys && (block_.size() > 0 || next_block())) {
      const int64_t taken = std::min(block_.size(), kTileKeys - count);
      for (int64_t i = 0; i < taken; ++i) tile.positions[count + i] = block_.begin + i;
      count += taken, block_.begin += taken;
    }
    tile.count = count;
    return count > 0;
  }

 private:
  // A column out of range needs no check of its own: it has no key in `among_`.
  bool next_block() {
    while (block_.size() <= 0 && entries_.size() > 0) {
      const int64_t first = pattern_.indices[entries_.begin++] * pattern_.block_cols;
      block_ = {std::max(first, among_.begin), std::min(first + pattern_.block_cols, among_.end)};
    }
    return block_.size() > 0;
  }

  Pattern pattern_;
  Range among_, entries_, block_ = {};
};

// One worker's sheets, each in one of the three shapes that the kernels use.
template <class A>
class Sheets {
 public:
  Sheets(Scratch& scratch, int64_t block_rows, int64_t dim)
      : scratch_(scratch),
        queries_(round_up(std::min(block_rows, kTileQueries), kLanes<A>)),
        dim_(round_up(dim, kLanes<A>)) {}

  Sheet<A> rows() { return take(std::max(kTileQueries, kTileKeys), dim_); }  // [position, dim]
  Sheet<A> columns() { return take(dim_, queries_); }                        // [dim, query]
  Sheet<A> scores() { return take(kTileKeys, queries_); }                    // [key, query]

 private:
  Sheet<A> take(int64_t rows, int64_t stride) { return {scratch_.take<A>(rows * stride), stride}; }

  Scratch& scratch_;
  int64_t queries_, dim_;
};

// Calls body(column, elements) for each vector of a row. The last is padded with zeros.
template <class T, class Body>
JSPARSE_INLINE void read_row(const T* row, int64_t dim, Body&& body) {
  int64_t column = 0;
  for (; column + kLanes<T> <= dim; column += kLanes<T>) body(column, load(row + column));
  if (column < dim) body(column, Prefix<T>(dim - column).load(row + column));
}

// Writes elements(column) to each vector of a row.
template <class T, class Body>
JSPARSE_INLINE void write_row(T* row, int64_t dim, Body&& elements) {
  int64_t column = 0;
  for (; column + kLanes<T> <= dim; column += kLanes<T>) store(row + column, elements(column));
  if (column < dim) Prefix<T>(dim - column).store(row + column, elements(column));
}

template <class T, class A>
void gather_keys(Sheet<A> to, HeadRows<const T> from, const KeyTile& keys) {
  for (int64_t j = 0; j < keys.count; ++j) {
    A* row = to[j];
    read_row(from[keys.positions[j]], from.dim,
             [row](int64_t column, Vec<A> elements) { store(row + column, elements); });
  }
}

// Copies a tile's rows times `factor`, and then their transpose, whose spare lanes get zeros.
template <class T, class A>
void gather_queries(Sheet<A> rows, Sheet<A> columns, HeadRows<const T> from, Range queries,
                    A factor) {
  for (int64_t i = 0; i < queries.size(); ++i) {
    A* row = rows[i];
    read_row(from[queries.begin + i], from.dim,
             [=](int64_t column, Vec<A> elements) { store(row + column, elements * factor); });
  }
  std::fill(rows[queries.size()], rows[round_up(queries.size(), kLanes<A>)], A{});
  transpose(columns, rows, queries.size(), from.dim);
}

// The way back, through `rows`. Query i is multiplied by factor(i).
template <class T, class A, class Factors>
void scatter_queries(HeadRows<T> to, Sheet<A> rows, Sheet<A> columns, Range queries,
                     Factors factor) {
  transpose(rows, columns, to.dim, queries.size());
  for (int64_t i = 0; i < queries.size(); ++i) {
    write_row(to[queries.begin + i], to.dim, [row = rows[i], own = factor(i)](int64_t column) {
      return load(row + column) * own;
    });
  }
}

template <class A>
void clear_columns(Sheet<A> columns, int64_t dim) {
  std::fill(columns[0], columns[round_up(dim, kLanes<A>)], A{});
}

// Both kernels come here, so the gradient's scores have the very bits that the log-sums came from.
template <class A>
void score(Sheet<A> scores, Sheet<A> k, const KeyTile& keys, Sheet<A> q_columns, Range queries,
           int64_t dim, bool causal) {
  multiply(Into::kReplace, scores, as_is(k), q_columns, {keys.count, dim, queries.size()});
  for (int64_t j = 0; causal && j < keys.count; ++j) {
    std::fill_n(scores[j], std::max<int64_t>(keys.positions[j] - queries.begin, 0), -kInfinity<A>);
  }
}

}  // namespace jsparse
