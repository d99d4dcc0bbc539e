#pragma once

#include <cstdint>

#include "cpu/device.h"

namespace jsparse {

// A stable sort of positions by key. Keys outside [0, groups) go last.
struct Group {
  const int32_t* keys;  // [lists, size]
  int32_t* offsets;     // [lists, groups + 1]: where each key's positions start in `order`
  int32_t* order;       // [lists, size]
  int64_t lists, size, groups;
};

void group(const Device& device, const Group& problem);

}  // namespace jsparse
