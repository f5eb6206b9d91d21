// The kernels of the measurements. Their twins are in crates/sim/cuda/src/kernels/perf.rs.
// Regenerate the PTX with: scripts/build-ptx crates/perf/src/kernels.cu

#include "gpulane_device.cuh"

typedef unsigned char u8;
typedef unsigned int u32;
typedef unsigned long long u64;

// Adds one to each byte.
extern "C" __global__ void perf_step(u8* bytes, u64 len) {
    u64 stride = (u64)gridDim.x * blockDim.x;
    for (u64 i = (u64)blockIdx.x * blockDim.x + threadIdx.x; i < len; i += stride) bytes[i]++;
}

// A block of THREADS x THREADS makes a tile of TILE x TILE, so each thread makes EACH x EACH.
constexpr int THREADS = 16, EACH = 4, TILE = THREADS * EACH;

// c = a * b, for row-major matrices whose side n is a multiple of TILE.
extern "C" __global__ void perf_matmul(const float* a, const float* b, float* c, u32 n) {
    __shared__ float rows[TILE][THREADS], columns[THREADS][TILE];
    u32 x = threadIdx.x, y = threadIdx.y;
    u64 top = blockIdx.y * TILE, left = blockIdx.x * TILE;
    float sums[EACH][EACH] = {};
    for (u64 start = 0; start < n; start += THREADS) {
        for (int i = 0; i < TILE; i += THREADS) {
            rows[y + i][x] = a[(top + y + i) * n + start + x];
            columns[y][x + i] = b[(start + y) * n + left + x + i];
        }
        __syncthreads();
        for (int k = 0; k < THREADS; k++)
            for (int i = 0; i < EACH; i++)
                for (int j = 0; j < EACH; j++) sums[i][j] += rows[y + i * THREADS][k] * columns[k][x + j * THREADS];
        __syncthreads();
    }
    for (int i = 0; i < EACH; i++)
        for (int j = 0; j < EACH; j++) c[(top + y + i * THREADS) * n + left + x + j * THREADS] = sums[i][j];
}

// For gpulane-floors: copies one word, and tells the host through mapped memory.
extern "C" __global__ void floor_word(u64* to, const u64* from, volatile u32* flag, u32 ticket) {
    *to = *from;
    __threadfence_system();
    *flag = ticket;
}

// For gpulane-floors: two blocks pass 16 bytes back and forth. Each has 256 bytes of `memory`: its data, and at 128 its
// flag. The flags count on from `done`. It gives up after a second.
extern "C" __global__ void floor_ping_pong(u8* memory, u32 done, u32 rounds) {
    u8 *ours = memory + 256 * blockIdx.x, *theirs = memory + 256 * (1 - blockIdx.x);
    u64 deadline = gpulane::detail::nanoseconds() + 1000000000;
    for (u32 turn = 2 * done + 1; turn <= 2 * (done + rounds); turn++) {
        if (turn % 2 == blockIdx.x) {
            for (u32 tries = 1; *(volatile u32*)(ours + 128) < turn; tries++)
                if (tries % 1024 == 0 && gpulane::detail::nanoseconds() > deadline) return;
        } else {
            *(uint4*)theirs = *(const uint4*)ours;
            __threadfence_system();
            *(volatile u32*)(theirs + 128) = turn;
        }
    }
}

// For gpulane-floors: each block copies one piece, of which `list` has the destination and then the source.
extern "C" __global__ void floor_pieces(uint4* const* list, u32 piece_bytes) {
    uint4 *to = list[2 * blockIdx.x], *from = list[2 * blockIdx.x + 1];
    for (u32 i = threadIdx.x; i < piece_bytes / sizeof(uint4); i += blockDim.x) to[i] = from[i];
}
