// Regenerate the PTX with: scripts/build-ptx examples/compute_and_put/square.cu
// Architecture: compute_70

#include "gpulane_device.cuh"

constexpr unsigned BLOCKS = 8, THREADS = 256;

// Both ranks register one of these.
struct Inbox {
    unsigned long long arrived[BLOCKS];
    unsigned squares[BLOCKS][THREADS];
};

// Each block squares its numbers, puts them straight from shared memory, and adds up what the peer's block has put.
extern "C" __global__ void square(gpulane::DeviceHandle handle, const Inbox* inbox, unsigned first, unsigned* sum) {
    __shared__ unsigned squares[THREADS];
    unsigned number = first + blockIdx.x * THREADS + threadIdx.x;
    squares[threadIdx.x] = number * number;

    gpulane::Block block;
    gpulane::Window peer = handle.window(0);
    unsigned data_at = sizeof inbox->arrived + blockIdx.x * sizeof squares, signal_at = blockIdx.x * 8;
    peer.put_signal(block, data_at, squares, sizeof squares, signal_at, 1);
    if (peer.wait(block, &inbox->arrived[blockIdx.x], 1) != gpulane::Status::Ok) return;
    atomicAdd(sum, inbox->squares[blockIdx.x][threadIdx.x]);
}
