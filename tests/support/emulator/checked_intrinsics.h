// AddressSanitizer does not see masked loads, stores and gathers. Included ahead of every source, this makes
// each of them read its active lanes in plain C++ first.
#pragma once

#ifdef __AVX2__
#include <immintrin.h>

#include <cstddef>
#include <cstdint>

namespace checked {

template <class Item>
__attribute__((noinline)) void touch(const void* first, uint32_t lanes, const int32_t* indices = nullptr,
                                     ptrdiff_t scale = sizeof(Item)) {
  for (; lanes; lanes &= lanes - 1) {
    const int lane = __builtin_ctz(lanes);
    const auto bytes = static_cast<const volatile char*>(first) + (indices ? indices[lane] : lane) * scale;
    [[maybe_unused]] const char ends[] = {bytes[0], bytes[sizeof(Item) - 1]};
  }
}

template <class Indices>
void gather(const void* first, uint32_t lanes, Indices indices, int scale) {
  touch<float>(first, lanes, reinterpret_cast<const int32_t*>(&indices), scale);
}

}  // namespace checked

// Without optimisation GCC's gathers are macros themselves; the sanitized builds use -Og.
#define CHECKED(check, name, ...) (checked::check, (name)(__VA_ARGS__))
#define LANES_OF(mask) _mm256_movemask_ps((__m256)(mask))
#define _mm256_maskload_ps(at, mask) CHECKED(touch<float>(at, LANES_OF(mask)), _mm256_maskload_ps, at, mask)
#define _mm256_maskstore_ps(at, mask, x) \
  CHECKED(touch<float>(at, LANES_OF(mask)), _mm256_maskstore_ps, at, mask, x)
#define _mm256_mask_i32gather_ps(rest, at, indices, mask, scale)                                         \
  CHECKED(gather(at, LANES_OF(mask), indices, scale), _mm256_mask_i32gather_ps, rest, at, indices, mask, \
          scale)
#define _mm512_maskz_loadu_ps(mask, at) CHECKED(touch<float>(at, mask), _mm512_maskz_loadu_ps, mask, at)
#define _mm512_mask_storeu_ps(at, mask, x) CHECKED(touch<float>(at, mask), _mm512_mask_storeu_ps, at, mask, x)
#define _mm512_mask_i32gather_ps(rest, mask, indices, at, scale) \
  CHECKED(gather(at, mask, indices, scale), _mm512_mask_i32gather_ps, rest, mask, indices, at, scale)
#define _mm_maskz_loadu_epi8(mask, at) CHECKED(touch<int8_t>(at, mask), _mm_maskz_loadu_epi8, mask, at)
#define _mm_mask_storeu_epi8(at, mask, x) CHECKED(touch<int8_t>(at, mask), _mm_mask_storeu_epi8, at, mask, x)
#define _mm256_maskz_loadu_epi16(mask, at) \
  CHECKED(touch<int16_t>(at, mask), _mm256_maskz_loadu_epi16, mask, at)
#define _mm256_mask_storeu_epi16(at, mask, x) \
  CHECKED(touch<int16_t>(at, mask), _mm256_mask_storeu_epi16, at, mask, x)
#endif
