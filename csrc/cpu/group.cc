// A counting sort, one list per task. XLA's own sort on the CPU compares, and is far slower.
#include "cpu/group.h"

#include <algorithm>
#include <numeric>

namespace jsparse {

void group(const Device& device, const Group& p) {
  constexpr int64_t kCyclesPerKey = 8;
  const int workers = device.workers_for(p.lists * (p.size + p.groups) * kCyclesPerKey);
  device.parallel_for(p.lists, workers, [&](int64_t list, int) {
    const int32_t* keys = p.keys + list * p.size;
    int32_t* offsets = p.offsets + list * (p.groups + 1);
    int32_t* order = p.order + list * p.size;
    const auto bucket = [&](int64_t i) {
      return std::min(static_cast<uint32_t>(keys[i]), static_cast<uint32_t>(p.groups));
    };
    std::fill_n(offsets, p.groups + 1, 0);
    for (int64_t i = 0; i < p.size; ++i) ++offsets[bucket(i)];
    std::partial_sum(offsets, offsets + p.groups + 1, offsets);
    // Filling each bucket from its end leaves its offset at its start.
    for (int64_t i = p.size - 1; i >= 0; --i) order[--offsets[bucket(i)]] = static_cast<int32_t>(i);
  });
}

}  // namespace jsparse
