// A mask's logits are its coefficients times the prototypes: a matrix product, which is done one small tile
// of pixels at a time. A team holds a tile's prototypes while it goes through every point that needs them.
#pragma once

#include "masks/planes.h"

namespace yf {

// A tile is nearly square, so that few lanes hang over the edges of a crop: 8 x 4 on a GPU and with AVX-512.
// On a CPU it is two vectors, so that each coefficient that is loaded serves two multiplications.
constexpr int kTileVectors = kOnGpu ? 1 : 2, kTileWidth = kLanes < 8 ? kLanes : 8;
constexpr int kVectorRows = kLanes / kTileWidth, kTileHeight = kTileVectors * kVectorRows;

// The prototypes that a team holds. A head with more has several such slabs.
constexpr int kSlab = 32;

// The points that are multiplied at once. A CPU needs that many sums to fill its pipelines, and half the
// usual top_k wastes none.
constexpr int kPointsAtOnce = kOnGpu ? 1 : kLanes < 5 ? kLanes : 5;

// A value for each prototype of a slab, and 0 past the last prototype.
struct alignas(16) Coefficients {
  float of[kSlab];
};

YF_SHARED int32_t slabs_of(int32_t prototypes) { return (prototypes + kSlab - 1) / kSlab; }

using TileFloats = Floats[kTileVectors];
using TileMasks = Mask[kTileVectors];

struct Tile {
  int32_t x, y;  // its first pixel

  YF_INLINE Crop bounds() const { return {x, y, x + kTileWidth, y + kTileHeight}; }

  YF_INLINE Mask within(const Crop& crop, int vector) const {
    const Ints column = lane_index() % kTileWidth + x,
               row = lane_index() / kTileWidth + (y + vector * kVectorRows);
    return (column >= crop.left) & (column < crop.right) & (row >= crop.top) & (row < crop.bottom);
  }

  // Calls access(offset, mask) so that each of a vector's pixels that exists is at offset + lane *
  // planes.column once. A CPU takes a call per row; on a GPU each lane has its own offset.
  template <class Access>
  YF_INLINE void access(const Planes& planes, int64_t first, int vector, Access access) const {
    const Mask exists = within({0, 0, planes.width, planes.height}, vector);
    const int64_t start = first + planes.at(0, 0, y + vector * kVectorRows, x);
    const int64_t next = planes.row - kTileWidth * planes.column;
    const Ints rows = lane_index() / kTileWidth;
    if constexpr (kOnGpu) {
      access(start + own(rows, 0) * next, exists);
    } else {
      YF_UNROLL
      for (int row = 0; row < kVectorRows; ++row) access(start + row * next, exists & (rows == row));
    }
  }

  // Whether the whole tile exists, in rows of consecutive float32. A CPU copies those faster without masks.
  YF_INLINE bool is_plain(const Planes& planes) const {
    return planes.data.type == DType::kFloat32 && planes.column == 1 && x + kTileWidth <= planes.width &&
           y + kTileHeight <= planes.height;
  }

  // Calls visit(address, first lane) for each row of a vector.
  template <class Visit>
  YF_INLINE void each_plain_row(const Planes& planes, int64_t first, int vector, Visit visit) const {
    float* start =
        static_cast<float*>(planes.data.address) + first + (y + vector * kVectorRows) * planes.row + x;
    YF_UNROLL
    for (int row = 0; row < kVectorRows; ++row) visit(start + row * planes.row, row * kTileWidth);
  }

  YF_OUTLINED_ON_CPU void load(const Planes& planes, int64_t first, TileFloats& values) const {
    YF_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      values[v] = splat(0.0f);
      access(planes, first, v, [&](int64_t offset, Mask mask) {
        prefetch(planes.data, offset + kTileHeight * planes.row, 1, 1);
        values[v] = select(mask, load_numbers(planes.data, offset, planes.column, mask), values[v]);
      });
    }
  }
};

// Calls visit(tile) for the tiles that a crop touches, row by row: every `step`-th, from the `first` on.
template <class Visit>
YF_INLINE void each_tile(const Crop& crop, int32_t first, int32_t step, Visit visit) {
  if (crop.is_empty()) return;
  const int32_t left = crop.left / kTileWidth, across = (crop.right - 1) / kTileWidth + 1 - left;
  const int32_t top = crop.top / kTileHeight, down = (crop.bottom - 1) / kTileHeight + 1 - top;
  YF_NO_UNROLL
  for (int32_t i = first; i < across * down; i += step) {
    visit(Tile{(left + i % across) * kTileWidth, (top + i / across) * kTileHeight});
  }
}

// A tile of one slab of prototypes, or of their gradient: in registers on a GPU, and in the first cache on a
// CPU, where the planes of a usual size would all compete for one set.
struct Patch {
  Floats of[kTileVectors][kSlab];

  YF_INLINE void clear() {
    each([&](int v, int p) { of[v][p] = splat(0.0f); });
  }

  template <class Visit>
  YF_INLINE static void each(Visit visit) {
    YF_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      YF_UNROLL
      for (int p = 0; p < kSlab; ++p) visit(v, p);
    }
  }

  YF_INLINE void load(const Planes& planes, int32_t image, int32_t slab, Tile tile) {
    const int64_t first = planes.at(image, slab * kSlab, 0);
    const int32_t count = min(planes.channels - slab * kSlab, kSlab);
    if constexpr (kOnGpu) {
      tile.access(planes, first, 0, [&](int64_t offset, Mask mask) {
        if (count == kSlab)
          return load_batch(planes.data, offset, planes.column, planes.channel, mask, of[0]);
        clear();
        YF_NO_UNROLL
        for (int32_t i = 0; i < count; ++i) {  // registers have no index
          const Floats x = yf::load(planes.data, offset + i * planes.channel, planes.column, mask);
          each([&](int v, int p) { of[v][p] = p == i ? x : of[v][p]; });
        }
      });
    } else {
      load_on_cpu(planes, first, count, tile);
    }
  }

  // Writes factor times the values where `used` is set, and 0 in the rest of the tile.
  YF_INLINE void store(const Planes& planes, int32_t image, int32_t slab, Tile tile, const TileMasks& used,
                       Floats factor) const {
    const int32_t count = min(planes.channels - slab * kSlab, kSlab);
    const int64_t first = planes.at(image, slab * kSlab, 0);
    YF_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      const Floats scale = select(used[v], factor, 0.0f);
      if (!kOnGpu && tile.is_plain(planes)) {
        for (int32_t p = 0; p < count; ++p) {
          const Floats x = scale * of[v][p];
          tile.each_plain_row(planes, first + p * planes.channel, v, [&](float* row, int lane) {
            memcpy(row, reinterpret_cast<const float*>(&x) + lane, kTileWidth * sizeof(float));
          });
        }
        continue;
      }
      tile.access(planes, first, v, [&](int64_t offset, Mask mask) {
        YF_UNROLL_OVER_ARRAY
        for (int p = 0; p < kSlab; ++p) {
          if (p < count)
            yf::store(planes.data, offset + p * planes.channel, planes.column, mask, scale * of[v][p]);
        }
      });
    }
  }

  // Turns each square of kLanes prototypes by kLanes pixels: of[v][p + i] becomes pixel i of vector v, with
  // the prototypes from p on in its lanes. Each step swaps one bit of the lane with that bit of the index.
  YF_INLINE void transpose() {
    YF_UNROLL
    for (int bit = 1; bit < kLanes; bit *= 2) {
      const Mask upper = (lane_index() & bit) != 0;
      each([&](int v, int p) {
        if (p & bit) return;
        Floats &a = of[v][p], &b = of[v][p | bit];
        const Floats swapped = permute_lanes(select(upper, a, b), lane_index() ^ bit);
        a = select(upper, swapped, a), b = select(upper, b, swapped);
      });
    }
  }

 private:
  YF_OUTLINED_ON_CPU void load_on_cpu(const Planes& given, int64_t first, int32_t count, Tile tile) {
    const Planes planes = given;  // a copy, which no store can alias
    for (int v = 0; v < kTileVectors; ++v) {
      for (int32_t p = count; p < kSlab; ++p) of[v][p] = splat(0.0f);
      if (tile.is_plain(planes)) {
        for (int32_t p = 0; p < count; ++p) {
          tile.each_plain_row(planes, first + p * planes.channel, v, [&](float* row, int lane) {
            prefetch({row, DType::kFloat32}, kTileHeight * planes.row, 1, 1);  // the tile below
            memcpy(reinterpret_cast<float*>(&of[v][p]) + lane, row, kTileWidth * sizeof(float));
          });
        }
        continue;
      }
      for (int32_t p = 0; p < count; ++p) {
        Floats x = splat(0.0f);
        tile.access(planes, first + p * planes.channel, v, [&](int64_t offset, Mask mask) {
          prefetch(planes.data, offset + kTileHeight * planes.row, 1, 1);
          x = select(mask, yf::load(planes.data, offset, planes.column, mask), x);
        });
        of[v][p] = x;
      }
    }
  }
};

template <int kPoints>
using Logits = TileFloats[kPoints];

// Calls visit(point, vector) for each of the Logits.
template <int kPoints, class Visit>
YF_INLINE void each_logit(Visit visit) {
  YF_UNROLL
  for (int m = 0; m < kPoints; ++m) {
    YF_UNROLL
    for (int v = 0; v < kTileVectors; ++v) visit(m, v);
  }
}

// One tile of an image's prototypes, of which one slab is held.
struct HeldPrototypes {
  const Planes& planes;
  int32_t image, slab;
  Tile tile;
  Patch patch;

  YF_INLINE HeldPrototypes(const Planes& planes, int32_t image, int32_t slab, Tile tile)
      : planes(planes), image(image), slab(slab), tile(tile) {
    patch.load(planes, image, slab, tile);
  }

  // points[s * slab_stride + m] is slab s of point m, and held[m] the one that matches the patch, or a copy.
  template <int kPoints>
  YF_INLINE void multiply(const Coefficients* held, const Coefficients* points, int32_t slab_stride,
                          Logits<kPoints>& z) const {
    each_logit<kPoints>([&](int m, int v) { z[m][v] = splat(0.0f); });
    YF_UNROLL_OVER_ARRAY
    for (int p = 0; p < kSlab; ++p) {
      each_logit<kPoints>(
          [&](int m, int v) { z[m][v] = multiply_add(splat(held[m].of[p]), patch.of[v][p], z[m][v]); });
    }
    if (planes.channels <= kSlab) return;
    YF_NO_UNROLL
    for (int32_t p = 0; p < planes.channels; ++p) {
      if (p / kSlab == slab) continue;
      const Coefficients* other = points + p / kSlab * slab_stride;
      TileFloats values;
      tile.load(planes, planes.at(image, p, 0), values);
      each_logit<kPoints>(
          [&](int m, int v) { z[m][v] = multiply_add(splat(other[m].of[p % kSlab]), values[v], z[m][v]); });
    }
  }
};

// Copies one point's coefficients from [N, P, A] to to[s * slab_stride], for each slab s. A `point` of -1
// gives zeros.
YF_INLINE void copy_coefficients(const Planes& from, int32_t image, int32_t point, Coefficients* to,
                                 int32_t slab_stride) {
  for (int32_t p = 0; p < slabs_of(from.channels) * kSlab; p += kLanes) {
    const Mask mask = first_lanes(point < 0 ? 0 : from.channels - p);
    store(to[p / kSlab * slab_stride].of + p % kSlab, first_lanes(kLanes),
          load(from.data, from.at(image, p, 0, max(point, 0)), from.channel, mask));
  }
}

}  // namespace yf
