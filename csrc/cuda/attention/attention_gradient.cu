// Attention's gradient, in two passes that each recompute the scores. Each result has one writer.
//
// For dq, a thread block owns up to 128 queries of one block row in one head, as in attention.cu.
// If heads share a bias whose gradient is wanted, it takes all of them in turn. For dk and dv, it
// owns up to 128 keys of one block column in one key head, and takes that key head's query heads in
// order.
#include "cuda/attention/launch_pass.h"

namespace jsparse {
namespace cuda::fused_attention {
namespace {

template <class T>
struct QueryGradient {
  using A = Accumulator<T>;

  Plan<T> plan;
  BiasGroups groups;
  int group_size;
  const T* out;
  const A* log_sum_exp;
  T* dq;
  A *dbias, *dslopes;
};

// Computes the softmax statistics of one of a thread's queries.
template <class Config, class T, class A = Accumulator<T>>
JSPARSE_DEVICE SoftmaxStats<A> compute_stats(const QueryGradient<T>& job,
                                             const OwnRows<Config>& rows, int half,
                                             bool sees_keys) {
  using Elements = Pack<T, kPackSize<T>>;
  const Plan<T>& plan = job.plan;
  const Operand<T>& douts = plan.own.operands[1];
  SoftmaxStats<A> stats = {};
  if (sees_keys) {
    const int64_t query = rows.query_number(half);
    stats.shift = job.log_sum_exp[query];
    if (plan.remainders) stats.shift = units_of<Config>().from_natural(stats.shift);
    // Modified scores subtract the remainder on its own, since this sum could lose it again.
    if (plan.remainders && !Config::kModifiesScores) stats.shift += plan.remainders[query];
#pragma unroll 2
    for (int pack = lane_in_quad(); pack < douts.packs; pack += 4) {
      const int64_t at = (rows.row(half) * douts.packs + pack) * kPackSize<T>;
      const Elements out = Elements::read(job.out + at), dout = Elements::read(douts.data + at);
#pragma unroll
      for (int i = 0; i < kPackSize<T>; ++i) stats.mean += widen(out.at[i]) * widen(dout.at[i]);
    }
  }
  stats.mean = row_total(stats.mean);
  return stats;
}

// Only this warp adds to its rows of the bias. If the pattern stores a block twice, two lanes may
// have the same element of a dense bias, so there a row's four lanes take turns.
template <class Config, class T, class Scores>
JSPARSE_DEVICE void add_to_bias(const QueryGradient<T>& job, const StepScores<Config>& step,
                                const Scores& gradients) {
  const int turns = job.plan.in.has_pattern() && !job.plan.in.bias.in_blocks() ? 4 : 1;
#pragma unroll 1
  for (int turn = 0; turn < turns; ++turn) {
    const bool is_my_turn = turns == 1 || turn == lane_in_quad();
    step.for_each_pair([&](const auto& pair) {
      if (pair.visible && is_my_turn) job.dbias[pair.in_bias] += gradients[pair.j][pair.r];
    });
    __syncwarp();
  }
}

template <class Config, class T>
JSPARSE_DEVICE void write_query_gradient(const QueryGradient<T>& job, const Place& place) {
  using A = Accumulator<T>;
  const OwnRows<Config> rows(job.plan, place);
  if (rows.end() <= rows.first()) return;
  const BlockTask<Config> task(rows, place);
  const bool is_first_chunk = place.chunk == 0;
  const auto sees_keys = [&](int half) {
    return rows.exists(half) &&
           job.log_sum_exp[rows.query_number(half)] != log_sum_exp_of_no_keys(job.plan.remainders);
  };
  SoftmaxStats<A> stats[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    stats[half] = compute_stats(job, rows, half, sees_keys(half));
    if (is_first_chunk && rows.leads(half)) job.plan.stats[rows.query_number(half)] = stats[half];
  }
  typename BlockTask<Config>::Sums dq = {};
  A dslope = 0;

  task.sweep(rows.head(), [&](auto& products, int stage, const StepScores<Config>& step) {
    auto &derivatives = products[0], &gradients = products[1];
    const auto stats_of = [&](int, int r) { return stats[r / 2]; };
    if constexpr (Config::kModifiesScores) {
      step.differentiate(products[0], gradients, stats_of,
                         [&](const auto& pair, A, A gradient, A derivative) {
                           derivatives[pair.j][pair.r] = derivative;
                           gradients[pair.j][pair.r] = gradient;
                           dslope -= gradient * step.distance(pair);
                         });
      if (job.dbias && is_first_chunk) add_to_bias(job, step, gradients);
      for_each_element<Config::kStep>([&](int j, int r) { gradients[j][r] *= derivatives[j][r]; });
    } else {
      step.differentiate(products[0], gradients, stats_of);
    }
    Math<Config>::add_weighted(dq, gradients, Config::step_tile(stage, 0));
  });

  // The first of a thread's rows gets the terms of both.
  dslope = row_total(dslope);
  const bool keeps[2] = {sees_keys(0), sees_keys(1)};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (!Config::kModifiesScores || !job.dslopes || !is_first_chunk || !rows.leads(half)) continue;
    job.dslopes[rows.query_number(half)] = half == 0 ? dslope : 0;
  }
  task.store(job.dq, job.plan.in.dim, dq,
             [&](A sum, int half) { return keeps[half] ? sum * job.plan.scale : 0; });
}

template <class Config, class T = typename Config::T>
__global__ void __launch_bounds__(Config::kResidentThreads, 1)
    query_gradient(const __grid_constant__ QueryGradient<T> job) {
  if constexpr (Config::kModifiesScores) {
#pragma unroll 1
    for (int member = 0; member < job.group_size; ++member) {
      Place place(job.plan, false);
      place.head = job.groups.member(place.head, member);
      write_query_gradient<Config>(job, place);
      __syncthreads();
    }
  } else {
    write_query_gradient<Config>(job, Place(job.plan, false));
  }
}

template <class T>
struct KeyGradient {
  Plan<T> plan;
  T *dk, *dv;
  Accumulator<T>* dkey_bias;
};

// This kernel's scores are transposed: [key, query]. It reads a query only if that query sees one
// of the thread block's keys.
template <class Config, class T = typename Config::T>
__global__ void __launch_bounds__(Config::kResidentThreads, 1)
    key_gradient(const __grid_constant__ KeyGradient<T> job) {
  using A = Accumulator<T>;
  const Place place(job.plan, true);
  const OwnRows<Config> rows(job.plan, place);
  if (rows.end() <= rows.first()) return;
  const BlockTask<Config> task(rows, place);
  typename BlockTask<Config>::Sums dk = {}, dv = {};

#pragma unroll 1
  for (int head = rows.head() * job.plan.group; head < (rows.head() + 1) * job.plan.group; ++head) {
    A dbias[2] = {};
    task.sweep(head, [&](auto& products, int stage, const StepScores<Config>& step) {
      const SoftmaxStats<A>* stats = Config::step_stats(stage);
      const auto stats_of = [&](int j, int r) { return stats[own_column(j, r % 2)]; };
      if constexpr (Config::kModifiesScores) {
        step.differentiate(products[0], products[1], stats_of,
                           [&](const auto& pair, A weight, A gradient, A derivative) {
                             products[0][pair.j][pair.r] = weight;
                             products[1][pair.j][pair.r] = gradient * derivative;
                             dbias[pair.r / 2] += gradient;
                           });
      } else {
        step.differentiate(products[0], products[1], stats_of);
      }
      Math<Config>::add_weighted(dv, products[0], Config::step_tile(stage, 1));
      Math<Config>::add_weighted(dk, products[1], Config::step_tile(stage, 0));
    });
    const bool writes_bias = Config::kModifiesScores && job.dkey_bias && place.chunk == 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (!writes_bias) break;
      const int64_t key = rows.head_number(head) * job.plan.in.keys + rows.position(half);
      const A total = row_total(dbias[half]);
      if (rows.leads(half)) job.dkey_bias[key] = total;
    }
  }
  const auto is_live = [&](int half) { return rows.position(half) < rows.band().rows; };
  task.store(job.dk, job.plan.in.dim, dk,
             [&](A sum, int half) { return is_live(half) ? sum * job.plan.scale : 0; });
  task.store(job.dv, job.plan.in.value_dim, dv,
             [&](A sum, int half) { return is_live(half) ? sum : 0; });
}

template <class T>
void run_gradient(const Device& device, const AttentionGradient<T>& problem) {
  const AttentionInputs<T>& in = problem.in;
  const Side<T> queries = query_side(device, in, problem.dout), keys = key_side(device, in);
  const T* out = packed(device, problem.out, in.batch, in.queries, in.heads, in.value_dim).data;
  auto* stats = device.take<SoftmaxStats<Accumulator<T>>>(in.batch * in.heads * in.queries);
  const BiasGroups groups = problem.groups();
  AttentionInputs<T> by_column = in;
  by_column.pattern = problem.by_column;
  if (problem.dbias) fill_with_zeros(device, problem.dbias, problem.dbias_size());

  with_tiles(in, [&]<int kWidth, bool kModifies, bool kTensorCores>() {
    using ByQueries = Tiles<T, kWidth, Pass::kQueryGradient, kModifies, kTensorCores>;
    PassLayout<ByQueries> first(in, queries, keys, in.dim);
    first.plan.stats = stats, first.plan.remainders = problem.remainders;
    launch<query_gradient<ByQueries>>(
        device, first.grid(groups.count()),
        QueryGradient<T>{first.plan, groups, static_cast<int>(groups.size()), out,
                         problem.log_sum_exp, problem.dq, problem.dbias, problem.dslopes});

    using ByKeys = Tiles<T, kWidth, Pass::kKeyGradient, kModifies, kTensorCores>;
    PassLayout<ByKeys> second(by_column, keys, queries, greater(in.dim, in.value_dim));
    second.plan.stats = stats, second.plan.remainders = problem.remainders;
    second.plan.slots = problem.column_slots;
    launch<key_gradient<ByKeys>>(
        device, second.grid(in.batch * in.key_heads),
        KeyGradient<T>{second.plan, problem.dk, problem.dv, problem.dkey_bias});
  });
}

}  // namespace
}  // namespace cuda::fused_attention

template <class T>
void attention_gradient(const Device& device, const AttentionGradient<T>& problem) {
  cuda::fused_attention::run_gradient(device, problem);
}

template void attention_gradient(const Device&, const AttentionGradient<float>&);
template void attention_gradient(const Device&, const AttentionGradient<double>&);
template void attention_gradient(const Device&, const AttentionGradient<BFloat16>&);
template void attention_gradient(const Device&, const AttentionGradient<Float16>&);

}  // namespace jsparse
