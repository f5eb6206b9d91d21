// Launches, waits and copies per unit of time. Each figure is the median of seven runs.
#include <algorithm>
#include <chrono>
#include <vector>

#include "check.h"

__global__ void count(int* word) { ++*word; }

template <class Work> static double seconds(int times, Work work) {
    std::vector<double> runs;
    for (int run = 0; run < 8; run++) {
        auto start = std::chrono::steady_clock::now();
        for (int turn = 0; turn < times; turn++) work();
        OK(cudaDeviceSynchronize());
        if (run) runs.push_back(std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / times);
    }
    std::sort(runs.begin(), runs.end());
    return runs[3];
}

int main() {
    const size_t size = 256 << 20;
    int *device, *pinned;
    OK(cudaMalloc(&device, size));
    OK(cudaMallocHost(&pinned, size));
    printf("launches/s %.0f\n", 1 / seconds(50000, [&] { count<<<1, 1>>>(device); }));
    printf("launch-and-wait-us %.1f\n", 1e6 * seconds(1000, [&] { count<<<1, 1>>>(device), cudaStreamSynchronize(0); }));
    printf("upload-GB/s %.2f\n", size / 1e9 / seconds(1, [&] { OK(cudaMemcpy(device, pinned, size, cudaMemcpyDefault)); }));
    printf("download-GB/s %.2f\n", size / 1e9 / seconds(1, [&] { OK(cudaMemcpy(pinned, device, size, cudaMemcpyDefault)); }));
}
