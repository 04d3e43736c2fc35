// Lanes on the CPU: a team is one thread, and its lanes are those of a SIMD register.
//
// Code written on this interface also runs on a GPU (cuda/lanes.h), where a team is a warp. So all lanes
// of a team take the same branches, combine masks with & | and !, and leave single writes to the leader.
#pragma once

#ifdef __SSE2__
#include <immintrin.h>
#endif

#include "platform/scalar.h"

namespace yf {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint8_t Bytes __attribute__((vector_size(kLanes)));
using Mask = Ints;  // what a comparison gives: -1 or 0

constexpr uint32_t kAllLanes = (1u << kLanes) - 1;
constexpr bool kPrefetches = true;

// A block is a group of teams that share one task, and can pass values through YF_BLOCK_SHARED variables.
// Here it is a single team.
constexpr int kBlockTeams = 1;
#define YF_BLOCK_SHARED
YF_INLINE int team_index() { return 0; }
YF_INLINE void sync_teams() {}

YF_INLINE Floats splat(float x) { return x - Floats{}; }
YF_INLINE Ints splat(int32_t x) { return x - Ints{}; }
YF_INLINE Ints to_bits(Floats x) { return (Ints)x; }
YF_INLINE Floats from_bits(Ints x) { return (Floats)x; }
YF_INLINE Floats to_float(Ints x) { return __builtin_convertvector(x, Floats); }
YF_INLINE Ints truncate(Floats x) { return __builtin_convertvector(x, Ints); }
YF_INLINE Floats abs(Floats x) { return from_bits(to_bits(x) & 0x7fffffff); }

YF_INLINE Ints lane_index() {
  static constexpr int32_t kIndices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  Ints index;
  memcpy(&index, kIndices, sizeof index);
  return index;
}

YF_INLINE bool is_leader() { return true; }
YF_INLINE void sync_lanes() {}
YF_INLINE float at_lane(Floats x, int lane) { return x[lane]; }
YF_INLINE int32_t at_lane(Ints x, int lane) { return x[lane]; }

#if defined(__AVX512F__)
YF_INLINE uint32_t lane_bits(Mask mask) { return _mm512_movepi32_mask((__m512i)mask); }
YF_INLINE Floats sqrt(Floats x) { return _mm512_maskz_sqrt_ps(kAllLanes, x); }
YF_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
#elif defined(__AVX2__)
YF_INLINE uint32_t lane_bits(Mask mask) { return _mm256_movemask_ps((__m256)mask); }
YF_INLINE Floats sqrt(Floats x) { return _mm256_sqrt_ps(x); }
YF_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
#else
YF_INLINE uint32_t lane_bits(Mask mask) {
#ifdef __SSE2__
  return _mm_movemask_ps((__m128)mask);
#else
  return (mask[0] & 1) | (mask[1] & 2) | (mask[2] & 4) | (mask[3] & 8);
#endif
}
YF_INLINE Floats sqrt(Floats x) { return Floats{sqrtf(x[0]), sqrtf(x[1]), sqrtf(x[2]), sqrtf(x[3])}; }
YF_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
#endif

YF_INLINE int lowest_bit(uint32_t bits) { return __builtin_ctz(bits); }
YF_INLINE int count_bits(uint32_t bits) { return __builtin_popcount(bits); }

// Lane i gets lane from[i].
template <class V>
YF_INLINE V permute_lanes(V x, Ints from) {
#ifdef __clang__
  V permuted;
  for (int i = 0; i < kLanes; ++i) permuted[i] = x[from[i]];
  return permuted;
#else
  return __builtin_shuffle(x, from);
#endif
}

// Combines all lanes in a fixed order.
template <int kDistance = kLanes / 2, class V, class Combine>
YF_INLINE auto fold_lanes(V x, Combine combine) {
  if constexpr (kDistance == 0) {
    return +x[0];
  } else {
    return fold_lanes<kDistance / 2>(combine(x, permute_lanes(x, lane_index() ^ kDistance)), combine);
  }
}

// Lane i reads from[i] where the mask is set, and is 0 elsewhere.
YF_INLINE Floats load(const float* from, Mask mask) {
#if defined(__AVX512F__)
  return _mm512_maskz_loadu_ps(lane_bits(mask), from);
#elif defined(__AVX2__)
  return _mm256_maskload_ps(from, (__m256i)mask);
#else
  Floats x{};
  if (lane_bits(mask) == kAllLanes) {
    memcpy(&x, from, sizeof x);
  } else {
    for (int i = 0; i < kLanes; ++i) {
      if (mask[i]) memcpy(reinterpret_cast<float*>(&x) + i, from + i, sizeof(float));
    }
  }
  return x;
#endif
}

YF_INLINE void store(float* to, Mask mask, Floats x) {
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(to, lane_bits(mask), x);
#else
  if (lane_bits(mask) == kAllLanes) {  // AMD's masked store is many times slower
    memcpy(to, &x, sizeof x);
    return;
  }
#ifdef __AVX2__
  _mm256_maskstore_ps(to, (__m256i)mask, x);
#else
  for (int i = 0; i < kLanes; ++i) {
    if (mask[i]) memcpy(to + i, reinterpret_cast<const float*>(&x) + i, sizeof(float));
  }
#endif
#endif
}

YF_INLINE Ints load(const int32_t* from, Mask mask) {
  return to_bits(load(reinterpret_cast<const float*>(from), mask));
}
YF_INLINE void store(int32_t* to, Mask mask, Ints x) {
  store(reinterpret_cast<float*>(to), mask, from_bits(x));
}

YF_INLINE Ints load_bytes(const uint8_t* from, Mask mask) {
#ifdef __AVX512F__
  return (Ints)_mm512_maskz_cvtepu8_epi32(kAllLanes, _mm_maskz_loadu_epi8(lane_bits(mask), from));
#else
  Bytes bytes{};
  if (lane_bits(mask) == kAllLanes) {
    memcpy(&bytes, from, sizeof bytes);
  } else {
    for (uint32_t bits = lane_bits(mask); bits; bits &= bits - 1)
      bytes[lowest_bit(bits)] = from[lowest_bit(bits)];
  }
  return __builtin_convertvector(bytes, Ints);
#endif
}

// Writes 1 where `set` is, and 0 elsewhere.
YF_INLINE void store_bytes(uint8_t* to, Mask mask, Mask set) {
  const Bytes bytes = __builtin_convertvector(set & 1, Bytes);
#ifdef __AVX512F__
  _mm_mask_storeu_epi8(to, lane_bits(mask), (__m128i)bytes);
#else
  if (lane_bits(mask) == kAllLanes) {
    memcpy(to, &bytes, sizeof bytes);
  } else {
    for (uint32_t bits = lane_bits(mask); bits; bits &= bits - 1)
      to[lowest_bit(bits)] = bytes[lowest_bit(bits)];
  }
#endif
}

// Lane i reads from[index[i]] where the mask is set, and is 0 elsewhere. Indices count kScale bytes.
template <int kScale = 4>
YF_INLINE Floats gather(const float* from, Ints index, Mask mask) {
#if defined(__AVX512F__)
  return _mm512_mask_i32gather_ps(Floats{}, lane_bits(mask), (__m512i)index, from, kScale);
#elif defined(__AVX2__)
  return _mm256_mask_i32gather_ps(Floats{}, from, (__m256i)index, (__m256)mask, kScale);
#else
  static_assert(kScale == sizeof(float));
  Floats x{};
  for (int i = 0; i < kLanes; ++i) {
    if (mask[i]) memcpy(reinterpret_cast<float*>(&x) + i, from + index[i], sizeof(float));
  }
  return x;
#endif
}

YF_INLINE Ints gather(const int32_t* from, Ints index, Mask mask) {
  return to_bits(gather(reinterpret_cast<const float*>(from), index, mask));
}

namespace detail {

typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));

YF_INLINE Floats widen(DType type, Halves bits) {
  if (type == DType::kBFloat16) return from_bits(__builtin_convertvector(bits, Ints) << 16);
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(kAllLanes, (__m256i)bits);
#elif defined(__AVX2__)
  return _mm256_cvtph_ps((__m128i)bits);
#else
  return Floats{from_float16(bits[0]), from_float16(bits[1]), from_float16(bits[2]), from_float16(bits[3])};
#endif
}

YF_INLINE Halves narrow(DType type, Floats x) {
  if (type == DType::kBFloat16) return __builtin_convertvector(round_to_bfloat16(to_bits(x)), Halves);
#if defined(__AVX512F__)
  return (Halves)_mm512_maskz_cvtps_ph(kAllLanes, x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
  return (Halves)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#else
  return Halves{to_float16(x[0]), to_float16(x[1]), to_float16(x[2]), to_float16(x[3])};
#endif
}

template <class T, class V>
YF_INLINE void scatter(T* to, int64_t stride, uint32_t bits, V x) {
  if (bits == kAllLanes) {
    for (int i = 0; i < kLanes; ++i) to[i * stride] = x[i];
  } else {
    for (; bits; bits &= bits - 1) to[lowest_bit(bits) * stride] = x[lowest_bit(bits)];
  }
}

// The rarer layouts are out of line, which keeps the kernels small.
__attribute__((noinline)) inline Floats load_apart(Data data, int64_t offset, int64_t stride, Mask mask) {
#ifdef __AVX2__
  const uint32_t active = lane_bits(mask);
  if (item_size(data.type) == 2 && stride > 0 && stride < INT32_MAX / kLanes && count_bits(active) > 1) {
    // Only words can be gathered. To stay inside the tensor, the first lane takes the word that begins with
    // its element, and the others the word that ends with theirs.
    const Ints back = lane_index() > lowest_bit(active),
               at = lane_index() * static_cast<int32_t>(stride) + back;
    const auto from = reinterpret_cast<const float*>(static_cast<const uint16_t*>(data.address) + offset);
    const Ints words = to_bits(gather<2>(from, at, mask));
    return widen(data.type, __builtin_convertvector(words >> (back & 16), Halves));
  }
#endif
  Floats x{};
  for (uint32_t bits = lane_bits(mask); bits; bits &= bits - 1) {
    x[lowest_bit(bits)] = get(data, offset + lowest_bit(bits) * stride);
  }
  return x;
}

__attribute__((noinline)) inline void store_apart(Data data, int64_t offset, int64_t stride, uint32_t bits,
                                                  Floats x) {
  if (data.type == DType::kFloat32)
    return scatter(static_cast<float*>(data.address) + offset, stride, bits, x);
  scatter(static_cast<uint16_t*>(data.address) + offset, stride, bits, narrow(data.type, x));
}

}  // namespace detail

// Lane i reads the element at offset + i * stride where the mask is set, and is 0 elsewhere.
YF_INLINE Floats load(Data data, int64_t offset, int64_t stride, Mask mask) {
  if (__builtin_expect(data.type == DType::kFloat32, 1)) {
    const float* from = static_cast<const float*>(data.address) + offset;
    if (__builtin_expect(stride == 1, 1)) return load(from, mask);
    if (stride < INT32_MAX / kLanes) return gather(from, lane_index() * static_cast<int32_t>(stride), mask);
  } else if (stride == 1 && data.type != DType::kFloat64) {
    const uint16_t* from = static_cast<const uint16_t*>(data.address) + offset;
#ifdef __AVX512F__
    return detail::widen(data.type, (detail::Halves)_mm256_maskz_loadu_epi16(lane_bits(mask), from));
#else
    if (detail::Halves bits; lane_bits(mask) == kAllLanes) {
      memcpy(&bits, from, sizeof bits);
      return detail::widen(data.type, bits);
    }
#endif
  }
  return detail::load_apart(data, offset, stride, mask);
}

YF_INLINE void store(Data data, int64_t offset, int64_t stride, Mask mask, Floats x) {
  if (__builtin_expect(stride == 1, 1)) {
    if (__builtin_expect(data.type == DType::kFloat32, 1)) {
      return store(static_cast<float*>(data.address) + offset, mask, x);
    }
    uint16_t* to = static_cast<uint16_t*>(data.address) + offset;
#ifdef __AVX512F__
    return _mm256_mask_storeu_epi16(to, lane_bits(mask), (__m256i)detail::narrow(data.type, x));
#else
    if (lane_bits(mask) == kAllLanes) {
      const detail::Halves bits = detail::narrow(data.type, x);
      memcpy(to, &bits, sizeof bits);
      return;
    }
#endif
  }
  detail::store_apart(data, offset, stride, lane_bits(mask), x);
}

// An offset for each lane, for elements that lie no one stride apart.
struct Offsets {
  int64_t of[kLanes];
};

// a * a_stride + b * b_stride
YF_INLINE Offsets lane_offsets(Ints a, int64_t a_stride, Ints b, int64_t b_stride) {
  Offsets offsets;
  for (int i = 0; i < kLanes; ++i) offsets.of[i] = a[i] * a_stride + b[i] * b_stride;
  return offsets;
}

namespace detail {

// `count` vectors, `channel` apart. Idle lanes repeat an active one: a loop over the set bits would
// mispredict, and so wait for one cache miss after the other.
__attribute__((noinline)) inline void load_each(Data data, int64_t offset, const Offsets& offsets,
                                                int64_t channel, Mask mask, int count, Floats* x) {
  const uint32_t bits = lane_bits(mask);
  Offsets safe;
  for (int i = 0; i < kLanes; ++i)
    safe.of[i] = select(mask[i], offsets.of[i], offsets.of[bits ? lowest_bit(bits) : 0]);
  for (int k = 0; k < count; ++k, offset += channel) {
    Floats values{};
    if (bits && data.type == DType::kFloat32) {
      const float* from = static_cast<const float*>(data.address) + offset;
      for (int i = 0; i < kLanes; ++i) values[i] = from[safe.of[i]];
    } else if (bits) {
      const uint16_t* from = static_cast<const uint16_t*>(data.address) + offset;
      Halves halves{};
      for (int i = 0; i < kLanes; ++i) halves[i] = from[safe.of[i]];
      values = widen(data.type, halves);
    }
    x[k] = select(mask, values, 0.0f);
  }
}

template <class V, class T>
YF_INLINE void store_each(T* to, const Offsets& offsets, uint32_t bits, V x) {
  for (; bits; bits &= bits - 1) to[offsets.of[lowest_bit(bits)]] = x[lowest_bit(bits)];
}

}  // namespace detail

// These two take float32, float16 and bfloat16.
YF_INLINE Floats load(Data data, int64_t offset, const Offsets& offsets, Mask mask) {
  Floats x;
  detail::load_each(data, offset, offsets, 0, mask, 1, &x);
  return x;
}

__attribute__((noinline)) inline void store(Data data, int64_t offset, const Offsets& offsets, Mask mask,
                                            Floats x) {
  if (data.type == DType::kFloat32) {
    return detail::store_each(static_cast<float*>(data.address) + offset, offsets, lane_bits(mask), x);
  }
  uint16_t* to = static_cast<uint16_t*>(data.address) + offset;
  detail::store_each(to, offsets, lane_bits(mask), detail::narrow(data.type, x));
}

// x[i] = load(data, offset + i * channel, stride or offsets, mask). A GPU sends off
// all these loads before it waits for the first.
template <int kCount>
YF_INLINE void load_batch(Data data, int64_t offset, int64_t stride, int64_t channel, Mask mask,
                          Floats (&x)[kCount]) {
  if (data.type == DType::kFloat32 && stride == 1) {
    const float* from = static_cast<const float*>(data.address) + offset;
    YF_UNROLL
    for (int i = 0; i < kCount; ++i) x[i] = load(from + i * channel, mask);
  } else {
    YF_NO_UNROLL
    for (int i = 0; i < kCount; ++i) x[i] = load(data, offset + i * channel, stride, mask);
  }
}

template <int kCount>
YF_INLINE void load_batch(Data data, int64_t offset, const Offsets& offsets, int64_t channel, Mask mask,
                          Floats (&x)[kCount]) {
  detail::load_each(data, offset, offsets, channel, mask, kCount, x);
}

// Each set lane does action(lane) on its own, so the action cannot use what needs the whole team.
template <class Action>
YF_INLINE void each_lane(Mask mask, Action action) {
  for (uint32_t bits = lane_bits(mask); bits; bits &= bits - 1) action(lowest_bit(bits));
}

// Within each_lane: that lane's value.
template <class V>
YF_INLINE auto own(V x, int lane) {
  return +x[lane];
}

// Each set lane, lowest first, puts its value in cells[index] and gets what was there. No other team may use
// those cells meanwhile.
YF_INLINE Ints exchange_in_order(int32_t* cells, Ints index, Mask mask, Ints values) {
  Ints earlier{};
  each_lane(mask, [&](int lane) {
    earlier = select(lane_index() == lane, cells[index[lane]], earlier);
    cells[index[lane]] = values[lane];
  });
  return earlier;
}

// Zeroes `runs` runs of consecutive elements, `stride` apart. Lanes must sync before they write there again.
YF_INLINE void clear(Data data, int64_t offset, int64_t length, int64_t runs, int64_t stride) {
  const int64_t size = item_size(data.type);
  for (int64_t run = 0; run < runs; ++run) {
    memset(static_cast<char*>(data.address) + (offset + run * stride) * size, 0, length * size);
  }
}

// Starts to fetch elements, which need not exist. AMD's prefetchers learn nothing from masked loads, so even
// consecutive elements need this: it makes a streaming pass several times faster.
YF_INLINE void prefetch(Data data, int64_t offset, int64_t stride, int64_t count) {
  const uintptr_t size = item_size(data.type), hop = max(stride * size, uintptr_t{64});
  uintptr_t at = reinterpret_cast<uintptr_t>(data.address) + offset * size;
  const uintptr_t last = at + (count - 1) * stride * size;
  for (; at < last; at += hop) __builtin_prefetch(reinterpret_cast<const void*>(at));
  __builtin_prefetch(reinterpret_cast<const void*>(last));
}

// Four values a lane, from consecutive elements in no stated order. A GPU moves them in one instruction.
struct Wide {
  Floats part[4];
};

YF_INLINE bool can_be_wide(Data, int64_t) { return true; }

// How many Wides, one after the other in memory, a streaming pass loads before it uses the first.
constexpr int kWidesAtOnce = 1;

YF_INLINE void load_wides(Data data, int64_t offset, Wide (&x)[kWidesAtOnce]) {
  prefetch(data, offset + 1024, 1, 3 * kLanes + 1);
  const auto part = [&](int i) { return load(data, offset + i * kLanes, 1, splat(-1)); };
  x[0] = {{part(0), part(1), part(2), part(3)}};
}

YF_INLINE void store_wide(Data data, int64_t offset, const Wide& x) {
  for (int i = 0; i < 4; ++i) store(data, offset + i * kLanes, 1, splat(-1), x.part[i]);
}

}  // namespace yf
