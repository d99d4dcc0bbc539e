// Copies parts of dense operands to and from the compact, widened form that the kernels work on.
// This is the only place that knows about layouts, so one kernel serves A @ x and x @ A.
#pragma once

#include <algorithm>

#include "core/operands.h"
#include "cpu/common/load_store.h"

namespace jsparse {

// Rows of `width` elements. Up to `end`, memory may be read.
template <class T>
struct Panel {
  T* data;
  int64_t stride, width;
  const T* end;

  T* row(int64_t index) const { return data + index * stride; }
  Panel<const T> as_const() const { return {data, stride, width, end}; }
};

template <class T>
Panel<T> make_panel(T* data, int64_t rows, int64_t stride, int64_t width) {
  return {data, stride, width, data + rows * stride};
}

// Copies rows. If `to` is wider, zeros fill up its last vector.
template <class From, class To>
void copy_rows(Panel<const From> from, Panel<To> to, int64_t rows) {
  if (from.stride == from.width && to.stride == from.width && to.width == from.width) {
    from.width = to.width = rows * from.width;
    rows = 1;
  }
  with_lanes_for<From>(to.width, [&]<int N>() {
    const int64_t whole = from.width / N * N;
    const PartialVector<From, N> read(from.width - whole, from.end);
    const PartialVector<To, N> write(std::min<int64_t>(to.width - whole, N));
    for (int64_t i = 0; i < rows; ++i) {
      const From* source = from.row(i);
      To* target = to.row(i);
      for (int64_t j = 0; j < whole; j += N) store(target + j, load<From, N>(source + j));
      if (whole < to.width) write.store(target + whole, read.load(source + whole));
    }
  });
}

// Writes one row of `to` for each column of the `rows` rows of `from`, with zeros beyond them.
template <class From, class To>
void copy_columns(Panel<const From> from, Panel<To> to, int64_t rows);

// A part of a dense operand as it is stored: a row per feature, or a row per column.
template <class T>
Panel<T> view(Dense<T> dense, Range features, Range columns) {
  const bool first = dense.features_first();
  return {dense.at(features.begin, columns.begin), first ? dense.width : dense.features,
          first ? columns.size() : features.size(), dense.data + dense.size()};
}

// The same memory, with the roles of features and columns exchanged. A vector has both layouts, and
// keeps the one that needs no transposing.
template <class T>
Dense<T> flipped(Dense<T> dense) {
  const bool is_last = dense.features_first() && dense.width > 1;
  return {dense.data, dense.width, dense.features,
          is_last ? Layout::kFeaturesLast : Layout::kFeaturesFirst};
}

// Fills a row of `to` for each feature. If it is wider, zeros fill up its last vector.
template <class T>
void pack(Dense<const T> from, Range features, Range columns, Panel<Accumulator<T>> to) {
  if (from.features_first()) return copy_rows(view(from, features, columns), to, features.size());
  copy_columns(view(from, features, columns), to, columns.size());
}

// Starts fetching what `pack` will read.
template <class T>
JSPARSE_INLINE void prefetch_part(Dense<const T> from, Range features, Range columns) {
  const Panel<const T> part = view(from, features, columns);
  for (int64_t i = 0; i < (from.features_first() ? features : columns).size(); ++i) {
    prefetch<Cache::kL2>(part.row(i), 0, part.width * sizeof(T));
  }
}

// The inverse of `pack`.
template <class T>
void unpack(Panel<const Accumulator<T>> from, Dense<T> to, Range features, Range columns) {
  from.width = columns.size();
  if (to.features_first()) return copy_rows(from, view(to, features, columns), features.size());
  copy_columns(from, view(to, features, columns), features.size());
}

// Converts `count` contiguous elements.
template <class From, class To>
void convert(const From* from, To* to, int64_t count) {
  copy_rows(make_panel(from, 1, count, count), make_panel(to, 1, count, count), 1);
}

// Cuts the width into nearly equal panels of whole vectors, none wider than `limit`.
struct Panels {
  int64_t total, width;

  // Panels of exactly this width, apart from the last.
  Panels(int64_t total, int64_t width) : total(total), width(width) {}
  Panels(int64_t total, int64_t limit, int64_t lanes) : total(total) {
    const int64_t count = std::max<int64_t>(ceil_div(total, limit), 1);
    width = std::max<int64_t>(std::min(round_up(ceil_div(total, count), lanes), total), 1);
  }
  int64_t count() const { return ceil_div(total, width); }
  Range operator[](int64_t index) const {
    return {index * width, std::min((index + 1) * width, total)};
  }
};

// How a kernel divides the width. A kernel that needs more has its own plan type.
struct PanelPlan {
  Panels panels;
};

}  // namespace jsparse
