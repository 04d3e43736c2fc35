// Walks a source's raw values in the order of their memory, and scores the boxes that get through the
// prefilter. Scoring and choosing a box's best class are fused into this pass, so the input is read once.
#pragma once

#include "nms/cpu/prefilter.h"
#include "nms/cpu/shortlist.h"
#include "nms/source.h"

namespace yf::nms {

template <class Source>
class Scan {
 public:
  Scan(const Source& source, int64_t image, bool multi_label, Shortlist& list)
      : source_(source), image_(image), multi_label_(multi_label), list_(list) {}

  void run(int32_t begin, int32_t end) {
    for (first_ = begin; first_ < end; first_ += raw_.count) {
      raw_ = source_.raw_values(image_, first_);
      raw_.count = min(raw_.count, end - first_);
      const bool one = raw_.channels == 1;
      const bool direct = source_.prefilters_classes() && (multi_label_ || one);
      if (raw_.channels == 0) {
        for (int32_t box = 0; box < raw_.count; ++box) score_box(box);
      } else if (one && raw_.box_stride == 1 && !direct) {
        score_run();
      } else if (raw_.box_stride == raw_.channels && (one || raw_.channel_stride == 1)) {
        direct ? offer_run(rows(), id(0), 1) : score_rows();
      } else if (raw_.box_stride == 1 && raw_.count < kLeastPlane) {
        score_strided();
      } else if (raw_.box_stride == 1 && direct) {
        for (int32_t k = 0; k < raw_.channels; ++k) {
          if (list_.allows(k)) offer_run(plane(k), id(0) + k, raw_.channels);
        }
      } else if (raw_.box_stride == 1) {
        offer_best_of_planes();
      } else if (raw_.channel_stride < raw_.box_stride && raw_.channels >= kLanes) {
        score_spaced_rows();
      } else {
        score_strided();
      }
    }
    score_waiting();
  }

 private:
  static constexpr int kBlock = Prefilter::kBlock;
  static constexpr int kLeastPlane = 512;  // boxes; a shorter run does not repay starting a prefilter

  int32_t id(int32_t box) const { return (first_ + box) * source_.classes(); }

  Run rows() const { return {raw_.data, raw_.offset, int64_t{raw_.count} * raw_.channels}; }

  Run plane(int32_t channel) const {
    return {raw_.data, raw_.offset + channel * raw_.channel_stride, raw_.count,
            raw_.channel_stride - raw_.count};
  }

  YF_INLINE float raw_threshold(int32_t id) {
    if (list_.threshold(id) != threshold_)
      raw_threshold_ = source_.raw_threshold(threshold_ = list_.threshold(id));
    return raw_threshold_;
  }

  // A box waits for the next to be found, while its classes come from memory.
  __attribute__((noinline)) void score_box(int32_t box) {
    source_.prefetch_classes(image_, first_ + box);
    score_waiting();
    waiting_ = first_ + box;
  }

  __attribute__((noinline)) void score_waiting() {
    if (waiting_ >= 0) source_.score_box(image_, waiting_, multi_label_, list_);
  }

  // Scores box start + i for each bit i: one by one, or kLanes together where that takes fewer steps.
  YF_INLINE void score_open(int32_t start, uint64_t open) {
    while (open) {
      const int first = __builtin_ctzll(open) & -kLanes;
      uint32_t lanes = open >> first & kAllLanes;
      open ^= uint64_t{lanes} << first;
      const int enough = raw_.box_stride == 1 ? 2 : source_.classes();
      if (count_bits(lanes) >= enough && source_.classes_stand_alone()) {
        score_together(start + first);
      } else {
        for (; lanes; lanes &= lanes - 1) score_box(start + first + lowest_bit(lanes));
      }
    }
  }

  // A box per lane. No score is above its class's own, so a class output must pass the prefilter too.
  __attribute__((noinline)) void score_together(int32_t start) {
    const RawValues outputs = source_.class_outputs(image_, first_ + start);
    const Mask inside = first_lanes(raw_.count - start);
    const Ints ids = id(start) + select(inside, lane_index(), 0) * outputs.channels;
    Floats objectness = splat(1.0f), best = splat(list_.threshold(id(start)));
    if (!source_.prefilters_classes()) {
      const int64_t offset = raw_.offset + start * raw_.box_stride;
      objectness = source_.activation(load(raw_.data, offset, raw_.box_stride, inside));
    }
    const float threshold = raw_threshold(id(start));
    Ints labels = splat(-1);
    for (int32_t k = 0; k < outputs.channels; ++k) {
      const int64_t offset = outputs.offset + k * outputs.channel_stride;
      prefetch(outputs.data, offset + 16 * outputs.channel_stride, 1, kLanes);
      const Floats raw = load(outputs.data, offset, outputs.box_stride, inside);
      if (!any(inside & (raw > threshold))) continue;
      const Floats scores = objectness * source_.activation(raw);
      if (multi_label_) {
        list_.offer(scores, inside & (scores > best), ids + k);
      } else {
        labels = select(scores > best, k, labels);
        best = max(best, scores);
      }
    }
    list_.offer(best, inside & (labels >= 0), ids + labels);
  }

  // Each value of the run is a candidate of its own.
  __attribute__((noinline)) void offer_run(const Run run, int32_t first_id, int32_t step) {
    for (int64_t start = 0; start < run.length; start += Prefilter::kStretch) {
      const int32_t start_id = first_id + start * step;
      uint16_t places[Prefilter::kStretch];
      float scores[Prefilter::kStretch];
      const int count = Prefilter(run.data.type, raw_threshold(start_id)).list(run.from(start), places);
      for (int i = 0; i < count; ++i) scores[i] = get(run.data, run.offset + start + places[i]);
      for (int i = 0; i < count; i += kLanes) {
        store(scores + i, splat(-1), source_.activation(load(scores + i, first_lanes(count - i))));
      }
      list_.offer_keys(count, [&](int i) { return make_key(scores[i], start_id + places[i] * step); });
    }
  }

  // Calls hit(first, bits) for the blocks of a run with values that pass. A box has `width` values.
  template <class Hit>
  YF_INLINE void prefilter_run(const Run& run, uint32_t width, Hit hit) {
    for (int64_t start = 0; start < run.length; start += Prefilter::kStretch) {
      Prefilter::Marks marks[Prefilter::kStretch / kBlock];
      const Prefilter prefilter(run.data.type, raw_threshold(id(static_cast<uint32_t>(start) / width)));
      const int count = prefilter.mark(run.from(start), marks);
      for (int i = 0; i < count; ++i) hit(start + marks[i].first, marks[i].bits);
    }
  }

  // Each value of a run is a box's objectness.
  void score_run() {
    prefilter_run(rows(), 1, [&](int64_t first, uint64_t bits) { score_open(first, bits); });
  }

  // The boxes' raw values lie end to end.
  void score_rows() {
    const uint32_t width = raw_.channels;
    int64_t done = 0;
    prefilter_run(rows(), width, [&](int64_t first, uint64_t bits) {
      while (done - first < kBlock && (bits &= ~uint64_t{0} << max(done - first, 0))) {
        const int32_t box = static_cast<uint32_t>(first + __builtin_ctzll(bits)) / width;
        score_box(box);
        done = int64_t{box + 1} * width;
      }
    });
  }

  // Each class is a run over the boxes. Going back for one box's classes would miss the cache at each.
  __attribute__((noinline)) void offer_best_of_planes() {
    struct Best {
      Floats scores;
      Ints labels;
    };
    const int32_t count = raw_.count = min(raw_.count, 1 << 16), classes = raw_.channels;
    std::vector<Best> bests(ceil_div(count, kLanes), Best{splat(list_.threshold(id(0))), splat(-1)});
    for (int32_t k = 0; k < classes; ++k) {
      const Run run = plane(k);
      prefilter_run(run, 1, [&](int64_t block, uint64_t) {
        for (uint32_t first = block; first < min(block + kBlock, run.length); first += kLanes) {
          const Mask inside = first_lanes(count - first);
          const Floats scores = source_.activation(load(run.data, run.offset + first, 1, inside));
          Best& best = bests[first / kLanes];
          const Mask better = inside & (scores > best.scores);
          best = {select(better, scores, best.scores), select(better, k, best.labels)};
        }
      });
    }
    for (int32_t first = 0; first < count; first += kLanes) {
      const auto& [scores, labels] = bests[first / kLanes];
      const Mask found = labels >= 0;
      if (any(found))
        list_.offer(scores, found, id(first) + select(found, lane_index(), 0) * classes + labels);
    }
  }

  // Each box's raw values are a row, with something else between one and the next.
  __attribute__((noinline)) void score_spaced_rows() {
    const RawValues values = raw_;
    for (int32_t box = 0; box < values.count; ++box) {
      const float threshold = raw_threshold(id(box));
      const auto above = [&](int64_t k) {
        return load(values.data, values.offset + box * values.box_stride + k * values.channel_stride,
                    values.channel_stride, first_lanes(kLanes)) > threshold;
      };
      if (values.channel_stride != 1) {
        prefetch(values.data, values.offset + (box + int64_t{4}) * values.box_stride, values.channel_stride,
                 values.channels);
      }
      Mask open = above(values.channels - kLanes);
      for (int64_t k = 0; k < values.channels - kLanes; k += kLanes) open |= above(k);
      if (any(open)) score_box(box);
    }
  }

  __attribute__((noinline)) void score_strided() {
    const RawValues values = raw_;
    for (int64_t start = 0; start < values.count; start += kLanes) {
      const Mask inside = first_lanes(values.count - start);
      const float threshold = raw_threshold(id(start));
      Mask open{};
      for (int32_t k = 0; k < values.channels; ++k) {
        const int64_t offset = values.offset + start * values.box_stride + k * values.channel_stride;
        if (k == 0) prefetch(values.data, offset + 4 * kLanes * values.box_stride, values.box_stride, kLanes);
        open |= load(values.data, offset, values.box_stride, inside) > threshold;
      }
      score_open(start, lane_bits(open & inside));
    }
  }

  const Source& source_;
  int64_t image_;
  bool multi_label_;
  Shortlist& list_;
  RawValues raw_{};
  int32_t first_ = 0, waiting_ = -1;
  float threshold_ = kNaN, raw_threshold_ = kNaN;
};

}  // namespace yf::nms
