// The boxes kept so far. The first few hundred are a plain list, which a vector of candidates runs down.
// After that they move to a Grid, and the list holds only those of the current block.
#pragma once

#include <optional>

#include "nms/cpu/grid.h"

namespace yf::nms {

class Kept {
 public:
  using Candidates = Block;

  // At most `capacity` boxes will be kept, and a block more.
  Kept(const Context& context, const IouRule& rule, bool grouped, int64_t capacity)
      : device_(context), threshold_(rule.threshold), grouped_(grouped), capacity_(capacity) {}

  // Takes the next candidates, after which about `coming` more follow, and gives those that are kept. `next`,
  // if there is one, is what the following call will take.
  uint64_t feed(const Block& block, int64_t coming, const Block* next = nullptr);

 private:
  static constexpr int kLongList = 384, kLongestList = 1024;

  struct Entry {
    Box box;
    float area;
    int32_t group;
    uint32_t low, high;  // the corners of its middle part, roughly
  };

  uint32_t feed_lanes(const Boxes& boxes, uint32_t alive);
  Grid::Sample sample() const;
  void lay_grid();

  Device device_;
  float threshold_;
  bool grouped_;
  int64_t capacity_;
  std::optional<Grid> grid_;
  int size_ = 0;
  Entry list_[kLongestList + Block::kSize];
};

}  // namespace yf::nms
