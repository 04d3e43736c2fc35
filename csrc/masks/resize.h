// Bilinear resizing, as torch's interpolate does it without aligned corners or antialiasing.
#pragma once

#include "masks/planes.h"

namespace yf {

// What an output pixel reads along one axis: `low`, and `high` with the weight `share`.
template <class F>
struct Taps {
  decltype(truncate(F{})) low, high;
  F share;

  YF_INLINE F weight_of(decltype(low) source) const {
    return select(low == source, 1.0f - share, 0.0f) + select(high == source, share, 0.0f);
  }

  template <class V>
  YF_INLINE V mix(V at_low, V at_high) const {
    return (1.0f - share) * at_low + share * at_high;
  }
};

struct Axis {
  int32_t from, to;  // sizes
  float scale;

  Axis(int32_t from, int32_t to) : from(from), to(to), scale(to_float(from) / to_float(to)) {}

  template <class I>
  YF_INLINE auto taps(I output) const {
    const auto position = max(scale * (to_float(output) + 0.5f) - 0.5f, 0.0f);
    const I low = min(truncate(position), from - 1);
    return Taps<std::decay_t<decltype(position)>>{low, from == to ? low : min(low + 1, from - 1),
                                                  position - to_float(low)};
  }

  // The first output whose `low` is `source` or more, or else `to`.
  YF_INLINE int32_t first_reading(int32_t source) const {
    if (source >= from) return to;
    int32_t output = source <= 0 ? 0 : clamp(truncate((to_float(source) + 0.5f) / scale) - 2, 0, to);
    while (output < to && taps(output).low < source) ++output;
    return output;
  }
};

// `from` at the size of `like`, as float32 in scratch memory.
Planes resized(Device& device, const Planes& from, const Planes& like);

// Writes the gradient of what was resized, given that of the result, which is contiguous float32.
void resize_backward(Device& device, const Planes& of_result, const Planes& of_source);

}  // namespace yf
