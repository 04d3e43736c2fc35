// Walks a source's gate in the order of its memory, and rates the boxes that get through.
#pragma once

#include "nms/cpu/shortlist.h"
#include "nms/cpu/sieve.h"
#include "nms/source.h"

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
        direct ? offer_run(rows(), id(0), 1) : rate_rows();
      } else if (gate_.box_stride == 1 && gate_.count < kLeastPlane) {
        rate_strided();
      } else if (gate_.box_stride == 1 && direct) {
        for (int32_t k = 0; k < gate_.channels; ++k) {
          if (list_.allows(k)) offer_run(plane(k), id(0) + k, gate_.channels);
        }
      } else if (gate_.box_stride == 1) {
        offer_best_of_planes();
      } else if (gate_.channel_stride < gate_.box_stride && gate_.channels >= kLanes) {
        rate_spaced_rows();
      } else {
        rate_strided();
      }
    }
    rate_waiting();
  }

 private:
  static constexpr int kBlock = Sieve::kBlock;
  static constexpr int kLeastPlane = 512;  // boxes; a shorter run does not repay starting a sieve

  int32_t id(int32_t box) const { return (first_ + box) * source_.classes(); }

  Run rows() const { return {gate_.data, gate_.offset, int64_t{gate_.count} * gate_.channels}; }

  Run plane(int32_t channel) const {
    return {gate_.data, gate_.offset + channel * gate_.channel_stride, gate_.count,
            gate_.channel_stride - gate_.count};
  }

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
      const int enough = gate_.box_stride == 1 ? 2 : source_.classes();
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
  __attribute__((noinline)) void offer_run(const Run run, int32_t first_id, int32_t step) {
    for (int64_t start = 0; start < run.length; start += Sieve::kStretch) {
      const int32_t start_id = first_id + start * step;
      uint16_t places[Sieve::kStretch];
      float scores[Sieve::kStretch];
      const int count = Sieve(run.data.type, gate_bar(start_id)).list(run.from(start), places);
      for (int i = 0; i < count; ++i) scores[i] = get(run.data, run.offset + start + places[i]);
      for (int i = 0; i < count; i += kLanes) {
        store(scores + i, splat(-1), source_.score_of_gate(load(scores + i, first_lanes(count - i))));
      }
      list_.offer_keys(count, [&](int i) { return make_key(scores[i], start_id + places[i] * step); });
    }
  }

  // Calls hit(first, bits) for the blocks of a run that have values above the gate's bar. A box has `width`.
  template <class Hit>
  YF_INLINE void sift(const Run& run, uint32_t width, Hit hit) {
    for (int64_t start = 0; start < run.length; start += Sieve::kStretch) {
      Sieve::Marks marks[Sieve::kStretch / kBlock];
      const Sieve sieve(run.data.type, gate_bar(id(static_cast<uint32_t>(start) / width)));
      const int count = sieve.mark(run.from(start), marks);
      for (int i = 0; i < count; ++i) hit(start + marks[i].first, marks[i].bits);
    }
  }

  // Each value of a run is a box's objectness.
  void rate_run() {
    sift(rows(), 1, [&](int64_t first, uint64_t bits) { rate_open(first, bits); });
  }

  // The boxes' gates lie end to end.
  void rate_rows() {
    const uint32_t width = gate_.channels;
    int64_t done = 0;
    sift(rows(), width, [&](int64_t first, uint64_t bits) {
      while (done - first < kBlock && (bits &= ~uint64_t{0} << max(done - first, 0))) {
        const int32_t box = static_cast<uint32_t>(first + __builtin_ctzll(bits)) / width;
        rate(box);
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
    const int32_t count = gate_.count = min(gate_.count, 1 << 16), classes = gate_.channels;
    std::vector<Best> bests(ceil_div(count, kLanes), Best{splat(list_.bar(id(0))), splat(-1)});
    for (int32_t k = 0; k < classes; ++k) {
      const Run run = plane(k);
      sift(run, 1, [&](int64_t block, uint64_t) {
        for (uint32_t first = block; first < min(block + kBlock, run.length); first += kLanes) {
          const Mask inside = first_lanes(count - first);
          const Floats scores = source_.score_of_gate(load(run.data, run.offset + first, 1, inside));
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

  // Each box's gate is a row, with something else between one and the next.
  __attribute__((noinline)) void rate_spaced_rows() {
    const Gate gate = gate_;
    for (int32_t box = 0; box < gate.count; ++box) {
      const float bar = gate_bar(id(box));
      const auto above = [&](int64_t k) {
        return load(gate.data, gate.offset + box * gate.box_stride + k * gate.channel_stride,
                    gate.channel_stride, first_lanes(kLanes)) > bar;
      };
      if (gate.channel_stride != 1) {
        prefetch(gate.data, gate.offset + (box + int64_t{4}) * gate.box_stride, gate.channel_stride,
                 gate.channels);
      }
      Mask open = above(gate.channels - kLanes);
      for (int64_t k = 0; k < gate.channels - kLanes; k += kLanes) open |= above(k);
      if (any(open)) rate(box);
    }
  }

  __attribute__((noinline)) void rate_strided() {
    const Gate gate = gate_;
    for (int64_t start = 0; start < gate.count; start += kLanes) {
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
