// What all thread blocks of one pass of attention are given, and where one of them works.
//
// A pass has an own side, whose positions it divides among thread blocks, and an other side, over
// which each thread block loops. The own side is the queries for the output and for dq, and the
// keys for dk and dv.
#pragma once

#include "core/attention.h"
#include "cuda/attention/tiles.h"

namespace jsparse::cuda::fused_attention {

// An array of [batch, length, heads, packs].
template <class T>
struct Operand {
  const T* data;
  int packs;
  int pitch;  // bytes from one position to the next
};

// The queries' or the keys' side of the problem.
template <class T>
struct Side {
  Operand<T> operands[2];   // q and dout, or k and v
  const int32_t* segments;  // [batch, length], or null
  int length, heads;

  JSPARSE_DEVICE int64_t row(int64_t item, int position, int64_t head) const {
    return (item * length + position) * heads + head;
  }
};

template <class T>
struct Plan {
  using A = Accumulator<T>;

  AttentionInputs<T> in;  // the pattern's rows are the own side
  Side<T> own, other;
  const int32_t* slots;  // of the pattern's entries; null if those are their numbers, or not needed
  SoftmaxStats<A>* stats;  // [batch, heads, queries]
  const A* remainders;     // likewise
  A scale, base_two_scale;
  int group;                  // query heads to a key head
  int chunks, result_chunks;  // in a head; a chunk is as wide as a tile
  RowTiles tiles;
  int parts;
};

// A thread block's coordinates.
struct Place {
  int chunk, part, tile;
  int head;  // its number among all the batch's heads of the own side

  template <class T>
  JSPARSE_DEVICE Place(const Plan<T>& plan, bool by_keys) {
    BlockIndex block;
    chunk = block.next(plan.result_chunks);
    part = block.next(plan.parts);
    // Under a causal mask, late queries and early keys have the most work, so they start first.
    const int order = block.next(plan.tiles.count());
    tile = by_keys ? order : plan.tiles.count() - 1 - order;
    head = block.last();
  }
};

// Up to 128 positions of one block row in one head, 16 to a warp. What describes them is the same
// for all threads and is seldom read, so it is kept in shared memory, which spares registers.
template <class Config>
class OwnRows {
  struct Description {
    int item, head, block_row, first, end, offset;
    Band<int> band;
  };
  static_assert(sizeof(Description) <= Config::kDescriptionBytes);

  JSPARSE_DEVICE static Description& shared() {
    return *reinterpret_cast<Description*>(Config::description());
  }

 public:
  using T = typename Config::T;
  static constexpr bool kByKeys = Config::kByKeys;

  const Plan<T>& plan;

  // The whole thread block must call this, and no thread may still be using other rows.
  JSPARSE_DEVICE OwnRows(const Plan<T>& given, const Place& place) : plan(given) {
    if (threadIdx.x == 0) {
      const int item = place.head / plan.own.heads, offset = plan.in.offset(item);
      const auto [elements, block_row] =
          plan.tiles.at(place.tile, !kByKeys && plan.in.has_pattern() ? offset : 0);
      const Band<int64_t> band = kByKeys ? plan.in.band(item).transposed() : plan.in.band(item);
      shared() = {item,
                  place.head % plan.own.heads,
                  int(block_row),
                  int(elements.begin),
                  int(elements.end),
                  offset,
                  {int(band.rows), int(band.cols), int(band.lowest), int(band.highest)}};
    }
    __syncthreads();
  }

  JSPARSE_DEVICE int item() const { return shared().item; }
  JSPARSE_DEVICE int head() const { return shared().head; }
  JSPARSE_DEVICE int block_row() const { return shared().block_row; }
  JSPARSE_DEVICE int first() const { return shared().first; }
  JSPARSE_DEVICE int end() const { return shared().end; }
  JSPARSE_DEVICE int offset() const { return shared().offset; }    // of the queries' positions
  JSPARSE_DEVICE Band<int> band() const { return shared().band; }  // its rows are the own side

  JSPARSE_DEVICE int warp_first() const { return first() + threadIdx.x / kWarpSize * kWarpRows; }
  JSPARSE_DEVICE int warp_rows() const {
    return lesser(greater(end() - warp_first(), 0), kWarpRows);
  }

  // These describe one of a thread's two rows.
  JSPARSE_DEVICE int position(int half) const { return warp_first() + own_row(half); }
  JSPARSE_DEVICE bool exists(int half) const { return position(half) < end(); }
  JSPARSE_DEVICE bool leads(int half) const { return exists(half) && lane_in_quad() == 0; }
  JSPARSE_DEVICE int64_t row(int half) const {
    return plan.own.row(item(), position(half), head());
  }
  JSPARSE_DEVICE int64_t query_number(int half) const {
    return first_query(head()) + position(half);
  }

  JSPARSE_DEVICE int64_t head_number(int query_head) const {
    return item() * plan.in.heads + query_head;
  }
  JSPARSE_DEVICE int64_t first_query(int query_head) const {
    return head_number(query_head) * plan.in.queries;
  }

  // An element of a mask or a bias lies at the sum of the offsets of its row and its column.
  template <class E>
  JSPARSE_DEVICE int64_t row_offset(const PairArray<E>& array, int query_head, int own) const {
    return array.head_offset(item(), query_head) +
           (kByKeys ? array.key_offset(own) : array.query_offset(own, unsigned(own) + offset()));
  }
  template <class E>
  JSPARSE_DEVICE int64_t column_offset(const PairArray<E>& array, int query_head, int other,
                                       unsigned entry) const {
    if (other < 0) return 0;
    if (!kByKeys) return array.slot_offset(entry) + array.key_offset(other);
    const int64_t capacity = plan.in.pattern.capacity;
    const int32_t* slots = plan.slots + plan.in.pattern_number(item(), query_head) * capacity;
    const int64_t slot = array.in_blocks() ? clamped(__ldg(slots + entry), 0, capacity - 1) : 0;
    return array.slot_offset(slot) + array.query_offset(other, unsigned(other) + offset());
  }
};

}  // namespace jsparse::cuda::fused_attention
