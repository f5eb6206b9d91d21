// The runtime's calls, with kernels that the simulated driver has too. runtime.txt is what it prints on an H100.
#include <chrono>
#include <cstring>
#include <thread>
#include <vector>

#include "../../kernels/kernels.cu"
#include "check.h"

static void add(u32* words, u64 count, u32 value, cudaStream_t stream = 0) { test_add<<<4, 64, 0, stream>>>(words, count, value); }

static void slowly_double(void* word) {
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    *(u32*)word *= 2;
}

// Each replay reads the host's word anew, and the host function sees the download before it.
static void replay_a_graph(u32* device, u32* pinned) {
    cudaStream_t stream;
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    OK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    OK(cudaMemcpyAsync(device, pinned, 4, cudaMemcpyHostToDevice, stream));
    add(device, 1, 1, stream);
    OK(cudaMemcpyAsync(pinned + 1, device, 4, cudaMemcpyDeviceToHost, stream));
    OK(cudaLaunchHostFunc(stream, slowly_double, pinned + 1));
    OK(cudaStreamEndCapture(stream, &graph));
    OK(cudaGraphInstantiate(&executable, graph));
    OK(cudaGraphDestroy(graph));
    for (u32 input : {10, 20, 30}) {
        pinned[0] = input;
        OK(cudaGraphLaunch(executable, stream));
        OK(cudaStreamSynchronize(stream));
        printf("the graph makes %u of %u\n", pinned[1], input);
    }
    OK(cudaGraphExecDestroy(executable));
    OK(cudaStreamDestroy(stream));
}

static void go_through_pinned_memory(u32* device, u32* pinned) {
    *pinned = 0;
    OK(cudaMemset(device, 0, 8));
    add(device, 1, 21);
    OK(cudaMemcpyAsync(pinned, device, 4, cudaMemcpyDefault));
    OK(cudaLaunchHostFunc(0, slowly_double, pinned));
    OK(cudaMemcpyAsync(device + 1, pinned, 4, cudaMemcpyDefault));
    u32 result;
    OK(cudaMemcpy(&result, device + 1, 4, cudaMemcpyDeviceToHost));
    printf("down, doubled and up again: %u\n", result);
}

static void use_threads_and_pools() {
    std::vector<std::thread> threads;
    u32 sums[4];
    for (u32 index = 0; index < 4; index++) {
        threads.emplace_back([&sums, index] {
            u32* word;
            OK(cudaMallocAsync(&word, 4, cudaStreamPerThread));
            OK(cudaMemsetAsync(word, 0, 4, cudaStreamPerThread));
            for (int turn = 0; turn < 100; turn++) add(word, 1, index + 1, cudaStreamPerThread);
            OK(cudaMemcpyAsync(&sums[index], word, 4, cudaMemcpyDeviceToHost, cudaStreamPerThread));
            OK(cudaFreeAsync(word, cudaStreamPerThread));
            OK(cudaStreamSynchronize(cudaStreamPerThread));
        });
    }
    for (auto& thread : threads) thread.join();
    printf("the threads count to %u %u %u %u\n", sums[0], sums[1], sums[2], sums[3]);
}

static void use_a_pitch() {
    char *device, text[] = "abcdefghijkl", back[] = "...............";
    size_t pitch;
    OK(cudaMallocPitch(&device, &pitch, 4, 3));
    OK(cudaMemcpy2D(device, pitch, text, 4, 4, 3, cudaMemcpyHostToDevice));
    OK(cudaMemset2D(device + 1, pitch, '-', 1, 2));
    OK(cudaMemcpy2D(back, 5, device, pitch, 3, 3, cudaMemcpyDeviceToHost));
    printf("with a pitch of %zu: %s\n", pitch, back);
    SHOW(cudaMemcpy2D(back, 2, device, pitch, 3, 3, cudaMemcpyDeviceToHost));
}

static void make_mistakes(u32* device, u32* pinned) {
    u32 word;
    void* huge;
    test_add<<<0, 32>>>(device, 1, 1);
    SHOW(cudaPeekAtLastError());
    test_add<<<1, 2048>>>(device, 1, 1);
    SHOW(cudaGetLastError());
    test_add<<<1, 32, 1 << 20>>>(device, 1, 1);
    SHOW(cudaGetLastError());
    SHOW(cudaGetLastError());
    SHOW(cudaMalloc(&huge, 1ull << 44));
    SHOW(cudaFree(device + 1));
    SHOW(cudaFree(&word));
    SHOW(cudaSetDevice(99));
    SHOW(cudaMemcpy(pinned, device, 4 << 20, cudaMemcpyDeviceToHost));
    SHOW(cudaMemcpy(&word, device, 4, (cudaMemcpyKind)7));
    SHOW(cudaMemcpyToSymbol((const void*)&word, &word, 4));
    cudaPointerAttributes kinds[3];
    OK(cudaPointerGetAttributes(&kinds[0], &word));
    OK(cudaPointerGetAttributes(&kinds[1], pinned + 1));
    OK(cudaPointerGetAttributes(&kinds[2], device + 1));
    printf("kinds of memory: %d %d %d\n", kinds[0].type, kinds[1].type, kinds[2].type);
}

int main() {
    u32 *device, *pinned;
    OK(cudaMalloc(&device, 1024));
    OK(cudaMallocHost(&pinned, 4 << 20));
    replay_a_graph(device, pinned);
    go_through_pinned_memory(device, pinned);
    use_threads_and_pools();
    use_a_pitch();
    make_mistakes(device, pinned);

    OK(cudaDeviceReset());
    OK(cudaMalloc(&device, 4));
    add(device, 1, 1);
    SHOW(cudaDeviceSynchronize());
    add((u32*)0x7000, 1, 1);
    SHOW(cudaDeviceSynchronize());
    SHOW(cudaMalloc(&device, 4));
}
