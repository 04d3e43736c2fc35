// How the mask term is cut into tasks.
//
// Neither gradient needs an atomic. A tile's prototype gradient is summed by one team, over the packs in
// order. A pack's coefficient gradient is summed for each band of tile rows by one task, and then over the
// bands. A CPU does both in one walk through a band. On a GPU that would be one long chain, so it has a warp
// for each tile, and then a block for each pack and band.
#pragma once

#include "loss/passes.h"
#include "masks/mask_term.h"

namespace yf {

// Forward's tasks: a tile on a GPU, and a row of them on a CPU.
template <int kTerm>
struct MaskValues {
  MaskTerm term;
  const float* found;  // in the fused pass, each task's value, which came with the gradient

  YF_SHARED int32_t per_row() const { return kOnGpu ? term.tile_columns() : 1; }
  int64_t tasks() const { return int64_t{term.prototypes.count} * term.tile_rows() * per_row(); }

  template <class Acc>
  YF_INLINE void operator()(int64_t task, Acc& acc) const {
    if constexpr (Acc::kBackward) return acc.add(kTerm, first_lanes(1), splat(found[task]));
    const int64_t line = task / per_row();
    const auto image = static_cast<int32_t>(line / term.tile_rows());
    const auto y = static_cast<int32_t>(line - int64_t{image} * term.tile_rows()) * kTileHeight;
    Floats sum = splat(0.0f);
    for (auto column = static_cast<int32_t>(task - line * per_row()); column < term.tile_columns();
         column += per_row()) {
      sum += term.value(image, {column * kTileWidth, y});
    }
    acc.add(kTerm, first_lanes(kLanes), term.weight() * sum);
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

// The prototypes' gradient. A GPU's task is a tile, which starts as zeros. A CPU's is a band, whose sums it
// also gives.
template <int kTerm>
struct PrototypeGrads {
  MaskTerm term;
  Bands bands;
  Planes grad;
  float* values;  // for MaskValues, in the fused pass

  YF_SHARED int32_t per_slab() const { return kOnGpu ? term.tile_rows() * term.tile_columns() : bands.count; }
  int64_t tasks() const { return int64_t{grad.count} * term.packs.slabs * per_slab(); }

  template <class Acc>
  YF_INLINE void operator()(int64_t task, Acc& acc) const {
    const int64_t plane = task / per_slab();
    const auto part = static_cast<int32_t>(task - plane * per_slab());
    const auto image = static_cast<int32_t>(plane / term.packs.slabs),
               slab = static_cast<int32_t>(plane % term.packs.slabs);
    const Floats factor = acc.scaled(kTerm, splat(term.weight()));
    if constexpr (kOnGpu) {
      const Tile tile{part % term.tile_columns() * kTileWidth, part / term.tile_columns() * kTileHeight};
      term.differentiate_tile<false>(grad, factor, image, slab, tile, nullptr);
    } else {
      const Crop band = bands.part({0, 0, grad.width, grad.height}, part);
      const auto sums_of = [&](int32_t pack) { return bands.at(part, pack, slab); };
      term.packs.each_touching(image, band, [&](int32_t pack) { Bands::clear(sums_of(pack)); });
      for (int32_t y = band.top; y < band.bottom; y += kTileHeight) {
        clear_rows(image, slab, y, min(kTileHeight, band.bottom - y), acc.streams);
        Floats sum = splat(0.0f);
        for (int32_t x = 0; x < grad.width; x += kTileWidth) {
          sum += term.differentiate_tile<Acc::kForward>(grad, factor, image, slab, {x, y}, sums_of);
        }
        if (Acc::kForward && slab == 0)
          values[int64_t{image} * term.tile_rows() + y / kTileHeight] = sum_lanes(term.weight() * sum);
      }
    }
  }

  // Just before they are written, so that they are still in cache then.
  YF_INLINE void clear_rows(int32_t image, int32_t slab, int32_t y, int32_t rows, bool streams) const {
    const int32_t joined = grad.row == grad.width * grad.column ? rows : 1;
    for (int32_t row = y; row < y + rows; row += joined) {
      Cursor{grad.data, grad.at(image, slab * kSlab, row), grad.column, grad.channel}.clear(
          joined * grad.width, min(grad.channels - slab * kSlab, kSlab), streams);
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
  YF_BLOCK_SHARED MaskTerm::Exchange exchanges[kBlockTeams];
  Bands::clear(sums[team_index()]);
  each_tile(crop, team_index(), kBlockTeams, [&](Tile tile) {
    const HeldPrototypes held(term.prototypes, term.packs.images[number], slab, tile);
    Patch turned;
    MaskTerm::turn(held.patch, turned);
    MaskTerm::Labels labels;
    const MaskTerm::Work work = term.prepare(held, number, labels);
    MaskTerm::each_error(held, work, labels, [&](int32_t first, const auto& d) {
      MaskTerm::add_to_coefficients(d, turned, exchanges[team_index()], sums[team_index()] + first);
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
    const Floats factor = acc.scaled(kTerm, splat(term.weight()));
    for (int32_t p = 0; p < grad.channels; p += kLanes) {
      Floats sum = splat(0.0f);
      for (int32_t band = pack.crop.top / bands.height; band * bands.height < pack.crop.bottom; ++band) {
        sum += load(bands.at(band, number, p / kSlab)[m].of + p % kSlab, first_lanes(kLanes));
      }
      store(grad.data, first + p * grad.channel, grad.channel, first_lanes(grad.channels - p), factor * sum);
    }
  }
};

// Both gradients are dense.
template <int kTerm, class Pass>
void differentiate(Pass& pass, const MaskTerm& term, const Planes& of_coefficients,
                   const Planes& of_prototypes, float* values) {
  const Bands bands(pass.device, term);
  if (kOnGpu) fill_with_zeros(pass.device, of_prototypes);
  const PrototypeGrads<kTerm> by_tile{term, bands, of_prototypes, values};
  pass.run_without_sums(by_tile.tasks(), 3 * term.cost(by_tile.tasks()) + of_prototypes.pixels(), by_tile);
  if (kOnGpu) sum_bands(pass.device, term, bands);
  fill_with_zeros(pass.device, of_coefficients);
  const CoefficientGrads<kTerm> by_point{term, bands, of_coefficients};
  pass.run_without_sums(by_point.tasks(), 100, by_point);
}

}  // namespace yf
