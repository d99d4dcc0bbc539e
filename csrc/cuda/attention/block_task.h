// The loop that a thread block runs in all three passes of attention, and its copies.
#pragma once

#include "cuda/attention/arithmetic.h"
#include "cuda/attention/scores.h"

namespace jsparse::cuda::fused_attention {

// One chunk of the results of some own rows, from one part of the other side.
template <class Config>
class BlockTask {
 public:
  using T = typename Config::T;
  using A = typename Config::A;
  using Scores = typename Math<Config>::Scores;
  using Sums = typename Math<Config>::Sums;

  JSPARSE_DEVICE BlockTask(const OwnRows<Config>& rows, const Place& place)
      : p_(rows.plan), rows_(rows), chunk_(place.chunk), part_(place.part) {}

  // Calls finish(products, stage, scores) for each step of a query head's block row or column in
  // which this warp's rows see anything. products[i] is that of the two sides' operands i, and
  // `scores` is the step's StepScores. The stage holds the result's chunk of the other side. Copies
  // run one step ahead.
  template <class Finish>
  JSPARSE_DEVICE void sweep(int query_head, Finish finish) const {
    if constexpr (kByKeys) __syncthreads();  // the previous head's last step has been read
    VisibleSteps<Config> steps(rows_, query_head, part_);
    const int other_head = kByKeys ? query_head : query_head / p_.group;

    Step<kStep> ahead;
    if (!steps.next(ahead)) return;
    // The chunks are visited in a cycle that ends on the result's, which `finish` needs.
    int chunk = chunk_after(chunk_), stage = 0;
    copy_step(ahead, other_head, chunk, stage);
    bool more = true, lacks_own = true;
#pragma unroll 1
    while (more) {
      const Step<kStep> step = ahead;
      const bool has_work =
          __ballot_sync(kAllLanes, step.seen_by.own[0] | step.seen_by.own[step.kTurns - 1]);
      Scores products[Config::kOwned] = {};
      bool last = false;
#pragma unroll 1
      while (!last) {
        if (lacks_own) copy_own(chunk);
        lacks_own = p_.chunks > 1;
        wait_for_copies<0>();
        // These copies have landed, and the stage that is about to be filled has been read.
        __syncthreads();
        last = chunk == chunk_;
        if (last) more = steps.next(ahead);
        if (more) copy_step(ahead, other_head, chunk_after(chunk), stage ^ 1);
#pragma unroll
        for (int i = 0; i < Config::kOwned; ++i) {
          const int packs = lesser(packs_from(p_.other.operands[i], chunk), kRowPacks);
          if (!has_work || packs <= 0) continue;
          Math<Config>::add_scores(products[i], Config::own_tile(i), Config::step_tile(stage, i),
                                   packs);
        }
        chunk = chunk_after(chunk);
        stage ^= 1;
      }
      if (has_work) finish(products, stage ^ 1, StepScores<Config>(rows_, query_head, step));
    }
  }

  // Writes final(sum, half) for each sum. They pass through the warp's own tile, so that
  // neighbouring lanes store neighbouring packs.
  template <class Final>
  JSPARSE_DEVICE void store(T* result, int64_t dim, const Sums& sums, Final final) const {
    char* tile = Config::own_tile(0);
    const auto element = [tile](int row, int column) {
      return reinterpret_cast<T*>(tile + Config::offset(row, column / kPack)) + column % kPack;
    };
    __syncwarp();
    for_each_element<kWidth>([&](int j, int r) {
      if (r % 2) return;
      const Pack<A, 2> pair = {{final(sums[j][r], r / 2), final(sums[j][r + 1], r / 2)}};
      pair.store(element(own_row(r / 2), Math<Config>::sum_column(j)));
    });
    __syncwarp();

    const int64_t pitch = p_.own.heads * dim, skipped = int64_t{chunk_} * kWidth;
    const int count = rows_.warp_rows(), width = count_before(dim, skipped, kWidth);
    if (count == 0 || width == 0) return;
    result += p_.own.row(rows_.item(), rows_.warp_first(), rows_.head()) * dim + skipped;
    const auto copy_as = [&]<class Unit>(Unit) {
      constexpr int kUnit = sizeof(Unit) / sizeof(T);
#pragma unroll 1
      for (unsigned i = lane() * kUnit; i < static_cast<unsigned>(count * kWidth);
           i += kWarpSize * kUnit) {
        const int row = i / kWidth, column = i % kWidth;
        if (column >= width) continue;
        *reinterpret_cast<Unit*>(result + row * pitch + column) =
            *reinterpret_cast<const Unit*>(element(row, column));
      }
    };
    dim % kPack == 0 ? copy_as(uint4{}) : copy_as(T{});
  }

 private:
  static constexpr bool kByKeys = Config::kByKeys;
  static constexpr int kStep = Config::kStep, kWidth = Config::kWidth;
  static constexpr int kPack = kPackSize<T>, kRowPacks = Config::kRowPacks;
  // Eight lanes copy a row, a line at a time.
  static constexpr int kRowsPerCopy = kWarpSize / kLinePacks;

  JSPARSE_DEVICE int chunk_after(int chunk) const { return chunk + 1 == p_.chunks ? 0 : chunk + 1; }
  JSPARSE_DEVICE static int packs_from(const Operand<T>& operand, int chunk) {
    return operand.packs - chunk * kRowPacks;
  }

  // A row that is not `live` is never read and becomes zeros, so a NaN in it reaches no result.
  template <int kOperands>
  JSPARSE_DEVICE void copy_row(char* tiles, int tile_bytes, int row, const Side<T>& side, int head,
                               int position, int chunk, bool live) const {
    const int pack = threadIdx.x % kLinePacks;
#pragma unroll
    for (int i = 0; i < kOperands; ++i) {
      const Operand<T>& operand = side.operands[i];
      const char* first = reinterpret_cast<const char*>(operand.data) +
                          int64_t{rows_.item()} * side.length * operand.pitch +
                          (head * operand.packs + chunk * kRowPacks + pack) * kPackBytes;
      const char* source = first + int64_t{position} * operand.pitch;
#pragma unroll
      for (int line = 0; line < kRowPacks; line += kLinePacks) {
        copy_async(Config::at(tiles + i * tile_bytes, Config::offset(row, pack), 0, line),
                   source + line * kPackBytes, live && pack + line < packs_from(operand, chunk));
      }
    }
  }

  JSPARSE_DEVICE void copy_own(int chunk) const {
    __syncwarp();
#pragma unroll 1
    for (int row = lane() / kLinePacks; row < kWarpRows; row += kRowsPerCopy) {
      const int position = rows_.warp_first() + row;
      copy_row<Config::kOwned>(Config::own_tile(0), Config::kOwnBytes, row, p_.own, rows_.head(),
                               position, chunk, position < rows_.end());
    }
    commit_copies();
  }

  JSPARSE_DEVICE void copy_step(const Step<kStep>& step, int head, int chunk, int stage) const {
    constexpr int kLanes = Step<kStep>::kLanes, kTurns = Step<kStep>::kTurns;
#pragma unroll 1
    for (int row = threadIdx.x / kLinePacks; row < kLanes; row += blockDim.x / kLinePacks) {
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) {
        const int position = step.positions.of(turn, row);
        copy_row<2>(Config::step_tile(stage, 0) + turn * kLanes * Config::kRowBytes,
                    Config::kStepBytes, row, p_.other, head, position, chunk, position >= 0);
      }
    }
    if (kByKeys && threadIdx.x < kLanes) {
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) {
        const int position = step.positions.own[turn];
        copy_async(Config::step_stats(stage) + turn * kLanes + threadIdx.x,
                   p_.stats + rows_.first_query(head) + position, position >= 0);
      }
    }
    commit_copies();
  }

  const Plan<T>& p_;
  const OwnRows<Config>& rows_;
  int chunk_, part_;
};

}  // namespace jsparse::cuda::fused_attention
