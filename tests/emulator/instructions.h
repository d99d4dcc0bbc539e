// What the instructions that involve a whole warp compute. layouts.cc checks them against CuTe.
#pragma once

#include <cstdint>

namespace emulator {

enum class MmaType { kBFloat16, kFloat16, kTf32 };

// A lane outside the mask gives all ones.
uint64_t shuffle(uint32_t mask, uint64_t value, int source_lane);
uint32_t ballot(uint32_t mask, bool predicate);

// Replaces this lane's row, which it read at `offset`, by its fragments. Fails on a bank conflict:
// on a GPU that would only be slow, but nothing else here would show it.
void load_matrices(uint32_t (&words)[4], unsigned offset, bool transpose);

void mma(MmaType type, float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1);

// Out of line, so that the sanitizers do not see the counter.
void count_pack_load();

float from_float16(uint16_t bits);
uint16_t to_float16(float value);
uint16_t to_bfloat16(float value);

}  // namespace emulator
