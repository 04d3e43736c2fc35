// The mask term: each matched point's cross-entropy within its object's box. With z = coefficients x
// prototypes and d = weight (sigmoid(z) - y) inside the crop, the gradients are d x prototypes and d x
// coefficients. No tensor of points by pixels exists: z and d are a tile's worth of registers, and are
// computed again in backward.
//
// Neither gradient needs an atomic. A tile's prototype gradient is summed by one team, over the packs in
// order. A pack's coefficient gradient is summed for each band of tile rows by one task, and then over the
// bands. A CPU does both in one walk through a band. On a GPU that would be one long chain, so it has a warp
// for each tile, and then a block for each pack and band.
#pragma once

#include "loss/passes.h"
#include "masks/packs.h"

namespace yf {

struct MaskTerm {
  Planes prototypes, truth;  // of one size
  Packs packs;
  float gain;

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

  // Calls visit(first point, t) for a pack's points. t is z, negated where y is 1: the cross-entropy is then
  // softplus(t), and its derivative by z is sigmoid(t) with the same sign.
  template <class Visit>
  YF_INLINE void each_miss(const HeldPrototypes& held, int32_t number, const Pack& pack, const Labels& labels,
                           Visit visit) const {
    YF_NO_UNROLL
    for (int32_t first = 0; first < (kOnGpu ? pack.count : 1); first += kPointsAtOnce) {
      Logits t;
      held.multiply(packs.coefficients_of(number) + first, kPackPoints, t);
      each_logit([&](int m, int v) { t[m][v] = select(labels.yes[v], -t[m][v], t[m][v]); });
      visit(first, t);
    }
  }

  YF_INLINE Floats value(int32_t image, Tile tile) const {
    Floats sum = splat(0.0f);
    if (!packs.any_touches(image, tile.bounds())) return sum;
    const HeldPrototypes held(prototypes, image, 0, tile);
    Labels labels;
    packs.each_touching(image, tile.bounds(), [&](int32_t number) {
      const Pack pack = packs.packs[number];
      label(tile, pack, labels);
      each_miss(held, number, pack, labels, [&](int32_t first, const Logits& t) {
        YF_UNROLL
        for (int v = 0; v < kTileVectors; ++v) {
          Floats used[kPointsAtOnce];
          YF_UNROLL
          for (int m = 0; m < kPointsAtOnce; ++m) used[m] = first + m < pack.count ? t[m][v] : splat(-100.0f);
          sum += select(labels.inside[v], pack.weight * sum_of_softplus(used), 0.0f);
        }
      });
    });
    return sum;
  }

  // Calls visit(first point, d) for a pack's points.
  template <class Visit>
  YF_INLINE void each_error(const HeldPrototypes& held, int32_t number, Labels& labels, Visit visit) const {
    const Pack pack = packs.packs[number];
    label(held.tile, pack, labels);
    each_miss(held, number, pack, labels, [&](int32_t first, Logits& d) {
      each_logit([&](int m, int v) {
        d[m][v] = select(labels.inside[v],
                         select(labels.yes[v], -pack.weight, splat(pack.weight)) * sigmoid(d[m][v]), 0.0f);
      });
      visit(first, d);
    });
  }

  // Writes a tile of the prototypes' gradient, if a pack touches it. With kBoth, also adds to the
  // coefficients' gradients, at sums_of(pack).
  template <bool kBoth, class SumsOf>
  YF_INLINE void differentiate_tile(const Planes& grad, Floats factor, int32_t image, int32_t slab, Tile tile,
                                    SumsOf sums_of) const {
    if (!packs.any_touches(image, tile.bounds())) return;
    const HeldPrototypes held(prototypes, image, slab, tile);
    Patch sums, turned;
    sums.clear();
    if constexpr (kBoth) turn(held.patch, turned);
    TileMasks used = {};
    Labels labels;
    packs.each_touching(image, tile.bounds(), [&](int32_t number) {
      each_error(held, number, labels, [&](int32_t first, const Logits& d) {
        add_to_prototypes(d, packs.coefficients_of(number) + slab * kPackPoints + first, labels.inside, sums);
        if constexpr (kBoth) add_to_coefficients(d, turned, sums_of(number) + first);
      });
      YF_UNROLL
      for (int v = 0; v < kTileVectors; ++v) used[v] = used[v] | labels.inside[v];
    });
    sums.store(grad, image, slab, tile, used, factor);
  }

  // A coefficient that is NaN stays inside its crop.
  YF_INLINE static void add_to_prototypes(const Logits& d, const Coefficients* points,
                                          const TileMasks& inside, Patch& sums) {
    if (kOnGpu && !own(inside[0], 0)) return;
    YF_UNROLL
    for (int p = 0; p < kSlab; ++p) {
      TileFloats sum;
      YF_UNROLL
      for (int v = 0; v < kTileVectors; ++v) sum[v] = sums.of[v][p];
      each_logit([&](int m, int v) { sum[v] = multiply_add(d[m][v], splat(points[m].of[p]), sum[v]); });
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

  YF_INLINE static void add_to_coefficients(const Logits& d, const Patch& turned, Coefficients* sums) {
    const Mask all = first_lanes(kLanes);
    YF_NO_UNROLL
    for (int p = 0; p < kSlab; p += kTileVectors * kLanes) {
      Logits sum;  // here by point, and by vector of prototypes
      each_logit([&](int m, int part) { sum[m][part] = load(sums[m].of + p + part * kLanes, all); });
      YF_UNROLL
      for (int v = 0; v < kTileVectors; ++v) {
        each_lane_number([&](int lane) {
          each_logit([&](int m, int part) {
            sum[m][part] = multiply_add(splat(at_lane(d[m][v], lane)), turned.of[v][p + part * kLanes + lane],
                                        sum[m][part]);
          });
        });
      }
      each_logit([&](int m, int part) { store(sums[m].of + p + part * kLanes, all, sum[m][part]); });
    }
  }

  // A GPU needs constants to index registers. A CPU would get each lane by a shuffle then, and not by a load.
  template <class Visit>
  YF_INLINE static void each_lane_number(Visit visit) {
    if constexpr (kOnGpu) {
      YF_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) visit(lane);
    } else {
      YF_NO_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) visit(lane);
    }
  }
};

// Forward's tasks: a tile on a GPU, and a row of them on a CPU.
template <int kTerm>
struct MaskValues {
  MaskTerm term;

  YF_SHARED int32_t per_row() const { return kOnGpu ? term.tile_columns() : 1; }
  int64_t tasks() const { return int64_t{term.prototypes.count} * term.tile_rows() * per_row(); }

  template <class Acc>
  YF_INLINE void operator()(int64_t task, Acc& acc) const {
    const int64_t line = task / per_row();
    const auto image = static_cast<int32_t>(line / term.tile_rows());
    const auto y = static_cast<int32_t>(line - int64_t{image} * term.tile_rows()) * kTileHeight;
    Floats sum = splat(0.0f);
    for (auto column = static_cast<int32_t>(task - line * per_row()); column < term.tile_columns();
         column += per_row()) {
      sum += term.value(image, {column * kTileWidth, y});
    }
    acc.add(kTerm, first_lanes(kLanes), term.gain * term.packs.per_point() * sum);
  }
};

// The coefficients' gradients by band, not yet scaled. Only those of the bands that a crop touches are
// written.
struct Bands {
  int32_t count, height;  // in pixels
  int64_t packs, slabs;
  Coefficients* sums;  // [count][packs][slabs][kPackPoints]

  // As many as fit in a quarter of the prototypes' memory.
  Bands(Device& device, const MaskTerm& term)
      : packs(kOnGpu ? term.packs.capacity : Device::peek(term.packs.total)), slabs(term.packs.slabs) {
    const int64_t room =
        int64_t{term.prototypes.count} * term.truth.pixels() / 4 / max(packs * kPackPoints, int64_t{1});
    const int64_t rows = ceil_div(term.tile_rows(), clamp(room, int64_t{2}, int64_t{kOnGpu ? 16 : 8}));
    count = static_cast<int32_t>(ceil_div(term.tile_rows(), rows)),
    height = static_cast<int32_t>(rows) * kTileHeight;
    sums = device.scratch<Coefficients>(count * packs * slabs * kPackPoints);
  }

  YF_INLINE Coefficients* at(int32_t band, int64_t pack, int32_t slab) const {
    return sums + ((band * packs + pack) * slabs + slab) * kPackPoints;
  }

  YF_INLINE Crop part(const Crop& crop, int32_t band) const {
    return {crop.left, max(crop.top, band * height), crop.right, min(crop.bottom, (band + 1) * height)};
  }

  YF_INLINE static void clear(Coefficients* of_pack) {
    for (int i = 0; i < kPackPoints * kSlab; i += kLanes) {
      store(of_pack[i / kSlab].of + i % kSlab, first_lanes(kLanes), splat(0.0f));
    }
  }
};

// The prototypes' gradient, which starts as zeros. A GPU's task is a tile. A CPU's is a band, whose sums it
// also gives.
template <int kTerm>
struct PrototypeGrads {
  MaskTerm term;
  Bands bands;
  Planes grad;

  YF_SHARED int32_t per_slab() const { return kOnGpu ? term.tile_rows() * term.tile_columns() : bands.count; }
  int64_t tasks() const { return int64_t{grad.count} * term.packs.slabs * per_slab(); }

  template <class Acc>
  YF_INLINE void operator()(int64_t task, Acc& acc) const {
    const int64_t plane = task / per_slab();
    const auto part = static_cast<int32_t>(task - plane * per_slab());
    const auto image = static_cast<int32_t>(plane / term.packs.slabs),
               slab = static_cast<int32_t>(plane % term.packs.slabs);
    const Floats factor = acc.scaled(kTerm, splat(term.gain * term.packs.per_point()));
    if constexpr (kOnGpu) {
      const Tile tile{part % term.tile_columns() * kTileWidth, part / term.tile_columns() * kTileHeight};
      term.differentiate_tile<false>(grad, factor, image, slab, tile, nullptr);
    } else {
      const Crop band = bands.part({0, 0, grad.width, grad.height}, part);
      const auto sums_of = [&](int32_t pack) { return bands.at(part, pack, slab); };
      term.packs.each_touching(image, band, [&](int32_t pack) { Bands::clear(sums_of(pack)); });
      each_tile(band, 0, 1,
                [&](Tile tile) { term.differentiate_tile<true>(grad, factor, image, slab, tile, sums_of); });
    }
  }
};

// A GPU's sums of one pack, slab and band. The block's teams share out the tiles.
YF_INLINE void sum_band(const MaskTerm& term, const Bands& bands, int64_t task) {
  const auto band = static_cast<int32_t>(task % bands.count),
             slab = static_cast<int32_t>(task / bands.count % bands.slabs);
  const auto number = static_cast<int32_t>(task / bands.count / bands.slabs);
  if (number >= *term.packs.total) return;
  const Crop crop = bands.part(term.packs.packs[number].crop, band);
  if (crop.is_empty()) return;
  YF_BLOCK_SHARED Coefficients sums[kBlockTeams][kPackPoints];
  Bands::clear(sums[team_index()]);
  each_tile(crop, team_index(), kBlockTeams, [&](Tile tile) {
    const HeldPrototypes held(term.prototypes, term.packs.images[number], slab, tile);
    Patch turned;
    MaskTerm::turn(held.patch, turned);
    MaskTerm::Labels labels;
    term.each_error(held, number, labels, [&](int32_t first, const Logits& d) {
      MaskTerm::add_to_coefficients(d, turned, sums[team_index()] + first);
    });
  });
  sync_teams();
  if (team_index() >= kPackPoints) return;
  Floats sum = splat(0.0f);
  for (int team = 0; team < kBlockTeams; ++team)
    sum += load(sums[team][team_index()].of, first_lanes(kLanes));
  store(bands.at(band, number, slab)[team_index()].of, first_lanes(kLanes), sum);
}

inline void sum_bands(Device& device, const MaskTerm& term, const Bands& bands) {
  device.blocks<2>(
      bands.packs * bands.slabs * bands.count, 0, YF_TASK(int64_t task) { sum_band(term, bands, task); });
}

// The coefficients' gradient, which starts as zeros. A task is one place of a pack.
template <int kTerm>
struct CoefficientGrads {
  MaskTerm term;
  Bands bands;
  Planes grad;

  int64_t tasks() const { return bands.packs * kPackPoints; }

  template <class Acc>
  YF_INLINE void operator()(int64_t task, Acc& acc) const {
    const int64_t number = task / kPackPoints, m = task - number * kPackPoints;
    if (number >= *term.packs.total) return;
    const Pack pack = term.packs.packs[number];
    if (m >= pack.count || pack.crop.is_empty()) return;
    const int64_t first = grad.at(term.packs.images[number], 0, 0, term.packs.points[task]);
    const Floats factor = acc.scaled(kTerm, splat(term.gain * term.packs.per_point()));
    for (int32_t p = 0; p < grad.channels; p += kLanes) {
      Floats sum = splat(0.0f);
      for (int32_t band = pack.crop.top / bands.height; band * bands.height < pack.crop.bottom; ++band) {
        sum += load(bands.at(band, number, p / kSlab)[m].of + p % kSlab, first_lanes(kLanes));
      }
      store(grad.data, first + p * grad.channel, grad.channel, first_lanes(grad.channels - p), factor * sum);
    }
  }
};

// Both are dense.
template <int kTerm, int kTerms>
void differentiate(Backward<kTerms>& pass, const MaskTerm& term, const Planes& of_coefficients,
                   const Planes& of_prototypes) {
  const Bands bands(pass.device, term);
  fill_with_zeros(pass.device, of_prototypes);
  const PrototypeGrads<kTerm> by_tile{term, bands, of_prototypes};
  pass.run(by_tile.tasks(), 3 * term.cost(by_tile.tasks()), by_tile);
  if (kOnGpu) sum_bands(pass.device, term, bands);
  fill_with_zeros(pass.device, of_coefficients);
  const CoefficientGrads<kTerm> by_point{term, bands, of_coefficients};
  pass.run(by_point.tasks(), 100, by_point);
}

}  // namespace yf
