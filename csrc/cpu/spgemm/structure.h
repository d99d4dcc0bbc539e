// The pattern of a product of two sparse matrices. A GPU finds it with XLA's sort.
#pragma once

#include <span>

#include "core/ops.h"

namespace jsparse {

// Writes sorted rows, as far as `indices` has room, and then -1. Returns how many entries the
// product has, or the largest int32 if it has more.
int32_t spgemm_structure(const Device& device, const Pattern& left, const Pattern& right,
                         std::span<int32_t> indptr, std::span<int32_t> indices);

}  // namespace jsparse
