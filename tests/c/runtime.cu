// What needs NVIDIA's runtime, and so a real GPU: kernels with a device handle, and the ways in which such programs end.
//
//   gpulane launch -n 2 -- runtime destroy|reset|leave|leave-and-reset

#include <cuda.h>
#include <cuda_runtime.h>
#include <gpulane.h>

#include <cstdio>
#include <cstdlib>
#include <gpulane_device.cuh>
#include <string>
#include <type_traits>

static_assert(std::is_same_v<gpulane_stream_t, cudaStream_t> && std::is_same_v<gpulane_stream_t, CUstream>);

// gpulane's success and CUDA's are both 0.
#define OK(call) \
  if (int code = (call)) std::fprintf(stderr, "line %d: %d: %s\n", __LINE__, code, gpulane_last_error()), std::_Exit(1)

struct Mailbox {
  unsigned long long arrived, round, slots[2], sum;
};

// Each rank adds up the numbers of the other's rounds.
__global__ void exchange(gpulane::DeviceHandle handle, Mailbox *ours) {
  gpulane::Window peer = handle.window(0);
  gpulane::Thread thread;
  unsigned long long round = ++ours->round, slot = offsetof(Mailbox, slots) + round % 2 * sizeof round;
  peer.put_signal(thread, slot, &round, sizeof round, offsetof(Mailbox, arrived), round);
  if (peer.wait(thread, &ours->arrived, round) == gpulane::Status::Ok) ours->sum += ours->slots[round % 2];
}

static void launch(gpulane_plan_t *plan, cudaStream_t stream, Mailbox *mailbox) {
  gpulane::DeviceHandle argument;
  gpulane_device_handle_t *handle;
  OK(gpulane_device_handle_create(plan, stream, &argument, sizeof argument, &handle));
  exchange<<<1, 1, 0, stream>>>(argument, mailbox);
  OK(gpulane_device_handle_destroy(handle));
}

int main(int argc, char **argv) {
  const std::string ending = argc > 1 ? argv[1] : "destroy";
  gpulane_team_t *team;
  gpulane_worker_t *worker;
  gpulane_endpoint_t *peer;
  gpulane_team_info_t we = {sizeof we};
  OK(gpulane_team_from_env(nullptr, &team));
  OK(gpulane_team_query(team, &we) || we.size != 2 || cudaSetDevice(we.cuda_ordinal));
  OK(gpulane_team_worker(team, &worker) || gpulane_team_peer(team, 1 - we.rank, &peer));

  Mailbox *mailbox, found;
  gpulane_rkey_t keys[2];
  gpulane_region_t *region;
  cudaFuncAttributes loaded;
  OK(cudaMalloc(&mailbox, sizeof found) || cudaMemset(mailbox, 0, sizeof found) || cudaDeviceSynchronize());
  OK(cudaFuncGetAttributes(&loaded, exchange));
  OK(gpulane_register(worker, mailbox, sizeof found, GPULANE_RIGHTS_READ_WRITE, &keys[we.rank], &region));
  OK(gpulane_all_gather(team, &keys[we.rank], keys, sizeof *keys, GPULANE_UINT8, GPULANE_NO_STREAM, nullptr));

  gpulane_plan_t *plan;
  gpulane_item_t window = {sizeof window, GPULANE_ITEM_WINDOW, peer};
  window.rkey = &keys[1 - we.rank];
  OK(gpulane_plan_create(worker, &window, 1, 10, &plan));

  cudaStream_t stream;
  cudaGraph_t graph;
  cudaGraphExec_t instance;
  OK(cudaStreamCreate(&stream) || cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  launch(plan, stream, mailbox);
  OK(cudaStreamEndCapture(stream, &graph) || cudaGraphInstantiateWithFlags(&instance, graph, 0));
  for (cudaStream_t each : {stream, cudaStream_t{}, cudaStreamPerThread}) {
    launch(plan, each, mailbox);
    OK(gpulane_plan_wait(plan, GPULANE_FOREVER));
  }
  for (int nth = 0; nth < 7; nth++) OK(cudaGraphLaunch(instance, stream));
  OK(cudaStreamSynchronize(stream) || gpulane_plan_status(plan));
  OK(gpulane_all_reduce(team, &mailbox->sum, &mailbox->sum, 1, GPULANE_UINT64, GPULANE_SUM, 0, nullptr));
  OK(cudaMemcpy(&found, mailbox, sizeof found, cudaMemcpyDeviceToHost) || gpulane_team_status(team));
  OK(found.sum != 2 * 55);
  std::printf("the sum is right\n");
  if (ending == "leave") return 0;
  if (ending == "leave-and-reset") return gpulane_barrier(team, GPULANE_NO_STREAM, nullptr) || gpulane_finalize() || cudaDeviceReset();

  OK(cudaGraphExecDestroy(instance) || cudaGraphDestroy(graph) || gpulane_plan_destroy(plan));
  OK(gpulane_barrier(team, GPULANE_NO_STREAM, nullptr) || gpulane_deregister(region, nullptr));
  OK(gpulane_unmap(worker, mailbox, sizeof found, nullptr) || cudaFree(mailbox));
  OK(gpulane_endpoint_destroy(peer) || gpulane_worker_destroy(worker) || gpulane_team_destroy(team));
  if (ending == "reset") OK(gpulane_finalize() || cudaDeviceReset());
  return 0;
}
