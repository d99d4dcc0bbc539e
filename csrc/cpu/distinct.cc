// A radix sort, lowest digit first, so the cost follows the ids and not the table. Workers take
// equal parts of one list; a stable sort has only one result, however it is shared.
#include "cpu/distinct.h"

#include <algorithm>
#include <bit>
#include <utility>
#include <vector>

#include "core/operands.h"
#include "cpu/scratch.h"

namespace jsparse {
namespace {

struct Occurrence {
  uint32_t key;   // the id, or the number of rows for padding
  int32_t place;  // its slot; or its bag, if nothing else is wanted
};

// Equal parts of [0, size), one for each worker.
struct Parts {
  const Device& device;
  int64_t size;
  int count;

  template <class Body>
  void for_each(Body body) const {
    device.parallel_for(count, count, [&](int64_t part, int) {
      body(part, Range{size * part / count, size * (part + 1) / count});
    });
  }
};

// Gives each slot its key and, if `bags` is not null, its bag.
void label(const Distinct& p, int32_t* bags, Occurrence* occurrences) {
  const int32_t* ids = p.ids;
  const uint32_t padding = p.rows;
  const bool keeps_slots = p.slots || p.local_ids;
  int32_t slot = 0;
  const auto pad_until = [&](int32_t end) {
    for (; slot < end; ++slot) occurrences[slot] = {padding, slot};
  };
  pad_until(std::clamp<int64_t>(p.offsets[0], 0, p.size));
  for (int32_t bag = 0; bag < p.bag_count; ++bag) {
    for (const int32_t end = std::min<int64_t>(p.offsets[bag + 1], p.size); slot < end; ++slot) {
      occurrences[slot] = {std::min<uint32_t>(ids[slot], padding), keeps_slots ? slot : bag};
      if (bags) bags[slot] = bag;
    }
  }
  pad_until(p.size);
}

// Returns whichever of the two buffers ends up with the result.
const Occurrence* sort(const Parts& parts, Occurrence* from, Occurrence* to, uint32_t largest) {
  // As from gather_rows.
  if (std::ranges::is_sorted(from, from + parts.size, {}, &Occurrence::key)) return from;
  // More buckets than ids, or than the first-level cache holds, would not pay.
  const int widest = std::clamp<int>(std::bit_width(static_cast<uint64_t>(parts.size)), 4, 11);
  const int key_bits = std::bit_width(largest);
  const int bits = ceil_div(key_bits, ceil_div(key_bits, widest));
  const uint32_t buckets = 1u << bits;
  std::vector<int32_t> places(parts.count * buckets);
  for (int shift = 0; shift < key_bits; shift += bits, std::swap(from, to)) {
    const auto digit = [=](Occurrence o) { return o.key >> shift & (buckets - 1); };
    std::ranges::fill(places, 0);
    parts.for_each([=, &places](int64_t part, Range range) {
      int32_t* counts = &places[part * buckets];
      for (int64_t i = range.begin; i < range.end; ++i) ++counts[digit(from[i])];
    });
    int32_t place = 0;
    for (uint32_t bucket = 0; bucket < buckets; ++bucket) {
      for (int part = 0; part < parts.count; ++part) {
        place += std::exchange(places[part * buckets + bucket], place);
      }
    }
    parts.for_each([=, &places](int64_t part, Range range) {
      int32_t* next = &places[part * buckets];
      for (int64_t i = range.begin; i < range.end; ++i) to[next[digit(from[i])]++] = from[i];
    });
  }
  return from;
}

void write_runs(const Distinct p, const Occurrence* sorted, const int32_t* bags) {
  const auto is_live = [&](Occurrence o) { return o.key < p.rows; };
  const int32_t live = std::partition_point(sorted, sorted + p.size, is_live) - sorted;
  // Whether an id repeats is a coin toss, so nothing branches on it: each occurrence ends its run.
  int32_t run = -1;
  uint32_t previous = p.rows;
  p.starts[0] = 0;
  for (int32_t i = 0; i < live; ++i) {
    const auto [key, place] = sorted[i];
    run += key != std::exchange(previous, key);
    p.row_ids[run] = key;
    p.starts[run + 1] = i + 1;
    if (p.slots) p.slots[i] = place;
    if (p.bags) p.bags[i] = bags ? bags[place] : place;
    if (p.local_ids) p.local_ids[place] = run;
  }
  std::fill(p.row_ids + run + 1, p.row_ids + p.capacity, -1);
  std::fill(p.starts + run + 1, p.starts + p.capacity + 1, live);
  if (p.slots) std::fill(p.slots + live, p.slots + p.size, -1);
  if (p.bags) std::fill(p.bags + live, p.bags + p.size, -1);
  for (int64_t i = live; p.local_ids && i < p.size; ++i) p.local_ids[sorted[i].place] = -1;
}

Distinct item(Distinct p, int64_t list) {
  p.ids += list * p.size, p.offsets += list * (p.bag_count + 1);
  p.row_ids += list * p.capacity, p.starts += list * (p.capacity + 1);
  for (int32_t** result : {&p.slots, &p.bags, &p.local_ids}) {
    if (*result) *result += list * p.size;
  }
  return p;
}

}  // namespace

void distinct(const Device& device, const Distinct& problem) {
  // A shared pass moves the list between caches, so only a long one gains.
  constexpr int64_t kCyclesSavedPerId = 1, kCyclesPerId = 25;
  const int64_t size = problem.size, lists = problem.lists;
  const Parts parts = {device, size, lists == 1 ? device.workers_for(size * kCyclesSavedPerId) : 1};
  const int workers = device.workers_for(lists * size * kCyclesPerId);
  device.parallel_for(lists, workers, [&](int64_t list, int) {
    const Distinct p = item(problem, list);
    Scratch scratch;
    Occurrence* occurrences = scratch.take<Occurrence>(2 * size);
    int32_t* bags = p.bags && (p.slots || p.local_ids) ? scratch.take<int32_t>(size) : nullptr;
    label(p, bags, occurrences);
    write_runs(p, sort(parts, occurrences, occurrences + size, p.rows), bags);
  });
}

}  // namespace jsparse
