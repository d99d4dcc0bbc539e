// The lookup of bags in a table. Only CUDA has this op, since a launch costs it so much.
#pragma once

#include "core/ops.h"

namespace jsparse {

// spmm on 1 x 1 blocks, which needs no array that the caller would have to make first. If `values`
// is null, all are 1. If `indptr` is null, the rows share the entries equally.
template <class T>
void bag_sum(const Device& device, const Spmm<T>& problem);

}  // namespace jsparse
