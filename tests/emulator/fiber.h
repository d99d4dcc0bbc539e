// Fibers that AddressSanitizer and ThreadSanitizer can follow. To the latter each is a thread, and
// a switch orders nothing, so it reports any two accesses that no barrier separates.
#pragma once

#include <cstddef>
#include <memory>

namespace emulator {

class Fiber {
 public:
  // Stands for the calling thread.
  Fiber();
  // Will run `body`, which must not return.
  explicit Fiber(void (*body)());

  void switch_to(Fiber& other);

 private:
  static void start();
  void arrive(void* fake_stack);
  [[noreturn]] void resume();

  void (*body_)() = nullptr;
  bool started_;
  void* registers_[5];
  std::unique_ptr<char[]> own_stack_;
  const void* stack_ = nullptr;
  size_t stack_size_ = 0;
  void* race_detector_state_ = nullptr;
};

// What came before release(tag) happens before what follows acquire(tag).
void release(void* tag);
void acquire(void* tag);

}  // namespace emulator
