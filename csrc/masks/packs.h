// The matched points, in packs. A pack is up to kPackPoints points of one object, which share its crop and
// its mask, so their logits are one small matrix product.
#pragma once

#include "masks/tile.h"
#include "masks/true_masks.h"

namespace yf {

constexpr int kPackPoints = kOnGpu ? 5 : kPointsAtOnce;

struct alignas(16) Pack {
  Crop crop;
  MaskSource source;
  float weight;  // of each pixel's cross-entropy: 1 / the area of the box, in pixels of the masks
  int32_t count;
};

// An image's packs are consecutive, by row and then point, which fixes the order of every sum. Where they
// begin differs from run to run.
struct Packs {
  int32_t capacity, slabs;
  int32_t *total, *matched;  // how many packs, and how many points, the batch has
  int32_t *begins, *counts;  // by image
  Pack* packs;
  int32_t* images;             // by pack
  int32_t* edges;              // [4][capacity]: the crops again, for lanes to run over
  int32_t* points;             // [capacity][kPackPoints], numbered within the image
  Coefficients* coefficients;  // [capacity][slabs][kPackPoints]

  YF_INLINE Coefficients* coefficients_of(int64_t pack) const {
    return coefficients + pack * slabs * kPackPoints;
  }

  // The mask term is a mean over the matched points.
  YF_INLINE float per_point() const { return 1.0f / to_float(max(*matched, 1)); }

  // Calls visit(pack) for those of an image's packs whose crop touches `bounds`, in order.
  template <class Visit>
  YF_INLINE void each_touching(int32_t image, const Crop& bounds, Visit visit) const {
    const int32_t end = begins[image] + counts[image];
    for (int32_t first = begins[image]; first < end; first += kLanes) {
      for (const int lane : SetLanes(crops(first, end).touches(bounds))) visit(first + lane);
    }
  }

  YF_INLINE bool any_touches(int32_t image, const Crop& bounds) const {
    const int32_t end = begins[image] + counts[image];
    for (int32_t first = begins[image]; first < end; first += kLanes) {
      if (any(crops(first, end).touches(bounds))) return true;
    }
    return false;
  }

 private:
  YF_INLINE Crops crops(int32_t first, int32_t end) const {
    const auto edge = [&](int64_t side) {
      return load(edges + side * capacity + first, first_lanes(end - first));
    };
    return {edge(0), edge(1), edge(2), edge(3)};
  }
};

// `links` are the matches, by point of the batch, and are not trusted. A true assignment has at most `top_k`
// points per row.
Packs make_packs(Device& device, const Head& head, const TrueMasks& masks, const int32_t* links,
                 int32_t top_k, const Planes& coefficients);

}  // namespace yf
