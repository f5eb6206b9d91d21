// Mistakes in a call give a status that names them, and change nothing.

#include <math.h>
#include <pthread.h>

#include "harness.h"

#define NULL_IS_NAMED(call, name) FAILS(call, ERROR_INVALID_ARGUMENT, "`" name "` is NULL")

TEST(a_null_handle_is_named) {
  char bytes[24];
  uint32_t block = 0;
  size_t one = 1;
  int number;
  void *out;
  gpulane_rkey_t key = {0};
  NULL_IS_NAMED(gpulane_gpu_count(NULL, &number), "context");
  NULL_IS_NAMED(gpulane_gpu_query(NULL, 0, &SIZED(gpu)), "context");
  NULL_IS_NAMED(gpulane_pair_query(NULL, 0, 0, &SIZED(path)), "context");
  NULL_IS_NAMED(gpulane_alloc(NULL, GPULANE_MEMORY_CUDA, 1, &out), "context");
  NULL_IS_NAMED(gpulane_worker_create(NULL, (void *)&out), "context");
  NULL_IS_NAMED(gpulane_unmap(NULL, bytes, 1, NULL), "worker");
  NULL_IS_NAMED(gpulane_worker_address(NULL, (void *)&out, &one), "worker");
  NULL_IS_NAMED(gpulane_worker_progress(NULL), "worker");
  NULL_IS_NAMED(gpulane_listen(NULL, "127.0.0.1:0", NULL, (void *)&out), "worker");
  NULL_IS_NAMED(gpulane_connect(NULL, bytes, 0, (void *)&out), "worker");
  NULL_IS_NAMED(gpulane_connect_to(NULL, "127.0.0.1:0", (void *)&out), "worker");
  NULL_IS_NAMED(gpulane_recv(NULL, NULL, 0, bytes, 1, NONE, NULL, NULL), "worker");
  NULL_IS_NAMED(gpulane_claim(NULL, NULL, 0, NULL, 0, NULL, (void *)&out), "worker");
  NULL_IS_NAMED(gpulane_claim_am(NULL, NULL, 0, NULL, 0, NULL, (void *)&out), "worker");
  NULL_IS_NAMED(gpulane_register(NULL, bytes, 1, GPULANE_RIGHTS_READ, NULL, (void *)&out), "worker");
  NULL_IS_NAMED(gpulane_plan_create(NULL, NULL, 0, 0, (void *)&out), "worker");
  NULL_IS_NAMED(gpulane_accept(NULL, 0, (void *)&out), "listener");
  NULL_IS_NAMED(gpulane_endpoint_query(NULL, &SIZED(path)), "endpoint");
  NULL_IS_NAMED(gpulane_translate(NULL, 0, &SIZED(gpu)), "endpoint");
  NULL_IS_NAMED(gpulane_endpoint_status(NULL), "endpoint");
  NULL_IS_NAMED(gpulane_fence(NULL), "endpoint");
  NULL_IS_NAMED(gpulane_flush(NULL, NULL), "endpoint");
  NULL_IS_NAMED(gpulane_close(NULL, NULL), "endpoint");
  NULL_IS_NAMED(gpulane_send(NULL, 0, bytes, 1, NONE, NULL, NULL), "endpoint");
  NULL_IS_NAMED(gpulane_send_am(NULL, 0, NULL, 0, bytes, 1, NONE, NULL, NULL), "endpoint");
  NULL_IS_NAMED(gpulane_put(NULL, bytes, 1, &key, 0, NONE, NULL, NULL), "endpoint");
  NULL_IS_NAMED(gpulane_get(NULL, bytes, 1, &key, 0, NONE, NULL, NULL), "endpoint");
  NULL_IS_NAMED(gpulane_atomic(NULL, GPULANE_ATOMIC_ADD, 1, 0, 8, &key, 0, NULL), "endpoint");
  NULL_IS_NAMED(gpulane_put_batch(NULL, NULL, &block, NULL, &block, 1, NONE, NULL, NULL), "endpoint");
  NULL_IS_NAMED(gpulane_get_batch(NULL, NULL, &block, NULL, &block, 1, NONE, NULL, NULL), "endpoint");
  NULL_IS_NAMED(gpulane_wait(NULL, 0, NULL), "request");
  NULL_IS_NAMED(gpulane_wait_all(NULL, 1, 0), "requests");
  NULL_IS_NAMED(gpulane_message_reply_endpoint(NULL, (void *)&out), "message");
  NULL_IS_NAMED(gpulane_message_recv(NULL, bytes, 1, NONE, NULL, NULL), "message");
  NULL_IS_NAMED(gpulane_message_recv(&(gpulane_message_t *){NULL}, bytes, 1, NONE, NULL, NULL), "*message");
  NULL_IS_NAMED(gpulane_block_table_local(NULL, 1, &SIZED(blocks), (void *)&out), "regions");
  NULL_IS_NAMED(gpulane_block_table_local(&(gpulane_region_t *){NULL}, 1, &SIZED(blocks), (void *)&out), "regions[0]");
  NULL_IS_NAMED(gpulane_block_table_remote(NULL, 1, &SIZED(blocks), (void *)&out), "rkeys");
  NULL_IS_NAMED(gpulane_plan_start(NULL, NONE), "plan");
  NULL_IS_NAMED(gpulane_plan_wait(NULL, 0), "plan");
  NULL_IS_NAMED(gpulane_plan_status(NULL), "plan");
  NULL_IS_NAMED(gpulane_device_handle_create(NULL, NULL, bytes, 24, (void *)&out), "plan");
  NULL_IS_NAMED(gpulane_team_query(NULL, &SIZED(team_info)), "team");
  NULL_IS_NAMED(gpulane_team_context(NULL, (void *)&out), "team");
  NULL_IS_NAMED(gpulane_team_worker(NULL, (void *)&out), "team");
  NULL_IS_NAMED(gpulane_team_peer(NULL, 0, (void *)&out), "team");
  NULL_IS_NAMED(gpulane_team_status(NULL), "team");
  NULL_IS_NAMED(gpulane_team_split(NULL, 0, 0, (void *)&out), "team");
  NULL_IS_NAMED(gpulane_team_shrink(NULL, (void *)&out), "team");
  NULL_IS_NAMED(gpulane_barrier(NULL, NONE, NULL), "team");
  NULL_IS_NAMED(gpulane_all_reduce(NULL, bytes, bytes, 1, GPULANE_INT8, GPULANE_SUM, NONE, NULL), "team");

  OK(gpulane_context_destroy(NULL) | gpulane_worker_destroy(NULL) | gpulane_listener_destroy(NULL) |
     gpulane_endpoint_destroy(NULL) | gpulane_layout_destroy(NULL) | gpulane_message_destroy(NULL) |
     gpulane_block_table_destroy(NULL) | gpulane_plan_destroy(NULL) | gpulane_device_handle_destroy(NULL) |
     gpulane_team_destroy(NULL) | gpulane_deregister(NULL, NULL) | gpulane_free(NULL) | gpulane_cancel(NULL));
}

TEST(any_other_null_pointer_is_named) {
  job_t job = start_job(1, GPULANE_NO_GPU);
  char byte;
  size_t one = 1;
  void *out = &out;
  NULL_IS_NAMED(gpulane_connect_to(job.worker, NULL, (void *)&out), "at");
  ASSERT(out == NULL);
  NULL_IS_NAMED(gpulane_context_create(0, NULL, NULL), "context");
  NULL_IS_NAMED(gpulane_context_create(0, &SIZED(config, .key_size = 16), (void *)&out), "key");
  NULL_IS_NAMED(gpulane_worker_create(job.context, NULL), "worker");
  NULL_IS_NAMED(gpulane_gpu_count(job.context, NULL), "count");
  NULL_IS_NAMED(gpulane_endpoint_query(job.peer, NULL), "path");
  NULL_IS_NAMED(gpulane_alloc(job.context, GPULANE_MEMORY_HOST_SHARED, 1, NULL), "buffer");
  NULL_IS_NAMED(gpulane_connect(job.worker, NULL, 9, (void *)&out), "address");
  NULL_IS_NAMED(gpulane_send(job.peer, 0, NULL, 1, NONE, NULL, NULL), "buffer");
  NULL_IS_NAMED(gpulane_send(job.peer, 0, NULL, 1, NONE, &SIZED(options, GPULANE_OPTION_HOST_MEMORY), NULL), "buffer");
  NULL_IS_NAMED(gpulane_send_am(job.peer, 0, NULL, 1, NULL, 0, NONE, NULL, NULL), "header");
  NULL_IS_NAMED(gpulane_put(job.peer, &byte, 1, NULL, 0, NONE, NULL, NULL), "rkey");
  NULL_IS_NAMED(gpulane_layout_pieces(&one, NULL, 1, (void *)&out), "sizes");
  NULL_IS_NAMED(gpulane_plan_create(job.worker, NULL, 1, 0, (void *)&out), "items");
  NULL_IS_NAMED(gpulane_team_from_all_gather(NULL, 0, 1, NULL, NULL, 0, (void *)&out), "all_gather");
  NULL_IS_NAMED(gpulane_all_gather(job.team, &byte, NULL, 1, GPULANE_INT8, NONE, NULL), "output");
  NULL_IS_NAMED(gpulane_all_to_all_v(job.team, &byte, NULL, &byte, &one, GPULANE_INT8, NONE, NULL), "send_counts");
  end_job(&job);
}

#define INVALID(call, text) FAILS(call, ERROR_INVALID_ARGUMENT, text)

TEST(a_wrong_enum_or_flag_is_named) {
  job_t job = start_job(1, 0);
  uint64_t word = 0;
  void *out;
  gpulane_rkey_t key;
  gpulane_region_t *region;
  OK(gpulane_register(job.worker, &word, 8, GPULANE_RIGHTS_READ_WRITE, &key, &region));
  INVALID(gpulane_alloc(job.context, 3, 1, &out), "`kind` is 3, which is no gpulane_memory_t");
  INVALID(gpulane_register(job.worker, &word, 8, -1, NULL, (void *)&out), "`rights` is -1");
  INVALID(gpulane_atomic(job.peer, 6, 1, 0, 8, &key, 0, NULL), "`op` is 6");
  INVALID(gpulane_block_table_remote(&key, 1, &SIZED(blocks, .numbering = 9), (void *)&out), "`numbering` is 9");
  INVALID(gpulane_plan_create(job.worker, &SIZED(item), 1, 0, (void *)&out), "item 0: `kind` is 0");
  INVALID(gpulane_all_reduce(job.team, &word, &word, 1, 12, GPULANE_SUM, NONE, NULL), "`type` is 12");
  INVALID(gpulane_all_reduce(job.team, &word, &word, 1, GPULANE_INT8, 1 << 30, NONE, NULL), "gpulane_reduce_op_t");
  INVALID(gpulane_context_create(0, &SIZED(config, .flags = 5), (void *)&out), "0x4");
  INVALID(gpulane_send(job.peer, 0, &word, 8, NONE, &SIZED(options, .flags = GPULANE_OPTION_NOTIFY), NULL), "0x2");
  INVALID(gpulane_put(job.peer, &word, 8, &key, 0, NONE, &SIZED(options, .notification_size = 1), NULL), "flag");
  ASSERT(word == 0);
  OK(gpulane_deregister(region, NULL));
  end_job(&job);
}

TEST(a_wrong_number_is_refused_before_anything_is_read) {
  job_t job = start_job(1, 0);
  size_t huge = SIZE_MAX, one = 1;
  void *out, *gpu = gpu_memory(64);
  gpulane_request_t *none = NULL;
  FAILS(gpulane_context_create(999, NULL, (void *)&out), ERROR_NO_GPU, "999");
  INVALID(gpulane_context_create(-2, NULL, (void *)&out), "`cuda_ordinal` is -2");
  INVALID(gpulane_context_create(0, &SIZED(config, .key = "short", .key_size = 5), (void *)&out), "16 to 4096");
  FAILS(gpulane_gpu_query(job.context, -1, &SIZED(gpu)), ERROR_NO_GPU, "sys_device -1");
  FAILS(gpulane_alloc(job.context, GPULANE_MEMORY_CUDA, huge, &out), ERROR_LIMIT, "bytes");
  FAILS(gpulane_alloc(job.context, GPULANE_MEMORY_CUDA, (size_t)1 << 40, &out), ERROR_OUT_OF_MEMORY, "");
  INVALID(gpulane_free(gpu), "not from gpulane_alloc");
  INVALID(gpulane_wait(&none, NAN, NULL), "not a number");
  INVALID(gpulane_send(job.peer, 0, &one, huge, NONE, NULL, NULL), "cannot be memory");
  INVALID(gpulane_send(job.peer, 0, gpu, 1 << 30, NONE, NULL, NULL), "past the end");
  FAILS(gpulane_send_am(job.peer, 0, &one, 4097, NULL, 0, NONE, NULL, NULL), ERROR_LIMIT, "4096");
  FAILS(gpulane_connect(job.worker, &one, huge, (void *)&out), ERROR_LIMIT, "`address`");
  INVALID(gpulane_connect(job.worker, &one, sizeof one, (void *)&out), "not a gpulane address");
  INVALID(gpulane_put(job.peer, &one, 1, &(gpulane_rkey_t){.size = -1}, 0, NONE, NULL, NULL), "remote key");
  FAILS(gpulane_layout_pieces(&one, &one, huge, (void *)&out), ERROR_LIMIT, "`offsets`");
  INVALID(gpulane_layout_pieces(&huge, &one, 1, (void *)&out), "range 0");
  ASSERT(gpulane_layout_strided(huge, huge, huge, huge, huge, huge, (void *)&out) > GPULANE_NOT_READY);
  INVALID(gpulane_layout_strided(0, 4, 9, 1, 1, 0, (void *)&out), "overlap");
  INVALID(gpulane_layout_strided(0, 4, 9, 8, 2, 0, (void *)&out), "overlap");
  INVALID(gpulane_block_table_remote(NULL, 0, &SIZED(blocks, .count = 1, .size = 4, .repeats = 4), (void *)&out), "`pitch`");
  FAILS(gpulane_plan_create(job.worker, &SIZED(item), huge, 0, (void *)&out), ERROR_LIMIT, "1024");
  INVALID(gpulane_team_peer(job.team, -1, (void *)&out), "`rank` is -1");
  INVALID(gpulane_team_peer(job.team, 1, (void *)&out), "no rank 1");
  INVALID(gpulane_broadcast(job.team, &one, &one, 1, GPULANE_INT8, 1, NONE, NULL), "no rank 1");
  INVALID(gpulane_all_gather(job.team, &one, &one, huge, GPULANE_INT64, NONE, NULL), "elements");
  OK(gpulane_team_status(job.team));
  end_job(&job);
}

TEST(structs_of_later_releases_work_unless_they_ask_for_more) {
  job_t job = start_job(1, GPULANE_NO_GPU);
  struct {
    gpulane_options_t known;
    uint64_t later;
  } options = {{.struct_size = sizeof options}, 0};
  OK(gpulane_send(job.peer, 5, "abc", 3, NONE, &options.known, NULL));
  options.later = 1;
  INVALID(gpulane_send(job.peer, 6, "def", 3, NONE, &options.known, NULL), "later release");
  options.known.struct_size = 0;
  INVALID(gpulane_send(job.peer, 6, "def", 3, NONE, &options.known, NULL), "struct_size of `options` is 0");

  char text[3];
  gpulane_request_t *request;
  struct {
    gpulane_result_t known;
    uint64_t later;
  } result = {{0}, 7};
  OK(gpulane_recv(job.worker, NULL, 0, text, 3, NONE, &SIZED(options, .ignored_tag_bits = -1), &request));
  INVALID(gpulane_wait(&request, PATIENCE, &result.known), "struct_size of `result`");
  result.known.struct_size = sizeof result;
  OK(gpulane_wait(&request, PATIENCE, &result.known));
  ASSERT(result.known.tag == 5 && result.known.struct_size == sizeof result && result.later == 7);
  end_job(&job);
}

static void *fail_otherwise(void *unused) {
  ASSERT(*gpulane_last_error() == 0);
  NULL_IS_NAMED(gpulane_plan_status(NULL), "plan");
  return unused;
}

TEST(each_thread_has_its_own_message) {
  pthread_t thread;
  NULL_IS_NAMED(gpulane_team_status(NULL), "team");
  ASSERT(!pthread_create(&thread, NULL, fail_otherwise, NULL) && !pthread_join(thread, NULL));
  OK(gpulane_free(NULL));
  ASSERT(strstr(gpulane_last_error(), "`team`") && gpulane_get_version() == GPULANE_API_VERSION);
}

TEST(a_long_message_is_cut_between_characters) {
  char text[4001] = "";
  void *out;
  while (strlen(text) < 4000) strcat(text, "é");
  setenv("GPULANE_SPIN", text, 1);
  INVALID(gpulane_context_create(GPULANE_NO_GPU, NULL, (void *)&out), "GPULANE_SPIN is \"é");
  size_t size = strlen(gpulane_last_error());
  ASSERT(size < 1024 && !strcmp(gpulane_last_error() + size - 2, "é"));
}
