// The loop of `gpulane perf --local -t tag_lat` in C. It prints the median of half a round trip, in microseconds.
//
//   ping_pong MEMORY BYTES CPU PEER_CPU
//
// MEMORY is `cuda` (gpulane_alloc), `cuda-malloc` (cuMemAlloc), `cuda-stream` (the same, after an idle stream), `host` (malloc,
// with GPULANE_OPTION_HOST_MEMORY) or `host-detected` (without that).

#define _GNU_SOURCE
#include <dlfcn.h>
#include <gpulane.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { TAG = 1, COUNT_TAG = 2, MOST_SAMPLES = 1 << 20 };

static gpulane_worker_t *worker;
static gpulane_endpoint_t *peer;
static gpulane_stream_t stream = GPULANE_NO_STREAM;
static const gpulane_options_t *options;
static void *outgoing, *incoming;
static size_t size;
static double samples[MOST_SAMPLES];

static void require(int holds, const char *why) {
  if (!holds) fprintf(stderr, "ping_pong: %s\n", why), exit(1);
}

static void check(gpulane_status_t status) {
  if (status != GPULANE_OK) require(0, gpulane_last_error());
}

static int (*driver(const char *name))() { return (int (*)())dlsym(dlopen("libcuda.so.1", RTLD_NOW), name); }

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (time.tv_sec % 86400) * 1e6 + time.tv_nsec / 1e3;
}

// Each side posts its next receive while its own message is under way. It gives the time that all the rounds took.
static double ping(int rounds) {
  gpulane_request_t *sending, *receiving;
  check(gpulane_send(peer, COUNT_TAG, &rounds, sizeof rounds, GPULANE_NO_STREAM, NULL, NULL));
  check(gpulane_recv(worker, peer, COUNT_TAG, NULL, 0, GPULANE_NO_STREAM, NULL, NULL));
  double start = now(), last = start;
  for (int nth = 0; nth < rounds; nth++) {
    check(gpulane_send(peer, TAG, outgoing, size, stream, options, &sending));
    double lap = now();
    samples[nth] = lap - last, last = lap;
    check(gpulane_recv(worker, peer, TAG, incoming, size, stream, options, &receiving));
    check(gpulane_wait(&sending, GPULANE_FOREVER, NULL));
    check(gpulane_wait(&receiving, GPULANE_FOREVER, NULL));
  }
  return now() - start;
}

static int pong(void) {
  gpulane_request_t *sending, *receiving = NULL;
  int rounds;
  check(gpulane_recv(worker, peer, COUNT_TAG, &rounds, sizeof rounds, GPULANE_NO_STREAM, NULL, NULL));
  check(gpulane_send(peer, COUNT_TAG, NULL, 0, GPULANE_NO_STREAM, NULL, NULL));
  if (rounds > 0) check(gpulane_recv(worker, peer, TAG, incoming, size, stream, options, &receiving));
  for (int left = rounds; left > 0; left--) {
    check(gpulane_wait(&receiving, GPULANE_FOREVER, NULL));
    check(gpulane_send(peer, TAG, outgoing, size, stream, options, &sending));
    if (left > 1) check(gpulane_recv(worker, peer, TAG, incoming, size, stream, options, &receiving));
    check(gpulane_wait(&sending, GPULANE_FOREVER, NULL));
  }
  return rounds;
}

static void connect_sides(int is_server, const int pipe_ends[2]) {
  gpulane_listener_t *listener;
  int port;
  char at[32];
  if (is_server) {
    check(gpulane_listen(worker, "127.0.0.1:0", &port, &listener));
    require(write(pipe_ends[1], &port, sizeof port) == sizeof port, "the client is gone");
    check(gpulane_accept(listener, 60, &peer));
    check(gpulane_listener_destroy(listener));
  } else {
    close(pipe_ends[1]);
    require(read(pipe_ends[0], &port, sizeof port) == sizeof port, "the server is gone");
    snprintf(at, sizeof at, "127.0.0.1:%d", port);
    check(gpulane_connect_to(worker, at, &peer));
  }
}

static void *allocate(const gpulane_context_t *context, const char *memory, int value) {
  void *buffer = NULL;
  if (!strncmp(memory, "host", 4)) return memset(malloc(size), value, size);
  if (!strcmp(memory, "cuda")) check(gpulane_alloc(context, GPULANE_MEMORY_CUDA, size, &buffer));
  else driver("cuMemAlloc_v2")(&buffer, size);
  require(!driver("cuMemsetD8_v2")(buffer, value, size) && !driver("cuCtxSynchronize")(), "cannot fill GPU memory");
  return buffer;
}

static int ascending(const void *a, const void *b) { return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b); }

int main(int argc, char **argv) {
  int pipe_ends[2], status;
  require(argc == 5 && !pipe(pipe_ends), "usage: ping_pong MEMORY BYTES CPU PEER_CPU");
  const char *memory = argv[1];
  int is_server = fork() == 0, on_gpu = !strncmp(memory, "cuda", 4);
  size = strtoull(argv[2], NULL, 0);

  gpulane_context_t *context;
  check(gpulane_context_create(on_gpu ? 0 : GPULANE_NO_GPU, NULL, &context));
  check(gpulane_worker_create(context, &worker));
  void *primary;
  require(!on_gpu || !(driver("cuDevicePrimaryCtxRetain")(&primary, 0) || driver("cuCtxSetCurrent")(primary)), "no context");
  require(strcmp(memory, "cuda-stream") || !driver("cuStreamCreate")(&stream, 1), "no stream");
  gpulane_options_t on_host = {.struct_size = sizeof on_host, .flags = GPULANE_OPTION_HOST_MEMORY};
  options = strcmp(memory, "host") ? NULL : &on_host;
  connect_sides(is_server, pipe_ends);

  cpu_set_t only;
  CPU_ZERO(&only);
  CPU_SET(atoi(argv[3 + is_server]), &only);
  require(!sched_setaffinity(0, sizeof only, &only), "cannot run on that CPU");
  outgoing = allocate(context, memory, 1 + is_server), incoming = allocate(context, memory, 0);
  int rounds = 16;
  if (is_server) {
    while (pong() > 0) {}
  } else {
    // The last turn, of at least a quarter of a second, counts.
    for (ping(1); ping(rounds) < 250e3 && rounds < MOST_SAMPLES;) rounds *= 2;
    qsort(samples + 1, rounds - 1, sizeof *samples, ascending);
    ping(0);
  }

  unsigned char *found = on_gpu ? malloc(size) : incoming;
  require(!on_gpu || !driver("cuMemcpyDtoH_v2")(found, incoming, size), "cannot read GPU memory");
  require(found[0] == 2 - is_server && !memcmp(found, found + 1, size - 1), "the data is wrong");
  if (is_server) return 0;
  require(wait(&status) > 0 && status == 0, "the server has failed");
  printf("%.4f\n", samples[rounds / 2] / 2);
  return 0;
}
