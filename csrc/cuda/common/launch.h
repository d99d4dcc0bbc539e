// Launches kernels on one-dimensional grids, whose limit is 2^31 - 1 rather than 65535.
#pragma once

#include <cstdint>
#include <limits>
#include <stdexcept>

#include "cuda/common/device.h"
#include "cuda/common/intrinsics.h"

namespace jsparse::cuda {

inline constexpr int kWarpSize = 32;
inline constexpr unsigned kAllLanes = ~0u;
inline constexpr int64_t kMaxBlocks = std::numeric_limits<int32_t>::max();

// The shared memory that every card from sm_80 on offers. sm_86, sm_89 and sm_120 have no more.
inline constexpr int kMinMultiprocessorBytes = 100 << 10;
inline constexpr int kReservedBytesPerBlock = 1 << 10;
inline constexpr int kMaxSharedBytes = kMinMultiprocessorBytes - kReservedBytesPerBlock;
// A kernel that needs more shared memory than this must raise its limit first.
inline constexpr int kDefaultSharedBytes = 48 << 10;

struct Grid {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
};

// A kernel takes one struct, as `const __grid_constant__`, so that it stays out of local memory.
template <auto kKernel, class Arguments>
void launch(const Device& device, Grid grid, const Arguments& arguments) {
  static_assert(std::is_same_v<decltype(kKernel), void (*)(Arguments)>,
                "the kernel must take exactly these arguments");
  if (grid.blocks > kMaxBlocks) {
    throw std::invalid_argument("too large for one CUDA grid. Split the batch");
  }
  if (grid.blocks == 0) return;
  if (device.rehearsal()) {
    ++device.rehearsal()->launches;
    return;
  }
  // The limit is kept per kernel and card. Host threads share it, so all must set the same one.
  if (grid.shared_bytes > kDefaultSharedBytes) set_shared_limit<kKernel>(kMaxSharedBytes);
  enqueue<kKernel>(device.stream(), static_cast<unsigned>(grid.blocks), grid.threads,
                   grid.shared_bytes, arguments);
}

template <class T>
void fill_with_zeros(const Device& device, T* data, int64_t count) {
  if (device.rehearsal()) {
    ++device.rehearsal()->launches;
  } else {
    enqueue_zeros(device.stream(), data, count * sizeof(T));
  }
}

// Reads a thread block's number as coordinates, fastest first.
class BlockIndex {
 public:
  JSPARSE_DEVICE int64_t next(int64_t size) {
    const unsigned coordinate = rest_ % static_cast<unsigned>(size);
    rest_ /= static_cast<unsigned>(size);
    return coordinate;
  }
  JSPARSE_DEVICE int64_t last() const { return rest_; }

 private:
  unsigned rest_ = blockIdx.x;
};

// How many of the `size` positions from `begin` on come before `end`.
JSPARSE_HOST_DEVICE constexpr int count_before(int64_t end, int64_t begin, int size) {
  return static_cast<int>(clamped(end - begin, 0, size));
}

}  // namespace jsparse::cuda
