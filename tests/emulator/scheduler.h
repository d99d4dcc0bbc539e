// Runs a CUDA grid on one CPU thread: one thread block at a time, and a fiber for each thread.
//
// A warp runs as far ahead of the others as barriers allow, which is the schedule that most often
// exposes a missing one. Misuse that would be undefined on a GPU ends the process with a message.
#pragma once

#include <array>
#include <cstdint>
#include <functional>

struct GridPosition {
  unsigned x, y, z;
};
extern GridPosition threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

inline constexpr int kLanes = 32;
inline constexpr int kDefaultSharedLimit = 48 << 10;

// The emulated card's shared memory per multiprocessor. At first it is an H100's.
inline constexpr int kH100Bytes = 228 << 10, kSmallCardBytes = 100 << 10;
int multiprocessor_bytes();
void set_multiprocessor_bytes(int bytes);

// The order of blocks, warps and lanes: 0 is ascending, 1 descending, and others seed a shuffle.
void set_schedule(unsigned schedule);

void run_grid(unsigned blocks, unsigned threads, int shared_bytes,
              const std::function<void()>& kernel);

// The rest is for the running fiber.

[[noreturn]] void fail(const char* message);

// Starts each block as 0xff bytes: NaN in every float type, and -1 as an index.
char* shared_memory();
// The offset of 16 aligned bytes in shared memory. Fails if they are not that.
unsigned shared_offset(const void* pointer);

void sync_block();
void sync_warp(uint32_t mask);

enum class WarpOp { kSync, kShuffle, kBallot, kLoadMatrices, kMma };
using Payload = std::array<uint32_t, 6>;

// Waits for the lanes of `mask`, and returns what each of them brought. As on a GPU, this does not
// order their memory accesses.
const std::array<Payload, kLanes>& exchange(WarpOp op, uint32_t mask, const Payload& payload);

struct Copy {
  void* to;
  const void* from;  // null for zeros
};
void start_copy(Copy copy);
void commit_copies();
// Takes the oldest copy that is not in the last `pending` committed groups, if there is one.
bool take_due_copy(int pending, Copy& copy);

}  // namespace emulator
