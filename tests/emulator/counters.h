// Counts of executed instructions, by which tests see work that leaves no trace in a result.
#pragma once

#include <cstdint>

namespace emulator {

// Summed over threads, in the order of `Counts` in support/emulator.py.
struct Counts {
  uint64_t mma, async_copies, float16_conversions;
};

// Thread blocks run one at a time, so this needs no lock.
inline Counts counts;

}  // namespace emulator
