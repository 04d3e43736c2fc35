// Cuts a batch's predicted boxes into tasks: runs of cells that one Cursor can walk.
#pragma once

#include <initializer_list>

#include "device.h"
#include "heads/views.h"

namespace yf {

struct Span {
  Place place;    // of the first box
  int32_t count;  // of boxes
  int64_t box;    // the first one's number in the batch
};

class Spans {
 public:
  // A span crosses rows only where all of `views` allow it. With `by_cell`, a span stands for all boxes of
  // its cells.
  Spans(const Head& head, std::initializer_list<const Views*> views, bool by_cell = false,
        int32_t length = kTaskBoxes)
      : length_(length) {
    for (int i = 0; i < head.level_count; ++i) {
      const Level& level = head.levels[i];
      bool flat = true;
      for (const Views* each : views) flat &= !each || each->is_flat(head, i);
      run_[i] = flat ? level.rows * level.columns : level.columns;
      pieces_[i] = static_cast<int32_t>(ceil_div(run_[i], length));
      runs_[i] = flat ? 1 : level.rows;
      first_[i + 1] = first_[i] + (by_cell ? 1 : level.anchors) * runs_[i] * pieces_[i];
    }
    per_image_ = first_[head.level_count];
    count_ = int64_t{head.batch} * per_image_;
    boxes_each_ = head.boxes / per_image_;
  }

  YF_SHARED int64_t count() const { return count_; }

  // A span's time in nanoseconds, given that of a box.
  int64_t cost(double nanoseconds) const { return static_cast<int64_t>(nanoseconds * boxes_each_) + 1; }

  // Each span's share of something that the batch has `count` of.
  int64_t share_of(int64_t count) const { return count / max(count_, int64_t{1}); }

  YF_INLINE Span at(const Head& head, int64_t task) const {
    const auto image = static_cast<int32_t>(task / per_image_);
    auto rest = static_cast<int32_t>(task - int64_t{image} * per_image_);
    int i = 0;
    while (rest >= first_[i + 1]) ++i;
    rest -= first_[i];
    // Divisions are slow on a GPU, and most spans need neither of these two.
    const Level& level = head.levels[i];
    const int32_t run = rest < pieces_[i] ? 0 : rest / pieces_[i],
                  anchor = runs_[i] == 1 ? run : run / runs_[i];
    const int32_t start = (rest - run * pieces_[i]) * length_,
                  cell = (run - anchor * runs_[i]) * run_[i] + start;
    const int32_t row = cell / level.columns;
    const Place place{image, i, anchor, row, cell - row * level.columns};
    return {place, min(run_[i] - start, length_), head.box_in_batch(place)};
  }

 private:
  int32_t run_[kMaxLevels] = {}, runs_[kMaxLevels] = {}, pieces_[kMaxLevels] = {},
          first_[kMaxLevels + 1] = {};
  int32_t length_, per_image_, boxes_each_;
  int64_t count_;
};

}  // namespace yf
