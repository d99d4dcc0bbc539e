// Attention's forward pass, in the manner of FlashAttention-2: scores stay in registers, under an
// online softmax.
//
// A thread block owns up to 128 queries of one block row in one head, 16 to a warp, and loops over
// that row's blocks. A head that is wider than a tile is cut into chunks. Each chunk of the result
// has its own thread block, which sums the scores over all chunks.
//
// If a few queries would leave the card idle, their keys are split into parts. Each part has its
// own thread block, and a second kernel, with a thread for each result, merges them.
#include "cuda/attention/launch_pass.h"

namespace jsparse {
namespace cuda::fused_attention {
namespace {

// One query's largest score, and its sum of exp(score - largest).
template <class A>
struct RunningSoftmax {
  A largest, total;

  JSPARSE_DEVICE A shift() const { return largest == -INFINITY ? 0 : largest; }
};

template <class T>
struct Results {
  using A = Accumulator<T>;

  T* out;
  A *log_sum_exp, *remainders;
  RunningSoftmax<A>* part_softmaxes;  // [batch, heads, queries, parts]
  A* part_sums;                       // and [value_dim]

  JSPARSE_DEVICE void write_log_sum_exp(int64_t query, RunningSoftmax<A> softmax,
                                        ScoreUnits<A> units) const {
    const A log_total = units.log(softmax.total), log_sum = softmax.largest + log_total;
    const A saved = remainders ? units.to_natural(log_sum) : log_sum;
    log_sum_exp[query] = softmax.total == 0 ? log_sum_exp_of_no_keys(remainders) : saved;
    if (!remainders) return;
    const A lost = softmax.largest - units.from_natural(units.to_natural(log_sum)) + log_total;
    remainders[query] = softmax.total == 0 ? 0 : lost;
  }
};

template <class T>
struct Forward {
  Plan<T> plan;
  Results<T> results;
};

template <class Config, class T, class Sums, class A>
JSPARSE_DEVICE void keep_part(const Forward<T>& job, const OwnRows<Config>& rows,
                              const Place& place, const Sums& sums,
                              const RunningSoftmax<A> (&softmax)[2]) {
  const int64_t dim = job.plan.in.value_dim;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (!rows.exists(half)) continue;
    const int64_t part = rows.query_number(half) * job.plan.parts + place.part;
    if (place.chunk == 0 && rows.leads(half)) job.results.part_softmaxes[part] = softmax[half];
    if (softmax[half].total == 0) continue;
    for_each_element<Config::kWidth>([&](int j, int r) {
      const int column = place.chunk * Config::kWidth + Math<Config>::sum_column(j) + r % 2;
      if (r / 2 == half && column < dim) job.results.part_sums[part * dim + column] = sums[j][r];
    });
  }
}

template <class Config, class T = typename Config::T>
__global__ void __launch_bounds__(Config::kResidentThreads, 1)
    forward(const __grid_constant__ Forward<T> job) {
  using A = Accumulator<T>;
  const ScoreUnits<A> units = units_of<Config>();
  const Place place(job.plan, false);
  const OwnRows<Config> rows(job.plan, place);
  if (rows.end() <= rows.first()) return;
  const BlockTask<Config> task(rows, place);
  typename BlockTask<Config>::Sums sums = {};
  RunningSoftmax<A> softmax[2] = {{-INFINITY, 0}, {-INFINITY, 0}};  // a lane has part of a total

  task.sweep(rows.head(), [&](auto& products, int stage, const StepScores<Config>& step) {
    auto& scores = products[0];
    step.to_scores(scores);
    A top[2] = {softmax[0].largest, softmax[1].largest}, shift[2], rescale[2];
    for_each_element<Config::kStep>(
        [&](int j, int r) { top[r / 2] = std::fmax(top[r / 2], scores[j][r]); });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const A before = softmax[half].largest;
      softmax[half].largest = row_maximum(top[half]);
      shift[half] = softmax[half].shift();
      rescale[half] = units.exp(before - shift[half]);
      softmax[half].total *= rescale[half];
    }
    for_each_element<Config::kWidth>([&](int j, int r) { sums[j][r] *= rescale[r / 2]; });
    for_each_element<Config::kStep>([&](int j, int r) {
      scores[j][r] = units.exp(scores[j][r] - shift[r / 2]);
      softmax[r / 2].total += scores[j][r];
    });
    step.drop(scores);
    Math<Config>::add_weighted(sums, scores, Config::step_tile(stage, 1));
  });

#pragma unroll
  for (RunningSoftmax<A>& own : softmax) own.total = row_total(own.total);
  if (job.plan.parts > 1) return keep_part(job, rows, place, sums, softmax);
  A inverse[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    inverse[half] = 1 / softmax[half].total;
    if (place.chunk == 0 && rows.leads(half)) {
      job.results.write_log_sum_exp(rows.query_number(half), softmax[half], units);
    }
  }
  task.store(job.results.out, job.plan.in.value_dim, sums,
             [&](A sum, int half) { return softmax[half].total == 0 ? 0 : sum * inverse[half]; });
}

constexpr int kMergeThreads = 128;

template <class T>
struct Merge {
  Results<T> results;
  ScoreUnits<Accumulator<T>> units;
  int rows, queries, heads, dim, parts;  // a row is one query of one head
};

template <class T>
__global__ void __launch_bounds__(kMergeThreads) merge_parts(const __grid_constant__ Merge<T> job) {
  using A = Accumulator<T>;
  const int64_t element = int64_t{blockIdx.x} * kMergeThreads + threadIdx.x;
  const int64_t row = element / job.dim, column = element % job.dim;
  if (row >= job.rows) return;
  const RunningSoftmax<A>* parts = job.results.part_softmaxes + row * job.parts;
  RunningSoftmax<A> whole = {-INFINITY, 0};
  for (int i = 0; i < job.parts; ++i) whole.largest = std::fmax(whole.largest, parts[i].largest);
  A sum = 0;
  for (int i = 0; i < job.parts; ++i) {
    if (parts[i].total == 0) continue;
    const A weight = job.units.exp(parts[i].largest - whole.shift());
    whole.total += weight * parts[i].total;
    sum += weight * job.results.part_sums[(row * job.parts + i) * job.dim + column];
  }
  const int64_t query = row % job.queries, head = row / job.queries % job.heads;
  const int64_t item = row / job.queries / job.heads;
  job.results.out[((item * job.queries + query) * job.heads + head) * job.dim + column] =
      narrow<T>(whole.total == 0 ? 0 : sum / whole.total);
  if (column == 0) job.results.write_log_sum_exp(row, whole, job.units);
}

// The first version of the target has no limits, and its programs provide no scratch for parts.
template <class T>
int parts_for(const AttentionInputs<T>& in, int64_t blocks) {
  constexpr int64_t kWarpsToFill = 4 * Device::kBlocksToFill;
  if (!in.limits || in.queries > kWarpRows) return 1;
  return lesser(ceil_div(in.keys, kKeysPerPart), ceil_div(kWarpsToFill, blocks));
}

template <class T>
void run_forward(const Device& device, const Attention<T>& problem) {
  using A = Accumulator<T>;
  const AttentionInputs<T>& in = problem.in;
  const Side<T> queries = query_side<T>(device, in, nullptr), keys = key_side(device, in);
  const int64_t heads = in.batch * in.heads, rows = heads * in.queries;
  with_tiles(in, [&]<int kWidth, bool kModifies, bool kTensorCores>() {
    using Config = Tiles<T, kWidth, Pass::kForward, kModifies, kTensorCores>;
    PassLayout<Config> pass(in, queries, keys, in.value_dim);
    const int parts = pass.plan.parts = parts_for(in, pass.grid(heads).blocks);
    Results<T> results = {problem.out, problem.log_sum_exp, problem.remainders};
    if (parts > 1) {
      results.part_softmaxes = device.take<RunningSoftmax<A>>(rows * parts);
      results.part_sums = device.take<A>(rows * parts * in.value_dim);
    }
    launch<forward<Config>>(device, pass.grid(heads), Forward<T>{pass.plan, results});
    if (parts == 1) return;
    launch<merge_parts<T>>(device, {ceil_div(rows * in.value_dim, kMergeThreads), kMergeThreads},
                           Merge<T>{results,
                                    {kModifies},
                                    static_cast<int>(rows),
                                    queries.length,
                                    queries.heads,
                                    static_cast<int>(in.value_dim),
                                    parts});
  });
}

}  // namespace
}  // namespace cuda::fused_attention

template <class T>
void attention(const Device& device, const Attention<T>& problem) {
  cuda::fused_attention::run_forward(device, problem);
}

template void attention(const Device&, const Attention<float>&);
template void attention(const Device&, const Attention<double>&);
template void attention(const Device&, const Attention<BFloat16>&);
template void attention(const Device&, const Attention<Float16>&);

}  // namespace jsparse
