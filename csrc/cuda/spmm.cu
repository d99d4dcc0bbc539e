#include "cuda/entry_spmm.h"
#include "cuda/tile_spmm.h"

namespace jsparse {

template <class T>
void spmm(const Device& device, const Spmm<T>& problem) {
  // A vector would use one of a tile's 128 columns. That pays only if the blocks are transposed,
  // which the entry kernel would read with a stride.
  const bool suits_tiles = problem.y.width > 1 || problem.slots;
  const auto run_tiles = [&]<class Config>(Config) {
    cuda::tile_spmm::run<Config>(device, problem);
  };
  if (suits_tiles && cuda::run_tiled<T>(problem.pattern, problem.allow_tf32, run_tiles)) return;
  cuda::entry_spmm::run(device, problem);
}

template void spmm(const Device&, const Spmm<float>&);
template void spmm(const Device&, const Spmm<double>&);
template void spmm(const Device&, const Spmm<BFloat16>&);
template void spmm(const Device&, const Spmm<Float16>&);

}  // namespace jsparse
