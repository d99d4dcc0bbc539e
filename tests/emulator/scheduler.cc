#include "emulator/scheduler.h"

#include <algorithm>
#include <bit>
#include <cfenv>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <mutex>
#include <new>
#include <numeric>
#include <random>
#include <vector>

#include "emulator/counters.h"
#include "emulator/fiber.h"

GridPosition threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
namespace {

constexpr unsigned kMaxThreads = 1024;
constexpr int kMaxSharedBytes = 99 << 10;  // the least that any supported card allows
constexpr unsigned kMaxCopies = 256;
constexpr std::align_val_t kSharedAlignment{128};

enum class State { kReady, kInWarpOp, kAtBarrier, kDone };

void run_thread();

struct Thread {
  Fiber fiber{run_thread};
  State state;
  WarpOp op;
  uint32_t mask;
  Payload payload;
  unsigned barriers;
  // A ring of unfinished copies, with the group of each.
  std::array<std::pair<Copy, int>, kMaxCopies> copies;
  unsigned copies_started, copies_taken;
  int groups;
};

struct Launch {
  const std::function<void()>& kernel;
  char* shared;
  size_t shared_bytes;
  std::mt19937 random;
  Fiber scheduler = {};
};

std::mutex mutex;  // XLA may call from several threads
unsigned schedule;
int card_bytes = kH100Bytes;
Launch* launch;
std::deque<Thread> threads;  // reused by every block
Thread* self;
std::array<Payload, kLanes> exchanged[kMaxThreads / kLanes];
char block_start, block_end, barrier_tags[2], warp_tags[kMaxThreads];

void wait_in(State state) {
  self->state = state;
  self->fiber.switch_to(launch->scheduler);
}

void run_thread() {
  for (;;) {
    acquire(&block_start);
    launch->kernel();
    release(&block_end);
    wait_in(State::kDone);
  }
}

std::vector<unsigned> in_scheduled_order(unsigned count) {
  std::vector<unsigned> order(count);
  std::iota(order.begin(), order.end(), 0);
  if (schedule == 1) std::ranges::reverse(order);
  if (schedule > 1) std::ranges::shuffle(order, launch->random);
  return order;
}

// Releases the lanes of `waiting`'s warp operation, if all of them have arrived.
bool complete_warp_op(unsigned warp, const Thread& waiting) {
  const auto for_each_lane = [&, mask = waiting.mask](auto visit) {
    for (uint32_t rest = mask; rest != 0; rest &= rest - 1) {
      const int lane = std::countr_zero(rest);
      visit(lane, threads[warp * kLanes + lane]);
    }
  };
  bool arrived = true;
  for_each_lane([&](int, const Thread& thread) {
    arrived &=
        thread.state == State::kInWarpOp && thread.op == waiting.op && thread.mask == waiting.mask;
  });
  if (!arrived) return false;
  for_each_lane([&](int lane, Thread& thread) {
    exchanged[warp][lane] = thread.payload;
    thread.state = State::kReady;
  });
  return true;
}

void run_warp(unsigned warp) {
  const std::vector<unsigned> lanes = in_scheduled_order(kLanes);
  for (bool progress = true; progress;) {
    for (unsigned lane : lanes) {
      threadIdx.x = warp * kLanes + lane;
      self = &threads[threadIdx.x];
      if (self->state == State::kReady) launch->scheduler.switch_to(self->fiber);
    }
    progress = false;
    for (unsigned lane : lanes) {
      const Thread& thread = threads[warp * kLanes + lane];
      if (thread.state == State::kInWarpOp) progress |= complete_warp_op(warp, thread);
    }
  }
}

void run_block() {
  std::memset(launch->shared, 0xff, launch->shared_bytes);
  for (unsigned i = 0; i < blockDim.x; ++i) {
    Thread& thread = threads[i];
    thread.state = State::kReady;
    thread.barriers = thread.copies_started = thread.copies_taken = thread.groups = 0;
  }
  release(&block_start);
  for (State common = State::kReady; common != State::kDone;) {
    for (unsigned warp : in_scheduled_order(blockDim.x / kLanes)) run_warp(warp);
    common = threads[0].state;
    for (threadIdx.x = 0; threadIdx.x < blockDim.x; ++threadIdx.x) {
      State& state = threads[threadIdx.x].state;
      if (state == State::kInWarpOp) fail("a lane of the mask never joins this warp operation");
      if (state != common) fail("only some threads reach __syncthreads");
      state = State::kReady;
    }
  }
  acquire(&block_end);
}

}  // namespace

void set_schedule(unsigned value) { schedule = value; }

int multiprocessor_bytes() {
  const std::lock_guard lock(mutex);
  ++counts.card_queries;
  return card_bytes;
}

void set_multiprocessor_bytes(int bytes) { card_bytes = bytes; }

void run_grid(unsigned blocks, unsigned block_size, int shared_bytes,
              const std::function<void()>& kernel) {
  const std::lock_guard lock(mutex);
  if (blocks == 0 || block_size == 0 || block_size > kMaxThreads || block_size % kLanes != 0 ||
      shared_bytes > kMaxSharedBytes) {
    fail("invalid launch configuration");
  }
  ++counts.launches;
  counts.most_shared_bytes = std::max<uint64_t>(counts.most_shared_bytes, shared_bytes);
  gridDim = {blocks, 1, 1};
  blockDim = {block_size, 1, 1};
  while (threads.size() < block_size) threads.emplace_back();
  // Exactly as large as asked for, so that AddressSanitizer sees an overrun.
  Launch current = {kernel, static_cast<char*>(operator new(shared_bytes, kSharedAlignment)),
                    static_cast<size_t>(shared_bytes), std::mt19937(schedule)};
  launch = &current;
  // XLA's threads flush subnormal numbers to zero, and a GPU does not.
  std::fenv_t callers;
  std::fegetenv(&callers);
  std::fesetenv(FE_DFL_ENV);
  for (unsigned block : in_scheduled_order(blocks)) {
    blockIdx.x = block;
    run_block();
  }
  std::fesetenv(&callers);
  launch = nullptr;
  operator delete(current.shared, kSharedAlignment);
}

void fail(const char* message) {
  std::fprintf(stderr, "emulator: %s (block %u, thread %u)\n", message, blockIdx.x, threadIdx.x);
  std::abort();
}

char* shared_memory() { return launch->shared; }

unsigned shared_offset(const void* pointer) {
  const size_t offset = static_cast<const char*>(pointer) - launch->shared;
  if (offset % 16 != 0 || offset / 16 >= launch->shared_bytes / 16) {
    fail("an address is misaligned or outside shared memory");
  }
  return offset;
}

void sync_block() {
  // With one tag, a slow thread would acquire what a fast one releases at the next barrier.
  char* tag = &barrier_tags[self->barriers++ % 2];
  release(tag);
  wait_in(State::kAtBarrier);
  acquire(tag);
}

void sync_warp(uint32_t mask) {
  char* tag = &warp_tags[threadIdx.x / kLanes * kLanes + std::countr_zero(mask)];
  release(tag);
  exchange(WarpOp::kSync, mask, {});
  acquire(tag);
  exchange(WarpOp::kSync, mask, {});  // nobody releases again until all have acquired
}

const std::array<Payload, kLanes>& exchange(WarpOp op, uint32_t mask, const Payload& payload) {
  if (!(mask >> threadIdx.x % kLanes & 1)) fail("a lane is missing from its own mask");
  self->op = op;
  self->mask = mask;
  self->payload = payload;
  wait_in(State::kInWarpOp);
  return exchanged[threadIdx.x / kLanes];
}

void start_copy(Copy copy) {
  ++counts.async_copies;
  if (self->copies_started - self->copies_taken == kMaxCopies) fail("too many copies in flight");
  self->copies[self->copies_started++ % kMaxCopies] = {copy, self->groups};
}

void commit_copies() { ++self->groups; }

bool take_due_copy(int pending, Copy& copy) {
  const auto& [oldest, group] = self->copies[self->copies_taken % kMaxCopies];
  if (self->copies_taken == self->copies_started || group >= self->groups - pending) return false;
  copy = oldest;
  ++self->copies_taken;
  return true;
}

}  // namespace emulator
