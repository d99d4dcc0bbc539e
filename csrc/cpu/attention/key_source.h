// Where a worker reads the keys and values of the head that it is on.
#pragma once

#include "cpu/attention/tiles.h"

namespace jsparse {

// In the operands, a head's rows are heads * dim apart, which wastes cache sets and TLB entries.
// A worker that will read each row many times first copies them together.
template <class T>
class KeySource {
 public:
  HeadRows<const T> k = {}, v = {};

  KeySource(const AttentionInputs<T>& in, int workers, Scratch& scratch, bool may_copy = true) {
    if (!may_copy) return;
    // Tiles of float32 and float64 read a copy in place, which also spares them their gathers.
    const double reads_to_repay = sizeof(T) > 2 && tile_height(in) > 1 ? 4 : 12;
    constexpr size_t kMostBytes = 16 << 20;  // every worker has a copy of its own
    const int64_t size = in.keys * (in.dim + in.value_dim);
    const double reads = double(ceil_div(in.queries, tile_height(in))) * keys_per_tile(in, 0) *
                         (in.heads / in.key_heads) / ceil_div(workers, in.batch * in.key_heads);
    if (in.key_heads > 1 && reads >= reads_to_repay * in.keys && size * sizeof(T) <= kMostBytes) {
      copies_ = scratch.take<T>(size);
    }
  }

  void move_to(const Head<T>& head) {
    if (std::exchange(head_, head.flat_number()) == head.flat_number()) return;
    const HeadRows<const T> own = head.like_k(head.in.k);
    if (std::exchange(current_, own.data) == own.data) return;
    k = own, v = head.like_v(head.in.v);
    if (!copies_) return;
    const int64_t length = head.in.band(head.item).cols;
    k = copy(k, length, copies_), v = copy(v, length, copies_ + length * own.dim);
  }

 private:
  static HeadRows<const T> copy(HeadRows<const T> from, int64_t length, T* to) {
    for (int64_t j = 0; j < length; ++j) std::copy_n(from[j], from.dim, to + j * from.dim);
    return {to, from.dim, from.dim, to + length * from.dim};
  }

  T* copies_ = nullptr;
  int64_t head_ = -1;
  const T* current_ = nullptr;
};

}  // namespace jsparse
