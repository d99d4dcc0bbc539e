// Checks the emulator's mma and ldmatrix against CuTe's tables, in which NVIDIA says which lane
// holds which element. Prints how many values were right and wrong.
#include <cstdio>
#include <cstring>
#include <cute/atom/copy_traits_sm75.hpp>
#include <cute/atom/mma_traits_sm80.hpp>
#include <random>
#include <vector>

#include "emulator/instructions.h"
#include "emulator/scheduler.h"

namespace {

int right = 0, wrong = 0;

void expect(bool correct) { ++(correct ? right : wrong); }

// Small enough that every type holds them, and their sums, exactly.
std::vector<float> random_integers(int count) {
  static std::mt19937 random;
  std::vector<float> values(count);
  for (float& value : values) value = static_cast<int>(random() % 201) - 100;
  return values;
}

// This lane's registers for a matrix, in CuTe's own element type.
template <class Element, class Layout, int kWords>
void fill(uint32_t (&words)[kWords], const std::vector<float>& matrix) {
  Element elements[sizeof(words) / sizeof(Element)];
  int position = 0;
  for (Element& element : elements) element = Element(matrix[Layout{}(threadIdx.x, position++)]);
  std::memcpy(words, elements, sizeof(words));
}

template <class Instruction>
void check_mma(emulator::MmaType type) {
  using Traits = cute::MMA_Traits<Instruction>;
  constexpr int kDepth = cute::size<2>(typename Traits::Shape_MNK{});
  // Column-major: a [16, depth], b [8, depth] and c [16, 8].
  const auto a = random_integers(16 * kDepth), b = random_integers(8 * kDepth);
  const auto c = random_integers(16 * 8);
  emulator::run_grid(1, emulator::kLanes, 0, [&] {
    const auto place = [](int i) { return typename Traits::CLayout{}(threadIdx.x, i); };
    uint32_t a_words[4], b_words[2];
    fill<typename Traits::ValTypeA, typename Traits::ALayout>(a_words, a);
    fill<typename Traits::ValTypeB, typename Traits::BLayout>(b_words, b);
    float sums[4] = {c[place(0)], c[place(1)], c[place(2)], c[place(3)]};
    emulator::mma(type, sums, a_words, b_words[0], b_words[1]);
    for (int i = 0; i < 4; ++i) {
      float exact = c[place(i)];
      for (int k = 0; k < kDepth; ++k)
        exact += a[place(i) % 16 + 16 * k] * b[place(i) / 16 + 8 * k];
      expect(sums[i] == exact);
    }
  });
}

// Each element holds its own number. CuTe's copy layouts count bits.
template <class Instruction>
void check_load_matrices(bool transpose) {
  using Traits = cute::Copy_Traits<Instruction>;
  emulator::run_grid(1, emulator::kLanes, 0, [&] {
    const int lane = threadIdx.x;
    uint16_t elements[8];
    uint32_t words[4];
    for (int i = 0; i < 8; ++i) elements[i] = typename Traits::SrcLayout{}(lane, 16 * i) / 16;
    std::memcpy(words, elements, sizeof(words));
    emulator::load_matrices(words, 16 * lane, transpose);
    std::memcpy(elements, words, sizeof(words));
    for (int i = 0; i < 8; ++i) {
      expect(elements[i] == typename Traits::DstLayout{}(lane, 16 * i) / 16);
    }
  });
}

}  // namespace

int main() {
  check_mma<cute::SM80_16x8x16_F32BF16BF16F32_TN>(emulator::MmaType::kBFloat16);
  check_mma<cute::SM80_16x8x16_F32F16F16F32_TN>(emulator::MmaType::kFloat16);
  check_mma<cute::SM80_16x8x8_F32TF32TF32F32_TN>(emulator::MmaType::kTf32);
  check_load_matrices<cute::SM75_U32x4_LDSM_N>(false);
  check_load_matrices<cute::SM75_U16x8_LDSM_T>(true);
  std::printf("%d right, %d wrong\n", right, wrong);
}
