// Connecting and closing, and the topology of what was connected.

#include "harness.h"

typedef struct {
  gpulane_worker_t *workers[2];
  gpulane_endpoint_t *endpoints[2];
} pair_t;

static pair_t connect_by_port(const gpulane_context_t *context) {
  pair_t pair;
  gpulane_listener_t *listener;
  int port;
  char at[40];
  OK(gpulane_worker_create(context, &pair.workers[0]) | gpulane_worker_create(context, &pair.workers[1]));
  OK(gpulane_listen(pair.workers[0], "127.0.0.1:0", &port, &listener));
  FAILS(gpulane_accept(listener, 0.01, &pair.endpoints[0]), NOT_READY, "timeout");
  // With the blanks of a Fortran string.
  snprintf(at, sizeof at, "127.0.0.1:%d   ", port);
  OK(gpulane_connect_to(pair.workers[1], at, &pair.endpoints[1]));
  OK(gpulane_accept(listener, PATIENCE, &pair.endpoints[0]) | gpulane_listener_destroy(listener));
  return pair;
}

static void destroy(pair_t pair) {
  for (int side = 0; side < 2; side++)
    OK(gpulane_worker_destroy(pair.workers[side]) | gpulane_endpoint_destroy(pair.endpoints[side]));
}

TEST(a_close_delivers_what_was_sent_and_a_cancelled_one_does_not_wait) {
  gpulane_context_t *context;
  static char bytes[1 << 20];
  OK(gpulane_context_create(GPULANE_NO_GPU, NULL, &context));
  pair_t pair = connect_by_port(context);
  FAILS(gpulane_recv(pair.workers[0], pair.endpoints[1], 1, bytes, 1, NONE, NULL, NULL), ERROR_INVALID_ARGUMENT,
        "another worker's");
  OK(gpulane_send(pair.endpoints[0], 1, "x", 1, NONE, NULL, NULL) | gpulane_flush(pair.endpoints[0], NULL));
  OK(gpulane_endpoint_status(pair.endpoints[1]) | gpulane_close(pair.endpoints[0], NULL));
  OK(gpulane_recv(pair.workers[1], pair.endpoints[1], 1, bytes, 1, NONE, NULL, NULL));
  FAILS(gpulane_recv(pair.workers[1], pair.endpoints[1], 1, bytes, 1, NONE, NULL, NULL), ERROR_CLOSED, "closed");
  FAILS(gpulane_endpoint_status(pair.endpoints[1]), ERROR_CLOSED, "closed");
  destroy(pair);

  pair = connect_by_port(context);
  gpulane_request_t *sent, *closing;
  OK(gpulane_send(pair.endpoints[0], 1, bytes, sizeof bytes, NONE, NULL, &sent));
  OK(gpulane_close(pair.endpoints[0], &closing));
  FAILS(gpulane_wait(&closing, 0.05, NULL), NOT_READY, "");
  OK(gpulane_cancel(closing));
  FAILS(gpulane_wait(&closing, PATIENCE, NULL), ERROR_CANCELLED, "");
  ASSERT(gpulane_wait(&sent, PATIENCE, NULL) > GPULANE_NOT_READY);
  destroy(pair);
  OK(gpulane_context_destroy(context));
}

TEST(a_peer_s_gpu_translates_to_ours) {
  if (!is_simulated()) skip("needs a DGX-1");
  setenv("CUDA_VISIBLE_DEVICES", fork_ranks(2) ? "3,5" : "0,1,2,3", 1);
  job_t job = start_job(2, 0);
  gpulane_path_t path = SIZED(path), pair = SIZED(path);
  gpulane_gpu_t ours = SIZED(gpu), theirs = SIZED(gpu), translated = SIZED(gpu);
  int count;
  OK(gpulane_gpu_count(job.context, &count) | gpulane_gpu_query(job.context, 0, &theirs));
  swap(&job, &theirs, sizeof theirs);
  OK(gpulane_endpoint_query(job.peer, &path) | gpulane_translate(job.peer, path.peer_sys_device, &translated));
  OK(gpulane_gpu_query(job.context, path.sys_device, &ours));
  ASSERT(count == 8 && path.peer_sys_device == 0 && translated.sys_device == path.sys_device);
  ASSERT(!strcmp(ours.uuid, theirs.uuid) && !strcmp(translated.bus_id, theirs.bus_id) && strstr(ours.name, "V100"));
  ASSERT(translated.cuda_ordinal == (job.rank ? GPULANE_NO_GPU : 3));
  FAILS(gpulane_translate(job.peer, 99, &translated), ERROR_NO_GPU, "peer's map");
  if (job.rank == 0) {
    OK(gpulane_pair_query(job.context, 0, 3, &pair));
    ASSERT(path.reachable && !*path.reason && !strcmp(path.lane, "cuda_ipc") && !strcmp(path.link, "NV2"));
    ASSERT(pair.bandwidth == path.bandwidth && path.bandwidth > 30e9 && path.bandwidth < 60e9);
    ASSERT(path.bandwidth_range[0] < path.bandwidth && path.bandwidth < path.bandwidth_range[1]);
    ASSERT(path.latency > 1e-6 && path.latency < 1e-4);
    OK(gpulane_pair_query(job.context, 0, 5, &pair));
    ASSERT(!pair.reachable && *pair.reason && pair.bandwidth < path.bandwidth);
  }
  end_job(&job);
}

TEST(an_address_connects_unless_the_keys_differ) {
  // With a key and this lane, a worker would listen on every interface.
  setenv("GPULANE_LANES", "cuda_copy,shm", 1);
  const char *keys[] = {"0123456789abcdef", "0123456789abcdef", "0123456789abcdeF"};
  gpulane_context_t *contexts[3];
  gpulane_worker_t *workers[3];
  gpulane_endpoint_t *endpoint;
  gpulane_listener_t *listener;
  const void *address;
  size_t size;
  int port;
  char at[40], byte;
  for (int nth = 0; nth < 3; nth++) {
    OK(gpulane_context_create(GPULANE_NO_GPU, &SIZED(config, .key = keys[nth], .key_size = 16), &contexts[nth]));
    OK(gpulane_worker_create(contexts[nth], &workers[nth]) | gpulane_context_destroy(contexts[nth]));
  }
  OK(gpulane_worker_address(workers[0], &address, &size) | gpulane_worker_progress(workers[0]));
  OK(gpulane_connect(workers[1], address, size, &endpoint));
  OK(gpulane_send(endpoint, 1, "x", 1, NONE, NULL, NULL) | gpulane_recv(workers[0], NULL, 1, &byte, 1, NONE, NULL, NULL));
  OK(gpulane_endpoint_destroy(endpoint) | gpulane_listen(workers[0], "127.0.0.1:0", &port, &listener));
  snprintf(at, sizeof at, "127.0.0.1:%d", port);
  FAILS(gpulane_connect_to(workers[2], at, &endpoint), ERROR_UNREACHABLE, "key");
  OK(gpulane_listener_destroy(listener));
  for (int nth = 0; nth < 3; nth++) OK(gpulane_worker_destroy(workers[nth]));
}
