// The mask term: each matched point's cross-entropy within its object's box. With z = coefficients x
// prototypes and d = weight (sigmoid(z) - y) inside the crop, the gradients are d x prototypes and d x
// coefficients. No tensor of points by pixels exists: z and d are a tile's worth of registers, and are
// computed again in backward.
#pragma once

#include "masks/packs.h"

namespace yf {

struct MaskTerm {
  Planes prototypes, truth;  // of one size
  Packs packs;
  float gain;

  YF_INLINE float weight() const { return gain * packs.per_point(); }
  YF_SHARED int32_t tile_rows() const { return (truth.height + kTileHeight - 1) / kTileHeight; }
  YF_SHARED int32_t tile_columns() const { return (truth.width + kTileWidth - 1) / kTileWidth; }

  // The nanoseconds that a CPU takes for one product in each of so many tasks, if a box covers 4% of its
  // image.
  int64_t cost(int64_t tasks) const {
    return 100 +
           3 * int64_t{Device::peek(packs.total)} * tile_rows() * tile_columns() / max(tasks, int64_t{1});
  }

  // Where a tile lies inside a pack's crop, and where inside its mask.
  struct Labels {
    TileMasks inside, yes;
    TileFloats values = {};
    int32_t plane = -1;  // that `values` are from, which a map's objects share
  };

  YF_INLINE void label(Tile tile, const Pack& pack, Labels& labels) const {
    if (labels.plane != pack.source.plane) tile.load(truth, truth.at(pack.source.plane, 0, 0), labels.values);
    labels.plane = pack.source.plane;
    YF_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      labels.inside[v] = tile.within(pack.crop, v), labels.yes[v] = pack.source.holds(labels.values[v]);
    }
  }

  // A GPU's lanes fetch a pack's coefficients together, and then each reads them all from shared memory.
  template <bool kCopies = kOnGpu>
  YF_INLINE static const Coefficients* staged(const Coefficients* points) {
    if constexpr (kCopies) {
      YF_BLOCK_SHARED Coefficients copies[kBlockTeams][kPackPoints];
      Floats values[kPackPoints];
      YF_UNROLL
      for (int m = 0; m < kPackPoints; ++m) values[m] = load(points[m].of, first_lanes(kLanes));
      sync_lanes();
      YF_UNROLL
      for (int m = 0; m < kPackPoints; ++m) store(copies[team_index()][m].of, first_lanes(kLanes), values[m]);
      sync_lanes();
      return copies[team_index()];
    } else {
      return points;
    }
  }

  // A pack, ready for one tile.
  struct Work {
    Pack pack;
    const Coefficients *all, *held;  // of every slab, and of the tile's
  };

  YF_INLINE Work prepare(const HeldPrototypes& held, int32_t number, Labels& labels) const {
    const Coefficients* all = packs.coefficients_of(number);
    const Work work{packs.packs[number], all, staged(all + held.slab * kPackPoints)};
    label(held.tile, work.pack, labels);
    return work;
  }

  // Calls visit(first point, t) for a pack's points, a few at a time. t is z, negated where y is 1: the
  // cross-entropy is then softplus(t), and its derivative by z is sigmoid(t) with the same sign.
  template <int kPoints = kPointsAtOnce, class Visit>
  YF_INLINE static void each_miss(const HeldPrototypes& held, const Work& work, const Labels& labels,
                                  Visit visit) {
    if constexpr (kPoints > 1) {
      if (work.pack.count < kPoints) return each_miss<kPoints - 1>(held, work, labels, visit);
    }
    YF_NO_UNROLL
    for (int32_t first = 0; first < (kOnGpu ? work.pack.count : 1); first += kPoints) {
      Logits<kPoints> t;
      held.multiply(work.held + first, work.all + first, kPackPoints, t);
      each_logit<kPoints>([&](int m, int v) { t[m][v] = select(labels.yes[v], -t[m][v], t[m][v]); });
      visit(first, t);
    }
  }

  // Gives the cross-entropy of t inside the crop, and turns t into its derivative d. A caller that uses only
  // one of them pays only for that.
  template <int kPoints>
  YF_INLINE static Floats to_errors(Logits<kPoints>& t, const Labels& labels, float weight) {
    Floats sum = splat(0.0f);
    YF_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      const WithTails<kPoints> misses([&](int m) { return t[m][v]; });
      sum += select(labels.inside[v], SoftplusSum(misses).value(), 0.0f);
      YF_UNROLL
      for (int m = 0; m < kPoints; ++m) {
        t[m][v] = select(labels.inside[v],
                         select(labels.yes[v], -weight, splat(weight)) * misses.sigmoid_at(m), 0.0f);
      }
    }
    return weight * sum;
  }

  YF_INLINE Floats value(int32_t image, Tile tile) const {
    Floats sum = splat(0.0f);
    if (!packs.any_touches(image, tile.bounds())) return sum;
    const HeldPrototypes held(prototypes, image, 0, tile);
    Labels labels;
    packs.each_touching(image, tile.bounds(), [&](int32_t number) {
      const Work work = prepare(held, number, labels);
      each_miss(held, work, labels, [&](int32_t, auto& t) { sum += to_errors(t, labels, work.pack.weight); });
    });
    return sum;
  }

  // Calls visit(first point, d) for a pack's points.
  template <class Visit>
  YF_INLINE static void each_error(const HeldPrototypes& held, const Work& work, const Labels& labels,
                                   Visit visit) {
    each_miss(held, work, labels, [&](int32_t first, auto& t) {
      to_errors(t, labels, work.pack.weight);
      visit(first, t);
    });
  }

  // Writes a tile of the prototypes' gradient, if a pack touches it. A CPU also adds to the coefficients'
  // gradients, at sums_of(pack). With kWithValue, it gives what value() does.
  template <bool kWithValue, class SumsOf>
  YF_INLINE Floats differentiate_tile(const Planes& grad, Floats factor, int32_t image, int32_t slab,
                                      Tile tile, SumsOf sums_of) const {
    Floats value = splat(0.0f);
    if (!packs.any_touches(image, tile.bounds())) return value;
    const HeldPrototypes held(prototypes, image, slab, tile);
    Patch sums, turned;
    sums.clear();
    if constexpr (!kOnGpu) turn(held.patch, turned);
    TileMasks used = {};
    Labels labels;
    packs.each_touching(image, tile.bounds(), [&](int32_t number) {
      const Work work = prepare(held, number, labels);
      each_miss(held, work, labels, [&](int32_t first, auto& t) {
        const Floats entropy = to_errors(t, labels, work.pack.weight);
        if constexpr (kWithValue) value += entropy;
        add_to_prototypes(t, work.held + first, labels.inside, sums);
        if constexpr (!kOnGpu) {
          Exchange exchange;
          add_to_coefficients(t, turned, exchange, sums_of(number) + first);
        }
      });
      YF_UNROLL
      for (int v = 0; v < kTileVectors; ++v) used[v] = used[v] | labels.inside[v];
    });
    sums.store(grad, image, slab, tile, used, factor);
    return value;
  }

  // A coefficient that is NaN stays inside its crop.
  template <int kPoints>
  YF_INLINE static void add_to_prototypes(const Logits<kPoints>& errors, const Coefficients* points,
                                          const TileMasks& inside, Patch& sums) {
    if (kOnGpu && !own(inside[0], 0)) return;
    Logits<kPoints> d;  // a copy, which no store can alias, and so stays in registers
    each_logit<kPoints>([&](int m, int v) { d[m][v] = errors[m][v]; });
    YF_UNROLL_OVER_ARRAY
    for (int p = 0; p < kSlab; ++p) {
      TileFloats sum;
      YF_UNROLL
      for (int v = 0; v < kTileVectors; ++v) sum[v] = sums.of[v][p];
      each_logit<kPoints>(
          [&](int m, int v) { sum[v] = multiply_add(d[m][v], splat(points[m].of[p]), sum[v]); });
      YF_UNROLL
      for (int v = 0; v < kTileVectors; ++v)
        sums.of[v][p] = kOnGpu ? sum[v] : select(inside[v], sum[v], sums.of[v][p]);
    }
  }

  // With the prototypes along the lanes, the sum over pixels needs no sum over lanes. What is not finite
  // becomes 0, since d = 0 must cancel it outside a crop; inside, it has already got into d.
  YF_INLINE static void turn(const Patch& patch, Patch& turned) {
    Patch::each([&](int v, int p) {
      turned.of[v][p] = select(abs(patch.of[v][p]) < kInfinity, patch.of[v][p], 0.0f);
    });
    turned.transpose();
  }

  // A team's own memory, through which each lane's d gets to all the lanes.
  struct alignas(4 * kLanes) Exchange {
    float of[kPointsAtOnce][kTileVectors][kLanes];
  };

  template <int kPoints>
  YF_INLINE static void add_to_coefficients(const Logits<kPoints>& d, const Patch& turned, Exchange& exchange,
                                            Coefficients* sums) {
    const Mask all = first_lanes(kLanes);
    sync_lanes();
    each_logit<kPoints>([&](int m, int v) { store(exchange.of[m][v], all, d[m][v]); });
    sync_lanes();
    YF_NO_UNROLL
    for (int p = 0; p < kSlab; p += kTileVectors * kLanes) {
      Logits<kPoints> sum;  // here by point, and by vector of prototypes
      each_logit<kPoints>([&](int m, int part) { sum[m][part] = load(sums[m].of + p + part * kLanes, all); });
      YF_NO_UNROLL
      for (int v = 0; v < kTileVectors; ++v) {
        YF_UNROLL_OVER_ARRAY
        for (int pixel = 0; pixel < kLanes; ++pixel) {
          each_logit<kPoints>([&](int m, int part) {
            sum[m][part] = multiply_add(splat(exchange.of[m][v][pixel]),
                                        turned.of[v][p + part * kLanes + pixel], sum[m][part]);
          });
        }
      }
      each_logit<kPoints>([&](int m, int part) { store(sums[m].of + p + part * kLanes, all, sum[m][part]); });
    }
  }
};

}  // namespace yf
