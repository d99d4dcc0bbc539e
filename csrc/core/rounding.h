// Stochastic rounding to half precision. It draws the same bits as
// jsparse/_primitives/tables/rounding.py.
//
// `Words` is uint32_t and `Floats` is float, or both are vectors of those.
#pragma once

#include "core/noise.h"

namespace jsparse {

// Each array that is rounded in one update has a stream of its own.
template <class Words>
JSPARSE_HOST_DEVICE Words element_noise(uint32_t row_noise, Words columns, uint32_t stream) {
  return mix<Words>(element_noise(row_noise, columns) + (stream + 1) * kGoldenRatio);
}

// Rounds x up or down to a number of type Half, with probabilities that make the expected value x.
template <class Half, class Floats, class Words>
JSPARSE_HOST_DEVICE Floats round_stochastically(Floats x, Words noise) {
  constexpr bool kFloat16 = std::is_same_v<Half, Float16>;
  constexpr uint32_t kDropped = kFloat16 ? 0x1fff : 0xffff, kSign = 1u << 31;
  const Words bits = bit_cast<Words>(x), size = bits & ~kSign;
  const Floats magnitude = bit_cast<Floats>(size);
  Floats lift = {};
  // Subnormals are spaced like the lowest normal numbers, so they are rounded among those.
  if constexpr (kFloat16) lift = magnitude < 0x1p-14f ? lift + 0x1p-14f : lift;
  const Words rounded = (bit_cast<Words>(magnitude + lift) + (noise & kDropped)) & ~kDropped;
  const Words result = bit_cast<Words>(bit_cast<Floats>(rounded) - lift) | (bits & kSign);
  return bit_cast<Floats>(size < 0x7f800000u ? result : bits);
}

}  // namespace jsparse
