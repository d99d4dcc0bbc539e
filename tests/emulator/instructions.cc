#include "emulator/instructions.h"

#include <bit>
#include <cmath>

#include "emulator/counters.h"
#include "emulator/scheduler.h"

namespace emulator {
namespace {

constexpr uint32_t kWholeWarp = ~0u;

// In every fragment layout, the lanes form 8 groups of 4.
int group() { return threadIdx.x % kLanes / 4; }
int member() { return threadIdx.x % 4; }

uint32_t half_of(uint32_t word, int half) { return word >> 16 * half & 0xffff; }

// The dot product of what two registers hold.
float dot(MmaType type, uint32_t a, uint32_t b) {
  const auto real = [](uint32_t bits) { return std::bit_cast<float>(bits); };
  switch (type) {
    case MmaType::kBFloat16:
      return real(a << 16) * real(b << 16) + real(a & 0xffff0000) * real(b & 0xffff0000);
    case MmaType::kFloat16:
      return from_float16(a) * from_float16(b) + from_float16(a >> 16) * from_float16(b >> 16);
    default:
      return real(a & 0xffffe000) * real(b & 0xffffe000);
  }
}

}  // namespace

uint64_t shuffle(uint32_t mask, uint64_t value, int source_lane) {
  const Payload& source =
      exchange(WarpOp::kShuffle, mask,
               {static_cast<uint32_t>(value), static_cast<uint32_t>(value >> 32)})[source_lane];
  return mask >> source_lane & 1 ? source[0] | uint64_t{source[1]} << 32 : ~uint64_t{0};
}

uint32_t ballot(uint32_t mask, bool predicate) {
  const auto& lanes = exchange(WarpOp::kBallot, mask, {predicate});
  uint32_t votes = 0;
  for (int lane = 0; lane < kLanes; ++lane) votes |= lanes[lane][0] << lane & 1u << lane;
  return votes & mask;
}

void load_matrices(uint32_t (&words)[4], unsigned offset, bool transpose) {
  const auto& rows =
      exchange(WarpOp::kLoadMatrices, kWholeWarp, {words[0], words[1], words[2], words[3], offset});
  unsigned banks = 0;
  for (int row = 0; row < 8; ++row) banks |= 1u << rows[group() / 2 * 8 + row][4] / 16 % 8;
  if (banks != 0xff) fail("ldmatrix has a bank conflict");

  for (int matrix = 0; matrix < 4; ++matrix) {
    const auto element = [&](int row, int column) {
      return half_of(rows[8 * matrix + row][column / 2], column % 2);
    };
    words[matrix] = transpose
                        ? element(2 * member(), group()) | element(2 * member() + 1, group()) << 16
                        : rows[8 * matrix + group()][member()];
  }
}

void mma(MmaType type, float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  ++counts.mma;
  const auto& lanes = exchange(WarpOp::kMma, kWholeWarp, {a[0], a[1], a[2], a[3], b0, b1});
  // Group g holds rows g and g + 8 of a, and row g of b. Its members take turns along the depth.
  for (int i = 0; i < 4; ++i) {
    const int lower = i / 2, column = 2 * member() + i % 2;
    for (int deeper = 0; deeper < 2; ++deeper) {
      for (int turn = 0; turn < 4; ++turn) {
        sums[i] += dot(type, lanes[4 * group() + turn][lower + 2 * deeper],
                       lanes[4 * column + turn][4 + deeper]);
      }
    }
  }
}

void count_pack_load() { ++counts.pack_loads; }

float from_float16(uint16_t bits) {
  ++counts.float16_conversions;
  const uint32_t sign = uint32_t{bits} >> 15 << 31, rest = uint32_t{bits & 0x7fffu} << 13;
  if ((bits & 0x7c00) == 0x7c00) return std::bit_cast<float>(sign | 0x7f800000 | rest);
  return std::bit_cast<float>(sign | rest) * 0x1p112f;  // the difference of the exponents' biases
}

uint16_t to_float16(float value) {
  if (std::isnan(value)) return 0x7fff;
  const int sign = std::signbit(value) ? 0x8000 : 0;
  const float size = std::fabs(value);
  if (size >= 65520.0f) return sign | 0x7c00;
  // A significand that rounds up to 2048 carries into the exponent.
  const int exponent = size < 0x1p-14f ? -14 : std::ilogb(size);
  return sign | (((exponent + 14) << 10) + std::lrint(std::ldexp(size, 10 - exponent)));
}

uint16_t to_bfloat16(float value) {
  if (std::isnan(value)) return 0x7fff;
  const uint32_t bits = std::bit_cast<uint32_t>(value);
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

}  // namespace emulator
