// Kernels for the tests of plans. Their twins are in kernels.rs.
// Regenerate the PTX with: scripts/build-ptx tests/plans/kernels.cu
// Architecture: compute_70

#include "gpulane_device.cuh"

using gpulane::Status;
typedef unsigned int u32;
typedef unsigned long long u64;

__device__ u32 value(u64 seed, u64 step, u64 i) { return (seed * 0x9E3779B9u + step) * 2654435761u + i; }

struct Advance {
    u32* edge;
    const u32* halo;
    u64 edge_words, halo_words, ours, theirs;
    u64* counts;  // the steps so far, and the wrong words
};

// One block. Checks the halo of the last step, and writes the edge of the next.
extern "C" __global__ void advance(Advance work) {
    u64 step = work.counts[0];
    for (u64 i = threadIdx.x; i < work.halo_words && step > 0; i += blockDim.x)
        if (work.halo[i] != value(work.theirs, step, i)) atomicAdd(&work.counts[1], 1ull);
    for (u64 i = threadIdx.x; i < work.edge_words; i += blockDim.x) work.edge[i] = value(work.ours, step + 1, i);
    __syncthreads();
    if (threadIdx.x == 0) work.counts[0] = step + 1;
}

struct Call {
    u64 group, window, operation, offset, local, len, value;
    u32* result;
};

template <class Group> __device__ u32 make(Group group, gpulane::Window peer, Call call) {
    char* local = (char*)call.local;
    switch (call.operation) {
    case 0: return (u32)peer.put(group, call.offset, local, call.len);
    case 1: return (u32)peer.get(group, local, call.offset, call.len);
    case 2: return (u32)peer.signal(group, call.offset, call.value);
    case 3: return (u32)peer.wait(group, local, call.value);
    case 4: return (u32)peer.flush(group);
    }
    // A put by plain stores.
    char* remote = peer.ptr<char>(call.offset, call.len);
    for (u64 i = group.rank(); remote && i < call.len; i += group.size()) remote[i] = local[i];
    return remote ? 0 : 100;
}

// Makes one call, by the one thread, warp or block that is launched. Every thread must get the same status.
extern "C" __global__ void call(gpulane::DeviceHandle handle, Call call) {
    gpulane::Window peer = handle.window(call.window);
    u32 status = call.group == 0   ? make(gpulane::Thread(), peer, call)
                 : call.group == 1 ? make(gpulane::Warp(), peer, call)
                                   : make(gpulane::Block(), peer, call);
    if (threadIdx.x == 0) *call.result = status;
    __syncthreads();
    if (*call.result != status) *call.result = ~0u;
}

// Each group has a signal in `ours`, and after the signals two slots of `words`. The peer's region is laid out alike.
struct Swaps {
    u64 group, groups, words, first, rounds, our_seed, their_seed;
    u32 *ours, *scratch;
    u64* wrong;
};

template <class Group> __device__ void swap(Group group, u64 index, gpulane::Window peer, Swaps work) {
    u32* out = work.scratch + index * work.words;
    for (u64 round = work.first; round < work.first + work.rounds; round++) {
        u64 slot = 2 * work.groups + (2 * index + round % 2) * work.words;
        for (u64 i = group.rank(); i < work.words; i += group.size()) out[i] = value(work.our_seed + index, round, i);
        if (peer.put_signal(group, 4 * slot, out, 4 * work.words, 8 * index, round) != Status::Ok) return;
        if (peer.wait(group, work.ours + 2 * index, round) != Status::Ok) return;
        // Backwards, so that a thread reads what another has put.
        for (u64 i = work.words - 1 - group.rank(); i < work.words; i -= group.size())
            if (work.ours[slot + i] != value(work.their_seed + index, round, i)) atomicAdd(work.wrong, 1ull);
    }
    peer.flush(group);
}

// Every group swaps new data with its like at the peer, round after round.
extern "C" __global__ void swaps(gpulane::DeviceHandle handle, Swaps work) {
    u64 thread = blockIdx.x * blockDim.x + threadIdx.x;
    if (work.group == 0) swap(gpulane::Thread(), thread, handle.window(0), work);
    else if (work.group == 1) swap(gpulane::Warp(), thread / 32, handle.window(0), work);
    else swap(gpulane::Block(), blockIdx.x, handle.window(0), work);
}
