// Kernels for tests; any launch shape works. Their twins are in crates/sim/cuda/src/kernels/test.rs.
// Regenerate the PTX with: scripts/build-ptx tests/kernels/kernels.cu

typedef unsigned char u8;
typedef unsigned int u32;
typedef unsigned long long u64;

// No test may keep a shared GPU busy for longer.
constexpr u64 LONGEST_DELAY_NS = 2000000000;

__device__ u64 first_index() {
    u64 block = blockIdx.x + (u64)gridDim.x * (blockIdx.y + (u64)gridDim.y * blockIdx.z);
    u32 thread = threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
    return block * (blockDim.x * blockDim.y * blockDim.z) + thread;
}

__device__ u64 stride() {
    return (u64)gridDim.x * gridDim.y * gridDim.z * (blockDim.x * blockDim.y * blockDim.z);
}

__device__ u64 now_ns() {
    u64 time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
}

__device__ u8 pattern(u64 i, u32 seed) {
    return ((u32)i * 2654435761u + seed * 0x9E3779B9u + (u32)(i >> 32)) >> 24;
}

// Waits, then writes the pattern. Only the first block waits and writes when there is a delay:
// a grid too large to run at once would otherwise wait once for each wave of blocks.
extern "C" __global__ void test_fill(u8* p, u64 len, u32 seed, u64 delay_ns) {
    u64 step = stride();
    if (delay_ns > 0) {
        step = blockDim.x * blockDim.y * blockDim.z;
        if (first_index() >= step) return;
        u64 start = now_ns();
        while (now_ns() - start < min(delay_ns, LONGEST_DELAY_NS)) {}
    }
    for (u64 i = first_index(); i < len; i += step) p[i] = pattern(i, seed);
}

// Adds the number of bytes that differ from the pattern to *mismatches.
extern "C" __global__ void test_check(const u8* p, u64 len, u32 seed, u64* mismatches) {
    u64 wrong = 0;
    for (u64 i = first_index(); i < len; i += stride()) wrong += p[i] != pattern(i, seed);
    if (wrong > 0) atomicAdd(mismatches, wrong);
}

extern "C" __global__ void test_add(u32* p, u64 n, u32 value) {
    for (u64 i = first_index(); i < n; i += stride()) p[i] += value;
}
