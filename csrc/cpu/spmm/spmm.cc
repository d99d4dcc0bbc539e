// Gives each spmm to the fastest kernel that can compute it.
#include <atomic>

#include "core/export.h"
#include "cpu/plans/method.h"
#include "cpu/spmm/csr_scatter.h"
#include "cpu/spmm/indexed.h"
#include "cpu/spmm/masked.h"
#include "cpu/spmm/masked_narrow.h"
#include "cpu/spmm/runs_vector.h"
#include "cpu/spmm/tiled.h"

namespace jsparse {
namespace {

std::array<std::atomic<int64_t>, Ranking{}.size()> times_taken;

// Returns false, and leaves the result alone, if the method cannot compute this product.
template <class T>
bool try_method(Method method, const Device& device, const Spmm<T>& p, Plans& plans) {
  if (method == Method::kMasked || method == Method::kMaskedNarrow) {
    // The stored order is the quicker to plan from.
    const Bitmask* mask = p.stored_indptr ? plans.bitmask(device, p.stored(), nullptr)
                                          : plans.bitmask(device, p.pattern, p.slots);
    return mask && (method == Method::kMasked ? MaskedSpmm<T>::run(device, p, *mask)
                                              : MaskedNarrowSpmm<T>::run(device, p, *mask));
  }
  if (method == Method::kScattered) return CsrScatterSpmm<T>::run(device, p);
  if (method == Method::kTiled) {
    const Tiling* tiling =
        plans.tiling(device, p.pattern, p.slots, tile_shape<T>(p.pattern, p.x.width));
    if (tiling) TiledSpmm<T>::run(device, p, *tiling);
    return tiling;
  }
  if (method == Method::kColumnRuns) {
    const ColumnRuns* runs = plans.column_runs(device, p.pattern);
    if (runs) RunsVectorSpmm<T>::run(device, p, *runs);
    return runs;
  }
  indexed_spmm(device, p);
  return true;
}

}  // namespace

template <class T>
void spmm(const Device& device, const Spmm<T>& p) {
  prefer_huge_pages(p.y.data, p.batch.count() * p.y.size() * sizeof(T));
  const auto ranking = [&](const Spmm<T>& single) {
    return CostModel<T>(single.pattern, p.slots, p.x, plan_uses(device, p.batch))
        .spmm(p.stencil_runs.count > 0, p.stored_indptr);
  };
  if (!may_plan(p.pattern, p.batch, p.x.width) || ranking(p)[0] == Method::kIndexed) {
    return indexed_spmm(device, p);
  }
  for_each_item(device, p.batch, [&](int64_t item, Plans& plans) {
    const Spmm<T> single = p.item(item);
    for (const Method method : ranking(single)) {
      if (!try_method(method, device, single, plans)) continue;
      ++times_taken[static_cast<int>(method)];
      break;
    }
  });
}

// Lets tests see which kernels a product reached. `counts` has an element for each Method.
JSPARSE_EXPORT void jsparse_count_methods(int64_t* counts) {
  std::ranges::copy(times_taken, counts);
}

template void spmm(const Device&, const Spmm<float>&);
template void spmm(const Device&, const Spmm<double>&);
template void spmm(const Device&, const Spmm<BFloat16>&);
template void spmm(const Device&, const Spmm<Float16>&);

}  // namespace jsparse
