// Scores one box of a WordTree head. Only the groups that can matter are read.
#pragma once

#include "heads/head.h"
#include "nms/source.h"
#include "platform/maths.h"

namespace yf::nms {

class Softmax {
 public:
  template <class Row>
  YF_INLINE explicit Softmax(const Row& row) {
    Floats peaks = splat(-kInfinity), sums = splat(0.0f);
    for (int32_t first = 0; first < row.classes; first += kLanes) {
      peaks = max(peaks, select(row.from(first), row.at(first), -kInfinity));
    }
    peak_ = max_lanes(peaks);
    for (int32_t first = 0; first < row.classes; first += kLanes) {
      sums += select(row.from(first), exp(row.at(first) - peak_), 0.0f);
    }
    total_ = sum_lanes(sums);
  }

  template <class F>
  YF_INLINE F operator()(F logit) const {
    return exp(logit - peak_) / total_;
  }

 private:
  float peak_, total_;
};

class Tree {
 public:
  YF_INLINE Tree(const Node* nodes, const ClassRow& row) : nodes_(nodes), row_(row) {}

  // Darknet's descent. It multiplies the absolute probabilities along the path, and of several groups under
  // one parent it knows the last; among the roots, the first.
  YF_INLINE int32_t descend(float threshold) const {
    float above = 1.0f, certainty = 1.0f;
    for (int32_t begin = 0;;) {
      const ClassRow row = group(begin);
      const Softmax softmax(row);
      const BestClass best = best_class(row, -kInfinity, [&](Floats z) { return above * softmax(z); });
      const int32_t node = begin + best.label_or_first();
      above = best.value;
      certainty *= above;
      if (!(certainty > threshold)) return begin == 0 ? node : nodes_[node].parent;
      if (nodes_[node].child < 0) return node;
      for (begin = nodes_[node].child; nodes_[begin].next >= 0;) begin = nodes_[begin].next;
    }
  }

  // Offers each class with the score objectness * P(class). No class beats its parent, so the walk, depth
  // first and without a stack, turns back at a class that fails.
  template <class Sink>
  YF_INLINE void offer_all(float objectness, int32_t id, Sink& sink) const {
    for (int32_t resume = 0; resume >= 0;) {
      const bool is_new = resume < kReturning;
      const int32_t last = resume % kReturning;
      const Node node = nodes_[last];
      const ClassRow row = group(last);
      const Softmax softmax(row);
      const float above = objectness * probability(node.parent);
      int32_t down = -1;
      for (int32_t first = is_new ? 0 : last + 1 - node.begin; first < row.classes; first += kLanes) {
        const Floats scores = above * softmax(row.at(first));
        const Mask passing = row.from(first) & (scores > sink.threshold(id));
        if (is_new && any(passing)) sink.offer(scores, passing, ids_from(id + node.begin + first, passing));
        for (int lane : SetLanes(passing)) down = down < 0 ? nodes_[node.begin + first + lane].child : down;
        if (down >= 0 && !is_new) break;
      }
      resume = down >= 0          ? down
               : node.next >= 0   ? node.next
               : node.parent >= 0 ? node.parent + kReturning
                                  : -1;
    }
  }

 private:
  static constexpr int32_t kReturning = 1 << 30;  // added to a class whose subtree is done

  YF_INLINE ClassRow group(int32_t member) const {
    const Node& node = nodes_[member];
    return {row_.data, row_.offset + node.begin * row_.stride, row_.stride, node.end - node.begin};
  }

  YF_INLINE float probability(int32_t node) const {
    float product = 1.0f;
    for (; node >= 0; node = nodes_[node].parent) product *= Softmax(group(node))(row_.of(node));
    return product;
  }

  const Node* nodes_;
  ClassRow row_;
};

}  // namespace yf::nms
