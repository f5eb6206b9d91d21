// The kernel of kernel_lat. Its twin is in on_gpu.rs. For an older GPU, the header would use slower fences.
// Regenerate the PTX with: scripts/build-ptx crates/perf/src/exercise/kernel_lat.cu
// Architecture: compute_70

#include "gpulane_device.cuh"

typedef unsigned long long u64;

struct PingPong {
    const char* from;
    u64 len;
    const u64* word;
    u64 signal_at, first, count, leads;
};

extern "C" __global__ void __launch_bounds__(1024) perf_ping_pong(gpulane::DeviceHandle handle, PingPong work) {
    const gpulane::Block block;
    const gpulane::Status ok = gpulane::Status::Ok;
    gpulane::Window peer = handle.window(0);
    for (u64 round = work.first; round < work.first + work.count; round++) {
        if (work.leads && peer.put_signal(block, 0, work.from, work.len, work.signal_at, round) != ok) return;
        if (peer.wait(block, work.word, round) != ok) return;
        if (!work.leads && peer.put_signal(block, 0, work.from, work.len, work.signal_at, round) != ok) return;
    }
}
