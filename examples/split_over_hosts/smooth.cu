// Its twin is in crates/sim/cuda/src/kernels/split.rs.
// Regenerate the PTX with: scripts/build-ptx examples/split_over_hosts/smooth.cu

// Replaces each of `cells` cells by a weighted mean. Both arrays have one more cell at each end, which is only read.
extern "C" __global__ void smooth(const unsigned* before, unsigned* after, unsigned cells) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < cells) after[i + 1] = (before[i] + 2 * before[i + 1] + before[i + 2]) / 4;
}
