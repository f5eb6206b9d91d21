// gpulane's kernels. After a change, run `scripts/build-ptx src/cuda/kernels.cu`, and keep the
// structures in kernels.rs and the simulated driver's twins the same as these.

typedef unsigned int u32;
typedef unsigned long long u64;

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

// Copies with the widest word that both addresses can be aligned to. `rank` of `size` threads.
template <class Word> __device__ void copy_as(const Piece &piece, u64 rank, u64 size) {
  const char *src = (const char *)piece.src;
  char *dst = (char *)piece.dst;
  u64 head = min(piece.len, (0 - piece.dst) % sizeof(Word));
  u64 words = (piece.len - head) / sizeof(Word);
  const Word *from = (const Word *)(src + head);
  Word *to = (Word *)(dst + head);
  u64 tail = head + words * sizeof(Word), i = rank;
  // The odd bytes at the ends are read now, so that they cost no round trip of their own.
  char first = rank < head ? src[rank] : 0, last = tail + rank < piece.len ? src[tail + rank] : 0;
  // Four loads in flight for each thread hide the latency of HBM and of NVLink.
  for (; i + 3 * size < words; i += 4 * size) {
    Word a = from[i], b = from[i + size], c = from[i + 2 * size], d = from[i + 3 * size];
    to[i] = a, to[i + size] = b, to[i + 2 * size] = c, to[i + 3 * size] = d;
  }
  for (; i < words; i += size) to[i] = from[i];
  if (rank < head) dst[rank] = first;
  if (tail + rank < piece.len) dst[tail + rank] = last;
  for (i = rank + size; i < head; i += size) dst[i] = src[i];
  for (i = tail + rank + size; i < piece.len; i += size) dst[i] = src[i];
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
    u64 rank = blockIdx.y * team + (threadIdx.x & (team - 1)), size = gridDim.y * team;
    u64 skew = piece.src ^ piece.dst;
    if (skew % 16 == 0) copy_as<uint4>(piece, rank, size);
    else if (skew % 4 == 0) copy_as<u32>(piece, rank, size);
    else copy_as<char>(piece, rank, size);
  }
  __syncthreads();
  if (threadIdx.x != 0) return;
  u32 last = gridDim.x * gridDim.y - 1;
  if (last != 0) {
    __threadfence();
    if (atomicInc(copy.finished, last) != last) return;
  }
  __threadfence_system();
  if (copy.release) {
    *copy.release = copy.release_value;
    // The host may use that word again once it sees the flag.
    __threadfence_system();
  }
  *copy.flag = copy.sequence;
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
