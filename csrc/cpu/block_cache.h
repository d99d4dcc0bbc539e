// One worker's packed copies of the dense blocks that a pattern's columns select.
//
// A block is packed when it is first needed, so a worker that touches few pays for few. The cache
// is direct-mapped, which bounds its size; most operands fit whole.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "cpu/scratch.h"

namespace jsparse {

template <class A>
class BlockCache {
 public:
  BlockCache(int64_t blocks, int64_t block_size, Scratch& scratch)
      : blocks_(blocks), block_size_(block_size) {
    constexpr int64_t kBytes = 4 << 20;
    const int64_t fits = std::max<int64_t>(kBytes / sizeof(A) / block_size, 1);
    lines_ = blocks <= fits ? blocks : std::bit_floor<uint64_t>(fits);
    mask_ = blocks <= fits ? -1 : lines_ - 1;
    data_ = scratch.take<A>(lines_ * block_size);
    tags_ = scratch.take<int32_t>(lines_);
  }

  // Empties the cache unless it already serves `origin`. Returns whether it did.
  bool switch_to(const void* origin) {
    if (origin == origin_) return false;
    origin_ = origin;
    std::fill_n(tags_, lines_, -1);
    return true;
  }

  // Whether this many lookups will want nearly every block, and all fit. Packing them up front, in
  // order, is then faster, since the reads stream.
  bool expects_all(int64_t lookups) const {
    return blocks_ > 0 && lines_ == blocks_ && lookups >= 2 * blocks_;
  }

  bool holds(int32_t block) const { return tags_[block & mask_] == block; }
  bool would_evict(int32_t block) const { return tags_[block & mask_] >= 0; }
  A* operator[](int32_t block) const { return data_ + (block & mask_) * block_size_; }
  const A* end() const { return data_ + lines_ * block_size_; }

  // Where the caller must now pack `block`.
  A* claim(int32_t block) {
    tags_[block & mask_] = block;
    return (*this)[block];
  }

 private:
  int64_t blocks_, block_size_, lines_, mask_;
  A* data_;
  int32_t* tags_;
  const void* origin_ = nullptr;
};

}  // namespace jsparse
