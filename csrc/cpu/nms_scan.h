// Walks a source's gate in the order of its memory, and rates the boxes that get through.
#pragma once

#include "nms/source.h"
#include "nms_shortlist.h"
#include "nms_sieve.h"

namespace yf::nms {

template <class Source>
class Scan {
 public:
  Scan(const Source& source, int64_t image, bool multi_label, Shortlist& list)
      : source_(source), image_(image), multi_label_(multi_label), list_(list) {}

  void run(int32_t begin, int32_t end) {
    for (first_ = begin; first_ < end; first_ += gate_.count) {
      gate_ = source_.gate(image_, first_);
      gate_.count = min(gate_.count, end - first_);
      const bool one = gate_.channels == 1;
      const bool direct = source_.gate_is_classes() && (multi_label_ || one);
      if (gate_.channels == 0) {
        for (int32_t box = 0; box < gate_.count; ++box) rate(box);
      } else if (one && gate_.box_stride == 1 && !direct) {
        rate_run();
      } else if (gate_.box_stride == gate_.channels && (one || gate_.channel_stride == 1)) {
        direct ? offer_run(gate_.offset, gate_.count * gate_.channels, id(0), 1) : rate_rows();
      } else if (gate_.box_stride == 1 && direct) {
        for (int32_t k = 0; k < gate_.channels; ++k) {
          if (list_.allows(k))
            offer_run(gate_.offset + k * gate_.channel_stride, gate_.count, id(0) + k, gate_.channels);
        }
      } else if (gate_.box_stride == 1) {
        rate_columns();
      } else if (gate_.channel_stride == 1 && gate_.channels >= kLanes) {
        rate_spaced_rows();
      } else {
        rate_strided(0);
      }
    }
    rate_waiting();
  }

 private:
  static constexpr int kBlock = Sieve::kBlock;

  int32_t id(int32_t box) const { return (first_ + box) * source_.classes(); }

  YF_INLINE float gate_bar(int32_t id) {
    if (list_.bar(id) != bar_) gate_bar_ = source_.gate_bar(bar_ = list_.bar(id));
    return gate_bar_;
  }

  // A box waits for the next to be found, while its classes come from memory.
  __attribute__((noinline)) void rate(int32_t box) {
    source_.prefetch_classes(image_, first_ + box);
    rate_waiting();
    waiting_ = first_ + box;
  }

  __attribute__((noinline)) void rate_waiting() {
    if (waiting_ >= 0) source_.rate(image_, waiting_, multi_label_, list_);
  }

  // Rates box start + i for each bit i: one by one, or kLanes together where that takes fewer steps.
  YF_INLINE void rate_open(int32_t start, uint64_t open) {
    while (open) {
      const int first = __builtin_ctzll(open) & -kLanes;
      uint32_t lanes = open >> first & kAllLanes;
      open ^= uint64_t{lanes} << first;
      const int enough = gate_.box_stride == 1 ? 2 - source_.gate_is_classes() : source_.classes();
      if (count_bits(lanes) >= enough && source_.classes_stand_alone()) {
        rate_together(start + first);
      } else {
        for (; lanes; lanes &= lanes - 1) rate(start + first + lowest_bit(lanes));
      }
    }
  }

  // A box a lane. No score is above its class's own, so a class output must pass the gate's bar too.
  __attribute__((noinline)) void rate_together(int32_t start) {
    const Gate outputs = source_.class_outputs(image_, first_ + start);
    const Mask inside = first_lanes(gate_.count - start);
    const Ints ids = id(start) + select(inside, lane_index(), 0) * outputs.channels;
    Floats objectness = splat(1.0f), best = splat(list_.bar(id(start)));
    if (!source_.gate_is_classes()) {
      const int64_t offset = gate_.offset + start * gate_.box_stride;
      objectness = source_.score_of_gate(load(gate_.data, offset, gate_.box_stride, inside));
    }
    const float bar = gate_bar(id(start));
    Ints labels = splat(-1);
    for (int32_t k = 0; k < outputs.channels; ++k) {
      const int64_t offset = outputs.offset + k * outputs.channel_stride;
      prefetch(outputs.data, offset + 16 * outputs.channel_stride, 1, kLanes);
      const Floats raw = load(outputs.data, offset, outputs.box_stride, inside);
      if (!any(inside & (raw > bar))) continue;
      const Floats scores = objectness * source_.score_of_gate(raw);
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
  __attribute__((noinline)) void offer_run(int64_t offset, int32_t length, int32_t first_id, int32_t step) {
    const Data data = gate_.data;
    for (int64_t start = 0; start < length; start += Sieve::kStretch) {
      const int32_t start_id = first_id + start * step;
      uint16_t places[Sieve::kStretch];
      float scores[Sieve::kStretch];
      const int count =
          Sieve(data.type, gate_bar(start_id)).list(data, offset + start, length - start, places);
      for (int i = 0; i < count; ++i) scores[i] = get(data, offset + start + places[i]);
      for (int i = 0; i < count; i += kLanes) {
        store(scores + i, splat(-1), source_.score_of_gate(load(scores + i, first_lanes(count - i))));
      }
      list_.offer_keys(count, [&](int i) { return make_key(scores[i], start_id + places[i] * step); });
    }
  }

  // Each value of a run is a box's objectness.
  void rate_run() {
    for (int64_t start = 0; start < gate_.count; start += Sieve::kStretch) {
      Sieve::Marks marks[Sieve::kStretch / kBlock];
      const Sieve sieve(gate_.data.type, gate_bar(id(start)));
      const int count = sieve.mark(gate_.data, gate_.offset + start, gate_.count - start, marks);
      for (int i = 0; i < count; ++i) rate_open(start + marks[i].first, marks[i].bits);
    }
  }

  // The boxes' gates lie end to end.
  void rate_rows() {
    const uint32_t width = gate_.channels;
    const int64_t length = int64_t{gate_.count} * width;
    int64_t done = 0;
    for (int64_t start = 0; start < length; start += Sieve::kStretch) {
      Sieve::Marks marks[Sieve::kStretch / kBlock];
      const Sieve sieve(gate_.data.type, gate_bar(id(static_cast<uint32_t>(start) / width)));
      const int count = sieve.mark(gate_.data, gate_.offset + start, length - start, marks);
      for (int i = 0; i < count; ++i) {
        const int64_t block = start + marks[i].first;
        uint64_t bits = marks[i].bits;
        while (done - block < kBlock && (bits &= ~uint64_t{0} << max(done - block, 0))) {
          const int32_t box = static_cast<uint32_t>(block + __builtin_ctzll(bits)) / width;
          rate(box);
          done = int64_t{box + 1} * width;
        }
      }
    }
  }

  // Each channel is a contiguous run over the boxes.
  void rate_columns() {
    int32_t start = 0;
    while (const int blocks = min(gate_.count - start, Sieve::kTile) / kBlock) {
      uint64_t flags[Sieve::kTile / kBlock];
      Sieve(gate_.data.type, gate_bar(id(start)))
          .flag_columns(gate_.data, gate_.offset + start, gate_.channel_stride, gate_.channels, blocks,
                        flags);
      for (int k = 0; k < blocks; ++k, start += kBlock) rate_open(start, flags[k]);
    }
    rate_strided(start);
  }

  // Each box's gate is contiguous, with something else between one and the next.
  void rate_spaced_rows() {
    const Gate gate = gate_;
    for (int32_t box = 0; box < gate.count; ++box) {
      const float bar = gate_bar(id(box));
      const auto above = [&](int64_t k) {
        return load(gate.data, gate.offset + box * gate.box_stride + k, 1, first_lanes(kLanes)) > bar;
      };
      Mask open = above(gate.channels - kLanes);
      for (int64_t k = 0; k < gate.channels - kLanes; k += kLanes) open |= above(k);
      if (any(open)) rate(box);
    }
  }

  __attribute__((noinline)) void rate_strided(int64_t start) {
    const Gate gate = gate_;
    for (; start < gate.count; start += kLanes) {
      const Mask inside = first_lanes(gate.count - start);
      const float bar = gate_bar(id(start));
      Mask open{};
      for (int32_t k = 0; k < gate.channels; ++k) {
        const int64_t offset = gate.offset + start * gate.box_stride + k * gate.channel_stride;
        if (k == 0) prefetch(gate.data, offset + 4 * kLanes * gate.box_stride, gate.box_stride, kLanes);
        open |= load(gate.data, offset, gate.box_stride, inside) > bar;
      }
      rate_open(start, lane_bits(open & inside));
    }
  }

  const Source& source_;
  int64_t image_;
  bool multi_label_;
  Shortlist& list_;
  Gate gate_{};
  int32_t first_ = 0, waiting_ = -1;
  float bar_ = kNaN, gate_bar_ = kNaN;
};

}  // namespace yf::nms
