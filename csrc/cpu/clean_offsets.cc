// One thread does it all. XLA's running maximum is several parallel stages, which cost a small
// lookup as much as the lookup itself.
#include <algorithm>

#include "core/tables.h"

namespace jsparse {

void clean_offsets(const Device&, const CleanOffsets& problem) {
  const auto [given, clean, lists, length, limit] = problem;
  for (int64_t first = 0; first < lists * length; first += length) {
    int32_t highest = 0;
    for (int64_t i = first; i < first + length; ++i) {
      clean[i] = highest = std::max(highest, std::min(given[i], limit));
    }
  }
}

}  // namespace jsparse
