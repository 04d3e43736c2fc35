// The pass over all of the input: a warp compares the raw values of kLanes boxes with one threshold, and
// scores only those above it. Scoring, choosing a box's best class and compacting are fused into that pass,
// so the input is read once and nothing is written but the keys of the candidates.
#pragma once

#include "nms/cuda/tile.h"
#include "nms/source.h"

namespace yf::nms {

// A warp's sink (nms/source.h). It appends to one image's keys in no fixed order. Keys wait in shared memory,
// so that most warps make one atomic addition, or none.
class Appender {
 public:
  static constexpr int kCapacity = 8 * kLanes;

  YF_INLINE Appender(const Options& options, int32_t classes, Key* waiting, Key* keys, int32_t* count)
      : options_(options), classes_(classes), waiting_(waiting), keys_(keys), count_(count) {}

  YF_INLINE float threshold(int32_t) const { return options_.score_threshold; }

  YF_INLINE void offer(Floats scores, Mask passing, Ints id) { offer(make_key(scores, id), passing); }

  YF_INLINE void offer(Key key, Mask passing) {
    passing = passing && is_allowed(options_, id_of(key), classes_);
    const uint32_t bits = lane_bits(passing);
    if (passing) waiting_[size_ + count_bits(bits & earlier_lanes())] = key;
    size_ += count_bits(bits);
    if (size_ > kCapacity - kLanes) flush();
  }

  YF_INLINE void flush() {
    if (size_ == 0) return;
    const int32_t start = at_lane(is_leader() ? atomic_add(count_, size_) : 0, 0);
    sync_lanes();
    for (int i = lane_index(); i < size_; i += kLanes) keys_[start + i] = waiting_[i];
    sync_lanes();
    size_ = 0;
  }

 private:
  const Options& options_;
  int32_t classes_, size_ = 0;
  Key *waiting_, *keys_;
  int32_t* count_;
};

// How a lane walks through the class outputs of up to kLanes boxes: `loads` loads at even steps, of 16 bytes
// each where the layout allows, and otherwise of one value. An id is box * classes + label, within these
// boxes.
struct Walk {
  int64_t offset, offset_step;
  int32_t loads;
  uint32_t id, id_step, id_per_value;
  int width_log2;  // of the values in a load
};

// The lanes of a warp lie side by side along the dimension with the smaller stride. Rows of classes with gaps
// between them take a walk for each kLanes classes, and any other layout takes one. This plans the walk that
// begins at `first_class`, and moves that past it.
YF_INLINE Walk plan_walk(const RawValues& values, int64_t& first_class) {
  const int wide = values.data.type == DType::kFloat32 ? 2 : 3, width = 1 << wide;
  const int32_t lane = lane_index(), classes = values.channels;
  const uintptr_t start =
      reinterpret_cast<uintptr_t>(values.data.address) + values.offset * item_size(values.data.type);
  const bool aligned = start % sizeof(uint4) == 0;
  const int64_t label = first_class + lane;
  first_class = classes;

  if (const int32_t total = values.count * classes;
      values.channel_stride == 1 && values.box_stride == classes) {
    const int shift = aligned && total % width == 0 ? wide : 0;
    const int32_t loads = ((total >> shift) + (kLanes - 1u - lane)) / kLanes;
    return {values.offset + (lane << shift),
            kLanes << shift,
            loads,
            uint32_t(lane << shift),
            uint32_t(kLanes << shift),
            1,
            shift};
  }
  if (values.channel_stride < values.box_stride && classes >= kLanes / 2) {
    first_class = label - lane + kLanes;
    return {values.offset + label * values.channel_stride,
            values.box_stride,
            label < classes ? values.count : 0,
            uint32_t(label),
            uint32_t(classes),
            0,
            0};
  }
  // A load takes neighbouring boxes of one class, and a warp as many classes at once as a load has values.
  const bool planes =
      aligned && values.box_stride == 1 && (values.channel_stride | values.count) % width == 0;
  const int shift = planes ? wide : 0;
  const int32_t box = (lane << shift) % kLanes, first = (lane << shift) / kLanes;
  const int32_t loads = box < values.count ? (classes + ((1u << shift) - 1 - first)) >> shift : 0;
  return {values.offset + box * values.box_stride + first * values.channel_stride,
          values.channel_stride * (1 << shift),
          loads,
          uint32_t(box) * classes + first,
          1u << shift,
          uint32_t(classes),
          shift};
}

// Bit i says that the i-th value of the walk's loads from `first` on is above the threshold. All loads are
// issued before any is used.
template <DType kType, int kWidth, int kLoads>
YF_INLINE uint32_t values_above(const void* address, const Walk& walk, int32_t first, float threshold) {
  using Item = std::conditional_t<kType == DType::kFloat32, float, uint16_t>;
  struct alignas(kWidth * sizeof(Item)) Packet {
    Item items[kWidth];
  };
  using Bits = std::conditional_t<kWidth == 1, Item, uint4>;
  const int32_t loads = min(walk.loads - first, kLoads);
  if (loads <= 0) return 0;
  const Item* from = static_cast<const Item*>(address) + walk.offset + first * walk.offset_step;
  Bits loaded[kLoads];
#pragma unroll
  for (int k = 0; k < kLoads; ++k) {
    loaded[k] = __ldg(reinterpret_cast<const Bits*>(from));
    if (k + 1 < loads) from += walk.offset_step;
  }
  uint32_t bits = 0;
#pragma unroll
  for (int i = 0; i < kLoads * kWidth; ++i) {
    const Item item = bit_cast<Packet>(loaded[i / kWidth]).items[i % kWidth];
    if constexpr (kType == DType::kFloat32) {
      bits |= uint32_t{item > threshold} << i;
    } else {
      bits |= uint32_t{widen(kType, item) > threshold} << i;
    }
  }
  return bits & (kAllLanes >> (32 - loads * kWidth));
}

// Calls hit(found, raw value, id) with the whole warp, until each value above the threshold has been found.
template <class Hit>
YF_INLINE void walk_outputs(Data data, const Walk& walk, float threshold, const Hit& hit) {
  const int shift = walk.width_log2, at_once = shift == 3 ? 4 : 8;
  for (int32_t first = 0; any(first < walk.loads); first += at_once) {
    const auto test = [&](auto type) {
      constexpr DType kType = decltype(type)::value;
      constexpr int kWidth = sizeof(uint4) / item_size(kType);
      return shift ? values_above<kType, kWidth, 32 / kWidth>(data.address, walk, first, threshold)
                   : values_above<kType, 1, 8>(data.address, walk, first, threshold);
    };
    uint32_t bits = data.type == DType::kFloat32   ? test(std::integral_constant<DType, DType::kFloat32>{})
                    : data.type == DType::kFloat16 ? test(std::integral_constant<DType, DType::kFloat16>{})
                                                   : test(std::integral_constant<DType, DType::kBFloat16>{});
    for (; any(bits); bits &= bits - 1) {
      const int i = bits ? lowest_bit(bits) : 0, load = first + (i >> shift), value = i & ((1 << shift) - 1);
      hit(bits != 0, bits ? get(data, walk.offset + load * walk.offset_step + value) : 0.0f,
          walk.id + load * walk.id_step + value * walk.id_per_value);
    }
  }
}

// For sources whose every class output is a score of its own. `best` is shared memory, with a key per lane.
template <class Source>
YF_INLINE void filter_classes(const Source& source, const RawValues& values, int32_t first_box,
                              bool multi_label, Key* best, Appender& sink) {
  const uint32_t classes = values.channels, first_id = first_box * classes;
  const bool chooses = !multi_label && classes > 1;
  best[lane_index()] = kHighestKey;
  sync_lanes();
  for (int64_t first_class = 0; first_class < classes;) {
    const Walk walk = plan_walk(values, first_class);
    walk_outputs(
        values.data, walk, source.raw_threshold(sink.threshold(0)), [&](bool found, float raw, uint32_t id) {
          const float score = source.activation(raw);
          const bool passing = found && score > sink.threshold(0);
          const Key key = make_key(score, passing ? first_id + id : 0);
          if (!chooses) return sink.offer(key, passing);
          // The least key is the first maximum. Reading first spares most of the contended atomics.
          if (passing && key < static_cast<volatile Key*>(best)[id / classes]) {
            atomicMin(reinterpret_cast<long long*>(best + id / classes), static_cast<long long>(key));
          }
        });
  }
  sync_lanes();
  if (chooses) sink.offer(best[lane_index()], best[lane_index()] != kHighestKey);
}

template <class Source>
YF_INLINE void filter(const Source& source, int64_t image, int32_t begin, bool multi_label, Key* best,
                      Appender& sink) {
  const int32_t end = begin + min(source.boxes() - begin, kLanes);
  while (begin < end) {
    RawValues values = source.raw_values(image, begin);
    values.count = min(values.count, end - begin);
    if (source.prefilters_classes() && values.channels > 0) {
      filter_classes(source, values, begin, multi_label, best, sink);
    } else {
      Mask open = first_lanes(values.count);
      if (values.channels > 0)
        open &= load(values.data, values.offset, values.box_stride, open) >
                source.raw_threshold(sink.threshold(0));
      for (int lane : SetLanes(open)) source.score_box(image, begin + lane, multi_label, sink);
    }
    begin += values.count;
  }
  sink.flush();
}

}  // namespace yf::nms
