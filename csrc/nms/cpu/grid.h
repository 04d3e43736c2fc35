// Many kept boxes, in hashed grids: one for each level, which is a size of box and, for thin ones, a shape.
//
// A box lives in the cell that holds its top left corner. Cells are hashed with the level and the group, so
// neither the extent nor outliers matter, and boxes of like size cannot crowd a cell, because they would
// have suppressed each other. A bucket is a SIMD-wide chunk of boxes, with a chain of older ones.
#pragma once

#include "device.h"
#include "nms/cpu/quick_iou.h"

namespace yf::nms {

class Grid {
 public:
  // What the first boxes are like. It sizes the cells, and any values give the same answers.
  struct Sample {
    float width, height;  // of a typical one
    float room;           // the area that they are spread over, times the number of groups
  };

  Grid(Device& device, float threshold, bool grouped, int64_t capacity, const Sample& sample);

  // can_overlap() holds for all of them.
  void insert(const Boxes& boxes);

  // Those of the block that a box in here suppresses.
  uint64_t suppressed(const Block& block) const;

  // Starts to fetch the buckets where these boxes would live.
  void prefetch(const Boxes& boxes) const;
  bool outgrows_cache() const { return buckets_ * sizeof *chunks_ > 8 << 20; }

 private:
  // A level is size * kShapes + shape. Sizes are kOctaves apart, and shapes kShapeOctaves from kPlain, the
  // typical.
  static constexpr int kSizes = 32, kOctaves = 3, kShapes = 8, kPlain = 3, kShapeOctaves = 4,
                       kLevels = kSizes * kShapes;

  struct Level {
    float widest = 0, tallest = 0, largest = 0, smallest = kInfinity;
  };

  struct Link {
    uint32_t older;  // 0 if there is none
    uint32_t used;   // lanes
  };

  struct Window;
  class Search;

  uint32_t bucket_of(uint32_t hash) const { return uint64_t{hash} * buckets_ >> 32; }
  Ints& groups_of(uint32_t chunk) const { return groups_[grouped_ ? chunk : 0]; }
  template <class I>
  auto cells_of(I level) const;
  Ints level_of(const Corners<Floats>& boxes) const;
  Words home_of(const Boxes& boxes, Ints levels) const;
  void prefetch_chunk(uint32_t chunk) const;
  void put(uint32_t bucket, const Box& box, int32_t group);

  float threshold_, per_width_, per_height_;
  float columns_, rows_;  // to a pixel, on the first level
  bool grouped_;
  uint32_t buckets_, chunk_count_;
  int occupied_count_ = 0;
  uint8_t occupied_levels_[kLevels];
  Level levels_[kLevels];
  Corners<Floats>* chunks_;
  Ints* groups_;
  Link* links_;
};

}  // namespace yf::nms
