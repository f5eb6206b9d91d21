// What a C or Fortran process has and a Rust one does not: a deadly SIGPIPE, timers, and traps on floating-point errors.

#define _GNU_SOURCE
#include <fenv.h>
#include <net/if.h>
#include <pthread.h>
#include <signal.h>
#include <sys/ioctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "harness.h"

enum { LARGE = 1 << 20 };

static void ping_pong(const job_t *job, uint64_t tag, int rounds) {
  char *bytes = calloc(LARGE, 1);
  for (int nth = 0; nth < 2 * rounds; nth++) {
    size_t size = nth % 4 < 2 ? 1 : LARGE;
    if (nth % 2 == job->rank) {
      bytes[size - 1] = (char)(tag + nth);
      OK(gpulane_send(job->peer, tag, bytes, size, NONE, NULL, NULL));
    } else {
      OK(gpulane_recv(job->worker, job->peer, tag, bytes, size, NONE, NULL, NULL));
      ASSERT(bytes[size - 1] == (char)(tag + nth));
    }
  }
  free(bytes);
}

static int bring_loopback_up(void) {
  return !ioctl(socket(AF_INET, SOCK_DGRAM, 0), SIOCSIFFLAGS, &(struct ifreq){.ifr_name = "lo", .ifr_flags = IFF_UP});
}

static void survive_the_peer(void) {
  signal(SIGPIPE, SIG_DFL);
  job_t job = start_job(2, GPULANE_NO_GPU);
  ping_pong(&job, 1, 2);
  barrier(&job);
  while (job.rank == 1) pause();
  kill_rank(1);
  while (gpulane_send(job.peer, 1, "x", 1, NONE, NULL, NULL) == GPULANE_OK) usleep(100);
  FAILS(gpulane_endpoint_status(job.peer), ERROR_PEER_LOST, "lost");
  end_job(&job);
}

TEST(kills_of_a_peer_raise_no_sigpipe) { survive_the_peer(); }

TEST(kills_of_a_peer_on_another_host_raise_no_sigpipe) {
  if (system("PATH=$PATH:/sbin ldconfig -p | grep -q libucp.so.0")) skip("needs UCX");
  // With a key, a worker listens on every interface.
  if (unshare(CLONE_NEWUSER | CLONE_NEWNET) || !bring_loopback_up()) skip("needs a network namespace");
  setenv("GPULANE_HOST_ID", fork_ranks(2) ? "here" : "there", 1);
  survive_the_peer();
}

static void ignore(int signal) { (void)signal; }

TEST(a_profiler_s_signals_fail_no_call) {
  fork_ranks(2);
  struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGPROF};
  timer_t timer;
  ASSERT(!sigaction(SIGPROF, &(struct sigaction){.sa_handler = ignore}, NULL));
  ASSERT(!timer_create(CLOCK_MONOTONIC, &event, &timer));
  ASSERT(!timer_settime(timer, 0, &(struct itimerspec){{0, 200000}, {0, 200000}}, NULL));
  job_t job = start_job(2, GPULANE_NO_GPU);
  ping_pong(&job, 1, 50);
  for (int nth = 0; nth < 20; nth++) {
    gpulane_listener_t *listener;
    gpulane_endpoint_t *endpoint;
    int port;
    char at[40];
    OK(gpulane_listen(job.worker, "127.0.0.1:0", &port, &listener));
    swap(&job, &port, sizeof port);
    snprintf(at, sizeof at, "127.0.0.1:%d", port);
    OK(gpulane_connect_to(job.worker, at, &endpoint));
    barrier(&job);
    OK(gpulane_endpoint_destroy(endpoint) | gpulane_listener_destroy(listener));
  }
  end_job(&job);
}

TEST(floating_point_traps_are_not_sprung) {
  feenableexcept(FE_INVALID | FE_DIVBYZERO | FE_OVERFLOW);
  job_t job = start_job(2, 0);
  float *values = gpu_memory(LARGE);
  fill(values, LARGE, 0);
  ping_pong(&job, 1, 2);
  OK(gpulane_endpoint_query(job.peer, &SIZED(path)) | gpulane_pair_query(job.context, 0, 0, &SIZED(path)));
  OK(gpulane_all_reduce(job.team, values, values, LARGE, GPULANE_UINT8, GPULANE_SUM, NONE, NULL));
  gpulane_plan_t *plan;
  gpulane_item_t item = SIZED(item, job.rank ? GPULANE_ITEM_RECV : GPULANE_ITEM_SEND, job.peer, values, LARGE);
  OK(gpulane_plan_create(job.worker, &item, 1, 1e300, &plan));
  OK(gpulane_plan_start(plan, NONE) | gpulane_plan_wait(plan, 1e300) | gpulane_plan_destroy(plan));
  end_job(&job);
}

static job_t shared_job;

static void *ping_pong_alone(void *tag) { return ping_pong(&shared_job, (uintptr_t)tag, 50), NULL; }

TEST(threads_with_small_stacks_share_handles) {
  shared_job = start_job(2, GPULANE_NO_GPU);
  pthread_t threads[4];
  pthread_attr_t small;
  ASSERT(!pthread_attr_init(&small) && !pthread_attr_setstacksize(&small, 256 << 10));
  for (uintptr_t nth = 0; nth < 4; nth++) ASSERT(!pthread_create(&threads[nth], &small, ping_pong_alone, (void *)nth));
  for (int nth = 0; nth < 4; nth++) ASSERT(!pthread_join(threads[nth], NULL));
  end_job(&shared_job);
}

static gpulane_plan_t *shared_plan;
static gpulane_region_t *shared_region;
static gpulane_request_t *shared_request;
static void *shared_memory;

static void destroy_handles(void) {
  FAILS(gpulane_wait(&shared_request, GPULANE_FOREVER, NULL), ERROR_FINALIZED, "exiting");
  OK(gpulane_plan_destroy(shared_plan) | gpulane_deregister(shared_region, NULL) | gpulane_free(shared_memory));
  OK(gpulane_endpoint_destroy(shared_job.peer) | gpulane_worker_destroy(shared_job.worker));
  OK(gpulane_team_destroy(shared_job.team) | gpulane_context_destroy(shared_job.context));
}

// Each of the library's uses of a GPU starts with that call. Only the simulated driver counts.
static uint64_t driver_calls(void) {
  uint64_t count = 0;
  if (is_simulated()) CU(gpulaneSimCallCount, "cuCtxGetCurrent", &count);
  return count;
}

static void make_handles(void) {
  shared_job = start_job(2, 0);
  OK(gpulane_alloc(shared_job.context, GPULANE_MEMORY_CUDA, 3, &shared_memory));
  char *memory = shared_memory;
  OK(gpulane_register(shared_job.worker, memory, 3, GPULANE_RIGHTS_READ_WRITE, NULL, &shared_region));
  OK(gpulane_recv(shared_job.worker, NULL, 1, memory + 2, 1, NONE, NULL, &shared_request));
  gpulane_item_t items[] = {SIZED(item, GPULANE_ITEM_SEND, shared_job.peer, memory, 1),
                            SIZED(item, GPULANE_ITEM_RECV, shared_job.peer, memory + 1, 1)};
  OK(gpulane_plan_create(shared_job.worker, items, 2, 0, &shared_plan));
  OK(gpulane_plan_start(shared_plan, NONE) | gpulane_plan_wait(shared_plan, PATIENCE));
  barrier(&shared_job);
}

// As the destructor of a C++ global would. It runs after the library's own handler, and after the driver's.
TEST(handles_can_be_destroyed_at_exit) {
  atexit(destroy_handles);
  make_handles();
}

TEST(a_finalized_library_leaves_the_driver_alone) {
  make_handles();
  OK(gpulane_finalize() | gpulane_finalize());
  CU(cuDevicePrimaryCtxReset_v2, 0);
  uint64_t before = driver_calls();
  destroy_handles();
  // Long enough for the sanitizer to report a thread that has touched freed memory.
  sleep(1);
  ASSERT(driver_calls() == before);
  // What the handles held is never freed.
  _exit(wait_for_ranks());
}

TEST(a_forked_child_is_refused_and_its_parent_goes_on) {
  job_t job = start_job(2, GPULANE_NO_GPU);
  char byte;
  gpulane_request_t *request;
  OK(gpulane_recv(job.worker, NULL, 9, &byte, 1, NONE, NULL, &request));
  pid_t child = fork();
  if (child == 0) {
    FAILS(gpulane_send(job.peer, 9, "y", 1, NONE, &SIZED(options, GPULANE_OPTION_HOST_MEMORY), NULL), ERROR_FORKED, "fork");
    FAILS(gpulane_wait(&request, GPULANE_FOREVER, NULL), ERROR_FORKED, "fork");
    end_job(&job);
    _exit(0);
  }
  int status;
  ASSERT(waitpid(child, &status, 0) == child && status == 0);
  OK(gpulane_send(job.peer, 9, "x", 1, NONE, NULL, NULL) | gpulane_wait(&request, PATIENCE, NULL));
  ASSERT(byte == 'x');
  end_job(&job);
}
