// Where to look for the boxes that could suppress a box: hashed grids, one for each level of box size.
//
// An IoU above t needs, on each axis, sides within a factor t of each other, and centres nearer than
// (1 - t) / (1 + t) times the mean of the two sides. A box lives in the one cell that holds its centre, on
// the level of its longer side. Cells are hashed, so neither the extent nor outliers matter, and kept boxes
// of like size cannot crowd a cell, because they would have suppressed each other.
#pragma once

#include "nms/decisions.h"

namespace yf::nms {

class Grid {
 public:
  // Any positive `typical` size gives the same answers. It sets the middle level and the cells' shape.
  Grid(float threshold, float typical_width, float typical_height)
      : bounds_{Bounds(threshold - kRoundingSlack), Bounds(0.0)} {
    const Pair typical{typical_width, typical_height};
    per_size_ = sqrt(static_cast<float>(1 << kOctaves)) / typical;
    Pair per_cell = std::ldexp(0.5, kOctaves * kLevels / 2) / (kCellsOfReach * bounds_[0].reach * typical);
    for (Level& level : levels_) {
      level = {per_cell, Pair{}};
      per_cell /= 1 << kOctaves;
    }
  }

  // The hash of the box's cell. From now on, around() allows for this box.
  YF_INLINE uint64_t enter(const Box& box, uint32_t group) {
    const Pair low{box.x1, box.y1}, high{box.x2, box.y2};
    const int number = level_of(longer_side(high - low));
    Level& level = levels_[number];
    level.largest = max(level.largest, high - low);
    lowest_ = min(lowest_, number);
    highest_ = max(highest_, number);
    const Cell cell = cell_of(level, low + high);
    return hash(cell[0], cell[1], number, group);
  }

  // Calls visit(hash) for the cells that could hold a suppressor, until it gives true. It must do so in the
  // end: beside a much smaller box the cells can be too many to count.
  template <class Visit>
  YF_INLINE bool around(const Box& box, uint32_t group, Visit visit) const {
    const Pair low{box.x1, box.y1}, high{box.x2, box.y2}, size = high - low;
    const Bounds& bounds = bounds_[area(box) < kUnderflowingArea];
    const double side = longer_side(size);
    const int last = min(highest_, level_of(side * bounds.most));
    for (int number = max(lowest_, level_of(side * bounds.least)); number <= last; ++number) {
      const Level& level = levels_[number];
      if (level.largest[0] == 0) continue;
      const Pair reach = bounds.reach * (size + min(level.largest, size * bounds.most));
      const Cell from = cell_of(level, low + high - reach), to = cell_of(level, low + high + reach);
      for (uint64_t y = from[1]; y != to[1] + 1; ++y) {
        for (uint64_t x = from[0]; x != to[0] + 1; ++x) {
          if (visit(hash(x, y, number, group))) return true;
        }
      }
    }
    return false;
  }

  YF_INLINE static uint64_t hash(uint64_t x, uint64_t y, uint64_t level, uint64_t group) {
    return x * 0xc13fa9a902a6328f + y * 0x91e10da5c79e7b1d + level * 0xd1b54a32d192ed03 +
           group * 0x9e3779b97f4a7c15;
  }

 private:
  typedef double Pair __attribute__((vector_size(16)));  // x and y
  typedef uint64_t Cell __attribute__((vector_size(16)));

  static constexpr int kOctaves = 3, kLevels = 64;
  static constexpr double kCellsOfReach = 12;
  // A float32 IoU is within this of the true one, unless both areas are so small that they lose bits.
  static constexpr double kRoundingSlack = 1e-5;
  static constexpr float kUnderflowingArea = 0x1p-100f;

  struct Bounds {
    explicit Bounds(double t) : least(max(t, 1e-200)), most(1 / least), reach((1 - least) / (1 + least)) {}
    double least, most;  // of the ratio of sides
    double reach;
  };

  struct Level {
    Pair per_cell, largest;
  };

  YF_INLINE double longer_side(Pair size) const {
    size *= per_size_;
    return max(size[0], size[1]);
  }

  YF_INLINE static int level_of(double side) {
    const int exponent = static_cast<int>(bit_cast<uint64_t>(side) >> 52) - 1023;
    return clamp(exponent + kOctaves * kLevels / 2, 0, kOctaves * kLevels - 1) / kOctaves;
  }

  // Takes twice a centre. The addition rounds to a whole number, whose bits rise with it.
  YF_INLINE static Cell cell_of(const Level& level, Pair point) {
    return (Cell)(point * level.per_cell + 0x1.8p52);
  }

  Bounds bounds_[2];
  Pair per_size_;
  Level levels_[kLevels];
  int lowest_ = kLevels, highest_ = -1;
};

}  // namespace yf::nms
