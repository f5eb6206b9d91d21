// Teams and their collectives.

#include <unistd.h>

#include "harness.h"

enum { RANKS = 3, PART = 100, ALL = RANKS * PART };
enum { BROADCAST, REDUCE, ALL_REDUCE, REDUCE_SCATTER, ALL_GATHER, GATHER, SCATTER, ALL_TO_ALL, COLLECTIVES };
enum { ROOT = 1, UNTOUCHED = -1 };

static int input_of(int rank, int at) { return 1000 * rank + at; }
static int sum_of(int at) { return input_of(0, at) + input_of(1, at) + input_of(2, at); }

static int expected(int collective, int rank, int at) {
  int is_root = rank == ROOT, is_first = at < PART;
  switch (collective) {
  case BROADCAST: return is_first ? input_of(ROOT, at) : UNTOUCHED;
  case REDUCE: return is_first && is_root ? sum_of(at) : UNTOUCHED;
  case ALL_REDUCE: return is_first ? sum_of(at) : UNTOUCHED;
  case REDUCE_SCATTER: return is_first ? sum_of(rank * PART + at) : UNTOUCHED;
  case ALL_GATHER: return input_of(at / PART, at % PART);
  case GATHER: return is_root ? input_of(at / PART, at % PART) : UNTOUCHED;
  case SCATTER: return is_first ? input_of(ROOT, rank * PART + at) : UNTOUCHED;
  default: return input_of(at / PART, rank * PART + at % PART);
  }
}

static gpulane_status_t start(const job_t *job, int collective, int *in, int *out, gpulane_stream_t stream,
                              gpulane_request_t **request) {
  gpulane_team_t *team = job->team;
  int *root_in = job->rank == ROOT ? in : NULL, *root_out = job->rank == ROOT ? out : NULL;
  switch (collective) {
  case BROADCAST: return gpulane_broadcast(team, root_in, out, PART, GPULANE_INT32, ROOT, stream, request);
  case REDUCE: return gpulane_reduce(team, in, root_out, PART, GPULANE_INT32, GPULANE_SUM, ROOT, stream, request);
  case ALL_REDUCE: return gpulane_all_reduce(team, in, out, PART, GPULANE_INT32, GPULANE_SUM, stream, request);
  case REDUCE_SCATTER: return gpulane_reduce_scatter(team, in, out, PART, GPULANE_INT32, GPULANE_SUM, stream, request);
  case ALL_GATHER: return gpulane_all_gather(team, in, out, PART, GPULANE_INT32, stream, request);
  case GATHER: return gpulane_gather(team, in, root_out, PART, GPULANE_INT32, ROOT, stream, request);
  case SCATTER: return gpulane_scatter(team, root_in, out, PART, GPULANE_INT32, ROOT, stream, request);
  default: return gpulane_all_to_all(team, in, out, PART, GPULANE_INT32, stream, request);
  }
}

static void check_collectives(job_t job) {
  int on_host[2 * ALL], values[2 * ALL], *on_gpu = gpu_memory(sizeof values);
  gpulane_stream_t streams[] = {NONE, NULL, new_stream()};
  for (int way = 0; way < 2 * 3 * 2 * 2; way++)
    for (int collective = 0; collective < COLLECTIVES; collective++) {
      int *in = way % 2 ? on_gpu : on_host, *out = in + ALL, has_request = way / 6 % 2, is_in_place = way / 12;
      int is_gather = collective == ALL_GATHER || collective == GATHER, own = job.rank * PART;
      gpulane_stream_t stream = streams[way / 2 % 3];
      for (int at = 0; at < ALL; at++) values[at] = input_of(job.rank, at), values[ALL + at] = UNTOUCHED;
      copy(in, values, sizeof values);
      if (is_in_place && is_gather) in = out + own, copy(in, values, PART * sizeof *in);
      if (is_in_place && !is_gather) out = in + (collective == REDUCE_SCATTER || collective == SCATTER ? own : 0);
      gpulane_request_t *request = NULL;
      OK(start(&job, collective, in, out, stream, has_request ? &request : NULL));
      OK(gpulane_wait(&request, PATIENCE, NULL));
      if (stream != NONE) CU(cuStreamSynchronize, stream);
      int count = is_in_place && !is_gather && collective != ALL_TO_ALL ? PART : ALL;
      copy(values, out, count * sizeof *out);
      for (int at = 0; at < count; at++) {
        int wanted = expected(collective, job.rank, at);
        ASSERT(values[at] == wanted || (is_in_place && wanted == UNTOUCHED));
      }
    }
  for (int nth = 0; nth < 3; nth++) OK(gpulane_barrier(job.team, streams[nth], NULL));
  CU(cuStreamSynchronize, streams[2]);
  OK(gpulane_team_status(job.team));
  end_job(&job);
}

TEST(every_collective_works_in_every_way) { check_collectives(start_job(RANKS, 0)); }

TEST(every_collective_works_as_one_kernel) {
  if (!is_simulated()) skip("needs three GPUs; under MPS, the test before does the same");
  setenv("CUDA_VISIBLE_DEVICES", (char *[]){"0,1,2", "1,2,0", "2,0,1"}[fork_ranks(RANKS)], 1);
  check_collectives(start_job(RANKS, 0));
}

TEST(every_type_and_reduction_is_the_one_that_it_is_named) {
  job_t job = start_job(2, GPULANE_NO_GPU);
#define REDUCES(type, name, op, first, second, result)                                         \
  {                                                                                            \
    type values[2] = {job.rank ? second : first, job.rank};                                    \
    OK(gpulane_all_reduce(job.team, values, values, 1, GPULANE_##name, GPULANE_##op, NULL, NULL)); \
    ASSERT(values[0] == (type)result && values[1] == (type)job.rank);                          \
  }
  REDUCES(int8_t, INT8, MAX, -1, 1, 1) REDUCES(uint8_t, UINT8, MAX, -1, 1, -1)
  REDUCES(int16_t, INT16, MIN, -1, 1, -1) REDUCES(uint16_t, UINT16, MIN, -1, 1, 1)
  REDUCES(int32_t, INT32, MAX, -1, 1, 1) REDUCES(uint32_t, UINT32, MAX, -1, 1, -1)
  REDUCES(int64_t, INT64, MAX, -1, 1, 1) REDUCES(uint64_t, UINT64, MAX, -1, 1, -1)
  REDUCES(float, FLOAT32, AVERAGE, 1, 2, 1.5) REDUCES(double, FLOAT64, PRODUCT, 3, 5, 15)
  // 1 + 2 = 3.
  REDUCES(uint16_t, FLOAT16, SUM, 0x3c00, 0x4000, 0x4200) REDUCES(uint16_t, BFLOAT16, SUM, 0x3f80, 0x4000, 0x4040)
  end_job(&job);
}

TEST(a_rank_with_nothing_to_move_still_takes_part) {
  job_t job = start_job(RANKS, 0);
  char on_host[8], found[9] = "", *on_gpu = gpu_memory(8);
  const size_t sent[RANKS][RANKS] = {{1, 3}, {2}}, received[RANKS][RANKS] = {{1, 2}, {3}};
  for (int way = 0; way < 6; way++) {
    int is_on_gpu = way % 2, has_stream = way < 4 ? way / 2 : is_on_gpu;
    char *memory = is_on_gpu ? on_gpu : on_host, *given = way >= 4 && job.rank == 2 ? NULL : memory;
    copy(memory, job.rank ? "AB......" : "abcd....", 8);
    OK(gpulane_all_to_all_v(job.team, given, sent[job.rank], given ? given + 4 : NULL, received[job.rank], GPULANE_UINT8,
                            has_stream ? NULL : NONE, NULL));
    CU(cuStreamSynchronize, NULL);
    copy(found, memory, 8);
    ASSERT(!strcmp(found + 4, (char *[]){"aAB.", "bcd.", "...."}[job.rank]));
  }
  end_job(&job);
}

TEST(pool_memory_may_be_freed_on_the_stream_right_after_its_collective) {
  job_t job = start_job(2, 0);
  enum { SIZE = 1 << 20 };
  char *output = gpu_memory(2 * SIZE);
  gpulane_stream_t stream = new_stream();
  load_kernels();
  for (unsigned round = 0; round < 3; round++) {
    void *input;
    CU(cuMemAllocAsync, &input, (size_t)SIZE, stream);
    fill_later(stream, input, SIZE, 2 * round + job.rank);
    OK(gpulane_all_gather(job.team, input, output, SIZE, GPULANE_UINT8, stream, NULL));
    CU(cuMemFreeAsync, input, stream);
    CU(cuStreamSynchronize, stream);
    OK(gpulane_team_status(job.team));
    ASSERT(holds(output, SIZE, 2 * round) && holds(output + SIZE, SIZE, 2 * round + 1));
  }
  end_job(&job);
}

TEST(ranks_that_disagree_are_told) {
  if (fork_ranks(2) == 1) setenv("GPULANE_LOG_LEVEL", "no level, which does not keep it out of the team", 1);
  job_t job = start_job(2, GPULANE_NO_GPU);
  int values[2] = {0};
  FAILS(gpulane_all_reduce(job.team, values, values, 1 + job.rank, GPULANE_INT32, GPULANE_SUM, NONE, NULL),
        ERROR_MISMATCH, "disagree");
  FAILS(gpulane_team_status(job.team), ERROR_MISMATCH, "disagree");
  end_job(&job);
}

TEST(a_team_splits_and_shrinks_after_kills) {
  job_t job = start_job(RANKS, GPULANE_NO_GPU);
  gpulane_team_t *part, *survivors;
  gpulane_team_info_t info = SIZED(team_info);
  OK(gpulane_team_split(job.team, -(job.rank % 2), -job.rank, &part));
  ASSERT(!part == (job.rank == 1));
  if (part) {
    OK(gpulane_team_query(part, &info));
    ASSERT(info.cuda_ordinal == GPULANE_NO_GPU && info.size == 2 && info.job_ranks[info.rank] == job.rank);
    ASSERT(info.rank == (job.rank == 0));
  }
  OK(gpulane_team_destroy(part));
  barrier(&job);
  while (job.rank == 1) pause();
  if (job.rank == 0) kill_rank(1);
  ASSERT(gpulane_barrier(job.team, NONE, NULL) > GPULANE_NOT_READY);
  OK(gpulane_team_shrink(job.team, &survivors) | gpulane_team_query(survivors, &info));
  ASSERT(info.size == 2 && info.job_ranks[0] == 0 && info.job_ranks[1] == 2);
  OK(gpulane_barrier(survivors, NONE, NULL) | gpulane_team_destroy(survivors));
  end_job(&job);
}

static int fail_to_gather(const void *part, void *all, size_t size, void *code) {
  (void)part;
  memset(all, 0xff, size);
  return *(int *)code;
}

TEST(a_team_that_cannot_form_says_why) {
  gpulane_context_t *context;
  gpulane_team_t *team;
  OK(gpulane_context_create(GPULANE_NO_GPU, &SIZED(config, .team_timeout = 0.2), &context));
  FAILS(gpulane_team_from_all_gather(context, 0, 1, fail_to_gather, &(int){42}, 0, &team), ERROR_UNREACHABLE, "42");
  FAILS(gpulane_team_from_all_gather(context, 0, 1, fail_to_gather, &(int){0}, 0, &team), ERROR_UNREACHABLE, "changed");
  FAILS(gpulane_team_from_all_gather(context, 0, 0, fail_to_gather, NULL, 0, &team), ERROR_INVALID_ARGUMENT, "MPI_COMM_NULL");
  FAILS(gpulane_team_from_all_gather(context, 0, 1 << 30, fail_to_gather, NULL, 0, &team), ERROR_LIMIT, "1024");
  ASSERT(gpulane_team_meet_at(context, "127.0.0.1:0", 0, 2, &team) > GPULANE_NOT_READY);
  OK(gpulane_team_from_env(context, &team) | gpulane_barrier(team, NULL, NULL));
  OK(gpulane_team_destroy(team) | gpulane_context_destroy(context));
}
