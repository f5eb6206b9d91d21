// Tagged and active messages, and their requests.

#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include "harness.h"

enum { LARGE = 1 << 20, KINDS = 7 };

static void *memory_of_kind(const job_t *job, int kind) {
  static char pageable[LARGE];
  void *memory = pageable;
  if (kind <= GPULANE_MEMORY_HOST_SHARED) OK(gpulane_alloc(job->context, kind, LARGE, &memory));
  if (kind == 3) memory = gpu_memory(LARGE);
  if (kind == 4) CU(cuMemAllocAsync, &memory, (size_t)LARGE, NULL);
  if (kind == 5) CU(cuMemHostAlloc, &memory, (size_t)LARGE, 0);
  return memory;
}

TEST(every_kind_of_memory_goes_to_every_other) {
  job_t job = start_job(2, 0);
  void *memory[KINDS];
  for (int kind = 0; kind < KINDS; kind++) memory[kind] = memory_of_kind(&job, kind);
  for (int pair = 0; pair < 2 * KINDS * KINDS; pair++) {
    size_t size = pair % 2 ? LARGE : 8;
    void *ours = memory[job.rank ? pair / 2 % KINDS : pair / 2 / KINDS];
    fill(ours, size, job.rank ? 0 : pair + 1);
    OK(job.rank ? gpulane_recv(job.worker, job.peer, pair, ours, LARGE, NULL, NULL, NULL)
                : gpulane_send(job.peer, pair, ours, size, NULL, NULL, NULL));
    ASSERT(holds(ours, size, pair + 1));
  }
  for (int kind = 0; kind <= GPULANE_MEMORY_HOST_SHARED; kind++) OK(gpulane_free(memory[kind]));
  FAILS(gpulane_free(memory[0]), ERROR_INVALID_ARGUMENT, "has been freed");
  OK(gpulane_unmap(job.worker, memory[3], LARGE, NULL));
  CU(cuMemFree_v2, memory[3]);
  end_job(&job);
}

TEST(managed_memory_is_sent_and_received) {
  job_t job = start_job(2, 0);
  void *memory;
  CU(cuMemAllocManaged, &memory, (size_t)LARGE, 1);
  fill(memory, LARGE, job.rank);
  OK(job.rank ? gpulane_recv(job.worker, NULL, 1, memory, LARGE, NULL, NULL, NULL)
              : gpulane_send(job.peer, 1, memory, LARGE, NULL, NULL, NULL));
  ASSERT(holds(memory, LARGE, 0));
  end_job(&job);
}

TEST(allocated_memory_is_zero_on_return_even_if_it_was_used_before) {
  job_t job = start_job(1, 0);
  static char found[LARGE], zeros[LARGE];
  gpulane_stream_t stream = new_stream();
  load_kernels();
  for (int round = 0; round < 3; round++) {
    void *memory;
    OK(gpulane_alloc(job.context, GPULANE_MEMORY_CUDA, LARGE, &memory));
    CU(cuMemcpyAsync, found, memory, (size_t)LARGE, stream);
    CU(cuStreamSynchronize, stream);
    ASSERT(!memcmp(found, zeros, LARGE));
    fill_later(NULL, memory, LARGE, 1);
    OK(gpulane_free(memory));
  }
  // A client of MPS that exits during a kernel faults the server.
  CU(cuCtxSynchronize);
  end_job(&job);
}

TEST(a_send_follows_its_stream) {
  job_t job = start_job(2, 0);
  load_kernels();
  gpulane_stream_t streams[] = {new_stream(), NULL, (gpulane_stream_t)1, (gpulane_stream_t)2};
  void *memory[] = {gpu_memory(LARGE), memory_of_kind(&job, GPULANE_MEMORY_HOST_PINNED)};
  for (unsigned nth = 0; nth < 8; nth++) {
    if (job.rank == 0) {
      fill_later(streams[nth / 2], memory[nth % 2], LARGE, nth);
      OK(gpulane_send(job.peer, 1, memory[nth % 2], LARGE, streams[nth / 2], NULL, NULL));
    } else {
      OK(gpulane_recv(job.worker, NULL, 1, memory[0], LARGE, NONE, NULL, NULL));
      ASSERT(holds(memory[0], LARGE, nth));
    }
  }
  OK(gpulane_free(memory[1]));
  end_job(&job);
}

static void write_late(void *text) { usleep(100000), strcpy(text, "fresh"); }

TEST(pageable_memory_follows_a_default_stream_too) {
  job_t job = start_job(1, 0);
  char text[] = "stale", found[6];
  CU(cuLaunchHostFunc, NULL, write_late, text);
  gpulane_request_t *request;
  OK(gpulane_send(job.peer, 1, text, 6, NULL, &SIZED(options, GPULANE_OPTION_HOST_MEMORY), &request));
  OK(gpulane_recv(job.worker, NULL, 1, found, 6, NONE, NULL, NULL) | gpulane_wait(&request, PATIENCE, NULL));
  ASSERT(!strcmp(found, "fresh"));
  end_job(&job);
}

TEST(with_no_gpu_only_a_default_stream_is_taken) {
  setenv("CUDA_VISIBLE_DEVICES", "", 1);
  job_t job = start_job(1, GPULANE_NO_GPU);
  OK(gpulane_send(job.peer, 1, "x", 1, NULL, NULL, NULL));
  FAILS(gpulane_send(job.peer, 1, "x", 1, (gpulane_stream_t)&job, NULL, NULL), ERROR_NO_GPU, "no GPU");
  end_job(&job);
}

TEST(a_stream_of_another_gpu_is_followed_and_the_current_context_stays) {
  if (!is_simulated()) skip("needs two GPUs");
  job_t job = start_job(1, 0);
  void *ours = gpu_memory(64), *other, *current;
  char found[64];
  CU(cuDevicePrimaryCtxRetain, &other, 1);
  CU(cuCtxSetCurrent, other);
  load_kernels();
  void *theirs = gpu_memory(64);
  gpulane_stream_t stream = new_stream();
  fill_later(stream, theirs, 64, 3);
  CU(cuMemcpyAsync, ours, theirs, (size_t)64, stream);
  gpulane_request_t *request;
  OK(gpulane_send(job.peer, 1, ours, 64, stream, NULL, &request));
  OK(gpulane_recv(job.worker, NULL, 1, found, 64, NULL, NULL, NULL));
  OK(gpulane_wait(&request, PATIENCE, NULL));
  CU(cuCtxGetCurrent, &current);
  ASSERT(holds(found, 64, 3) && current == other);
  end_job(&job);
}

TEST(a_created_context_s_memory_moves_but_its_streams_are_refused) {
  job_t job = start_job(1, 0);
  void *created;
  char found[64];
  CU(cuCtxCreate_v2, &created, 0, 0);
  void *memory = gpu_memory(64);
  fill(memory, 64, 4);
  gpulane_request_t *request;
  FAILS(gpulane_send(job.peer, 1, memory, 64, new_stream(), NULL, &request), ERROR_INVALID_ARGUMENT, "primary");
  FAILS(gpulane_send(job.peer, 1, memory, 64, NULL, NULL, &request), ERROR_INVALID_ARGUMENT, "primary");
  OK(gpulane_send(job.peer, 1, memory, 64, NONE, NULL, &request));
  OK(gpulane_recv(job.worker, NULL, 1, found, 64, NONE, NULL, NULL));
  OK(gpulane_wait(&request, PATIENCE, NULL));
  ASSERT(holds(found, 64, 4));
  end_job(&job);
}

TEST(a_short_buffer_leaves_the_message_and_a_claim_tells_its_size) {
  job_t job = start_job(1, GPULANE_NO_GPU);
  char text[12] = "";
  gpulane_result_t result = SIZED(result);
  gpulane_path_t path = SIZED(path);
  gpulane_message_t *message;
  FAILS(gpulane_claim(job.worker, NULL, 0x17, NULL, 0, &result, &message), NOT_READY, "timeout");
  OK(gpulane_send(job.peer, 0x17, "hello world", 11, NULL, NULL, NULL));
  FAILS(gpulane_recv(job.worker, NULL, 0x17, text, 4, NULL, NULL, NULL), ERROR_TOO_SHORT, "11 bytes");
  OK(gpulane_claim(job.worker, NULL, 0x17, NULL, PATIENCE, NULL, &message));
  OK(gpulane_message_destroy(message));
  OK(gpulane_claim(job.worker, NULL, 0x10, &SIZED(options, .ignored_tag_bits = 0xf), PATIENCE, &result, &message));
  OK(gpulane_endpoint_query(job.peer, &path));
  ASSERT(result.size == 11 && result.tag == 0x17 && result.sender == path.peer);
  FAILS(gpulane_message_recv(&message, NULL, 11, NULL, NULL, NULL), ERROR_INVALID_ARGUMENT, "NULL");
  OK(gpulane_message_recv(&message, text, result.size, NULL, NULL, NULL));
  ASSERT(message == NULL && !strcmp(text, "hello world"));
  end_job(&job);
}

TEST(an_active_message_is_received_answered_or_declined) {
  job_t job = start_job(2, 0);
  void *payload = gpu_memory(LARGE);
  char answer[3] = "", long_header[4096] = "long";
  if (job.rank == 0) {
    fill(payload, LARGE, 9);
    OK(gpulane_send_am(job.peer, 3, "layer 12", 8, payload, LARGE, NULL, NULL, NULL));
    OK(gpulane_recv(job.worker, NULL, 4, answer, 2, NONE, NULL, NULL));
    ASSERT(!strcmp(answer, "ok"));
    FAILS(gpulane_send_am(job.peer, 3, long_header, 4096, payload, LARGE, NULL, NULL, NULL), ERROR_ABORTED, "declined");
    OK(gpulane_send_am(job.peer, 3, "hi", 2, "ab", 2, NONE, NULL, NULL));
  } else {
    gpulane_result_t found = SIZED(result);
    gpulane_message_t *message;
    gpulane_endpoint_t *sender;
    OK(gpulane_claim_am(job.worker, NULL, 3, NULL, PATIENCE, &found, &message));
    ASSERT(found.size == LARGE && found.header_size == 8 && !memcmp(found.header, "layer 12", 8));
    OK(gpulane_message_reply_endpoint(message, &sender));
    OK(gpulane_message_recv(&message, payload, found.size, NULL, NULL, NULL));
    ASSERT(holds(payload, LARGE, 9));
    OK(gpulane_send(sender, 4, "ok", 2, NONE, NULL, NULL) | gpulane_endpoint_destroy(sender));
    OK(gpulane_claim_am(job.worker, job.peer, 3, NULL, PATIENCE, &found, &message));
    ASSERT(found.header_size == 4096 && !memcmp(found.header, long_header, 4096));
    OK(gpulane_message_destroy(message));
    gpulane_request_t *request;
    OK(gpulane_claim_am(job.worker, job.peer, 3, NULL, PATIENCE, &found, &message));
    ASSERT(found.header_size == 2 && !memcmp(found.header, "hi", 2));
    OK(gpulane_message_recv(&message, answer, 3, NONE, &SIZED(options, GPULANE_OPTION_HOST_MEMORY), &request));
    OK(gpulane_wait(&request, 0, &found));
    ASSERT(found.size == 2 && !strcmp(answer, "ab"));
  }
  end_job(&job);
}

TEST(the_two_ends_cut_the_bytes_differently) {
  job_t job = start_job(1, GPULANE_NO_GPU);
  char text[] = "..........";
  gpulane_layout_t *cube, *pieces;
  OK(gpulane_layout_strided(1, 1, 2, 2, 2, 5, &cube));
  OK(gpulane_layout_pieces((size_t[]){7, 0}, (size_t[]){3, 1}, 2, &pieces));
  gpulane_request_t *request;
  FAILS(gpulane_recv(job.worker, NULL, 1, text, 9, NONE, &SIZED(options, .layout = pieces), &request),
        ERROR_INVALID_ARGUMENT, "reaches byte 10");
  OK(gpulane_recv(job.worker, NULL, 1, text, 10, NONE, &SIZED(options, .layout = pieces), &request));
  OK(gpulane_layout_destroy(pieces));
  OK(gpulane_send(job.peer, 1, "0123456789", 10, NONE, &SIZED(options, .layout = cube), NULL));
  OK(gpulane_wait(&request, PATIENCE, NULL) | gpulane_layout_destroy(cube));
  ASSERT(!strcmp(text, "8......136"));
  end_job(&job);
}

TEST(a_wait_that_times_out_leaves_the_request_going) {
  job_t job = start_job(1, GPULANE_NO_GPU);
  char bytes[2];
  gpulane_request_t *requests[3] = {NULL};
  OK(gpulane_recv(job.worker, NULL, 1, bytes, 1, NONE, NULL, &requests[0]));
  OK(gpulane_recv(job.worker, NULL, 2, bytes + 1, 1, NONE, NULL, &requests[2]));
  FAILS(gpulane_wait(&requests[0], 0.01, NULL), NOT_READY, "timeout");
  OK(gpulane_send(job.peer, 2, "b", 1, NONE, NULL, NULL));
  FAILS(gpulane_wait_all(requests, 3, 0.1), NOT_READY, "timeout");
  FAILS(gpulane_wait_all((gpulane_request_t *[]){requests[0], requests[0]}, 2, 0), ERROR_INVALID_ARGUMENT, "twice");
  OK(gpulane_send(job.peer, 1, "a", 1, NONE, NULL, NULL));
  OK(gpulane_wait_all(requests, 3, GPULANE_FOREVER));
  ASSERT(!requests[0] && !requests[2] && !memcmp(bytes, "ab", 2));
  OK(gpulane_wait(&requests[0], 0, NULL));
  end_job(&job);
}

TEST(a_failure_among_many_ends_the_others_and_is_named) {
  job_t job = start_job(1, GPULANE_NO_GPU);
  char bytes[2];
  gpulane_request_t *requests[2];
  OK(gpulane_recv(job.worker, NULL, 1, bytes, 1, NONE, NULL, &requests[0]));
  OK(gpulane_recv(job.worker, NULL, 2, bytes + 1, 1, NONE, NULL, &requests[1]));
  OK(gpulane_send(job.peer, 2, "long", 4, NONE, NULL, NULL));
  FAILS(gpulane_wait_all(requests, 2, GPULANE_FOREVER), ERROR_TOO_SHORT, "request 1: ");
  ASSERT(!requests[0] && !requests[1]);
  // A spare receive that the program cancels is no such failure.
  OK(gpulane_recv(job.worker, NULL, 3, bytes, 1, NONE, NULL, &requests[0]));
  OK(gpulane_recv(job.worker, NULL, 4, bytes + 1, 1, NONE, NULL, &requests[1]) | gpulane_cancel(requests[1]));
  FAILS(gpulane_wait_all(requests, 2, 0.1), NOT_READY, "");
  OK(gpulane_send(job.peer, 3, "x", 1, NONE, NULL, NULL));
  FAILS(gpulane_wait_all(requests, 2, GPULANE_FOREVER), ERROR_CANCELLED, "request 1: ");
  ASSERT(bytes[0] == 'x');
  end_job(&job);
}

TEST(a_cancelled_receive_s_buffer_can_be_freed_and_no_message_is_lost) {
  job_t job = start_job(2, GPULANE_NO_GPU);
  for (int nth = 0; nth < 100; nth++) {
    size_t size = nth % 2 ? LARGE : 8;
    for (gpulane_status_t status = GPULANE_ERROR_CANCELLED; status != GPULANE_OK;) {
      ASSERT(status == GPULANE_ERROR_CANCELLED);
      char *buffer = memset(malloc(size), job.rank ? 0xff : nth, size);
      gpulane_request_t *request;
      OK(job.rank ? gpulane_recv(job.worker, NULL, 1, buffer, size, NONE, NULL, &request)
                  : gpulane_send(job.peer, 1, buffer, size, NONE, NULL, &request));
      if (job.rank) usleep(nth), OK(gpulane_cancel(request));
      status = gpulane_wait(&request, PATIENCE, NULL);
      ASSERT(status != GPULANE_OK || (buffer[0] == nth && !memcmp(buffer, buffer + 1, size - 1)));
      free(buffer);
    }
  }
  end_job(&job);
}

// Rank 1 is stopped with a put in flight, which nothing can take back from it.
TEST(a_request_goes_on_while_a_stopped_peer_could_touch_its_buffer) {
  if (fork_ranks(2) == 1) setenv("GPULANE_PROGRESS_THREAD", "0", 1);
  job_t job = start_job(2, 0);
  void *memory = gpu_memory(LARGE);
  gpulane_rkey_t key;
  gpulane_region_t *region;
  gpulane_request_t *request;
  OK(gpulane_register(job.worker, memory, LARGE, GPULANE_RIGHTS_WRITE, &key, &region));
  swap(&job, &key, sizeof key);
  if (job.rank == 1) {
    OK(gpulane_put(job.peer, memory, LARGE, &key, 0, NONE, NULL, NULL));
    OK(gpulane_put(job.peer, memory, LARGE, &key, 0, NONE, NULL, &request));
    raise(SIGSTOP);
    gpulane_wait(&request, PATIENCE, NULL);
    OK(gpulane_deregister(region, NULL));
  } else {
    ASSERT(waitpid(process_of(1), NULL, WUNTRACED) > 0);
    OK(gpulane_deregister(region, &request));
    OK(gpulane_cancel(request));
    FAILS(gpulane_wait(&request, 0.3, NULL), NOT_READY, "");
    OK(gpulane_cancel(request));
    FAILS(gpulane_wait(&request, 0, NULL), NOT_READY, "");
    kill(process_of(1), SIGCONT);
    ASSERT(gpulane_wait(&request, PATIENCE, NULL) != GPULANE_NOT_READY && request == NULL);
  }
  end_job(&job);
}
