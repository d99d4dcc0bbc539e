// One head's part of attention's arrays.
#pragma once

#include <algorithm>

#include "core/attention.h"
#include "cpu/common/load_store.h"

namespace jsparse {

// One head of a [batch, length, heads, dim] array.
template <class T>
struct HeadRows {
  using Element = std::remove_const_t<T>;

  T* data;
  int64_t stride, dim;
  const T* end;  // of the batch item

  T* operator[](int64_t position) const { return data + position * stride; }
  PartialVector<Element> tail() const { return PartialVector<Element>(dim % kLanes<Element>, end); }

  // Calls body(column, elements) for each vector of a row. The last is padded with zeros.
  template <class Body>
  JSPARSE_INLINE void read(int64_t position, Body&& body) const {
    const T* row = (*this)[position];
    const int64_t whole = dim - dim % kLanes<Element>;
    for (int64_t i = 0; i < whole; i += kLanes<Element>) body(i, load(row + i));
    if (whole < dim) body(whole, tail().load(row + whole));
  }

  template <class A>
  JSPARSE_INLINE void read(int64_t position, A* padded, A factor) const {
    read(position, [=](int64_t i, Vec<A> elements) { store(padded + i, elements * factor); });
  }

  template <class A>
  JSPARSE_INLINE void write(int64_t position, const A* padded, A factor) const {
    T* row = (*this)[position];
    const int64_t whole = dim - dim % kLanes<A>;
    for (int64_t i = 0; i < whole; i += kLanes<A>) store(row + i, load(padded + i) * factor);
    if (whole < dim) tail().store(row + whole, load(padded + whole) * factor);
  }

  void clear(int64_t position) const { std::fill_n((*this)[position], dim, Element{}); }
};

template <class T>
struct Head {
  const AttentionInputs<T>& in;
  int64_t item, number;

  // From its number among all the batch's heads.
  static Head numbered(const AttentionInputs<T>& in, int64_t flat) {
    return {in, flat / in.heads, flat % in.heads};
  }
  int64_t flat_number() const { return item * in.heads + number; }

  // Its rows of arrays that are shaped like q, the output, k and v.
  template <class E>
  HeadRows<E> like_q(E* array) const {
    return rows(array, in.queries, in.heads, number, in.dim);
  }
  template <class E>
  HeadRows<E> like_out(E* array) const {
    return rows(array, in.queries, in.heads, number, in.value_dim);
  }
  template <class E>
  HeadRows<E> like_k(E* array) const {
    return rows(array, in.keys, in.key_heads, key_head(), in.dim);
  }
  template <class E>
  HeadRows<E> like_v(E* array) const {
    return rows(array, in.keys, in.key_heads, key_head(), in.value_dim);
  }

  // Its part of an array of [batch, heads, queries].
  template <class E>
  E* per_query(E* array) const {
    return array + flat_number() * in.queries;
  }

 private:
  int64_t key_head() const { return number / (in.heads / in.key_heads); }

  template <class E>
  HeadRows<E> rows(E* array, int64_t length, int64_t heads, int64_t head, int64_t dim) const {
    const int64_t stride = heads * dim;
    E* first = array + item * length * stride;
    return {first + head * dim, stride, dim, first + length * stride};
  }
};

}  // namespace jsparse
