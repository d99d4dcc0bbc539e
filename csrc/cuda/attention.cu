// Attention in the manner of FlashAttention-2: scores stay in registers, under a running softmax.
//
// A thread block owns up to 64 positions of one block row in one head, 16 to a warp, and sweeps
// over that row's blocks. The gradient forms the scores again in two passes: for dq by rows, then
// for dk and dv by columns, with a key head's query heads in order. So each result has one writer.
//
// A head that is wider than a tile is cut into chunks. Each chunk of a result has its own thread
// block, which sums the scores over all chunks.
#include "cuda/attention_share.h"
#include "cuda/staging.h"

namespace jsparse {
namespace cuda::fused_attention {
namespace {

template <class T>
struct Forward {
  Plan<T> plan;
  T* out;
  Accumulator<T>* log_sum;
};

template <class Config, class T = typename Config::T>
__global__ void __launch_bounds__(kMaxThreads, Config::kBlocksPerMultiprocessor)
    forward(const __grid_constant__ Forward<T> job) {
  using A = Accumulator<T>;
  const Share<Config> share(job.plan);
  typename Share<Config>::Sums sums = {};
  A largest[2] = {-INFINITY, -INFINITY}, total[2] = {};  // each lane has a part of the total

  share.sweep(share.head(), [&](auto& products, int stage) {
    auto& scores = products[0];
    A top[2] = {largest[0], largest[1]}, shift[2], fade[2];
    for_each_element<Config::kStep>(
        [&](int j, int r) { top[r / 2] = std::fmax(top[r / 2], scores[j][r]); });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      top[half] = row_maximum(top[half]);
      shift[half] = top[half] == -INFINITY ? 0 : top[half];  // the row has seen no key so far
      fade[half] = exponential(largest[half] - shift[half]);
      largest[half] = top[half];
      total[half] *= fade[half];
    }
    for_each_element<Config::kWidth>([&](int j, int r) { sums[j][r] *= fade[r / 2]; });
    for_each_element<Config::kStep>([&](int j, int r) {
      scores[j][r] = exponential(scores[j][r] - shift[r / 2]);
      total[r / 2] += scores[j][r];
    });
    Math<Config>::add_weighted(sums, scores, Config::step_tile(stage, 1));
  });

  A inverse[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    total[half] = row_total(total[half]);
    inverse[half] = 1 / total[half];
    if (share.writes_query(half)) {
      job.log_sum[share.query_number(half)] = largest[half] + std::log(total[half]);
    }
  }
  share.store(job.out, sums,
              [&](A sum, int half) { return total[half] == 0 ? 0 : sum * inverse[half]; });
}

template <class T>
struct QueryGradient {
  Plan<T> plan;
  const T* out;
  const Accumulator<T>* log_sum;
  T* dq;
};

// Finds the terms of one of a thread's queries, and leaves them for the key gradient too.
template <class Config, class T, class A = Accumulator<T>>
JSPARSE_DEVICE QueryTerms<A> find_terms(const QueryGradient<T>& job, const Share<Config>& share,
                                        int half) {
  using Elements = Pack<T, kPackSize<T>>;
  const Plan<T>& plan = job.plan;
  QueryTerms<A> terms = {};
  if (share.is_live(half)) {
    terms.log_sum = job.log_sum[share.query_number(half)];
#pragma unroll 2
    for (int pack = member(); pack < plan.packs; pack += 4) {
      const int64_t at = (share.row(half) * plan.packs + pack) * kPackSize<T>;
      const Elements out = Elements::read(job.out + at);
      const Elements dout = Elements::read(plan.own.operands[1] + at);
#pragma unroll
      for (int i = 0; i < kPackSize<T>; ++i) terms.mean += widen(out.at[i]) * widen(dout.at[i]);
    }
  }
  terms.mean = row_total(terms.mean);
  if (share.writes_query(half)) plan.terms[share.query_number(half)] = terms;
  return terms;
}

// Turns a score into its weight, and the weight's gradient into the score's.
template <class A>
JSPARSE_DEVICE void through_softmax(A& score, A& gradient, const QueryTerms<A>& terms) {
  score = exponential(score - terms.log_sum);
  gradient = score * (gradient - terms.mean);
}

template <class Config, class T = typename Config::T>
__global__ void __launch_bounds__(kMaxThreads, Config::kBlocksPerMultiprocessor)
    query_gradient(const __grid_constant__ QueryGradient<T> job) {
  using A = Accumulator<T>;
  const Share<Config> share(job.plan);
  const QueryTerms<A> terms[2] = {find_terms(job, share, 0), find_terms(job, share, 1)};
  typename Share<Config>::Sums dq = {};

  share.sweep(share.head(), [&](auto& products, int stage) {
    for_each_element<Config::kStep>(
        [&](int j, int r) { through_softmax(products[0][j][r], products[1][j][r], terms[r / 2]); });
    Math<Config>::add_weighted(dq, products[1], Config::step_tile(stage, 0));
  });
  share.store(job.dq, dq, [&](A sum, int half) {
    return terms[half].log_sum == -INFINITY ? 0 : sum * job.plan.scale;
  });
}

template <class T>
struct KeyGradient {
  Plan<T> plan;
  T *dk, *dv;
};

// Its scores are transposed. A query is read only if it sees one of the thread block's keys.
template <class Config, class T = typename Config::T>
__global__ void __launch_bounds__(kMaxThreads, Config::kBlocksPerMultiprocessor)
    key_gradient(const __grid_constant__ KeyGradient<T> job) {
  using A = Accumulator<T>;
  const Share<Config> share(job.plan);
  typename Share<Config>::Sums dk = {}, dv = {};

#pragma unroll 1
  for (int i = 0; i < job.plan.group; ++i) {
    share.sweep(share.head() * job.plan.group + i, [&](auto& products, int stage) {
      const QueryTerms<A>* terms = Config::step_terms(stage);
      for_each_element<Config::kStep>([&](int j, int r) {
        through_softmax(products[0][j][r], products[1][j][r], terms[own_column(j, r % 2)]);
      });
      Math<Config>::add_weighted(dv, products[0], Config::step_tile(stage, 1));
      Math<Config>::add_weighted(dk, products[1], Config::step_tile(stage, 0));
    });
  }
  share.store(job.dk, dk,
              [&](A sum, int half) { return share.is_live(half) ? sum * job.plan.scale : 0; });
  share.store(job.dv, dv, [&](A sum, int half) { return share.is_live(half) ? sum : 0; });
}

// `data` itself, or a copy in which each head is padded with zeros to whole packs.
template <class T>
const T* packed(const Device& device, const T* data, int64_t rows, int64_t dim) {
  return with_packed_rows(device, Dense<const T>{data, rows, dim, Layout::kFeaturesFirst}, 1).data;
}

template <class T>
Side<T> packed_side(const Device& device, const AttentionInputs<T>& in, int64_t length,
                    int64_t heads, const T* first, const T* second) {
  // The kernels count these in 32 bits, and a last block may reach almost as far again.
  const int64_t pitch = heads * round_up(in.dim * sizeof(T), kPackBytes);
  if (greater(length, pitch) >= 1 << 30) {
    throw std::invalid_argument(
        "on a GPU, the lengths and the bytes of one position's heads must each be below 2^30");
  }
  const int64_t rows = in.batch * length * heads;
  return {{packed(device, first, rows, in.dim),
           second ? packed(device, second, rows, in.dim) : nullptr},
          static_cast<int>(length),
          static_cast<int>(heads),
          static_cast<int>(pitch)};
}

// Completes job.plan, of which `in`, the sides and `terms` are given, and launches the kernel.
template <class Config, auto kKernel, class Job>
void launch_pass(const Device& device, Job job) {
  auto& plan = job.plan;
  // Whatever lies past the lengths is cut off.
  Pattern& pattern = plan.in.pattern;
  pattern.block_rows = lesser(pattern.block_rows, plan.own.length);
  pattern.block_cols = lesser(pattern.block_cols, plan.other.length);
  pattern.cols = ceil_div(plan.other.length, pattern.block_cols);

  const int strips = ceil_div(pattern.block_rows, kWarpRows);
  plan.tiles_per_block = ceil_div(strips, kMaxWarps);
  plan.tiles = ceil_div(plan.own.length, pattern.block_rows) * plan.tiles_per_block;
  plan.packs = ceil_div(plan.in.dim, kPackSize<typename Config::T>);
  plan.chunks = ceil_div(plan.packs, Config::kRowPacks);
  plan.group = plan.in.heads / plan.in.key_heads;
  plan.scale = plan.in.scale;
  const int warps = ceil_div(strips, plan.tiles_per_block);
  const int64_t blocks = plan.in.batch * plan.own.heads * plan.tiles * plan.chunks;
  launch<kKernel>(device, {blocks, warps * kWarpSize, Config::shared_bytes(warps)}, job);
}

// Calls run.operator()<width, tensor cores>() for the tiles. 128 doubles would not fit in
// registers.
template <class T, bool kTensorCores = sizeof(T) == 2, class Run>
void with_tiles(const AttentionInputs<T>& in, Run run) {
  if constexpr (std::is_same_v<T, float> && !kTensorCores) {
    if (in.allow_tf32) return with_tiles<T, true>(in, run);
  }
  if constexpr (sizeof(T) <= 4) {
    if (in.dim > 64) return run.template operator()<128, kTensorCores>();
  }
  run.template operator()<64, kTensorCores>();
}

template <class T>
void run_forward(const Device& device, const Attention<T>& problem) {
  const AttentionInputs<T>& in = problem.in;
  const Side<T> queries = packed_side<T>(device, in, in.queries, in.heads, in.q, nullptr);
  const Side<T> keys = packed_side(device, in, in.keys, in.key_heads, in.k, in.v);
  with_tiles(in, [&]<int kWidth, bool kTensorCores>() {
    using Config = Tiles<T, kWidth, Pass::kForward, kTensorCores>;
    launch_pass<Config, forward<Config>>(
        device, Forward<T>{{in, queries, keys}, problem.out, problem.log_sum});
  });
}

template <class T>
void run_gradient(const Device& device, const AttentionGradient<T>& problem) {
  const AttentionInputs<T>& in = problem.in;
  const int64_t rows = in.batch * in.heads * in.queries;
  const Side<T> queries = packed_side(device, in, in.queries, in.heads, in.q, problem.dout);
  const Side<T> keys = packed_side(device, in, in.keys, in.key_heads, in.k, in.v);
  const T* out = packed(device, problem.out, rows, in.dim);
  auto* terms = device.take<QueryTerms<Accumulator<T>>>(rows);
  AttentionInputs<T> by_column = in;
  by_column.pattern = problem.by_column;

  with_tiles(in, [&]<int kWidth, bool kTensorCores>() {
    using ByQueries = Tiles<T, kWidth, Pass::kQueryGradient, kTensorCores>;
    launch_pass<ByQueries, query_gradient<ByQueries>>(
        device, QueryGradient<T>{{in, queries, keys, terms}, out, problem.log_sum, problem.dq});
    using ByKeys = Tiles<T, kWidth, Pass::kKeyGradient, kTensorCores>;
    launch_pass<ByKeys, key_gradient<ByKeys>>(
        device, KeyGradient<T>{{by_column, keys, queries, terms}, problem.dk, problem.dv});
  });
}

}  // namespace
}  // namespace cuda::fused_attention

template <class T>
void attention(const Device& device, const Attention<T>& problem) {
  cuda::fused_attention::run_forward(device, problem);
}

template <class T>
void attention_gradient(const Device& device, const AttentionGradient<T>& problem) {
  cuda::fused_attention::run_gradient(device, problem);
}

template void attention(const Device&, const Attention<float>&);
template void attention(const Device&, const Attention<double>&);
template void attention(const Device&, const Attention<BFloat16>&);
template void attention(const Device&, const Attention<Float16>&);

template void attention_gradient(const Device&, const AttentionGradient<float>&);
template void attention_gradient(const Device&, const AttentionGradient<double>&);
template void attention_gradient(const Device&, const AttentionGradient<BFloat16>&);
template void attention_gradient(const Device&, const AttentionGradient<Float16>&);

}  // namespace jsparse
