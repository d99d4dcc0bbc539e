// Random bits as a hash of a seed, a row and a column, so that they depend on neither the back end
// nor the order of the work. jsparse/_primitives/noise.py draws the same bits.
//
// `Words` is uint32_t, or a vector of those.
#pragma once

#include "core/types.h"

namespace jsparse {

inline constexpr uint32_t kGoldenRatio = 0x9e3779b9;

// MurmurHash3's finaliser.
template <class Words>
JSPARSE_HOST_DEVICE Words mix(Words x) {
  x = (x ^ (x >> 16)) * 0x85ebca6bu;
  x = (x ^ (x >> 13)) * 0xc2b2ae35u;
  return x ^ (x >> 16);
}

JSPARSE_HOST_DEVICE inline uint32_t row_noise(const uint32_t* seed, int64_t row) {
  return mix(mix(static_cast<uint32_t>(row) ^ seed[0]) + seed[1]);
}

template <class RowWords, class Words>
JSPARSE_HOST_DEVICE Words element_noise(RowWords row_noise, Words columns) {
  return mix<Words>(row_noise + columns * kGoldenRatio);
}

}  // namespace jsparse
