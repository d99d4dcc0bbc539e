// A team of up to a warp takes one touched row, with its lanes along the columns.
//
// A hot id may own most of the entries. So earlier launches sum every aligned piece of 32 entries,
// and then of 32 such pieces, that lies within one row. A team adds the largest pieces that fit its
// row and the few terms around them, always in the same order.
#include <bit>

#include "core/rule.h"
#include "cuda/pack.h"
#include "cuda/rows.h"

namespace jsparse {
namespace cuda {
namespace {

constexpr int kThreads = 128, kColumnsPerLane = 4;
constexpr int kFanIn = 32, kLevels = 2;

template <class A>
struct Job {
  UpdateRows<A> all;
  int lanes;       // in a team: a power of two
  int64_t blocks;  // per table
  // For each level, [tables, pieces, dim]. The entries themselves count as level -1.
  A* sums[kLevels];
  int64_t pieces[kLevels];
};

// A lane's columns of one tile of a row.
template <class A>
using Share = Pack<A, kColumnsPerLane>;

template <class A>
struct Column {
  int64_t index;
  bool has_noise;
  uint32_t noise;  // the row's

  JSPARSE_DEVICE A load(Variable<A> row) const {
    return row.visit([&](auto* data) -> A { return widen(data[index]); });
  }

  JSPARSE_DEVICE void store(Variable<A> row, A value) const {
    row.visit([&](auto* data) { put(data, value, row.stream); });
  }

  template <class T>
  JSPARSE_DEVICE void put(T* data, A value, uint32_t stream) const {
    if constexpr (sizeof(T) == 2) {
      const uint32_t bits = element_noise(noise, static_cast<uint32_t>(index), stream);
      if (has_noise) value = round_stochastically<T>(value, bits);
    }
    data[index] = narrow<T>(value);
  }

  JSPARSE_DEVICE static A root(A value) { return std::sqrt(value); }
};

template <class A>
struct Team {
  const Job<A>& job;
  int64_t table, index;  // of the team within its table
  int lane;
  UpdateRows<A> p;

  JSPARSE_DEVICE explicit Team(const Job<A>& job) : job(job), lane(threadIdx.x % job.lanes) {
    BlockIndex block;
    index = block.next(job.blocks) * (kThreads / job.lanes) + threadIdx.x / job.lanes;
    table = block.last();
    p = job.all.item(table);
  }

  JSPARSE_DEVICE int64_t tile_width() const { return job.lanes * kColumnsPerLane; }

  // Calls body(position in the share, column) for this lane's columns in the tile at `tile`.
  template <class Body>
  JSPARSE_DEVICE void for_columns(int64_t tile, Body body) const {
#pragma unroll
    for (int i = 0; i < kColumnsPerLane; ++i) {
      const int64_t column = tile + i * job.lanes + lane;
      if (column < p.dim) body(i, column);
    }
  }

  template <int kLevel>
  JSPARSE_DEVICE A* piece(int64_t number) const {
    return job.sums[kLevel] + (table * job.pieces[kLevel] + number) * p.dim;
  }

  // Adds terms of one level, one by one.
  template <int kLevel>
  JSPARSE_DEVICE void add_each(Range terms, int64_t tile, Share<A>& sum) const {
#pragma unroll(kLevel < 0 ? 4 : 1)  // pieces are rare, and unrolling them too would spill
    for (int64_t term = terms.begin; term < terms.end; ++term) {
      if constexpr (kLevel >= 0) {
        const A* source = piece<kLevel>(term);
        for_columns(tile, [&](int i, int64_t column) { sum.at[i] += __ldg(source + column); });
      } else {
        const int32_t bag = __ldg(p.pattern.indices + term);
        const A weight = __ldg(p.weights + term);
        const bool live = p.pattern.has_column(bag);
        for_columns(tile, [&](int i, int64_t column) {
          if (live) sum.at[i] += weight * __ldg(p.values + bag * p.dim + column);
        });
      }
    }
  }

  // The same, using the levels above for as many terms as they cover.
  template <int kLevel = -1>
  JSPARSE_DEVICE void add(Range terms, int64_t tile, Share<A>& sum) const {
    if constexpr (kLevel + 1 < kLevels) {
      const Range whole = {ceil_div(terms.begin, kFanIn), terms.end / kFanIn};
      if (whole.size() > 0) {
        add_each<kLevel>({terms.begin, whole.begin * kFanIn}, tile, sum);
        add<kLevel + 1>(whole, tile, sum);
        terms.begin = whole.end * kFanIn;
      }
    }
    add_each<kLevel>(terms, tile, sum);
  }
};

template <class A, int kLevel>
__global__ void __launch_bounds__(kThreads) sum_pieces(const __grid_constant__ Job<A> job) {
  static_assert(kLevel < 2, "a piece's length is worked out for two levels");
  constexpr int64_t kLength = kLevel == 0 ? kFanIn : kFanIn * kFanIn;
  const Team<A> team(job);
  if (team.index >= job.pieces[kLevel]) return;
  const Pattern& pattern = team.p.pattern;
  const int64_t row = RowLine{}.row_at(pattern, team.index * kLength);
  if (row == pattern.rows || pattern.start(row + 1) < (team.index + 1) * kLength) return;
  A* out = team.template piece<kLevel>(team.index);
  for (int64_t tile = 0; tile < team.p.dim; tile += team.tile_width()) {
    Share<A> sum = {};
    team.template add_each<kLevel - 1>({team.index * kFanIn, (team.index + 1) * kFanIn}, tile, sum);
    team.for_columns(tile, [&](int i, int64_t column) { out[column] = sum.at[i]; });
  }
}

template <class A>
__global__ void __launch_bounds__(kThreads) update_each_row(const __grid_constant__ Job<A> job) {
  const Team<A> team(job);
  const UpdateRows<A>& p = team.p;
  const int32_t row = team.index < p.pattern.rows ? p.row_ids[team.index] : -1;
  if (!p.has_row(row)) return;
  const unsigned first_lane = threadIdx.x % kWarpSize - team.lane;
  const unsigned members = kAllLanes >> (kWarpSize - job.lanes) << first_lane;
  const Range entries = {p.pattern.start(team.index), p.pattern.start(team.index + 1)};
  const uint32_t noise = p.seed ? row_noise(p.seed, row) : 0;
  const auto at = [&](int64_t column) { return Column<A>{column, p.seed != nullptr, noise}; };

  RowUpdate<A> rule(p, *p.coefficients, row);
  A moment = p.row_second ? at(0).load(p.row_second.from(row)) : 0;
  // A row-wise rate needs the whole gradient first, so tiles after the first are summed twice.
  const int64_t tiles = ceil_div(p.dim, team.tile_width());
  const int64_t previews = p.row_second ? tiles - 1 : 0;
  A squares = 0;
  for (int64_t pass = -previews; pass < tiles; ++pass) {
    const int64_t tile = (pass < 0 ? -pass : pass) * team.tile_width();
    Share<A> g = {};
    team.add(entries, tile, g);
    team.for_columns(tile, [&](int i, int64_t column) {
      g.at[i] = rule.decayed(at(column), g.at[i]);
      squares += g.at[i] * g.at[i];
    });
    if (pass < 0) continue;
    if (pass == 0 && p.row_second) {
      for (int bit = 1; bit < job.lanes; bit *= 2) {
        squares += __shfl_xor_sync(members, squares, bit);
      }
      moment = next_second(*p.coefficients, moment, squares / p.dim);
      rule.set_rate(rate_for<Column<A>>(*p.coefficients, moment));
    }
    team.for_columns(tile, [&](int i, int64_t column) { rule.apply(at(column), g.at[i]); });
  }
  __syncwarp(members);  // every lane has read the row's own numbers
  if (team.lane != 0) return;
  if (p.row_second) at(0).store(p.row_second.from(row), stored_second(*p.coefficients, moment));
  count_visit(p, row);
}

template <auto kKernel, class A>
void launch_teams(const Device& device, Job<A> job, int64_t teams) {
  job.blocks = ceil_div(teams, kThreads / job.lanes);
  launch<kKernel>(device, {job.blocks * job.all.tables, kThreads}, job);
}

}  // namespace
}  // namespace cuda

template <class A>
void update_rows(const Device& device, const UpdateRows<A>& problem) {
  using namespace cuda;
  const auto lanes =
      static_cast<unsigned>(lesser(ceil_div(problem.dim, kColumnsPerLane), kWarpSize));
  Job<A> job = {problem, static_cast<int>(std::bit_ceil(lanes)), 0, {}, {}};
  for (int level = 0; level < kLevels; ++level) {
    job.pieces[level] = (level == 0 ? problem.pattern.capacity : job.pieces[level - 1]) / kFanIn;
    job.sums[level] = device.take<A>(problem.tables * job.pieces[level] * problem.dim);
  }
  launch_teams<sum_pieces<A, 0>>(device, job, job.pieces[0]);
  launch_teams<sum_pieces<A, 1>>(device, job, job.pieces[1]);
  launch_teams<update_each_row<A>>(device, job, problem.pattern.rows);
}

template void update_rows(const Device&, const UpdateRows<float>&);
template void update_rows(const Device&, const UpdateRows<double>&);

}  // namespace jsparse
