// The pass over all of the input: a warp tests the gates of kLanes boxes, and rates those that get through.
#pragma once

#include "device.h"
#include "nms/source.h"

namespace yf::nms {

// A sink (nms/source.h) that appends to one image's keys, in no fixed order.
struct Appender {
  Options options;
  int32_t classes;
  Key* keys;
  int32_t* count;

  YF_INLINE float bar(int32_t) const { return options.score_threshold; }

  YF_INLINE void offer(Floats scores, Mask passing, Ints id) const {
    passing = passing && is_allowed(options, id, classes);
    const uint32_t bits = lane_bits(passing);
    if (bits == 0) return;
    const int32_t start = at_lane(is_leader() ? atomic_add(count, count_bits(bits)) : 0, 0);
    if (passing) keys[start + count_bits(bits & ((1u << lane_index()) - 1))] = make_key(scores, id);
  }
};

// Bit i says that the i-th value in these 16 bytes is above the bar.
YF_INLINE uint32_t values_above(uint4 packet, DType type, float bar) {
  const uint32_t words[] = {packet.x, packet.y, packet.z, packet.w};
  uint32_t bits = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (type == DType::kFloat32) {
      bits |= uint32_t{bit_cast<float>(words[i]) > bar} << i;
    } else {
      const bool half = type == DType::kFloat16;
      const float low = half ? from_float16(words[i] & 0xffff) : bit_cast<float>(words[i] << 16);
      const float high = half ? from_float16(words[i] >> 16) : bit_cast<float>(words[i] & 0xffff0000);
      bits |= (uint32_t{low > bar} | uint32_t{high > bar} << 1) << 2 * i;
    }
  }
  return bits;
}

// Bit i says that box i of the gate's first kLanes has a value above the bar.
YF_INLINE uint32_t open_boxes(const Gate& gate, float bar) {
  if (gate.channels == 0) return lane_bits(first_lanes(gate.count));
  const DType type = gate.data.type;
  const int shift = type == DType::kFloat32 ? 2 : 3;  // a packet holds 1 << shift values
  const char* start = static_cast<const char*>(gate.data.address) + gate.offset * item_size(type);
  const bool whole = gate.count >= kLanes && reinterpret_cast<uintptr_t>(start) % sizeof(uint4) == 0;
  const bool by_box = gate.channel_stride == 1 && gate.box_stride == gate.channels;
  const bool by_channel = gate.box_stride == 1 && gate.channel_stride % (1 << shift) == 0;
  const auto* packets = reinterpret_cast<const uint4*>(start);
  uint32_t open = 0;

  if (whole && by_box) {
    constexpr int kInFlight = 4;
    const uint32_t count = uint32_t{kLanes} * gate.channels >> shift;
    for (uint32_t first = lane_index(); first < count; first += kInFlight * kLanes) {
      uint4 loaded[kInFlight];
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) loaded[k] = __ldg(packets + min(first + k * kLanes, count - 1));
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        const uint32_t at = min(first + k * kLanes, count - 1) << shift;
        for (uint32_t bits = values_above(loaded[k], type, bar); bits; bits &= bits - 1) {
          open |= 1u << (at + lowest_bit(bits)) / gate.channels;
        }
      }
    }
  } else if (whole && by_channel) {
    const int across = kLanes >> shift, packet = lane_index() % across;
#pragma unroll 4
    for (int64_t k = lane_index() / across; k < gate.channels; k += 1 << shift) {
      open |= values_above(__ldg(packets + k * (gate.channel_stride >> shift) + packet), type, bar);
    }
    open <<= packet << shift;
  } else if (gate.channel_stride == 1 && gate.channels >= kLanes / 2) {
    for (int box = 0; box < min(gate.count, kLanes); ++box) {
      for (int64_t k = lane_index(); k < gate.channels; k += kLanes) {
        open |= uint32_t{get(gate.data, gate.offset + box * gate.box_stride + k) > bar} << box;
      }
    }
  } else if (first_lanes(gate.count)) {
    const int64_t offset = gate.offset + lane_index() * gate.box_stride;
#pragma unroll 4
    for (int32_t k = 0; k < gate.channels; ++k) {
      open |= uint32_t{get(gate.data, offset + k * gate.channel_stride) > bar} << lane_index();
    }
  }
  return fold_lanes(static_cast<int32_t>(open), [](int32_t a, int32_t b) { return a | b; });
}

template <class Source>
YF_INLINE void filter(const Source& source, int64_t image, int32_t begin, const Appender& sink) {
  const float bar = source.gate_bar(sink.options.score_threshold);
  const int32_t end = begin + min(source.boxes() - begin, kLanes);
  while (begin < end) {
    Gate gate = source.gate(image, begin);
    gate.count = min(gate.count, end - begin);
    for (uint32_t open = open_boxes(gate, bar); open; open &= open - 1) {
      source.rate(image, begin + lowest_bit(open), sink.options.multi_label, sink);
    }
    begin += gate.count;
  }
}

}  // namespace yf::nms
