// Lanes on the CPU: a team is one thread, and its lanes are those of a SIMD register.
//
// Code written on this interface also runs on a GPU (cuda/lanes.h), where a team is a warp. So all lanes
// of a team take the same branches, combine masks with & | and !, and leave single writes to the leader.
#pragma once

#ifdef __SSE2__
#include <immintrin.h>
#endif

#include <array>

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

// As in scalar.h. Given a constant, GCC would compare and blend.
#if defined(__AVX512F__)
YF_INLINE Floats max(Floats a, float b) { return _mm512_maskz_max_ps(kAllLanes, splat(b), a); }
YF_INLINE Floats min(Floats a, float b) { return _mm512_maskz_min_ps(kAllLanes, splat(b), a); }
#elif defined(__AVX2__)
YF_INLINE Floats max(Floats a, float b) { return _mm256_max_ps(splat(b), a); }
YF_INLINE Floats min(Floats a, float b) { return _mm256_min_ps(splat(b), a); }
#endif
YF_INLINE Floats clamp(Floats x, float low, float high) { return min(max(x, low), high); }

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

// Writes the set lanes side by side, and may write rubbish in the rest of kLanes places.
template <class T, class V>
YF_INLINE void store_packed(T* to, uint32_t bits, V x) {
#ifdef __AVX512F__
  x = (V)_mm512_maskz_compress_epi32(bits, (__m512i)x);
#else
  static constexpr auto kSetLanes = [] {
    std::array<std::array<uint8_t, kLanes>, kAllLanes + 1> lists{};
    for (uint32_t set = 0; set <= kAllLanes; ++set) {
      for (uint8_t lane = 0, count = 0; lane < kLanes; ++lane) {
        if (set >> lane & 1) lists[set][count++] = lane;
      }
    }
    return lists;
  }();
  Bytes from;
  memcpy(&from, &kSetLanes[bits], sizeof from);
  x = permute_lanes(x, __builtin_convertvector(from, Ints));
#endif
  memcpy(to, &x, sizeof x);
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
  const uint32_t bits = lane_bits(mask);
  if (__builtin_constant_p(bits) && bits == kAllLanes) return _mm256_loadu_ps(from);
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

}  // namespace yf
