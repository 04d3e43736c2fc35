// The boxes kept so far. The newest few are a plain list, and every 32 of them become a page of a KeptIndex.
// Once searching that costs more than a Grid would, they all go to a Grid instead.
#pragma once

#include <optional>

#include "nms/cpu/grid.h"
#include "nms/cpu/kept_index.h"

namespace yf::nms {

class Kept {
 public:
  // At most `capacity` boxes will be kept, and a block more.
  Kept(const Context& context, const IouRule& rule, bool grouped, int64_t capacity)
      : device_(context), quick_(rule.threshold), grouped_(grouped), capacity_(capacity + Block::kSize) {}

  // Takes the next candidates, after which about `coming` more follow, and gives those that are kept. `next`,
  // if there are any, are what the following call will take.
  uint64_t feed(const Candidates<Box>& candidates, int64_t coming, const Candidates<Box>* next = nullptr);

 private:
  static constexpr int kPage = KeptIndex::kPage;

  // Fewer than a page, between calls.
  struct Newest {
    static constexpr int kRoom = kPage + Block::kSize + kLanes;

    Corners<float[kRoom]> corners;
    int32_t groups[kRoom];
    float offsets[kRoom];  // QuickIou's
    int size = 0;

    Boxes part(int first) const;
    void append(const Boxes& boxes, uint32_t lanes, const QuickIou& quick);
    void drop(int count, const QuickIou& quick);
  };

  uint32_t without_suppressed(const Boxes& boxes, uint32_t alive);
  bool is_suppressed(const Box& box, int32_t group);
  uint32_t suppress_within(const Boxes& boxes, uint32_t alive) const;
  void turn_page();
  bool grid_pays(int64_t coming) const;
  void lay_grid();
  Grid::Sample sample() const;

  Device device_;
  QuickIou quick_;
  bool grouped_;
  int64_t capacity_;
  int64_t work_ = 0;  // the rough cycles that the index has cost in this block
  Newest newest_;
  std::optional<KeptIndex> index_;
  std::optional<Grid> grid_;
};

}  // namespace yf::nms
