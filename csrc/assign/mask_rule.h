// YOLO26's Rule for instance masks: the overlap is the mean of BoxRule's and of the masks' IoU. That IoU is
// found only for an object's candidates, its 3 top_k best points by BoxRule, and is 0 elsewhere.
#pragma once

#include "assign/overlap_rule.h"
#include "assign/task_aligned.h"
#include "masks/true_masks.h"

namespace yf {

// A candidate's number is its row times `per_row`, plus its rank.
struct Candidates {
  int32_t per_row;
  int32_t* chains;  // by point of the batch: the candidates that a point is form a chain of numbers plus 1
  int32_t* nexts;   // by candidate

  // In pixels of the prototypes. By candidate, those of its mask and those also in its object's; by row.
  int32_t *predicted, *shared;
  const int32_t* areas;

  YF_INLINE Floats iou(Ints links, Ints rows, Mask mask) const {
    const auto is_other = [&] {
      return (links > 0) & ((links <= rows * per_row) | (links > (rows + 1) * per_row));
    };
    for (Mask other = mask & is_other(); any(other); other = mask & is_other()) {
      links = select(other, gather(nexts, links - 1, other), links);
    }
    mask = mask & (links > 0);
    if (!any(mask)) return splat(0.0f);
    const Ints both = gather(shared, links - 1, mask);
    return to_float(both) /
           to_float(max(gather(predicted, links - 1, mask) - both + gather(areas, rows, mask), 1));
  }
};

struct MaskRule : BoxRule {
  Candidates candidates;

  struct Predicted {
    BoxWithAngle box;
    Ints links;
  };

  struct Truth {
    BoxWithAngle box;
    Ints rows;
  };

  YF_INLINE Truth truth(Ints rows, const Centred& box, Mask mask) const {
    return {BoxRule::truth(rows, box, mask), rows};
  }

  YF_INLINE Predicted predicted(const Strip& strip, int step, Mask mask) const {
    const int32_t* chains = candidates.chains + int64_t{strip.place.image} * head.boxes + strip.point;
    return {BoxRule::predicted(strip, step, mask), step ? load(chains, mask) : splat(*chains)};
  }

  YF_INLINE Floats overlap(const Predicted& predicted, const Truth& truth, Mask mask) const {
    return 0.5f * (BoxRule::overlap(predicted.box, truth.box, mask) +
                   candidates.iou(predicted.links, truth.rows, mask));
  }

  YF_INLINE Floats overlap_at_most(const Predicted& predicted, const Truth& truth) const {
    return 0.5f * (BoxRule::overlap_at_most(predicted.box, truth.box) +
                   select(predicted.links > 0, 1.0f, splat(0.0f)));
  }
};

// assign_task_aligned with this Rule. `coefficients` are [N, P, A].
std::pair<Objects, Matches> match_by_masks(Device& device, const V8& head, const Views& pred,
                                           const Tensor& rows, const Planes& coefficients,
                                           const Planes& prototypes, const TrueMasks& masks, int32_t* memory);

}  // namespace yf
