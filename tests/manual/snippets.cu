// The manual's CUDA snippets, each with the variables that it takes for granted. scripts/check-c-examples compiles them.

#include "gpulane.h"
#include "gpulane_device.cuh"

constexpr size_t HALO_AT = 0, EDGE_BYTES = 4096, SIGNAL_AT = 4096;

void check(gpulane_status_t status);

__global__ void step(gpulane::DeviceHandle handle, const float *edge, const unsigned long long *arrived, unsigned step) {
  gpulane::Block block;
  gpulane::Window peer = handle.window(0);
  peer.put_signal(block, HALO_AT, edge, EDGE_BYTES, SIGNAL_AT, step);
  if (peer.wait(block, arrived, step) != gpulane::Status::Ok) return;
  // What the peer put before its signal can be read here.
}

void launch(gpulane_plan_t *plan, cudaStream_t stream, const float *edge, const unsigned long long *arrived) {
  gpulane::DeviceHandle argument;
  gpulane_device_handle_t *handle;
  check(gpulane_device_handle_create(plan, stream, &argument, sizeof argument, &handle));
  step<<<1, 256, 0, stream>>>(argument, edge, arrived, 1);
  check(gpulane_device_handle_destroy(handle));
}
