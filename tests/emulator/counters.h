// Counts of executed instructions, by which tests see work that leaves no trace in a result.
#pragma once

#include <cstdint>

namespace emulator {

// Instructions are summed over threads. The fields are in the order of `Counts` in
// support/emulator.py.
struct Counts {
  uint64_t mma, async_copies, float16_conversions;
  uint64_t pack_loads;  // of 16 bytes, from memory that the kernel does not write
  uint64_t launches, most_shared_bytes, card_queries;
};

// Thread blocks run one at a time, so this needs no lock.
inline Counts counts;

}  // namespace emulator
