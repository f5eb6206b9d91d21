// gpulane's kernels. After a change, run `scripts/build-ptx src/cuda/kernels.cu`, and keep the
// structures in kernels.rs, strided.rs and the simulated driver's twins the same as these.

#include "last_block.cuh"

struct Piece {
  u64 src, dst, len;
};

struct Copy {
  const Piece *table;  // null when the pieces are in `first`, which spares a read over PCIe
  u32 *finished;       // blocks that have finished; the last one resets it
  volatile u32 *flag;  // mapped host memory
  u32 sequence;
  u32 count;
  u32 team_log2;  // threads of a block that share a piece, at least 4
  u32 release_value;
  volatile u32 *release;  // null, or mapped host memory on which another stream waits
  Piece first[4];
};

__device__ void copy_piece(const Piece &piece, u32 rank, u32 size) {
  gpulane::detail::copy_any<4>((char *)piece.dst, (const char *)piece.src, piece.len, rank, size);
}

// The grid's x runs over the pieces, and its y over the parts of one piece.
extern "C" __global__ void __launch_bounds__(256) gpulane_copy(const Copy copy) {
  u32 team = 1u << copy.team_log2;
  u32 index = (blockIdx.x * blockDim.x + threadIdx.x) >> copy.team_log2;
  // The table is host memory. A block reads its share once, in one sweep, as each read crosses PCIe.
  __shared__ Piece share[64];
  if (copy.table) {
    u32 first = (blockIdx.x * blockDim.x) >> copy.team_log2;
    u32 words = 3 * min(blockDim.x >> copy.team_log2, copy.count - first);
    if (threadIdx.x < words) ((u64 *)share)[threadIdx.x] = ((const u64 *)(copy.table + first))[threadIdx.x];
    __syncthreads();
  }
  if (index < copy.count) {
    Piece piece;
    if (copy.table) piece = share[threadIdx.x >> copy.team_log2];
    // Constant indices keep the parameters out of local memory.
    else if (index == 0) piece = copy.first[0];
    else if (index == 1) piece = copy.first[1];
    else if (index == 2) piece = copy.first[2];
    else piece = copy.first[3];
    copy_piece(piece, blockIdx.y * team + (threadIdx.x & (team - 1)), gridDim.y * team);
  }
  if (!is_last(copy.finished)) return;
  if (copy.release) {
    *copy.release = copy.release_value;
    // The host may use that word again once it sees the flag.
    __threadfence_system();
  }
  *copy.flag = copy.sequence;
}

struct Axis {
  u64 count, stride;
};

// Pieces of one width: picked from a grid, and repeated along the axes. strided.rs has the terms.
struct Side {
  u64 start, width, skip, has_bases;
  const u64 *bases;    // host memory, or null if they are all in `first_bases`
  const u32 *indices;  // host memory, if there are several picks
  u64 picks;
  u64 columns, stride, pitch;
  Axis axes[4];
  u64 first_bases[128];  // an offset has the number of its base from bit 44 on
};

struct StridedCopy {
  Side narrow, wide;
  u64 len, first_piece, cell_bytes;
  u32 *finished;
  volatile u32 *flag;
  u32 sequence, narrow_is_src, cells, cells_per_piece, cells_per_block, team_log2;
};

__device__ __forceinline__ u64 address_of(const Side &side, u64 piece) {
  u64 offset = side.start;
  if (side.indices) {
    u64 turn = piece / side.picks, index = side.indices[piece - turn * side.picks];
    u64 row = side.columns ? index / side.columns : 0;
    offset += (index - row * side.columns) * side.stride + row * side.pitch;
    piece = turn;
  }
#pragma unroll
  for (int i = 0; i < 4 && piece != 0; i++) {
    u64 turn = piece / side.axes[i].count;
    offset += (piece - turn * side.axes[i].count) * side.axes[i].stride;
    piece = turn;
  }
  if (!side.has_bases) return offset;
  u64 base = side.bases ? side.bases[offset >> 44] : side.first_bases[offset >> 44];
  return base + (offset & ((1ull << 44) - 1));
}

// First each thread finds the one or two copies of a cell, so that a block reads its indices over PCIe in one sweep.
// Then teams of threads do those copies.
extern "C" __global__ void __launch_bounds__(256) gpulane_copy_strided(const StridedCopy copy) {
  __shared__ Piece found[256][2];
  u32 first = blockIdx.x * copy.cells_per_block, count = min(copy.cells_per_block, copy.cells - first);
  if (threadIdx.x < count) {
    u32 cell = first + threadIdx.x;
    u64 piece = copy.first_piece + cell / copy.cells_per_piece, start = piece * copy.narrow.width;
    u64 from = start + cell % copy.cells_per_piece * copy.cell_bytes;
    u64 end = min(min(from + copy.cell_bytes, start + copy.narrow.width), copy.narrow.skip + copy.len);
    from = max(from, copy.narrow.skip);
    Piece head = {}, tail = {};
    if (from < end) {
      u64 position = from - copy.narrow.skip + copy.wide.skip;
      u64 other = position / copy.wide.width, within = position - other * copy.wide.width;
      u64 narrow = address_of(copy.narrow, piece) + (from - start), len = min(end - from, copy.wide.width - within);
      head = {narrow, address_of(copy.wide, other) + within, len};
      if (from + len < end) tail = {narrow + len, address_of(copy.wide, other + 1), end - from - len};
    }
    found[threadIdx.x][0] = head, found[threadIdx.x][1] = tail;
  }
  __syncthreads();
  u32 team = 1u << copy.team_log2, rank = threadIdx.x & (team - 1);
  for (u32 cell = threadIdx.x >> copy.team_log2; cell < count; cell += blockDim.x >> copy.team_log2) {
#pragma unroll 1
    for (int half = 0; half < 2; half++) {
      Piece piece = found[cell][half];
      if (piece.len == 0) break;
      if (!copy.narrow_is_src) piece = {piece.dst, piece.src, piece.len};
      // A few words, as on the face of a grid, would otherwise go byte by byte.
      if (piece.len < 32 && (piece.src | piece.dst | piece.len) % 4 == 0) {
        for (u32 i = rank; i < piece.len / 4; i += team) ((u32 *)piece.dst)[i] = ((const u32 *)piece.src)[i];
      } else {
        copy_piece(piece, rank, team);
      }
    }
  }
  if (is_last(copy.finished)) *copy.flag = copy.sequence;
}

struct Atomic {
  u64 address;
  u64 value;  // the operand on entry, the word's earlier value on return
  u64 compare;
  u32 operation;  // add, and, or, xor, swap, compare and swap
  u32 bytes;
};

template <class Word> __device__ Word apply(const Atomic &atomic) {
  Word *word = (Word *)atomic.address, value = atomic.value;
  switch (atomic.operation) {
  case 0: return atomicAdd(word, value);
  case 1: return atomicAnd(word, value);
  case 2: return atomicOr(word, value);
  case 3: return atomicXor(word, value);
  case 4: return atomicExch(word, value);
  default: return atomicCAS(word, (Word)atomic.compare, value);
  }
}

// One thread applies the list in order.
extern "C" __global__ void gpulane_atomics(Atomic *list, u32 count, volatile u32 *flag, u32 sequence) {
  for (u32 i = 0; i < count; i++) {
    Atomic atomic = list[i];
    list[i].value = atomic.bytes == 4 ? apply<u32>(atomic) : apply<u64>(atomic);
  }
  __threadfence_system();
  *flag = sequence;
}
