// The kernels that wait for a peer or for the host, which takes Volta's memory model. After a change, run
// `scripts/build-ptx src/cuda/waiting_kernels.cu`, and keep plan_abi.rs, resident.rs and the twins the same as this.
// Architecture: compute_70

#include "last_block.cuh"

using namespace gpulane::detail;

// `rows` pieces of `width` bytes in each of `planes` planes. Pitches wrap, so they may be negative.
struct alignas(16) Run {
  u64 src, dst, width;
  u32 rows, planes;
  u64 src_row, dst_row, src_plane, dst_plane;
};

// What one block does in start n: it waits until `awaited` is n - lag, copies, and stores n in `signal`.
struct alignas(16) Task {
  const u64 *awaited;
  u64 *signal;
  const u32 *gone;
  const Run *more;
  u64 src_slot, dst_slot;  // added to the addresses n mod 3 times
  u32 lag, more_count;
  u32 closed;      // a code, once the peer's memory must not be touched
  u32 needs_peer;  // whether the copy touches it. If not, a closed task only leaves out its signal
  Run first;
};

enum : u32 { ASKS_HOST = 1, PAUSES = 2 };

struct Phase {
  State *state;
  const Task *tasks;
  u64 *turns;  // for each block, twice the starts that it has done, and one more during a start
  const u64 *last_turns;  // in the first of several phases, those of the last
  u32 count, flags;
};

template <class Word> __device__ void copy_rows(const Run &run, u32 rank, u32 size) {
  u32 columns = run.width / sizeof(Word), words = columns * run.rows * run.planes;
  for (u32 first = rank; first < words; first += 2 * size) {
    Word values[2], *places[2] = {};
#pragma unroll
    for (u32 k = 0, i = first; k < 2; k++, i += size) {
      if (i >= words) break;
      u32 piece = i / columns, column = i - piece * columns, plane = piece / run.rows, row = piece - plane * run.rows;
      values[k] = ((const Word *)(run.src + plane * run.src_plane + row * run.src_row))[column];
      places[k] = (Word *)(run.dst + plane * run.dst_plane + row * run.dst_row) + column;
    }
#pragma unroll
    for (u32 k = 0; k < 2; k++)
      if (places[k]) *places[k] = values[k];
  }
}

// A task whose pieces are not one range.
__device__ __noinline__ void copy_runs(const Task *task, u32 slot) {
  // With many runs, each warp takes some.
  u32 count = task->more_count + 1, size = count < 8 ? blockDim.x : 32, rank = threadIdx.x % size;
#pragma unroll 1
  for (u32 i = threadIdx.x / size; i < count; i += blockDim.x / size) {
    Run run = *(i ? task->more + i - 1 : &task->first);
    run.src += slot * task->src_slot, run.dst += slot * task->dst_slot;
    u64 bits = run.src | run.dst | run.width | run.src_row | run.dst_row | run.src_plane | run.dst_plane;
    if (run.rows * run.planes == 1) copy_rarely((char *)run.dst, (const char *)run.src, run.width, rank, size);
    else if (bits % 16 == 0) copy_rows<uint4>(run, rank, size);
    else if (bits % 4 == 0) copy_rows<u32>(run, rank, size);
    else copy_rows<char>(run, rank, size);
  }
}

// Why a block must do nothing, or 0.
__device__ __noinline__ u32 obstacle(State *state, u32 code, u64 turn, const u64 *last_turns, u32 flags) {
  if (!code && (turn % 2 || (last_turns && peek(last_turns) != turn))) code = OVERLAP;
  if (!code && flags & ASKS_HOST) {
    // The host fails the plan before it lets a paused stream go on. `resume` is 0 only while another start is paused.
    u64 both = load_acquire((const u64 *)state->board);
    code = (u32)both ? (u32)both : both >> 32 ? 0 : OVERLAP;
  }

  return code ? fail(state, code) : 0;
}

__device__ __noinline__ void pause(State *state, u64 start) {
  // A peer may be told of these writes, so each block releases its own to the whole system.
  if (threadIdx.x == 0) fence();
  if (!is_last(&state->finished_blocks)) return;
  *(volatile u32 *)&state->board->resume = 0;
  store_release(&state->board->started, start);
}

// One phase of a plan's start. Tasks that wait come after all that do not, so no block waits before it has sent.
//
// A launch begins with cold instruction caches, so all but the path of a short message is kept out of line.
extern "C" __global__ void __launch_bounds__(256, 3) gpulane_plan(const Phase phase) {
  __shared__ u64 shared_start;
  State *state = phase.state;
  u32 index = blockIdx.x, code = 0;
  Task task = phase.tasks[index];
  if (threadIdx.x == 0) {
    u32 failed = peek(&state->failed);
    u64 turn = atomicAdd(&phase.turns[index], 1ull);
    shared_start = turn / 2 + 1;
    if (GPULANE_DETAIL_RARELY(failed | turn % 2 | phase.flags | (u64)phase.last_turns))
      code = obstacle(state, failed, turn, phase.last_turns, phase.flags);
  }
  if (__syncthreads_or(code)) return;
  u64 start = shared_start;
  u32 slot = start % 3;
#pragma unroll 1
  for (;;) {
    if (threadIdx.x == 0) {
      if (GPULANE_DETAIL_RARELY(task.closed && task.needs_peer)) code = fail(state, task.closed);
      else if (task.awaited) code = await(state, task.awaited, start - task.lag, task.gone);
    }
    if (__syncthreads_or(code)) return;
    const Run &run = task.first;
    if (GPULANE_DETAIL_RARELY(task.more_count || run.rows > 1)) copy_runs(phase.tasks + index, slot);
    else copy((char *)run.dst + slot * task.dst_slot, (const char *)run.src + slot * task.src_slot, run.width, threadIdx.x, 256);
    __syncthreads();
    if (threadIdx.x == 0 && task.signal && !task.closed) store_release(task.signal, start);
    if ((index += gridDim.x) >= phase.count) break;
    task = phase.tasks[index];
  }
  if (threadIdx.x == 0) phase.turns[blockIdx.x] = 2 * start;
  if (GPULANE_DETAIL_RARELY(phase.flags & PAUSES)) pause(state, start);
}

struct Resident {
  // Host memory. Each word has a ticket in its high half, so no order among them matters. The low halves are those of
  // the source (two), the destination (two), the length, and the number for `flag`. A length of 0 asks it to leave.
  const u64 *command;
  u64 *left;
  u32 *flag;
  u32 ticket, idle_ns, life_ns;
};

// Does one small copy after another. When it leaves, it tells the host which ticket it did not take.
extern "C" __global__ void __launch_bounds__(256) gpulane_resident(const Resident resident) {
  const u32 WORDS = 6;
  __shared__ u32 halves[WORDS];
  u64 born = nanoseconds();
  u32 ticket = resident.ticket;
  for (;; ticket++) {
    bool has_come = false;
    if (threadIdx.x < 32) {
      u64 word = (u64)ticket << 32, since = nanoseconds();
      // It always looks for its first ticket, however late it began.
      bool stays = ticket == resident.ticket || since - born < resident.life_ns;
      while (!has_come && __all_sync(~0u, stays)) {
        if (threadIdx.x < WORDS) word = load_acquire(resident.command + threadIdx.x);
        has_come = __all_sync(~0u, word >> 32 == ticket);
        stays = nanoseconds() - since < resident.idle_ns;
      }
      if (threadIdx.x < WORDS) halves[threadIdx.x] = word;
    }
    if (!__syncthreads_or(has_come) || halves[4] == 0) break;
    u64 src = (u64)halves[1] << 32 | halves[0], dst = (u64)halves[3] << 32 | halves[2];
    u32 sequence = halves[5];
    copy((char *)dst, (const char *)src, halves[4], threadIdx.x, blockDim.x);
    __syncthreads();
    // Another warp waits for the fence, so that the first is free to poll.
    if (threadIdx.x == 32) {
      fence();
      *(volatile u32 *)resident.flag = sequence;
    }
  }
  if (threadIdx.x == 32) store_release(resident.left, 1ull << 32 | ticket);
}
