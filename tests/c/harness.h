// What the tests of the C interface share. Each runs in a process of its own.

#include <gpulane.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/types.h>

#define TEST(name)                                                                     \
  static void name(void);                                                              \
  __attribute__((constructor)) static void add_##name(void) { add_test(#name, name); } \
  static void name(void)

#define ASSERT(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))
#define OK(call) ASSERT((call) == GPULANE_OK)
// The call must give this status, with `text` in its message.
#define FAILS(call, status, text) ASSERT((call) == GPULANE_##status && strstr(gpulane_last_error(), text))
#define SIZED(type, ...) ((gpulane_##type##_t){.struct_size = sizeof(gpulane_##type##_t), __VA_ARGS__})
#define NONE GPULANE_NO_STREAM
// Long enough for a busy machine.
#define PATIENCE 30.0

// A call of the driver, with no header of CUDA's. Give each argument the width of its parameter.
#define CU(name, ...) ASSERT(driver(#name)(__VA_ARGS__) == 0)
typedef int (*driver_function)();
driver_function driver(const char *name);

void add_test(const char *name, void (*body)(void));
_Noreturn void fail(const char *file, int line, const char *what);
_Noreturn void skip(const char *reason);
int is_simulated(void);

// Makes GPU 0's primary context current, as the runtime would.
void use_gpu(void);
gpulane_stream_t new_stream(void);
void *gpu_memory(size_t size);
// Both take any memory, and have ended on return.
void copy(void *to, const void *from, size_t size);
void fill(void *to, size_t size, unsigned seed);
int holds(const void *memory, size_t size, unsigned seed);
// As `fill`, by a kernel that first waits for 0.2 s. `load_kernels` must come before a stream waits.
void load_kernels(void);
void fill_later(gpulane_stream_t stream, void *to, size_t size, unsigned seed);

// Forks into `size` ranks, and gives this one's number. A test ends only when the others have.
int fork_ranks(int size);
// Gives 0, or fails.
int wait_for_ranks(void);
pid_t process_of(int rank);
// A rank whose death is no failure.
void kill_rank(int rank);

typedef struct {
  int rank, size;
  gpulane_team_t *team;
  gpulane_context_t *context;
  gpulane_worker_t *worker;
  // To the next rank.
  gpulane_endpoint_t *peer;
} job_t;

// Forks, and has the ranks form a team on this GPU.
job_t start_job(int size, int gpu);
void barrier(const job_t *job);
// Swaps some bytes with the other of two ranks.
void swap(const job_t *job, void *bytes, size_t size);
void end_job(job_t *job);
