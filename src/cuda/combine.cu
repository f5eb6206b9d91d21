// The reduction of a collective that the host moves by messages. After a change, run `scripts/build-ptx src/cuda/combine.cu`,
// and keep collective_abi.rs and the twin the same as this.

#include "reduce.cuh"

// Each block takes `piece` of the `len` bytes.
struct Combine {
  Math math;
  char *sink;
  u64 wide_sources;
  u32 len, piece, source_count, divisor, is_sink_wide, is_aligned;
  const char *sources[MAX_SOURCES];
};

extern "C" __global__ void __launch_bounds__(THREADS, 3) gpulane_combine(const Combine job) {
  __shared__ Ends ends;
  u32 i = threadIdx.x, begin = blockIdx.x * job.piece;
  if (i < job.source_count) {
    ends.is_wide[i] = job.wide_sources >> i & 1;
    ends.sources[i] = job.sources[i] + ((u64)begin << ends.is_wide[i]);
  }
  if (i == 0) {
    ends.sinks[0] = job.sink + ((u64)begin << job.is_sink_wide);
    ends.source_count = job.source_count, ends.sink_count = 1, ends.divisor = job.divisor;
    ends.streamed_source = ends.streamed_sink = NONE;
    ends.has_wide_sinks = job.is_sink_wide, ends.is_aligned = job.is_aligned;
  }
  __syncthreads();
  combine(ends, job.math, min(job.piece, job.len - begin));
}
