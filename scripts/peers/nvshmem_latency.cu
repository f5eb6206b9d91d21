// NVSHMEM between two processes on GPU 0, under MPS: the cases of `gpulane perf -t kernel_lat` and `-t graph_swap`.
// It prints one line for each, with microseconds. Every wait here has a time limit.

#include <nvshmem.h>
#include <nvshmemx.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <vector>

constexpr int HALO = 64 << 10, BLOCKS = 16, UNROLLED = 100;

__device__ bool has_failed;

__device__ bool arrives(uint64_t *signal, uint64_t value) {
  bool is_late = false;
  if (threadIdx.x == 0)
    for (long long start = clock64(); !is_late && !nvshmem_uint64_test(signal, NVSHMEM_CMP_GE, value);)
      if (clock64() - start > 4000000000ll || *(volatile bool *)&has_failed) is_late = has_failed = true;
  return !__syncthreads_or(is_late);
}

__global__ void ping_pong(char *inbox, const char *from, int len, uint64_t *signal, uint64_t first, int rounds, int rank) {
  for (uint64_t round = first; round < first + rounds; round++) {
    if (rank == 1 && !arrives(signal, round)) return;
    nvshmemx_putmem_signal_nbi_block(inbox, from, len, signal, round, NVSHMEM_SIGNAL_SET, 1 - rank);
    if (rank == 0 && !arrives(signal, round)) return;
  }
}

// Straight into the peer's halo, of which there are two for alternate steps. Each block has a signal and counts its steps.
__global__ void swap(char *halos, const char *edge, uint64_t *signals, uint64_t *steps, int rank) {
  uint64_t step = steps[blockIdx.x] + 1, *signal = signals + 4 * blockIdx.x;
  int at = blockIdx.x * (HALO / BLOCKS);
  nvshmemx_putmem_signal_nbi_block(halos + step % 2 * HALO + at, edge + at, HALO / BLOCKS, signal, step, NVSHMEM_SIGNAL_SET, 1 - rank);
  if (arrives(signal, step) && threadIdx.x == 0) steps[blockIdx.x] = step;
}

__global__ void step(char *bytes) { bytes[blockIdx.x * blockDim.x + threadIdx.x]++; }

template <class Work> double microseconds(cudaStream_t stream, Work work) {
  work();
  cudaStreamSynchronize(stream);
  auto start = std::chrono::steady_clock::now();
  work();
  cudaStreamSynchronize(stream);
  return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count();
}

int main() {
  int channel[2];
  if (pipe(channel) != 0) return 1;
  int rank = fork() == 0;
  close(channel[rank]);
  nvshmemx_uniqueid_t id = NVSHMEMX_UNIQUEID_INITIALIZER;
  nvshmemx_init_attr_t attributes = NVSHMEMX_INIT_ATTR_INITIALIZER;
  cudaSetDevice(0);
  if (rank == 0) nvshmemx_get_uniqueid(&id);
  if ((rank == 0 ? write(channel[1], &id, sizeof id) : read(channel[0], &id, sizeof id)) != sizeof id) return 1;
  nvshmemx_set_attr_uniqueid_args(rank, 2, &id, &attributes);
  if (nvshmemx_init_attr(NVSHMEMX_INIT_WITH_UNIQUEID, &attributes) != 0) return 1;

  char *halos = (char *)nvshmem_calloc(2, HALO), *edge = (char *)nvshmem_calloc(1, HALO);
  uint64_t *words = (uint64_t *)nvshmem_calloc(1024, 8), first = 1;
  cudaStream_t stream;
  cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
  std::vector<double> times;
  for (int len : {16, HALO}) {
    const int rounds = 20000;
    times.push_back(microseconds(stream, [&] {
      ping_pong<<<1, len > 4096 ? 1024 : 256, 0, stream>>>(halos, edge, len, words, first, rounds, rank);
      first += rounds;
    }) / rounds / 2);
  }
  for (bool computes : {false, true}) {
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal);
    for (int i = 0; i < UNROLLED; i++) {
      if (computes) step<<<HALO / 1024, 1024, 0, stream>>>(edge);
      swap<<<BLOCKS, 256, 0, stream>>>(halos, edge, words + 256, words + 512, rank);
    }
    cudaStreamEndCapture(stream, &graph);
    cudaGraphInstantiate(&executable, graph, 0);
    const int launches = 200;
    times.push_back(microseconds(stream, [&] {
      for (int i = 0; i < launches; i++) cudaGraphLaunch(executable, stream);
    }) / launches / UNROLLED);
  }

  bool is_wrong = true;
  cudaMemcpyFromSymbol(&is_wrong, has_failed, sizeof is_wrong);
  is_wrong |= cudaGetLastError() != cudaSuccess;
  if (rank == 0 && !is_wrong)
    printf("signal_16 %f\nsignal_65536 %f\nswap %f\nswap_compute %f\n", times[0], times[1], times[2], times[3]);
  nvshmem_finalize();
  int status = 0;
  if (rank == 0) wait(&status);
  return is_wrong || status != 0;
}
