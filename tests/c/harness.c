// Runs the tests whose names contain the argument, or all.

#define _GNU_SOURCE
#include "harness.h"

#include <dlfcn.h>
#include <errno.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

enum { SKIPPED = 77, MOST_RANKS = 8, TIME_LIMIT = 90 };

static struct {
  const char *name;
  void (*body)(void);
} tests[100];
static int test_count;

// Rank 0 has a process and a socket for each other rank. Those have only a socket, at 0.
static pid_t processes[MOST_RANKS];
static int sockets[MOST_RANKS], own_rank, rank_count;

// Driver 580 at times loses 200 bytes that a graph's launch allocated, although the graph is destroyed.
const char *__lsan_default_suppressions(void) { return "leak:cuGraphLaunch"; }

void add_test(const char *name, void (*body)(void)) {
  ASSERT(test_count < 100);
  tests[test_count].name = name, tests[test_count++].body = body;
}

void fail(const char *file, int line, const char *what) {
  fprintf(stderr, "%s:%d: rank %d: %s\n  the last error was: %s\n", file, line, own_rank, what, gpulane_last_error());
  _exit(1);
}

void skip(const char *reason) {
  if (own_rank == 0) fprintf(stderr, "(%s) ", reason);
  _exit(SKIPPED);
}

int is_simulated(void) { return getenv("GPULANE_SIMULATED") != NULL; }

driver_function driver(const char *name) {
  void *library = dlopen("libcuda.so.1", RTLD_NOW);
  ASSERT(library && dlsym(library, name));
  return (driver_function)dlsym(library, name);
}

void use_gpu(void) {
  void *context;
  CU(cuInit, 0);
  CU(cuDevicePrimaryCtxRetain, &context, 0);
  CU(cuCtxSetCurrent, context);
}

gpulane_stream_t new_stream(void) {
  gpulane_stream_t stream;
  CU(cuStreamCreate, &stream, 1);
  return stream;
}

void *gpu_memory(size_t size) {
  void *memory;
  CU(cuMemAlloc_v2, &memory, size);
  return memory;
}

void copy(void *to, const void *from, size_t size) {
  CU(cuMemcpy, to, from, size);
  CU(cuStreamSynchronize, NULL);
}

// As in tests/kernels/kernels.cu.
static unsigned char *pattern(size_t size, unsigned seed) {
  unsigned char *bytes = malloc(size);
  for (size_t at = 0; at < size; at++) bytes[at] = ((unsigned)at * 2654435761u + seed * 0x9E3779B9u) >> 24;
  return bytes;
}

void fill(void *to, size_t size, unsigned seed) {
  unsigned char *bytes = pattern(size, seed);
  copy(to, bytes, size);
  free(bytes);
}

int holds(const void *memory, size_t size, unsigned seed) {
  unsigned char *expected = pattern(size, seed), *found = malloc(size);
  copy(found, memory, size);
  int is_same = memcmp(expected, found, size) == 0;
  free(expected), free(found);
  return is_same;
}

static void *test_fill;

void load_kernels(void) {
  static char ptx[1 << 16];
  FILE *file = fopen(KERNELS, "r");
  void *module;
  ASSERT(file && fread(ptx, 1, sizeof ptx - 1, file) && !fclose(file));
  CU(cuModuleLoadData, &module, ptx);
  CU(cuModuleGetFunction, &test_fill, module, "test_fill");
}

void fill_later(gpulane_stream_t stream, void *to, size_t size, unsigned seed) {
  uint64_t delay_ns = 200000000;
  CU(cuLaunchKernel, test_fill, 1, 1, 1, 256, 1, 1, 0, stream, (void *[]){&to, &size, &seed, &delay_ns}, NULL);
}

static pid_t fork_child(void) {
  pid_t child = fork();
  ASSERT(child >= 0);
  if (child == 0) prctl(PR_SET_PDEATHSIG, SIGKILL), alarm(TIME_LIMIT);
  return child;
}

int fork_ranks(int size) {
  rank_count = size;
  for (int rank = 1; rank < size && own_rank == 0; rank++) {
    int ends[2];
    ASSERT(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
    if ((processes[rank] = fork_child()) == 0) own_rank = rank;
    sockets[own_rank ? 0 : rank] = ends[own_rank != 0];
    close(ends[own_rank == 0]);
  }
  return own_rank;
}

pid_t process_of(int rank) { return processes[rank]; }

static int status_of(pid_t process) {
  int status;
  while (waitpid(process, &status, 0) < 0) ASSERT(errno == EINTR);
  return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

int wait_for_ranks(void) {
  for (int rank = 1; own_rank == 0 && rank < rank_count; rank++) ASSERT(!processes[rank] || status_of(processes[rank]) == 0);
  return 0;
}

void kill_rank(int rank) {
  ASSERT(kill(processes[rank], SIGKILL) == 0 && status_of(processes[rank]) == 128 + SIGKILL);
  processes[rank] = 0;
}

static int move(int socket, int is_send, char *bytes, size_t size) {
  for (ssize_t moved; size > 0; bytes += moved, size -= moved) {
    moved = TEMP_FAILURE_RETRY(is_send ? send(socket, bytes, size, MSG_NOSIGNAL) : recv(socket, bytes, size, 0));
    if (moved <= 0) return 1;
  }
  return 0;
}

static int all_gather(const void *part, void *all, size_t size, void *user) {
  (void)user;
  if (own_rank > 0) return move(sockets[0], 1, (char *)part, size) || move(sockets[0], 0, all, size * rank_count);
  int has_failed = 0;
  memcpy(all, part, size);
  for (int rank = 1; rank < rank_count; rank++) has_failed |= move(sockets[rank], 0, (char *)all + rank * size, size);
  for (int rank = 1; rank < rank_count; rank++) has_failed |= move(sockets[rank], 1, all, size * rank_count);
  return has_failed;
}

job_t start_job(int size, int gpu) {
  job_t job = {.rank = rank_count ? own_rank : fork_ranks(size), .size = size};
  if (gpu != GPULANE_NO_GPU) use_gpu();
  OK(gpulane_context_create(gpu, NULL, &job.context));
  OK(gpulane_team_from_all_gather(job.context, job.rank, size, all_gather, NULL, 1, &job.team));
  OK(gpulane_team_worker(job.team, &job.worker));
  OK(gpulane_team_peer(job.team, (job.rank + 1) % size, &job.peer));
  return job;
}

void barrier(const job_t *job) { OK(gpulane_barrier(job->team, NONE, NULL)); }

void swap(const job_t *job, void *bytes, size_t size) {
  OK(gpulane_send(job->peer, 99, bytes, size, NONE, NULL, NULL));
  OK(gpulane_recv(job->worker, job->peer, 99, bytes, size, NONE, NULL, NULL));
}

void end_job(job_t *job) {
  if (gpulane_team_status(job->team) == GPULANE_OK) gpulane_barrier(job->team, NONE, NULL);
  // In the order that a careful program would avoid.
  OK(gpulane_context_destroy(job->context));
  OK(gpulane_team_destroy(job->team));
  OK(gpulane_worker_destroy(job->worker));
  OK(gpulane_endpoint_destroy(job->peer));
}

int main(int argc, char **argv) {
  int passed = 0, skipped = 0, failed = 0;
  for (int nth = 0; nth < test_count; nth++) {
    if (argc > 1 && !strstr(tests[nth].name, argv[1])) continue;
    fprintf(stderr, "test %s ... ", tests[nth].name);
    pid_t test = fork_child();
    if (test == 0) {
      if (strstr(tests[nth].name, "kills") && getenv("CUDA_MPS_PIPE_DIRECTORY")) skip("a kill can fault MPS's other clients");
      tests[nth].body();
      exit(wait_for_ranks());
    }
    int status = status_of(test);
    ++*(status == 0 ? &passed : status == SKIPPED ? &skipped : &failed);
    fprintf(stderr, status == 0 ? "ok\n" : status == SKIPPED ? "skipped\n" : "FAILED with status %d\n", status);
  }
  printf("%d passed, %d skipped, %d failed\n", passed, skipped, failed);
  return failed > 0 || passed + skipped == 0;
}
