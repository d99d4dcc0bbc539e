#include "emulator/fiber.h"

#include <ucontext.h>

#include <cstdlib>

// Weak, so that one uninstrumented object serves the builds with either sanitizer and with none.
extern "C" {
[[gnu::weak]] void __sanitizer_start_switch_fiber(void**, const void*, size_t);
[[gnu::weak]] void __sanitizer_finish_switch_fiber(void*, const void**, size_t*);
[[gnu::weak]] void* __tsan_get_current_fiber();
[[gnu::weak]] void* __tsan_create_fiber(unsigned);
[[gnu::weak]] void __tsan_switch_to_fiber(void*, unsigned);
[[gnu::weak]] void __tsan_acquire(void*);
[[gnu::weak]] void __tsan_release(void*);
}

namespace emulator {
namespace {

constexpr size_t kStackBytes = 128 << 10;
constexpr unsigned kSwitchWithoutOrdering = 1;

Fiber *leaving, *entering;

}  // namespace

Fiber::Fiber() : started_(true) {
  if (__tsan_get_current_fiber) race_detector_state_ = __tsan_get_current_fiber();
}

Fiber::Fiber(void (*body)())
    : body_(body),
      started_(false),
      own_stack_(new char[kStackBytes]),
      stack_(own_stack_.get()),
      stack_size_(kStackBytes) {
  if (__tsan_create_fiber) race_detector_state_ = __tsan_create_fiber(0);
}

// swapcontext would make a system call at every switch. Here a context only starts a fiber.
[[gnu::noinline]] void Fiber::resume() {
  if (started_) __builtin_longjmp(registers_, 1);
  started_ = true;
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = own_stack_.get();
  context.uc_stack.ss_size = stack_size_;
  makecontext(&context, start, 0);
  setcontext(&context);
  std::abort();
}

void Fiber::start() {
  entering->arrive(nullptr);
  entering->body_();
}

void Fiber::arrive(void* fake_stack) {
  if (__sanitizer_finish_switch_fiber) {
    __sanitizer_finish_switch_fiber(fake_stack, &leaving->stack_, &leaving->stack_size_);
  }
}

[[gnu::noinline]] void Fiber::switch_to(Fiber& other) {
  leaving = this;
  entering = &other;
  void* fake_stack = nullptr;
  if (__sanitizer_start_switch_fiber) {
    __sanitizer_start_switch_fiber(&fake_stack, other.stack_, other.stack_size_);
  }
  if (__tsan_switch_to_fiber) {
    __tsan_switch_to_fiber(other.race_detector_state_, kSwitchWithoutOrdering);
  }
  if (__builtin_setjmp(registers_) == 0) other.resume();
  arrive(fake_stack);
}

void release(void* tag) {
  if (__tsan_release) __tsan_release(tag);
}

void acquire(void* tag) {
  if (__tsan_acquire) __tsan_acquire(tag);
}

}  // namespace emulator
