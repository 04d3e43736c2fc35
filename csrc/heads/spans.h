// Cuts a batch's predicted boxes into tasks: runs of cells that one Cursor can walk.
#pragma once

#include <initializer_list>

#include "device.h"
#include "heads/views.h"

namespace yf {

struct Span {
  Place place;    // of the first box
  int32_t count;  // of boxes
  int32_t cell;   // the first one's number in its grid
  int64_t box;    // the first one's number in the batch
};

YF_INLINE int64_t box_number(const Head& head, Place place) {
  const Level& level = head.levels[place.level];
  return int64_t{place.image} * head.boxes + level.first_box +
         (place.anchor * level.rows + place.row) * level.columns + place.column;
}

class Spans {
 public:
  // A span crosses rows only where all of `views` allow it. YOLOv1's spans stand for all boxes of their
  // cells.
  Spans(const Head& head, std::initializer_list<const Views*> views) {
    for (int i = 0; i < head.level_count; ++i) {
      const Level& level = head.levels[i];
      bool flat = true;
      for (const Views* each : views) flat &= !each || each->is_flat(head, i);
      run_[i] = flat ? level.rows * level.columns : level.columns;
      pieces_[i] = static_cast<int32_t>(ceil_div(run_[i], kTaskElements));
      runs_[i] = flat ? 1 : level.rows;
      first_[i + 1] = first_[i] + (head.kind == Kind::kV1 ? 1 : level.anchors) * runs_[i] * pieces_[i];
    }
    per_image_ = first_[head.level_count];
    count_ = int64_t{head.batch} * per_image_;
    boxes_each_ = head.boxes / per_image_;
  }

  int64_t count() const { return count_; }

  // A span's time, given that of a box.
  int64_t cost(double nanoseconds) const { return static_cast<int64_t>(nanoseconds * boxes_each_) + 1; }

  YF_INLINE Span at(const Head& head, int64_t task) const {
    const auto image = static_cast<int32_t>(task / per_image_);
    auto rest = static_cast<int32_t>(task - int64_t{image} * per_image_);
    int i = 0;
    while (rest >= first_[i + 1]) ++i;
    rest -= first_[i];
    const int32_t run = rest / pieces_[i], start = rest % pieces_[i] * kTaskElements;
    const int32_t cell = run % runs_[i] * run_[i] + start, columns = head.levels[i].columns;
    const Place place{image, i, run / runs_[i], cell / columns, cell % columns};
    return {place, min(run_[i] - start, kTaskElements), cell, box_number(head, place)};
  }

 private:
  int32_t run_[kMaxLevels] = {}, runs_[kMaxLevels] = {}, pieces_[kMaxLevels] = {},
          first_[kMaxLevels + 1] = {};
  int32_t per_image_, boxes_each_;
  int64_t count_;
};

}  // namespace yf
