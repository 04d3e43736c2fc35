// Moving a tensor's elements, of any type and stride, between memory and a CPU's lanes.
#pragma once

#include "lanes.h"

namespace yf {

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
  if (bits == kAllLanes) {
    for (int i = 0; i < kLanes; ++i) to[offsets.of[i]] = x[i];
  } else {
    for (; bits; bits &= bits - 1) to[offsets.of[lowest_bit(bits)]] = x[lowest_bit(bits)];
  }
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

// Zeroes memory without reading it into the cache, which takes a third of the time. Storing there soon after
// is slower. Other threads see the zeros only after end_streaming().
YF_INLINE void stream_zeros(char* at, size_t bytes) {
#ifdef __SSE2__
  char* const end = at + bytes;
  const size_t to_line = min(-reinterpret_cast<uintptr_t>(at) & 63, bytes);
  if (to_line) memset(at, 0, to_line);
  for (at += to_line; end - at >= 64; at += 64) {
    for (int i = 0; i < 4; ++i) _mm_stream_si128(reinterpret_cast<__m128i*>(at) + i, _mm_setzero_si128());
  }
  bytes = end - at;
#endif
  if (bytes) memset(at, 0, bytes);
}

YF_INLINE void end_streaming() {
#ifdef __SSE2__
  _mm_sfence();
#endif
}

// From this size on, a tensor will have left the cache before anything reads it.
constexpr int64_t kStreamedBytes = 16 << 20;

// Zeroes `runs` runs of consecutive elements, `stride` apart. Lanes must sync before they write there again.
YF_INLINE void clear(Data data, int64_t offset, int64_t length, int64_t runs, int64_t stride, bool streams) {
  const int64_t size = item_size(data.type);
  for (int64_t run = 0; run < runs; ++run) {
    char* at = static_cast<char*>(data.address) + (offset + run * stride) * size;
    if (streams && length * size >= 512) {
      stream_zeros(at, length * size);
    } else {
      memset(at, 0, length * size);
    }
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

// A few values a lane, from consecutive elements in no stated order. A GPU moves them in one instruction.
struct Wide {
  static constexpr int kParts = kLanes == 16 ? 8 : 4;  // as many as the registers allow
  Floats part[kParts];
};

YF_INLINE bool can_be_wide(Data, int64_t) { return true; }

// How many Wides, one after the other in memory, a streaming pass loads before it uses the first.
constexpr int kWidesAtOnce = 1;

// Masked moves, even of all lanes, stream at half the speed.
YF_INLINE void load_wides(Data data, int64_t offset, Wide (&x)[kWidesAtOnce]) {
  if (data.type == DType::kFloat32) {
    const float* from = static_cast<const float*>(data.address) + offset;
    YF_UNROLL
    for (int i = 0; i < Wide::kParts; ++i) {
      if (i * kLanes % 16 == 0) prefetch(data, offset + 1024 + i * kLanes, 1, 1);
      memcpy(&x[0].part[i], from + i * kLanes, sizeof(Floats));
    }
    return;
  }
  prefetch(data, offset + 1024, 1, (Wide::kParts - 1) * kLanes + 1);
  YF_UNROLL
  for (int i = 0; i < Wide::kParts; ++i) x[0].part[i] = load(data, offset + i * kLanes, 1, splat(-1));
}

YF_INLINE void store_wide(Data data, int64_t offset, const Wide& x) {
  if (data.type == DType::kFloat32) {
    float* to = static_cast<float*>(data.address) + offset;
    YF_UNROLL
    for (int i = 0; i < Wide::kParts; ++i) {
      if (i * kLanes % 16 == 0) prefetch(data, offset + 512 + i * kLanes, 1, 1);
      memcpy(to + i * kLanes, &x.part[i], sizeof(Floats));
    }
    return;
  }
  YF_UNROLL
  for (int i = 0; i < Wide::kParts; ++i) store(data, offset + i * kLanes, 1, splat(-1), x.part[i]);
}

}  // namespace yf
