// What both files of kernels use.

#include "gpulane_device.cuh"

using gpulane::detail::u32;
using gpulane::detail::u64;

// Counts a block that has done its copies. It is true for one thread of the last block, once the host can see them all.
__device__ bool is_last(u32 *finished) {
  __syncthreads();
  if (threadIdx.x != 0) return false;
  u32 last = gridDim.x * gridDim.y - 1;
  if (last != 0) {
    __threadfence();
    if (atomicInc(finished, last) != last) return false;
  }
  __threadfence_system();
  return true;
}
