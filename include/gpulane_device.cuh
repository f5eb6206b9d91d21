// Puts, gets and signals from inside a kernel. It needs no other header, and builds with nvcc and NVRTC as C++11 or later.
//
//   __global__ void step(gpulane::DeviceHandle handle, const float *edge, const unsigned long long *arrived, unsigned step) {
//     gpulane::Window peer = handle.window(0);
//     peer.put_signal(gpulane::Block(), HALO_AT, edge, EDGE_BYTES, SIGNAL_AT, step);
//     if (peer.wait(gpulane::Block(), arrived, step) != gpulane::Status::Ok) return;
//     // The halo that the peer put before its signal can be read here.
//   }
//
// The handle comes from `Plan::device_handle`. docs/kernels.md is the manual.
// Define GPULANE_NO_BOUNDS_CHECKS to leave out the checks of ranges and rights on mapped windows.

#ifndef GPULANE_DEVICE_CUH
#define GPULANE_DEVICE_CUH

// Rare paths stay out of line: a call that succeeds then runs through few cache lines and spills no register.
#define GPULANE_DETAIL_RARELY(condition) __builtin_expect(!!(condition), 0)

namespace gpulane {

// What a call gives, alike in all threads of its group. A failure also fails the plan, where the host reads it.
enum class Status : unsigned {
  Ok = 0,
  PeerLost = 1,     // it died, or the connection ended
  Timeout = 2,
  OutOfBounds = 3,  // also a window that the plan does not have
  NoRight = 4,
  Revoked = 5,      // a region was dropped or deregistered
  Misaligned = 6,
  Failed = 7,       // `Plan::status` has the cause
};

// Nothing in here is for programs. Keep the structures the same as in src/cuda/plan_abi.rs.
namespace detail {

typedef unsigned int u32;
typedef unsigned long long u64;

enum : u32 { VERSION = 1, READ = 1, WRITE = 2, SLOTS = 64, SLOT_BYTES = 64 << 10, PUT = 0, GET = 1, SIGNAL = 2 };

// A "code" is a Status in its low byte. The other bits tell the host more.
enum : u32 { WRONG_VERSION = 0x107, OVERLAP = 0x207 };

// Host memory.
struct Board {
  u32 failed, resume;
  u64 started, served;
};

// A call that the progress thread makes for a kernel. Host memory.
struct Command {
  u64 number, offset, value;
  u32 operation, window;
};

struct State {
  u32 failed, finished_blocks;
  u64 timeout_ns;
  Board *board;
  Command *commands;
  char *slots;
  u64 tickets, turns[SLOTS];
};

struct Mapping {
  char *base;  // null if the progress thread makes the calls
  u64 len;
  const u32 *gone;  // host memory: the code for a wait that the peer will never end
  u32 rights, closed;
};

// Every flag is read and written at system scope, which spans GPUs and the host. Before Volta there are only full fences.
#if __CUDA_ARCH__ >= 700
__device__ __forceinline__ void fence() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }

__device__ __forceinline__ u64 load_acquire(const u64 *word) {
  u64 value;
  asm volatile("ld.acquire.sys.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
  return value;
}

__device__ __forceinline__ void store_release(u64 *word, u64 value) {
  asm volatile("st.release.sys.u64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
}
#else
__device__ __forceinline__ void fence() { __threadfence_system(); }

__device__ __forceinline__ u64 load_acquire(const u64 *word) {
  u64 value = *(const volatile u64 *)word;
  fence();
  return value;
}

__device__ __forceinline__ void store_release(u64 *word, u64 value) {
  fence();
  *(volatile u64 *)word = value;
}
#endif

template <class Word> __device__ __forceinline__ Word peek(const Word *word) { return *(const volatile Word *)word; }

__device__ __forceinline__ u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// Fails the plan, unless it has failed already.
__device__ __noinline__ inline u32 fail(State *state, u32 code) {
  if (atomicCAS(&state->failed, 0u, code) == 0 && !peek(&state->board->failed)) {
    *(volatile u32 *)&state->board->failed = code;
    fence();
  }
  return code;
}

__device__ __forceinline__ bool reaches(const u64 *word, u64 value, int tries) {
#pragma unroll 1
  for (int i = 0; i < tries; i++)
    if (load_acquire(word) >= value) return true;
  return false;
}

__device__ __noinline__ inline u32 await_longer(State *state, const u64 *word, u64 value, const u32 *gone) {
  for (u64 start = nanoseconds();;) {
    u32 code = peek(&state->board->failed);
    if (!code && gone) code = peek(gone);
    if (!code && nanoseconds() - start > state->timeout_ns) code = (u32)Status::Timeout;
    // What a peer wrote before it left still counts, so the word is read after the news of that.
    if (code) fence();
    if (reaches(word, value, 64)) return 0;
    if (code) return fail(state, code);
  }
}

// Waits until `word` is at least `value`, and gives 0 or a code. A short wait reads neither the clock nor host memory.
__device__ __forceinline__ u32 await(State *state, const u64 *word, u64 value, const u32 *gone) {
  return GPULANE_DETAIL_RARELY(!reaches(word, value, 128)) ? await_longer(state, word, value, gone) : 0;
}

// The addresses are aligned alike for `Word`. The loops step pointers, which takes fewer registers than indices.
template <class Word, int LOADS> __device__ __forceinline__ void copy_as(char *dst, const char *src, u64 len, u32 rank, u32 size) {
  u32 head = min(len, (0 - (u64)dst) % sizeof(Word)), odd = head + (len - head) % sizeof(Word);
  const Word *from = (const Word *)(src + head) + rank, *end = (const Word *)(src + head + (len - odd));
  Word *to = (Word *)(dst + head) + rank;
  // The odd bytes at the ends are read now, so that they cost no round trip of their own.
  auto odd_byte = [=](u32 i) { return i < head ? i : len - odd + i; };
  char early = rank < odd ? src[odd_byte(rank)] : 0;
#pragma unroll 1
  for (; LOADS > 1 && from + (LOADS - 1) * size < end; from += LOADS * size, to += LOADS * size) {
    Word words[LOADS];
#pragma unroll
    for (int i = 0; i < LOADS; i++) words[i] = from[i * size];
#pragma unroll
    for (int i = 0; i < LOADS; i++) to[i * size] = words[i];
  }
#pragma unroll 1
  for (; from < end; from += size, to += size) *to = *from;
  if (rank < odd) dst[odd_byte(rank)] = early;
#pragma unroll 1
  for (u32 i = rank + size; i < odd; i += size) dst[odd_byte(i)] = src[odd_byte(i)];
}

// Copies with the widest word that both addresses can be aligned to, as `rank` of `size` threads. Each has `LOADS` in
// flight. Four hide the latency of HBM and of NVLink.
template <int LOADS> __device__ __forceinline__ void copy_any(char *dst, const char *src, u64 len, u32 rank, u32 size) {
  u32 skew = (u64)src ^ (u64)dst;
  if (skew % 16 == 0) copy_as<uint4, LOADS>(dst, src, len, rank, size);
  else if (skew % 4 == 0) copy_as<u32, LOADS>(dst, src, len, rank, size);
  else copy_as<char, LOADS>(dst, src, len, rank, size);
}

__device__ __noinline__ inline void copy_rarely(char *dst, const char *src, u64 len, u32 rank, u32 size) {
  copy_any<4>(dst, src, len, rank, size);
}

// The same, with the shortest path for aligned words of which no thread has more than one.
__device__ __forceinline__ void copy(char *dst, const char *src, u64 len, u32 rank, u32 size) {
  u32 bits = (u64)dst | (u64)src | len;
  if (bits % 16 == 0 && len <= 16 * size) {
    if (16 * rank < len) ((uint4 *)dst)[rank] = ((const uint4 *)src)[rank];
  } else if (bits % 4 == 0 && len <= 4 * size) {
    if (4 * rank < len) ((u32 *)dst)[rank] = ((const u32 *)src)[rank];
  } else {
    copy_rarely(dst, src, len, rank, size);
  }
}

// Takes the next slot, once the host and the slot's last user have finished with it. Gives its ticket, or ~code.
__device__ __noinline__ inline u64 take_slot(State *state) {
  u64 ticket = atomicAdd(&state->tickets, 1ull);
  u32 code = ticket < SLOTS ? 0 : await(state, &state->board->served, ticket - SLOTS + 1, nullptr);
  if (!code) code = await(state, &state->turns[ticket % SLOTS], ticket / SLOTS, nullptr);
  return code ? ~(u64)code : ticket;
}

// Hands a call to the progress thread, in slots of host memory. For a signal, `len` is its value.
template <class Group>
__device__ __noinline__ u32 delegate(Group group, State *state, u32 window, u32 operation, u64 offset, char *local, u64 len) {
  while (operation == SIGNAL || len > 0) {
    u64 ticket = group.share(group.rank() == 0 ? take_slot(state) : 0);
    if (ticket >> 63) return ~ticket;
    u32 part = operation == SIGNAL ? 0 : min(len, (u64)SLOT_BYTES), code = 0;
    char *slot = state->slots + ticket % SLOTS * SLOT_BYTES;
    if (operation == PUT) copy_any<1>(slot, local, part, group.rank(), group.size());
    group.sync();
    if (group.rank() == 0) {
      Command *command = &state->commands[ticket % SLOTS];
      command->offset = offset, command->value = part ? part : len, command->operation = operation, command->window = window;
      store_release(&command->number, ticket + 1);
      if (operation == GET) code = await(state, &state->board->served, ticket + 1, nullptr);
    }
    if ((code = group.agree(code))) return code;
    if (operation == GET) copy_any<1>(local, slot, part, group.rank(), group.size());
    group.sync();
    if (group.rank() == 0) store_release(&state->turns[ticket % SLOTS], ticket / SLOTS + 1);
    if (operation == SIGNAL) break;
    offset += part, local += part, len -= part;
  }
  return 0;
}

}  // namespace detail

// The threads that make a call together, all with the same arguments: one, the 32 of a whole warp, or a block's.
// These three are the only groups. Their members are for this header, and may change.
struct Thread {
  __device__ unsigned rank() const { return 0; }
  __device__ unsigned size() const { return 1; }
  __device__ void sync() const {}
  // Each of these two synchronises the group, and gives rank 0's value. In `agree`, the others pass 0.
  __device__ unsigned long long share(unsigned long long value) const { return value; }
  __device__ unsigned agree(unsigned code) const { return code; }
};

struct Block {
  __device__ unsigned rank() const { return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x; }
  __device__ unsigned size() const { return blockDim.x * blockDim.y * blockDim.z; }
  __device__ void sync() const { __syncthreads(); }

  __device__ unsigned long long share(unsigned long long value) const {
    __shared__ unsigned long long shared;
    if (rank() == 0) shared = value;
    sync();
    value = shared;
    sync();
    return value;
  }

  __device__ unsigned agree(unsigned code) const { return GPULANE_DETAIL_RARELY(__syncthreads_or(code)) ? (unsigned)share(code) : 0; }
};

struct Warp {
  __device__ unsigned rank() const { return Block().rank() % 32; }
  __device__ unsigned size() const { return 32; }
  __device__ void sync() const { __syncwarp(); }
  __device__ unsigned long long share(unsigned long long value) const { return sync(), __shfl_sync(~0u, value, 0); }
  __device__ unsigned agree(unsigned code) const { return (unsigned)share(code); }
};

// A peer's region. Offsets and lengths count bytes. Get it once, at the start of a kernel.
//
// Each call first synchronises its group, so it takes in what any of those threads has written.
class Window {
  typedef detail::u32 u32;
  typedef detail::u64 u64;

 public:
  // Writes `len` bytes from any memory of the kernel's. `source` may be reused when it returns. The bytes are in the
  // window after a later `signal` or `flush`.
  template <class Group> __device__ Status put(Group group, u64 offset, const void *source, u64 len) const {
    u32 code = agreed(group, check(offset, len, detail::WRITE, 1));
    return status(GPULANE_DETAIL_RARELY(code) ? code : move(group, detail::PUT, offset, (char *)source, len));
  }

  // Reads `len` bytes, which are in `destination` when it returns.
  template <class Group> __device__ Status get(Group group, void *destination, u64 offset, u64 len) const {
    u32 code = agreed(group, check(offset, len, detail::READ, 1));
    return status(GPULANE_DETAIL_RARELY(code) ? code : move(group, detail::GET, offset, (char *)destination, len));
  }

  // Stores `value` in the aligned 64-bit word at `offset`, after the group's earlier puts and stores to this window.
  // The region must allow both reading and writing.
  template <class Group> __device__ Status signal(Group group, u64 offset, u64 value) const {
    u32 code = agreed(group, check_signal(offset));
    return status(GPULANE_DETAIL_RARELY(code) ? code : store(group, offset, value));
  }

  // A `put`, and then a `signal`.
  template <class Group>
  __device__ Status put_signal(Group group, u64 offset, const void *source, u64 len, u64 signal_offset, u64 value) const {
    u32 code = check(offset, len, detail::WRITE, 1);
    code = agreed(group, code ? code : check_signal(signal_offset));
    if (GPULANE_DETAIL_RARELY(code || (code = move(group, detail::PUT, offset, (char *)source, len)))) return status(code);
    return status(store(group, signal_offset, value));
  }

  // Waits until `word`, which is in our own memory and which this window's owner signals, is at least `value`. The group
  // then sees all that was put before that signal. It ends at the plan's timeout, or when that peer is lost.
  template <class Group> __device__ Status wait(Group group, const void *word, u64 value) const {
    u32 code = 0;
    if (group.rank() == 0) code = GPULANE_DETAIL_RARELY(failed) ? detail::fail(state, failed) : detail::await(state, (const u64 *)word, value, mapping.gone);
    return status(group.agree(code));
  }

  // Waits until the group's earlier puts and signals are in the window.
  template <class Group> __device__ Status flush(Group group) const {
    u32 code = agreed(group, failed);
    if (code) return status(code);
    if (group.rank() == 0) {
      if (mapping.base) detail::fence();
      else code = detail::await(state, &state->board->served, detail::peek(&state->tickets), nullptr);
    }
    return status(group.agree(code));
  }

  // The address of `count` elements at `offset`, for plain loads and stores until the kernel ends. It is null if the
  // window is not mapped, if they are out of bounds or misaligned, or without the right: to read for `const T`, else
  // to write. That does not fail the plan.
  template <class T> __device__ T *ptr(u64 offset, u64 count = 1) const {
    u32 needed = is_const((T *)nullptr) ? detail::READ : detail::WRITE;
    bool fits = offset <= mapping.len && count <= (mapping.len - offset) / sizeof(T);
    bool is_aligned = ((u64)mapping.base + offset) % alignof(T) == 0;
    bool is_open = !failed && !mapping.closed && (mapping.rights & needed);
    return mapping.base && is_open && fits && is_aligned ? (T *)(mapping.base + offset) : nullptr;
  }

  // Its size in bytes.
  __device__ u64 size() const { return mapping.len; }

 private:
  friend struct DeviceHandle;

  template <class T> __device__ static bool is_const(T *) { return false; }
  template <class T> __device__ static bool is_const(const T *) { return true; }
  __device__ static Status status(u32 code) { return (Status)(code & 0xff); }

  // Threads may have fetched the window at different times, and so differ on whether it is open. They must still all
  // reach the same barriers, so rank 0 decides.
  template <class Group> __device__ u32 agreed(Group group, u32 code) const {
    if (group.rank() != 0) code = 0;
    if (GPULANE_DETAIL_RARELY(code)) detail::fail(state, code);
    return group.agree(code);
  }

  __device__ u32 check(u64 offset, u64 len, u32 needed, u64 alignment) const {
    if (failed | mapping.closed) return failed ? failed : mapping.closed;
#ifndef GPULANE_NO_BOUNDS_CHECKS
    if (offset > mapping.len || len > mapping.len - offset) return (u32)Status::OutOfBounds;
    if ((mapping.rights & needed) != needed) return (u32)Status::NoRight;
    if (mapping.base && ((u64)mapping.base + offset) % alignment != 0) return (u32)Status::Misaligned;
#endif
    return 0;
  }

  __device__ u32 check_signal(u64 offset) const { return check(offset, 8, detail::READ | detail::WRITE, 8); }

  template <class Group> __device__ u32 store(Group group, u64 offset, u64 value) const {
    if (GPULANE_DETAIL_RARELY(!mapping.base)) return detail::delegate(group, state, index, detail::SIGNAL, offset, nullptr, value);
    if (group.rank() == 0) detail::store_release((u64 *)(mapping.base + offset), value);
    return 0;
  }

  template <class Group> __device__ u32 move(Group group, u32 operation, u64 offset, char *local, u64 len) const {
    if (GPULANE_DETAIL_RARELY(!mapping.base)) return detail::delegate(group, state, index, operation, offset, local, len);
    char *remote = mapping.base + offset;
    bool is_put = operation == detail::PUT;
    detail::copy(is_put ? remote : local, is_put ? local : remote, len, group.rank(), group.size());
    group.sync();
    return 0;
  }

  detail::State *state;
  detail::Mapping mapping;
  u32 index, failed;
};

// A plan's windows, as a kernel's argument.
struct DeviceHandle {
  // The window that was added to the plan in this place, from 0. If there is none, every call on the result fails.
  __device__ Window window(unsigned index) const {
    Window window = {};
    window.state = state, window.index = index;
    if (version != detail::VERSION) window.failed = detail::WRONG_VERSION;
    else if (index >= count) window.failed = (unsigned)Status::OutOfBounds;
    else window.mapping = mappings[index], window.failed = detail::peek(&state->failed);
    return window;
  }

  __device__ unsigned window_count() const { return count; }

 private:
  detail::State *state;
  const detail::Mapping *mappings;
  unsigned count, version;
};

}  // namespace gpulane

#endif
