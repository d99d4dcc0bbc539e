// Checks the addresses that XLA gives a CUDA handler. A misaligned access would end the process's
// CUDA context, and an overlap would silently spoil a result. The lowering rules out both, but
// programs that release 0.1.0 exported let XLA pass slices of other buffers.
#pragma once

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "xla/ffi/api/ffi.h"

namespace jsparse {

class CudaBuffers {
 public:
  // Takes all of a handler's arguments, and ignores the attributes among them.
  template <class... Arguments>
  explicit CudaBuffers(Arguments... arguments) {
    extents_.reserve(sizeof...(arguments));
    (add(arguments), ...);
  }

  // Not counting scratch, the first `in_place` results may alias the first `in_place` operands.
  void check(int in_place) const {
    for (const Extent& own : extents_) {
      if (own.begin % kAlignment != 0) refuse(own.name() + " is not aligned to 16 bytes");
      if (!own.is_result) continue;
      for (const Extent& other : extents_) {
        if (&other == &own || other.end <= own.begin || own.end <= other.begin) continue;
        const bool intended = !other.is_result && other.number < in_place &&
                              other.number == own.number && other.begin == own.begin;
        if (!intended) refuse(own.name() + " overlaps " + other.name());
      }
    }
  }

 private:
  static constexpr uintptr_t kAlignment = 16;
  static constexpr int kScratch = -1;

  struct Extent {
    uintptr_t begin, end;
    bool is_result;
    int number;

    std::string name() const {
      if (number == kScratch) return "scratch";
      return (is_result ? "result " : "operand ") + std::to_string(number);
    }
  };

  [[noreturn]] static void refuse(const std::string& fault) {
    throw std::invalid_argument(
        fault +
        ". If the program was exported, export it again with this version of jsparse, or run it "
        "with XLA_FLAGS=--xla_gpu_enable_dynamic_slice_fusion=false");
  }

  template <class Buffer>
  void add_extent(const Buffer& buffer, bool is_result, int number) {
    const auto begin = reinterpret_cast<uintptr_t>(buffer.untyped_data());
    if (const size_t bytes = buffer.size_bytes()) {
      extents_.push_back({begin, begin + bytes, is_result, number});
    }
  }

  template <class Argument>
  void add(const Argument& argument) {
    if constexpr (!std::is_arithmetic_v<Argument>) add_extent(argument, false, next_operand_++);
  }
  template <class Buffer>
  void add(xla::ffi::Result<Buffer> result) {
    add_extent(*result, true, next_result_++);
  }
  template <class Buffer>
  void add(const std::optional<Buffer>& operand) {
    if (operand) add(*operand);
  }

  void add(xla::ffi::RemainingArgs operands) { add_each(operands); }
  void add(xla::ffi::RemainingRets results) { add_each(results); }
  template <class Remaining>
  void add_each(Remaining buffers) {
    for (size_t i = 0; i < buffers.size(); ++i) add(*buffers.template get<xla::ffi::AnyBuffer>(i));
  }

  std::vector<Extent> extents_;
  int next_operand_ = 0, next_result_ = kScratch;
};

}  // namespace jsparse
