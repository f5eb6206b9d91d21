// A whole collective among GPUs that map each other's workspaces. After a change, run `scripts/build-ptx src/cuda/collective.cu`,
// and keep collective_abi.rs and the twin the same as this.
// Architecture: compute_70
//
// Block b of each rank talks only to block b of its neighbours, through a queue of two slots each way.

#include "reduce.cuh"

enum : u32 { MAX_PEERS = 16, MAX_STEPS = 32, MAX_BLOCKS = 128, DEPTH = 2, PAGE = 4096, MISMATCH = 0x307 };
enum : u32 { HAS_WIDE_SINKS = 1, AVERAGES = 2 };

// What a rank has called, and the bytes that it has for a neighbour and expects of it. The top byte of `what` is the type, or 0.
struct Header {
  u64 what, sends, expects;
};

// The counts of slots between a block and one neighbour's. The neighbour writes the first two, which have a sector to themselves.
struct Queue {
  u64 filled, freed, unused[2], sent, received, padding[2];
};

// The slots follow it, by block and then by neighbour. It begins as zeros.
struct Workspace {
  u64 ended;
  u32 is_running, ended_blocks, has_reported, padding[59];
  // A neighbour cannot end a collective without our header, so it is at most one ahead.
  struct {
    u64 number;
    Header header;
  } calls[MAX_PEERS][2];
  Queue queues[MAX_BLOCKS][MAX_PEERS];
};

// Host memory. `peer` counts from 1. The headers are ours and the peer's, and are equal if its workspace is gone.
struct Report {
  u64 peer;
  Header headers[2];
};

// Combines `src`, if there is one, with what comes `from` some neighbours. That goes to `dst`, if there is one, and `to` some.
// It is cut into pieces of `pages`, which the blocks take in turn.
struct Step {
  const char *src;
  char *dst;
  u64 len;
  unsigned short from, to, wide_from;
  unsigned char pages, flags;
};

struct Collective {
  State *state;
  const Mapping *windows;
  Workspace *workspace;
  Report *report;
  u64 what, sends[MAX_PEERS], expects[MAX_PEERS];
  Math math;
  // `earlier` counts the neighbours of lower rank. `blocks` is the team's number, of which this launch may need fewer.
  u32 peers, earlier, ranks, blocks, slot_bytes, step_count, rounds, padding;
  // For each neighbour, our index among its own, and how many it has.
  unsigned char places[MAX_PEERS], degrees[MAX_PEERS];
  Step steps[MAX_STEPS];
};

__device__ __noinline__ u32 report(State *state, Workspace *ours, Report *report, u32 peer, Header own, Header other, u32 code) {
  if (atomicExch(&ours->has_reported, 1)) return code;
  report->headers[0] = own, report->headers[1] = other;
  store_release(&report->peer, peer + 1);
  fence();
  return fail(state, code);
}

// Waits for a neighbour's header. Gives 0 or a code.
__device__ __forceinline__ u32 compare(const Collective &job, u32 peer, u64 number, const u32 *gone) {
  auto *call = &job.workspace->calls[peer][number % 2];
  if (u32 code = await(job.state, &call->number, number, gone)) return code;
  Header own = {job.what, job.sends[peer], job.expects[peer]};
  Header other = {peek(&call->header.what), peek(&call->header.sends), peek(&call->header.expects)};
  u64 difference = (own.what ^ other.what) << (own.what >> 56 && other.what >> 56 ? 0 : 8);
  bool agree = !difference && own.sends == other.expects && own.expects == other.sends;
  return agree ? 0 : report(job.state, job.workspace, job.report, peer, own, other, MISMATCH);
}

// Thread p of the first warp waits for neighbour p, and thread p of the second signals it. So a fence overlaps the next wait.
extern "C" __global__ void __launch_bounds__(THREADS, 3) gpulane_collective(const __grid_constant__ Collective job) {
  __shared__ Ends ends;
  // The workspace may be gone once the plan has failed.
  if (__syncthreads_or(threadIdx.x == 0 && peek(&job.state->failed))) return;
  Workspace *ours = job.workspace, *theirs = nullptr;
  u32 peer = threadIdx.x % 32, block = blockIdx.x, code = 0;
  bool waits = threadIdx.x < job.peers, signals = threadIdx.x - 32 < job.peers, has_compared = false;
  u64 number = 0, sent = 0, received = 0;
  const u32 *gone = nullptr;
  Queue *queue = &ours->queues[block][peer % MAX_PEERS];
  if (waits || signals) {
    Mapping window = job.windows[peer];
    theirs = (Workspace *)window.base, gone = window.gone;
    number = peek(&ours->ended) + 1, sent = queue->sent, received = queue->received;
    if (GPULANE_DETAIL_RARELY(window.closed)) code = report(job.state, ours, job.report, peer, {}, {}, window.closed);
  }
  if (threadIdx.x == 64 && block == 0 && atomicExch(&ours->is_running, 1)) code = fail(job.state, OVERLAP);
  if (__syncthreads_or(code)) return;
  if (signals && block == 0) {
    auto *call = &theirs->calls[job.places[peer]][number % 2];
    call->header = {job.what, job.sends[peer], job.expects[peer]};
    store_release(&call->number, number);
  }
#pragma unroll 1
  for (u32 round = 0; round < job.rounds; round++) {
#pragma unroll 1
    for (u32 index = 0; index < job.step_count; index++) {
      const Step &step = job.steps[index];
      u64 piece = step.pages * PAGE, begin = ((u64)round * job.blocks + block) * piece;
      if (begin >= step.len) continue;
      u32 takes = step.from >> peer & 1, gives = step.to >> peer & 1, lower = (1u << peer) - 1;
      // Before it takes data, and before a queue can be full: a rank that disagrees would never empty that.
      bool compares = !has_compared && (step.from || round);
      if (waits) {
        if (compares) code = compare(job, peer, number, gone);
        if (!code && takes) code = await(job.state, &queue->filled, received + 1, gone);
        if (!code && gives && sent >= DEPTH) code = await(job.state, &queue->freed, sent + 1 - DEPTH, gone);
        if (takes) {
          u32 place = __popc(step.from & lower) + (step.src && peer >= job.earlier);
          ends.sources[place] = (char *)(ours + 1) + ((block * job.peers + peer) * DEPTH + received % DEPTH) * job.slot_bytes;
          ends.is_wide[place] = step.wide_from >> peer & 1;
        }
        if (gives)
          ends.sinks[__popc(step.to & lower)] = (char *)(theirs + 1) + ((block * job.degrees[peer] + job.places[peer]) * DEPTH + sent % DEPTH) * job.slot_bytes;
      } else if (threadIdx.x == 64) {
        u32 place = __popc(step.from & ((1u << job.earlier) - 1));
        if (step.src) ends.sources[place] = step.src + begin, ends.is_wide[place] = false;
        ends.sinks[__popc(step.to)] = step.dst + begin;
        // The program's buffers are used once, and the slots in every other round.
        ends.streamed_source = step.src ? place : NONE, ends.streamed_sink = __popc(step.to);
        ends.source_count = __popc(step.from) + !!step.src, ends.sink_count = __popc(step.to) + !!step.dst;
        ends.divisor = step.flags & AVERAGES ? job.ranks : 1, ends.has_wide_sinks = step.flags & HAS_WIDE_SINKS;
        ends.is_aligned = ((u64)step.src | (u64)step.dst) % 16 == 0;
      }
      if (__syncthreads_or(code)) return;
      has_compared |= compares;
      combine(ends, job.math, min(piece, step.len - begin));
      __syncthreads();
      sent += gives, received += takes;
      if (signals) {
        Queue *far = &theirs->queues[block][job.places[peer]];
        // What was read from the slot has been used, so freeing it needs no fence.
        if (takes) *(volatile u64 *)&far->freed = received;
        if (gives) store_release(&far->filled, sent);
      }
    }
  }
  if (waits && block == 0 && !has_compared) code = compare(job, peer, number, gone);
  if (__syncthreads_or(code)) return;
  if (waits) queue->sent = sent, queue->received = received;
  if (threadIdx.x == 0 && atomicInc(&ours->ended_blocks, gridDim.x - 1) == gridDim.x - 1) ours->ended++, ours->is_running = 0;
}
