// Moves adjacent values to the lanes whose bits are set in a mask, and back.
#pragma once

#include <algorithm>
#include <array>

#include "cpu/common/load_store.h"
#include "cpu/plans/bitmask.h"

namespace jsparse {

// The bits of vector number `index`, counting from `bytes`.
template <int N>
JSPARSE_INLINE uint32_t lane_bits(const uint8_t* bytes, int64_t index) {
  if constexpr (N < 8) {
    return bytes[index / (8 / N)] >> (index % (8 / N) * N) & ((1 << N) - 1);
  } else {
    std::conditional_t<N == 8, uint8_t, uint16_t> bits;
    std::memcpy(&bits, bytes + index * sizeof(bits), sizeof(bits));
    return bits;
  }
}

JSPARSE_INLINE int64_t count_bits(uint64_t bits) {
  asm("" : "+r"(bits));  // or GCC counts in 16 bits, which waits for the register's last use
  return std::popcount(bits);
}

// For each mask of N lanes, the 32-bit word of the source that each word of the result takes, or
// -1.
template <int N, int Words, bool Expands>
alignas(kLineBytes) inline constexpr auto kPermutations = [] {
  constexpr int kEach = Words / N;
  std::array<std::array<int32_t, Words>, 1 << N> table = {};
  for (int mask = 0; mask < 1 << N; ++mask) {
    table[mask].fill(-1);
    for (int lane = 0, rank = 0; lane < N; ++lane) {
      if (!(mask >> lane & 1)) continue;
      for (int i = 0; i < kEach; ++i) {
        table[mask][(Expands ? lane : rank) * kEach + i] = (Expands ? rank : lane) * kEach + i;
      }
      ++rank;
    }
  }
  return table;
}();

// Expands the first lanes of `v` to the set bits, or compresses the lanes at the set bits to the
// front. The other lanes get zeros.
template <bool Expands, class V>
JSPARSE_INLINE V move_lanes(V v, uint32_t bits) {
  [[maybe_unused]] constexpr int N = kSize<V>;
#if defined(__AVX512F__)
  // On AMD processors the zeroing forms wait for the old value of their destination.
  V zeros = {};
  asm volatile("" : "+v"(zeros));
  if constexpr (N == 16) {
    return Expands ? _mm512_mask_expand_ps(zeros, bits, v)
                   : _mm512_mask_compress_ps(zeros, bits, v);
  } else {
    return Expands ? _mm512_mask_expand_pd(zeros, bits, v)
                   : _mm512_mask_compress_pd(zeros, bits, v);
  }
#else
#if defined(__AVX2__)
  if constexpr (sizeof(V) == 32) {
    const auto sources = std::bit_cast<__m256i>(kPermutations<N, 8, Expands>[bits]);
    __m256 moved = _mm256_permutevar8x32_ps(__m256(v), sources), zeros = {};
    asm("" : "+x"(zeros));  // or GCC replaces the blend with two instructions
    return V(_mm256_blendv_ps(moved, zeros, __m256(sources)));
  }
#elif defined(__aarch64__) && !defined(__clang__)
  using Words = Vec<int32_t, 4>;
  const auto sources = std::bit_cast<Words>(kPermutations<N, 4, Expands>[bits]);
  return V(__builtin_shuffle(Words(v), sources) & ~(sources >> 31));
#endif
  V moved = {};
  for (int rank = 0; bits; bits &= bits - 1, ++rank) {
    const int lane = std::countr_zero(bits);
    moved[Expands ? lane : rank] = v[Expands ? rank : lane];
  }
  return moved;
#endif
}

// Reads part of a row of a masked matrix as dense vectors, from left to right.
template <class T>
struct RowExpander {
  const uint8_t* bytes;
  const T* values;

  JSPARSE_INLINE Wide<T> next(int64_t index) {
    const uint32_t bits = lane_bits<kLanes<T>>(bytes, index);
    const Wide<T> dense = move_lanes<true>(load(values), bits);
    values += count_bits(bits);
    return dense;
  }
};

// A bitmask with its values. An expander loads whole vectors, and could run past the last value. So
// one that starts near the end reads from a padded copy.
template <class T>
class MaskedMatrix {
 public:
  // The most columns that one expander may read.
  static constexpr int64_t kReach = 1024;

  MaskedMatrix(const Bitmask& mask, const T* values)
      : mask(mask), values_(values), tail_start_(std::max<int64_t>(mask.slots.end - kTail, 0)) {
    std::copy(values + tail_start_, values + mask.slots.end, tail_);
  }

  // `col` is a multiple of the strip.
  RowExpander<T> row(int64_t row, int64_t col) const {
    const int64_t slot = mask.start(row, col);
    return {mask.bits_at(row, col),
            slot < tail_start_ ? values_ + slot : tail_ + (slot - tail_start_)};
  }

  RowExpander<T> empty_row() const {
    static constexpr uint8_t kNoBits[kReach / 8] = {};
    return {kNoBits, tail_};
  }

  // Starts fetching what `row` will read, for about `cols` columns.
  JSPARSE_INLINE void prefetch_row(int64_t row, int64_t col, int64_t cols) const {
    if (row >= mask.rows || col >= mask.cols) return;
    const int64_t strip = row * mask.strips + col / Bitmask::kStrip, begin = mask.starts[strip];
    const size_t next = strip + ceil_div(cols, Bitmask::kStrip);
    const int64_t end = next < mask.starts.size() ? mask.starts[next] : mask.slots.end;
    prefetch(values_, begin * sizeof(T), (end - begin) * sizeof(T) + kLineBytes);
  }

  // Starts fetching the part of the bitmask that `row` and `prefetch_row` will read.
  JSPARSE_INLINE void prefetch_mask(int64_t row, int64_t col, int64_t cols) const {
    const int64_t strip = row * mask.strips + col / Bitmask::kStrip;
    prefetch(mask.bits.data(), strip * Bitmask::kStrip / 8, cols / 8 + kLineBytes - 16);
    prefetch(mask.starts.data(), strip * sizeof(int32_t), 1);
  }

  const Bitmask& mask;

 private:
  static constexpr int64_t kTail = kReach + kLanes<T>;

  const T* values_;
  int64_t tail_start_;
  T tail_[kTail + kLanes<T>] = {};
};

}  // namespace jsparse
