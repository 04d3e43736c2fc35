// The decisions of greedy NMS: who goes first, and who suppresses whom.
#pragma once

#include <type_traits>

#include "geometry/rotated.h"
#include "nms/api.h"

namespace yf::nms {

template <class F>
struct Corners {
  F x1, y1, x2, y2;
};

using Box = Corners<float>;
using Rotated = RotatedBox<float>;

template <class F>
YF_INLINE F area(const Corners<F>& box) {
  return (box.x2 - box.x1) * (box.y2 - box.y1);
}

// Rounded step by step as in torchvision's CPU kernel. A NaN coordinate makes an area NaN, and this false.
template <class F>
YF_INLINE auto iou_exceeds(const Corners<F>& a, F a_area, const Corners<F>& b, F b_area, float threshold) {
  const F width = min(a.x2, b.x2) - max(a.x1, b.x1), height = min(a.y2, b.y2) - max(a.y1, b.y1);
  const F shared = width * height;
  return (width > 0.0f) & (height > 0.0f) & (shared / (a_area + b_area - shared) > threshold);
}

template <class F>
YF_INLINE auto iou_exceeds(const Corners<F>& a, const Corners<F>& b, float threshold) {
  return iou_exceeds(a, area(a), b, area(b), threshold);
}

// The same IoU as a value, which is 0 where iou_exceeds() could never hold.
template <class F>
YF_INLINE F iou(const Corners<F>& a, const Corners<F>& b) {
  const F width = min(a.x2, b.x2) - max(a.x1, b.x1), height = min(a.y2, b.y2) - max(a.y1, b.y1);
  const F shared = width * height, ratio = shared / (area(a) + area(b) - shared);
  return select((width > 0.0f) & (height > 0.0f) & (ratio > 0.0f), ratio, 0.0f);
}

// Any other box has an IoU of 0 or NaN with everything, and no IoU is above 1.
template <class F>
YF_INLINE auto can_overlap(const Corners<F>& box, float threshold) {
  return (box.x2 > box.x1) & (area(box) > 0.0f) & (area(box) < (threshold < 1.0f ? kInfinity : 0.0f));
}

template <class AnyBox = Box>
YF_INLINE AnyBox read_box(Data data, int64_t offset, int64_t stride) {
  const auto read = [](auto column) __attribute__((always_inline)) {
    if constexpr (std::is_same_v<AnyBox, Box>) {
      return Box{column(0), column(1), column(2), column(3)};
    } else {
      return Rotated{column(0), column(1), column(2), column(3), column(4)};
    }
  };
  if (data.type == DType::kFloat32) {
    if (AnyBox box; kPrefetches && stride == 1) {  // a CPU moves it whole
      memcpy(&box, static_cast<const float*>(data.address) + offset, sizeof box);
      return box;
    }
    return read([=](int k) { return static_cast<const float*>(data.address)[offset + k * stride]; });
  }
  return read([=](int k) {
    return widen(data.type, static_cast<const uint16_t*>(data.address)[offset + k * stride]);
  });
}

YF_INLINE int64_t read_group(const Tensor& groups, int64_t index) {
  const int64_t offset = index * groups.stride[0];
  return groups.data.type == DType::kInt64 ? static_cast<const int64_t*>(groups.data.address)[offset]
                                           : static_cast<const int32_t*>(groups.data.address)[offset];
}

// A candidate. Ascending keys are descending scores, NaN last, and then ascending ids. In a list the id is
// the box's index, and in an image it is index * classes + label.
using Key = int64_t;
constexpr Key kLowestKey = INT64_MIN, kHighestKey = INT64_MAX;  // no candidate has either

// Integers in the reverse order of the floats with these bits.
YF_INLINE int32_t descending(int32_t bits) { return bits ^ (~(bits >> 31) | INT32_MIN); }

YF_INLINE Key make_key(float score, int32_t id) {
  const int32_t rank = is_nan(score) ? INT32_MAX : descending(to_bits(score + 0.0f));  // -0 ties with 0
  return Key{rank} * (Key{1} << 32) + id;
}

YF_INLINE Key read_key(const Tensor& scores, int64_t index) {
  return make_key(get(scores.data, index * scores.stride[0]), index);
}

YF_INLINE int32_t id_of(Key key) { return static_cast<int32_t>(key & INT32_MAX); }

YF_INLINE float score_of(Key key) {
  const auto rank = static_cast<int32_t>(key >> 32);
  return from_bits(rank < 0 ? ~rank : rank | INT32_MIN);
}

YF_INLINE bool is_allowed(const Options& options, uint32_t id, uint32_t classes) {
  return !options.allowed || (options.allowed[id % classes / 64] >> (id % classes % 64) & 1);
}

template <class AnyBox>
YF_INLINE void write_detection(const Detections& found, int64_t image, int32_t place, const AnyBox& box,
                               float score, int32_t label, int32_t index) {
  const int64_t at = image * found.limit + place;
  reinterpret_cast<AnyBox*>(found.boxes)[at] = box;
  found.scores[at] = score;
  found.labels[at] = label;
  found.indices[at] = index;
}

template <class AnyBox>
YF_INLINE void write_padding(const Detections& found, int64_t image, int32_t place) {
  write_detection(found, image, place, AnyBox{}, 0.0f, -1, -1);
}

}  // namespace yf::nms
