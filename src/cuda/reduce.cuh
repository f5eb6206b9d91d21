// The loop that both kernels of collectives share: it combines some ranges, and writes the result to others.
// src/collective/reduce.rs does the same on the host.
//
// The loop moves 16 bytes at a time whatever their type, so only the few functions that compute exist for each type.

#include "gpulane_device.cuh"

using namespace gpulane::detail;

enum : u32 { THREADS = 256, MAX_SOURCES = 64, MAX_SINKS = 17, NONE = ~0u };
enum : u32 { I8 = 1, U8, I16, U16, I32, U32, I64, U64, F16, BF16, F32, F64 };
enum : u32 { SUM = 1, PRODUCT, MIN, MAX, AVERAGE };

// `type` is 0 where bytes are only copied.
struct Math {
  u32 type, op;
};

// The sources are combined in their order. A "wide" range holds partial results of a half type as f32.
struct Ends {
  const char *sources[MAX_SOURCES];
  char *sinks[MAX_SINKS];
  bool is_wide[MAX_SOURCES];
  u32 source_count, sink_count, divisor;
  // The indices of a source and a sink that are to leave the second-level cache before the rest, or NONE.
  u32 streamed_source, streamed_sink;
  bool has_wide_sinks, is_aligned;
};

template <class T> union Lanes {
  uint4 all;
  T each[16 / sizeof(T)];
};

// `Wrapping` is what sums and products are computed in. A minimum or maximum with a NaN is a NaN.
template <class T, class Wrapping> __device__ __forceinline__ uint4 fold_as(u32 op, uint4 first, uint4 second) {
  Lanes<T> a = {first}, b = {second};
#pragma unroll
  for (u32 i = 0; i < 16 / sizeof(T); i++) {
    T x = a.each[i], y = b.each[i];
    bool keeps = x != x || (op == MIN ? x <= y : x >= y);
    a.each[i] = op == MIN || op == MAX ? (keeps ? x : y) : op == PRODUCT ? (T)((Wrapping)x * (Wrapping)y) : (T)((Wrapping)x + (Wrapping)y);
  }
  return a.all;
}

template <class T, class Divisor> __device__ __forceinline__ uint4 divide_as(uint4 sums, u32 divisor) {
  Lanes<T> a = {sums};
#pragma unroll
  for (u32 i = 0; i < 16 / sizeof(T); i++) a.each[i] = a.each[i] / (Divisor)divisor;
  return a.all;
}

__device__ __noinline__ uint4 fold(Math math, uint4 a, uint4 b) {
  switch (math.type) {
    case I8: return fold_as<signed char, u32>(math.op, a, b);
    case U8: return fold_as<unsigned char, u32>(math.op, a, b);
    case I16: return fold_as<short, u32>(math.op, a, b);
    case U16: return fold_as<unsigned short, u32>(math.op, a, b);
    case I32: return fold_as<int, u32>(math.op, a, b);
    case U32: return fold_as<u32, u32>(math.op, a, b);
    case I64: return fold_as<long long, u64>(math.op, a, b);
    case U64: return fold_as<u64, u64>(math.op, a, b);
    case F64: return fold_as<double, double>(math.op, a, b);
    default: return fold_as<float, float>(math.op, a, b);
  }
}

__device__ __noinline__ uint4 divide(u32 type, uint4 sums, u32 divisor) {
  switch (type) {
    case I8: return divide_as<signed char, int>(sums, divisor);
    case U8: return divide_as<unsigned char, u32>(sums, divisor);
    case I16: return divide_as<short, int>(sums, divisor);
    case U16: return divide_as<unsigned short, u32>(sums, divisor);
    case I32: return divide_as<int, int>(sums, divisor);
    case U32: return divide_as<u32, u32>(sums, divisor);
    case I64: return divide_as<long long, long long>(sums, divisor);
    case U64: return divide_as<u64, u64>(sums, divisor);
    case F64: return divide_as<double, double>(sums, divisor);
    default: return divide_as<float, float>(sums, divisor);
  }
}

// From two halves in a word to two f32, and back, rounding to the nearest and then to even.
__device__ __forceinline__ void widen(u32 type, u32 pair, u32 &low, u32 &high) {
  low = pair << 16, high = pair & 0xffff0000;
  if (type == F16)
    asm("{.reg .b16 a, b; .reg .f32 x, y; mov.b32 {a, b}, %2; cvt.f32.f16 x, a; cvt.f32.f16 y, b; mov.b32 %0, x; mov.b32 %1, y;}"
        : "=r"(low), "=r"(high) : "r"(pair));
}

__device__ __forceinline__ u32 to_bf16(u32 bits) {
  return (bits & 0x7fffffff) > 0x7f800000 ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

__device__ __forceinline__ u32 narrow(u32 type, u32 low, u32 high) {
  if (type != F16) return to_bf16(low) | to_bf16(high) << 16;
  u32 pair;
  asm("{.reg .b16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b};}"
      : "=r"(pair) : "f"(__uint_as_float(low)), "f"(__uint_as_float(high)));
  return pair;
}

// The first `len` of 16 bytes, at any address.
__device__ __noinline__ uint4 load_some(const char *from, int len) {
  if (len >= 16 && (u64)from % 4 == 0) return make_uint4(((u32 *)from)[0], ((u32 *)from)[1], ((u32 *)from)[2], ((u32 *)from)[3]);
  Lanes<char> value = {};
#pragma unroll
  for (int i = 0; i < 16; i++)
    if (i < len) value.each[i] = from[i];
  return value.all;
}

__device__ __noinline__ void store_some(char *to, uint4 all, int len) {
  Lanes<char> value = {all};
  if (len >= 16 && (u64)to % 4 == 0) {
    ((u32 *)to)[0] = all.x, ((u32 *)to)[1] = all.y, ((u32 *)to)[2] = all.z, ((u32 *)to)[3] = all.w;
    return;
  }
#pragma unroll
  for (int i = 0; i < 16; i++)
    if (i < len) to[i] = value.each[i];
}

// Nothing is read twice, so whole vectors pass the multiprocessor's cache by, or are the first to leave it.
template <bool IS_WHOLE> __device__ __forceinline__ uint4 load(const char *base, int at, int end, bool streams = false) {
  uint4 v = {};
  if (!IS_WHOLE) return load_some(base + at, end - at);
  if (at < end)
    asm volatile("{.reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4]; @!p ld.global.cg.v4.u32 {%0, %1, %2, %3}, [%4];}"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(base + at), "r"((u32)streams) : "memory");
  return v;
}

template <bool IS_WHOLE> __device__ __forceinline__ void store(char *base, int at, int end, uint4 v, bool streams = false) {
  if (!IS_WHOLE) store_some(base + at, v, end - at);
  else if (at < end)
    asm volatile("{.reg .pred p; setp.ne.u32 p, %5, 0; @p st.global.cs.v4.u32 [%4], {%0, %1, %2, %3}; @!p st.global.v4.u32 [%4], {%0, %1, %2, %3};}"
                 ::"r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w), "l"(base + at), "r"((u32)streams) : "memory");
}

// Does the bytes from `begin` to `end`, as a narrow range counts them. A thread has UNITS vectors of each source in flight.
template <bool IS_HALF, bool IS_WHOLE> __device__ __forceinline__ void sweep(const Ends &ends, Math math, int begin, int end) {
  const int WIDTH = IS_HALF ? 2 : 1, UNITS = IS_WHOLE ? 4 / WIDTH : 1, VECTORS = UNITS * WIDTH, STRIDE = 16 * THREADS;
  bool adds_floats = (IS_HALF || math.type == F32) && (math.op == SUM || math.op == AVERAGE);
#pragma unroll 1
  for (int at = begin + 16 * threadIdx.x; at < end; at += UNITS * STRIDE) {
    uint4 sums[VECTORS];
#pragma unroll 1
    for (u32 i = 0; i < ends.source_count; i++) {
      uint4 v[VECTORS];
      const char *source = ends.sources[i];
      if (IS_HALF && ends.is_wide[i]) {
#pragma unroll
        for (int k = 0; k < VECTORS; k++) v[k] = load<IS_WHOLE>(source, 2 * (at + k / 2 * STRIDE) + k % 2 * 16, 2 * end);
      } else {
#pragma unroll
        for (int k = 0; k < UNITS; k++) v[k * WIDTH] = load<IS_WHOLE>(source, at + k * STRIDE, end, i == ends.streamed_source);
#pragma unroll
        for (int k = 0; IS_HALF && k < VECTORS; k += 2) {
          uint4 pairs = v[k], &low = v[k], &high = v[k + WIDTH - 1];
          widen(math.type, pairs.x, low.x, low.y), widen(math.type, pairs.y, low.z, low.w);
          widen(math.type, pairs.z, high.x, high.y), widen(math.type, pairs.w, high.z, high.w);
        }
      }
#pragma unroll
      for (int k = 0; k < VECTORS; k++)
        sums[k] = i == 0 ? v[k] : adds_floats ? fold_as<float, float>(SUM, sums[k], v[k]) : fold(math, sums[k], v[k]);
    }
    if (ends.divisor > 1) {
#pragma unroll
      for (int k = 0; k < VECTORS; k++) sums[k] = divide(math.type, sums[k], ends.divisor);
    }
    bool is_wide = IS_HALF && ends.has_wide_sinks;
#pragma unroll
    for (int k = 0; IS_HALF && k < VECTORS; k += 2) {
      uint4 low = sums[k], high = sums[k + WIDTH - 1];
      if (!is_wide)
        sums[k] = make_uint4(narrow(math.type, low.x, low.y), narrow(math.type, low.z, low.w), narrow(math.type, high.x, high.y), narrow(math.type, high.z, high.w));
    }
#pragma unroll 1
    for (u32 i = 0; i < ends.sink_count; i++) {
      char *sink = ends.sinks[i];
      if (is_wide) {
#pragma unroll
        for (int k = 0; k < VECTORS; k++) store<IS_WHOLE>(sink, 2 * (at + k / 2 * STRIDE) + k % 2 * 16, 2 * end, sums[k]);
      } else {
#pragma unroll
        for (int k = 0; k < UNITS; k++) store<IS_WHOLE>(sink, at + k * STRIDE, end, sums[k * WIDTH], i == ends.streamed_sink);
      }
    }
  }
}

// The whole block calls it, for at most 512 MiB. A single source is copied bit for bit.
__device__ __forceinline__ void combine(const Ends &ends, Math math, int len) {
  int whole = ends.is_aligned ? len & ~15 : 0;
  if ((math.type == F16 || math.type == BF16) && ends.source_count > 1) {
    sweep<true, true>(ends, math, 0, whole);
    sweep<true, false>(ends, math, whole, len);
  } else {
    sweep<false, true>(ends, math, 0, whole);
    sweep<false, false>(ends, math, whole, len);
  }
}
