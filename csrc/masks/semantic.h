// YOLO26's semantic term: half the mean cross-entropy of class logits [N, C, h, w] against each pixel's
// class, and half the mean over the planes of the Dice loss 1 - (2 I + 1) / (S + 1). With p = sigmoid(logit)
// and the one-hot y, I is a plane's sum of p y and S its sum of p + y.
#pragma once

#include "loss/terms.h"
#include "masks/true_masks.h"

namespace yf {

struct Semantic {
  // Of one piece of a plane.
  struct alignas(16) Sums {
    float entropy, shared, total;
  };

  Planes logits;
  Pieces pieces;
  const int32_t* labels;  // [N, h, w]; -1 where no object lies
  const Sums* sums;       // [N, C, pieces]
  float gain;
  const int32_t* matched;  // without matched points, the term is 0

  YF_SHARED int64_t planes() const { return int64_t{logits.count} * logits.channels; }
  YF_INLINE float per_plane() const { return *matched ? 0.5f * gain / static_cast<float>(planes()) : 0.0f; }

  // Calls visit(y, x, mask, logits, where the class is true) for each vector of a task's piece.
  template <class Visit>
  YF_INLINE void walk(int64_t task, Visit visit) const {
    const int64_t plane = task / pieces.count, image = plane / logits.channels;
    const auto label = static_cast<int32_t>(plane - image * logits.channels);
    pieces.walk(static_cast<int32_t>(task - plane * pieces.count), [&](int32_t y, int32_t x, Mask mask) {
      const int64_t offset = logits.at(image, label, y, x);
      prefetch(logits.data, offset + 256 * logits.column, 1, 1);
      visit(y, x, mask, load(logits.data, offset, logits.column, mask),
            mask & (load(labels + image * logits.pixels() + y * logits.width + x, mask) == label));
    });
  }

  YF_INLINE Sums of_plane(int64_t plane) const {
    Floats entropy = splat(0.0f), shared = splat(0.0f), total = splat(0.0f);
    for (int32_t i = 0; i < pieces.count; i += kLanes) {
      const Mask mask = first_lanes(pieces.count - i);
      const Sums* first = sums + plane * pieces.count + i;
      entropy += gather(&first->entropy, lane_index() * 4, mask);
      shared += gather(&first->shared, lane_index() * 4, mask);
      total += gather(&first->total, lane_index() * 4, mask);
    }
    return {sum_lanes(entropy), sum_lanes(shared), sum_lanes(total)};
  }
};

// Finds each pixel's class, and the sums. `grad` may be null, or else may be changed to the
// same elements in other rows.
Semantic read_semantic(Device& device, const TrueMasks& masks, Planes logits, Planes* grad,
                       bool needs_entropy, float gain, const int32_t* matched);

// A task is a plane.
template <int kTerm>
struct SemanticValues {
  Semantic term;

  template <class Acc>
  YF_INLINE void operator()(int64_t plane, Acc& acc) const {
    if (!*term.matched) return;
    const Semantic::Sums sums = term.of_plane(plane);
    const float dice = (sums.total - 2.0f * sums.shared) / (sums.total + 1.0f);
    acc.add(kTerm, first_lanes(1),
            splat(term.per_plane() * (sums.entropy / to_float(term.logits.pixels()) + dice)));
  }
};

// A task is a piece of a plane.
template <int kTerm>
struct SemanticGrads {
  Semantic term;
  Planes grad;

  template <class Acc>
  YF_INLINE void operator()(int64_t task, Acc& acc) const {
    const int64_t plane = task / term.pieces.count,
                  first = grad.at(plane / grad.channels, plane % grad.channels, 0);
    const Semantic::Sums sums = term.of_plane(plane);
    const float per_total = 1.0f / (sums.total + 1.0f), per_pixel = 1.0f / to_float(grad.pixels());
    const float dice_by_p = (2.0f * sums.shared + 1.0f) * square(per_total);  // less 2 / (S + 1) where y is 1
    const Floats factor = acc.scaled(kTerm, splat(term.per_plane()));
    const bool used = *term.matched != 0;
    term.walk(task, [&](int32_t y, int32_t x, Mask mask, Floats logit, Mask yes) {
      const Logistic output(logit);
      const Floats by_logit =
          select(yes, -output.q, output.p) * per_pixel +
          select(yes, dice_by_p - 2.0f * per_total, splat(dice_by_p)) * output.p * output.q;
      store(grad.data, first + grad.at(0, 0, y, x), grad.column, mask,
            used ? factor * by_logit : splat(0.0f));
    });
  }
};

}  // namespace yf
