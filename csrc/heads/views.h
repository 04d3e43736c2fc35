// Where a head's numbers lie in its tensors, whatever their layout and strides.
#pragma once

#include <vector>

#include "heads/head.h"
#include "team.h"

namespace yf {

// A line of cells, one a lane, and the way from each to its next channel.
struct Cursor {
  Data data;
  int64_t offset, step, channel, anchor = 0;

  YF_INLINE Floats load(int64_t at, Mask mask) const {
    return yf::load(data, offset + at * channel, step, mask);
  }
  YF_INLINE void store(int64_t at, Mask mask, Floats x) const {
    yf::store(data, offset + at * channel, step, mask, x);
  }

  // Each lane has a channel of its own.
  YF_INLINE Floats load_picked(Ints at, Mask mask) const {
    return load_scattered(data, mask,
                          [&](int lane) { return offset + lane * step + own(at, lane) * channel; });
  }
  YF_INLINE void store_picked(Ints at, Mask mask, Floats x) const {
    each_lane(mask,
              [&](int lane) { put(data, offset + lane * step + own(at, lane) * channel, own(x, lane)); });
  }

  YF_INLINE Cursor moved(int64_t cells, int64_t channels = 0) const {
    return {data, offset + cells * step + channels * channel, step, channel, anchor};
  }

  YF_INLINE Cursor anchors_on(int count) const {
    return {data, offset + count * anchor, step, channel, anchor};
  }

  // The cell of one lane, with the lanes running along its channels.
  YF_INLINE Cursor turned(int lane) const { return {data, offset + lane * step, channel, channel}; }

  // The cell of one lane, in every lane.
  YF_INLINE Cursor pinned(int lane) const { return {data, offset + lane * step, 0, channel}; }
};

// A predicted box.
struct Place {
  int32_t image, level, anchor, row, column;
};

// Box channels are x, y, w and h, or YOLOv8's bins by side. YOLOv8 has no objectness.
enum class Part { kBox, kObjectness, kClasses };

struct View {
  Data data;
  int64_t first, image, anchor, row, column, channel;
};

// One view a level; but YOLOv1 and v8, whose parts lie apart, have one a Part.
struct Views {
  View of[kMaxLevels];

  // The lanes run along the row. Where `is_flat`, they go on into the next rows.
  YF_INLINE Cursor at(const Head& head, Part part, Place place) const {
    const bool by_part = head.kind == Kind::kV1 || head.kind == Kind::kV8;
    const View& view = of[by_part ? static_cast<int>(part) : place.level];
    int64_t offset = view.first + place.image * view.image + place.anchor * view.anchor +
                     place.row * view.row + place.column * view.column;
    if (head.kind == Kind::kV8) {
      const Level& level = head.levels[place.level];
      offset += (level.first_box + place.row * level.columns) * view.column;
    } else if (!by_part && part != Part::kBox) {
      offset += (part == Part::kObjectness ? 4 : 5) * view.channel;
    }
    return {view.data, offset, view.column, view.channel, view.anchor};
  }

  bool is_flat(const Head& head, int level) const {
    return head.kind == Kind::kV8 || of[level].row == head.levels[level].columns * of[level].column;
  }
};

// A prediction or its gradient; or YOLOv1's encoding, which has the same layout.
Views view_prediction(const Head& head, const std::vector<Tensor>& tensors);

Views view_encoding(const Head& head, const std::vector<Tensor>& tensors);

}  // namespace yf
