// Regions, puts, gets, atomics and batches.

#include "harness.h"

enum { SIZE = 1 << 16 };

static gpulane_region_t *share(const job_t *job, void *memory, size_t size, gpulane_rights_t rights, gpulane_rkey_t *theirs) {
  gpulane_region_t *region;
  OK(gpulane_register(job->worker, memory, size, rights, theirs, &region));
  swap(job, theirs, sizeof *theirs);
  return region;
}

TEST(a_put_notifies_and_a_get_reads_it_back) {
  job_t job = start_job(2, 0);
  char *ours = gpu_memory(2 * SIZE), *source = gpu_memory(SIZE), note[5] = "";
  gpulane_rkey_t key;
  gpulane_region_t *region = share(&job, ours, 2 * SIZE, GPULANE_RIGHTS_READ_WRITE, &key);
  gpulane_options_t notify =
      SIZED(options, GPULANE_OPTION_NOTIFY, .notification_tag = 8, .notification = "done", .notification_size = 4);
  gpulane_stream_t stream = new_stream();
  load_kernels();
  fill_later(stream, source, SIZE, job.rank);
  OK(gpulane_put(job.peer, source, SIZE, &key, SIZE, stream, &notify, NULL));
  OK(gpulane_recv(job.worker, NULL, 8, note, 4, NONE, NULL, NULL));
  ASSERT(!strcmp(note, "done") && holds(ours + SIZE, SIZE, 1 - job.rank));
  OK(gpulane_get(job.peer, ours, SIZE, &key, SIZE, NONE, &notify, NULL));
  OK(gpulane_recv(job.worker, NULL, 8, note, 4, NONE, NULL, NULL));
  ASSERT(holds(ours, SIZE, job.rank));
  FAILS(gpulane_put(job.peer, source, SIZE, &key, SIZE + 1, NONE, NULL, NULL), ERROR_REFUSED, "outside");
  OK(gpulane_deregister(region, NULL));
  barrier(&job);
  FAILS(gpulane_get(job.peer, source, 1, &key, 0, NONE, NULL, NULL), ERROR_REFUSED, "revoked");
  end_job(&job);
}

TEST(a_remote_layout_places_the_bytes_and_rights_are_kept) {
  job_t job = start_job(2, GPULANE_NO_GPU);
  char text[] = "......";
  gpulane_rkey_t key;
  gpulane_layout_t *every_other;
  gpulane_region_t *region = share(&job, text, 6, GPULANE_RIGHTS_WRITE, &key);
  OK(gpulane_layout_strided(1, 1, 3, 2, 1, 0, &every_other));
  gpulane_options_t options = SIZED(options, .remote_layout = every_other);
  FAILS(gpulane_put(job.peer, "abc", 3, &key, 1, NONE, &options, NULL), ERROR_INVALID_ARGUMENT, "`offset`");
  FAILS(gpulane_send(job.peer, 1, "abc", 3, NONE, &options, NULL), ERROR_INVALID_ARGUMENT, "`remote_layout`");
  OK(gpulane_put(job.peer, "abc", 3, &key, 0, NONE, &options, NULL) | gpulane_layout_destroy(every_other));
  FAILS(gpulane_get(job.peer, text, 1, &key, 0, NONE, NULL, NULL), ERROR_REFUSED, "right");
  barrier(&job);
  OK(gpulane_deregister(region, NULL));
  ASSERT(!strcmp(text, ".a.b.c"));
  end_job(&job);
}

TEST(each_atomic_gives_the_earlier_value) {
  job_t job = start_job(2, 0);
  const struct {
    gpulane_atomic_op_t op;
    uint64_t operand, expected, earlier;
  } steps[] = {{GPULANE_ATOMIC_ADD, 12, 0, 0},        {GPULANE_ATOMIC_AND, 6, 0, 12},
               {GPULANE_ATOMIC_OR, 5, 0, 4},          {GPULANE_ATOMIC_XOR, 3, 0, 5},
               {GPULANE_ATOMIC_SWAP, 9, 0, 6},        {GPULANE_ATOMIC_COMPARE_SWAP, 1, 8, 9},
               {GPULANE_ATOMIC_COMPARE_SWAP, 2, 9, 9}, {GPULANE_ATOMIC_ADD, 0, 0, 2}};
  void *words;
  gpulane_rkey_t key;
  OK(gpulane_alloc(job.context, job.rank ? GPULANE_MEMORY_CUDA : GPULANE_MEMORY_HOST_SHARED, 16, &words));
  gpulane_region_t *region = share(&job, words, 16, GPULANE_RIGHTS_READ_WRITE, &key);
  for (size_t size = 4; size <= 8; size += 4)
    for (int nth = 0; nth < 8; nth++) {
      gpulane_request_t *request;
      gpulane_result_t result = SIZED(result);
      OK(gpulane_atomic(job.peer, steps[nth].op, steps[nth].operand, steps[nth].expected, size, &key, size, &request));
      OK(gpulane_fence(job.peer) | gpulane_wait(&request, PATIENCE, &result));
      ASSERT(result.value == steps[nth].earlier);
    }
  FAILS(gpulane_atomic(job.peer, GPULANE_ATOMIC_ADD, 1ull << 32, 0, 4, &key, 0, NULL), ERROR_INVALID_ARGUMENT, "fit");
  FAILS(gpulane_atomic(job.peer, GPULANE_ATOMIC_ADD, 1, 0, 2, &key, 0, NULL), ERROR_INVALID_ARGUMENT, "4 or 8");
  FAILS(gpulane_atomic(job.peer, GPULANE_ATOMIC_ADD, 1, 0, 8, &key, 4, NULL), ERROR_REFUSED, "aligned");
  barrier(&job);
  OK(gpulane_deregister(region, NULL) | gpulane_free(words));
  end_job(&job);
}

TEST(a_batch_moves_the_blocks_of_each_kind_of_table) {
  job_t job = start_job(2, 0);
  const char *layers[] = {"aabbccdd", "AABBCCDD"};
  const struct {
    gpulane_blocks_t blocks;
    const char *expected;
  } cases[] = {
      {SIZED(blocks, GPULANE_BLOCKS_LAYERS, .count = 4, .size = 2), "bbaa....BBAA...."},
      {SIZED(blocks, GPULANE_BLOCKS_FLAT, .count = 1, .size = 2, .offset = 2), "..BB......bb...."},
      {SIZED(blocks, .count = 2, .size = 1, .stride = 2, .repeats = 2, .pitch = 4), "b.a.d.c.B.A.D.C."},
      {SIZED(blocks, GPULANE_BLOCKS_LIST, .offsets = (size_t[]){1, 5}, .sizes = (size_t[]){3, 3}), ".CDD.........abb"},
  };
  char *memory = gpu_memory(16), found[17] = "";
  gpulane_region_t *regions[2];
  gpulane_rkey_t keys[2];
  for (int nth = 0; nth < 2; nth++) regions[nth] = share(&job, memory + 8 * nth, 8, GPULANE_RIGHTS_READ_WRITE, &keys[nth]);
  for (int nth = 0; nth < 8; nth++) {
    gpulane_block_table_t *local, *remote;
    const uint32_t ours[] = {0, 1}, theirs[] = {1, 0};
    OK(gpulane_block_table_local(regions, 2, &cases[nth / 2].blocks, &local));
    OK(gpulane_block_table_remote(keys, 2, &cases[nth / 2].blocks, &remote));
    for (int layer = 0; layer < 2; layer++) copy(memory + 8 * layer, job.rank ? "........" : layers[layer], 8);
    barrier(&job);
    gpulane_options_t notify = SIZED(options, GPULANE_OPTION_NOTIFY, .notification_tag = 5);
    if (job.rank != nth % 2)
      OK(gpulane_recv(job.worker, NULL, 5, NULL, 0, NONE, NULL, NULL));
    else
      OK((job.rank ? gpulane_get_batch : gpulane_put_batch)(job.peer, local, ours, remote, theirs, 2, NULL, &notify, NULL));
    copy(found, memory, 16);
    ASSERT(job.rank == 0 || !strcmp(found, cases[nth / 2].expected));
    FAILS(gpulane_put_batch(job.peer, remote, ours, local, theirs, 2, NONE, NULL, NULL), ERROR_INVALID_ARGUMENT, "`local`");
    FAILS(gpulane_put_batch(job.peer, local, ours, remote, (uint32_t[]){0, 9}, 2, NONE, NULL, NULL),
          ERROR_INVALID_ARGUMENT, "remote entry 1");
    OK(gpulane_block_table_destroy(local) | gpulane_block_table_destroy(remote));
  }
  OK(gpulane_deregister(regions[0], NULL) | gpulane_deregister(regions[1], NULL));
  end_job(&job);
}

TEST(a_batch_follows_its_stream_and_fails_once_its_region_is_gone) {
  job_t job = start_job(1, 0);
  char *from = gpu_memory(SIZE), *to = gpu_memory(SIZE);
  gpulane_region_t *source, *target;
  gpulane_block_table_t *local, *remote;
  gpulane_rkey_t key;
  gpulane_blocks_t blocks = SIZED(blocks, .count = 1, .size = SIZE);
  gpulane_stream_t stream = new_stream();
  uint32_t first = 0;
  load_kernels();
  OK(gpulane_register(job.worker, from, SIZE, GPULANE_RIGHTS_NONE, NULL, &source));
  OK(gpulane_register(job.worker, to, SIZE, GPULANE_RIGHTS_WRITE, &key, &target));
  OK(gpulane_block_table_local(&source, 1, &blocks, &local) | gpulane_block_table_remote(&key, 1, &blocks, &remote));
  fill_later(stream, from, SIZE, 6);
  OK(gpulane_put_batch(job.peer, local, &first, remote, &first, 1, stream, NULL, NULL));
  ASSERT(holds(to, SIZE, 6));
  OK(gpulane_deregister(source, NULL));
  FAILS(gpulane_put_batch(job.peer, local, &first, remote, &first, 1, NONE, NULL, NULL), ERROR_REFUSED, "deregistered");
  OK(gpulane_deregister(target, NULL) | gpulane_block_table_destroy(local) | gpulane_block_table_destroy(remote));
  end_job(&job);
}
