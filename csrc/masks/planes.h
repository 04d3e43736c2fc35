// Stacks of images, such as prototypes and masks, and rectangles of their pixels.
#pragma once

#include "device.h"
#include "platform/maths.h"

// A GPU's arrays stay in registers only if their loops are unrolled whole. On a CPU that, and inlining
// what reads every type, would only take time to compile.
#ifdef __CUDACC__
#define YF_UNROLL_OVER_ARRAY YF_UNROLL
#define YF_OUTLINED_ON_CPU YF_INLINE
#else
#define YF_OUTLINED_ON_CPU __attribute__((noinline))
#define YF_UNROLL_OVER_ARRAY _Pragma("GCC unroll 2")
#endif

namespace yf {

// Where the two devices need the work cut differently.
constexpr bool kOnGpu = kBlockTeams > 1;

// [count, channels, height, width]. Python keeps a side below 2^15, so a plane's pixels fit an int32.
struct Planes {
  Data data;
  int64_t item, channel, row, column;  // strides
  int32_t count, channels, height, width;

  // Of a tensor with four dimensions, or with three and one channel.
  static Planes of(const Tensor& tensor) {
    const int last = tensor.dims - 1;
    const auto size = [&](int dim) { return static_cast<int32_t>(tensor.size[dim]); };
    return {tensor.data,         tensor.stride[0], tensor.stride[1],        tensor.stride[last - 1],
            tensor.stride[last], size(0),          last == 3 ? size(1) : 1, size(last - 1),
            size(last)};
  }

  // Of [N, channels, A], as planes of one row.
  static Planes of_points(const Tensor& tensor) {
    const auto size = [&](int dim) { return static_cast<int32_t>(tensor.size[dim]); };
    return {tensor.data, tensor.stride[0], tensor.stride[1], 0, tensor.stride[2], size(0), size(1),
            1,           size(2)};
  }

  // Contiguous scratch memory.
  template <class T>
  static Planes make(Device& device, DType type, int32_t count, int32_t channels, int32_t height,
                     int32_t width) {
    const int64_t plane = int64_t{height} * width;
    return {{device.scratch<T>(plane * channels * count), type},
            plane * channels,
            plane,
            width,
            1,
            count,
            channels,
            height,
            width};
  }

  bool has_size_of(const Planes& other) const { return height == other.height && width == other.width; }
  YF_SHARED int32_t pixels() const { return height * width; }

  YF_INLINE int64_t at(int64_t index, int64_t of_channel, int32_t y, int32_t x = 0) const {
    return index * item + of_channel * channel + y * row + x * column;
  }

  // The same planes with their rows joined into one, if the strides allow it.
  Planes flattened() const {
    if (row != width * column) return *this;
    return {data, item, channel, 0, column, count, channels, 1, pixels()};
  }
};

// For dense planes of floats.
inline void fill_with_zeros(Device& device, const Planes& planes) {
  device.fill(planes.data.address, 0,
              int64_t{planes.count} * planes.channels * planes.pixels() * item_size(planes.data.type));
}

// Cuts a plane into tasks of up to kTaskElements pixels: a few whole rows, or a piece of a long one.
struct Pieces {
  int32_t height, width, rows_each, per_row, count;

  explicit Pieces(const Planes& planes)
      : height(planes.height),
        width(planes.width),
        rows_each(max(kTaskElements / width, 1)),
        per_row(static_cast<int32_t>(ceil_div(width, kTaskElements))),
        count(static_cast<int32_t>(ceil_div(height, rows_each)) * per_row) {}

  int64_t pixels_each() const { return int64_t{height} * width / count; }

  // Calls visit(y, x, mask) for each vector of a piece's pixels.
  template <class Visit>
  YF_INLINE void walk(int32_t piece, Visit visit) const {
    const int32_t group = piece / per_row, left = (piece - group * per_row) * kTaskElements;
    const int32_t right = min(width, left + kTaskElements), bottom = min(height, (group + 1) * rows_each);
    for (int32_t y = group * rows_each; y < bottom; ++y) {
      for (int32_t x = left; x < right; x += kLanes) visit(y, x, first_lanes(right - x));
    }
  }
};

// get(), for every type.
YF_INLINE float get_number(Data data, int64_t offset) {
  if (data.type == DType::kUInt8) return static_cast<const uint8_t*>(data.address)[offset];
  if (data.type == DType::kInt32) return to_float(static_cast<const int32_t*>(data.address)[offset]);
  if (data.type == DType::kInt64)
    return static_cast<float>(static_cast<const int64_t*>(data.address)[offset]);
  return get(data, offset);
}

// Each set lane reads the element at offset_of(lane).
template <class OffsetOf>
YF_INLINE Floats gather_numbers(Data data, Mask mask, OffsetOf offset_of) {
  Floats x = splat(0.0f);
  each_lane(mask, [&](int lane) { x = select(lane_index() == lane, get_number(data, offset_of(lane)), x); });
  return x;
}

// load(), for every type.
YF_INLINE Floats load_numbers(Data data, int64_t offset, int64_t stride, Mask mask) {
  if constexpr (!kOnGpu) {
    if (data.type <= DType::kFloat64) return load(data, offset, stride, mask);
    if (stride == 1 && data.type == DType::kUInt8) {
      return to_float(load_bytes(static_cast<const uint8_t*>(data.address) + offset, mask));
    }
    if (stride == 1 && data.type == DType::kInt32) {
      return to_float(load(static_cast<const int32_t*>(data.address) + offset, mask));
    }
  }
  return gather_numbers(data, mask, [&](int lane) { return offset + lane * stride; });
}

// The pixels from (left, top) up to, and without, (right, bottom). I is int32_t, or Ints for one crop per
// lane.
template <class I>
struct CropOf {
  I left, top, right, bottom;

  YF_INLINE auto is_empty() const { return (left >= right) | (top >= bottom); }

  template <class J>
  YF_INLINE auto touches(const CropOf<J>& other) const {
    return (left < other.right) & (right > other.left) & (top < other.bottom) & (bottom > other.top);
  }
};

using Crop = CropOf<int32_t>;
using Crops = CropOf<Ints>;

YF_INLINE Crop at_lane(const Crops& crops, int lane) {
  return {at_lane(crops.left, lane), at_lane(crops.top, lane), at_lane(crops.right, lane),
          at_lane(crops.bottom, lane)};
}

// The pixels whose integer position is in a box, which is in pixels of `planes`. If there are none, as with a
// NaN, it is all 0, and so touches nothing.
template <class F>
YF_INLINE auto crop_to(F left, F top, F right, F bottom, int32_t height, int32_t width) {
  const auto valid = (left < right) & (top < bottom);
  const auto round_up = [&](F edge, int32_t size) {
    const F within = select(valid, clamp(edge, 0.0f, to_float(size)), 0.0f);
    const auto whole = truncate(within);
    return select(to_float(whole) < within, whole + 1, whole);
  };
  using I = decltype(truncate(left));
  const CropOf<I> crop{round_up(left, width), round_up(top, height), round_up(right, width),
                       round_up(bottom, height)};
  const auto empty = crop.is_empty();
  return CropOf<I>{select(empty, 0, crop.left), select(empty, 0, crop.top), select(empty, 0, crop.right),
                   select(empty, 0, crop.bottom)};
}

}  // namespace yf
