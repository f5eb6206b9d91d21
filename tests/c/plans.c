// Plans from the host, on streams and in graphs. runtime.cu has kernels that use a device handle.

#include <unistd.h>

#include "harness.h"

enum { SIZE = 1 << 16 };

// Sends the first half of `memory`, and receives the second.
static gpulane_plan_t *plan_swap(const job_t *job, char *memory, double timeout) {
  gpulane_plan_t *plan;
  gpulane_item_t items[] = {SIZED(item, GPULANE_ITEM_SEND, job->peer, memory, SIZE, .tag = 1),
                            SIZED(item, GPULANE_ITEM_RECV, job->peer, memory + SIZE, SIZE, .tag = 1)};
  OK(gpulane_plan_create(job->worker, items, 2, timeout, &plan));
  return plan;
}

TEST(a_plan_starts_from_the_host_and_on_streams) {
  job_t job = start_job(2, 0);
  char *memory = gpu_memory(2 * SIZE);
  load_kernels();
  gpulane_plan_t *plan = plan_swap(&job, memory, 0);
  gpulane_stream_t streams[] = {NONE, new_stream(), NULL};
  for (unsigned nth = 0; nth < 3; nth++) {
    nth ? fill_later(streams[nth], memory, SIZE, 2 * nth + job.rank) : fill(memory, SIZE, job.rank);
    OK(gpulane_plan_start(plan, streams[nth]));
    nth ? CU(cuStreamSynchronize, streams[nth]) : OK(gpulane_plan_wait(plan, PATIENCE));
    OK(gpulane_plan_status(plan));
    ASSERT(holds(memory + SIZE, SIZE, 2 * nth + 1 - job.rank));
  }
  // Destroying it waits for this start.
  fill_later(streams[1], memory, SIZE, 8 + job.rank);
  OK(gpulane_plan_start(plan, streams[1]) | gpulane_plan_destroy(plan));
  ASSERT(holds(memory + SIZE, SIZE, 9 - job.rank));
  end_job(&job);
}

TEST(a_graph_keeps_its_plan_and_its_collective) {
  job_t job = start_job(2, 0);
  char *memory = gpu_memory(2 * SIZE);
  int *sum = gpu_memory(sizeof *sum), value;
  gpulane_plan_t *plan = plan_swap(&job, memory, 0);
  gpulane_stream_t stream = new_stream();
  gpulane_request_t *request;
  void *graph, *instance;
  CU(cuStreamBeginCapture_v2, stream, 0);
  OK(gpulane_plan_start(plan, stream));
  FAILS(gpulane_send(job.peer, 1, memory, SIZE, stream, NULL, &request), ERROR_INVALID_ARGUMENT, "capturing");
  OK(gpulane_all_reduce(job.team, sum, sum, 1, GPULANE_INT32, GPULANE_SUM, stream, NULL));
  CU(cuStreamEndCapture, stream, &graph);
  CU(cuGraphInstantiateWithFlags, &instance, graph, 0ull);
  OK(gpulane_plan_destroy(plan));
  for (int nth = 0; nth < 5; nth++) {
    fill(memory, SIZE, 2 * nth + job.rank);
    copy(sum, &nth, sizeof nth);
    CU(cuGraphLaunch, instance, stream);
    CU(cuStreamSynchronize, stream);
    copy(&value, sum, sizeof value);
    ASSERT(holds(memory + SIZE, SIZE, 2 * nth + 1 - job.rank) && value == 2 * nth);
  }
  CU(cuGraphExecDestroy, instance);
  CU(cuGraphDestroy, graph);
  OK(gpulane_team_status(job.team));
  end_job(&job);
}

TEST(a_plan_puts_and_gets_with_layouts) {
  job_t job = start_job(2, 0);
  char *ours = gpu_memory(16), found[17] = "";
  gpulane_rkey_t key;
  gpulane_region_t *region;
  gpulane_layout_t *every_other;
  gpulane_plan_t *plan;
  copy(ours, job.rank ? "ABCD............" : "abcd............", 16);
  OK(gpulane_register(job.worker, ours, 16, GPULANE_RIGHTS_READ_WRITE, &key, &region));
  swap(&job, &key, sizeof key);
  OK(gpulane_layout_strided(0, 1, 2, 2, 1, 0, &every_other));
  gpulane_item_t items[] = {
      SIZED(item, GPULANE_ITEM_PUT, job.peer, ours, 4, every_other, .rkey = &key, .offset = 6),
      SIZED(item, GPULANE_ITEM_GET, job.peer, ours + 10, 2, .rkey = &key, .remote_layout = every_other),
      SIZED(item, GPULANE_ITEM_WINDOW, job.peer, .rkey = &key)};
  OK(gpulane_plan_create(job.worker, items, 3, 0, &plan) | gpulane_layout_destroy(every_other));
  OK(gpulane_plan_start(plan, NONE) | gpulane_plan_wait(plan, PATIENCE));

  uint64_t argument[3] = {0};
  gpulane_device_handle_t *handle;
  FAILS(gpulane_device_handle_create(plan, NULL, argument, 16, &handle), ERROR_INVALID_ARGUMENT, "24 bytes");
  FAILS(gpulane_device_handle_create(plan, NONE, argument, 24, &handle), ERROR_INVALID_ARGUMENT, "stream");
  OK(gpulane_device_handle_create(plan, NULL, argument, 24, &handle));
  ASSERT(argument[0] && argument[1] && argument[2] == (1ull << 32 | 1));
  OK(gpulane_plan_destroy(plan) | gpulane_device_handle_destroy(handle));
  barrier(&job);
  OK(gpulane_deregister(region, NULL));
  copy(found, ours, 16);
  ASSERT(!strcmp(found, job.rank ? "ABCD..ac..ac...." : "abcd..AC..AC...."));
  end_job(&job);
}

TEST(a_plan_that_cannot_work_says_why) {
  job_t job = start_job(2, 0);
  char *memory = gpu_memory(2 * SIZE), on_host[8];
  gpulane_plan_t *plan;
  gpulane_item_t items[] = {SIZED(item, GPULANE_ITEM_SEND, job.peer, on_host, 8), {0}};
  FAILS(gpulane_plan_create(job.worker, items, 1, 0, &plan), ERROR_INVALID_ARGUMENT, "worker's GPU");
  items[0].buffer = memory;
  FAILS(gpulane_plan_create(job.worker, items, 2, 0, &plan), ERROR_INVALID_ARGUMENT, "item 1: its struct_size");
  if (job.rank == 0) {
    plan = plan_swap(&job, memory, 0.5);
    FAILS(gpulane_plan_wait(plan, 0.01), NOT_READY, "");
    FAILS(gpulane_plan_start(plan, NONE), ERROR_TIMEOUT, "");
    FAILS(gpulane_plan_status(plan), ERROR_TIMEOUT, "");
    OK(gpulane_plan_destroy(plan));
    // One that still waits for its peer is destroyed at once.
    OK(gpulane_plan_destroy(plan_swap(&job, memory, GPULANE_FOREVER)));
  }
  end_job(&job);
}

TEST(a_stream_goes_on_after_kills_of_its_peer) {
  job_t job = start_job(2, 0);
  char *memory = gpu_memory(2 * SIZE);
  gpulane_plan_t *plan = plan_swap(&job, memory, 0);
  gpulane_stream_t stream = new_stream();
  OK(gpulane_plan_wait(plan, PATIENCE));
  barrier(&job);
  while (job.rank == 1) pause();
  OK(gpulane_plan_start(plan, stream));
  kill_rank(1);
  CU(cuStreamSynchronize, stream);
  FAILS(gpulane_plan_status(plan), ERROR_PEER_LOST, "lost");
  OK(gpulane_plan_destroy(plan));
  CU(cuMemFree_v2, memory);
  end_job(&job);
}
