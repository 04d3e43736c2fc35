// Where a head's numbers lie in its tensors, whatever their layout and strides.
#pragma once

#include <vector>

#include "heads/head.h"
#include "platform/team.h"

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

  // Starts to fetch all these channels of all these cells.
  YF_INLINE void prefetch(int32_t cells, int64_t channels) const {
    if (cells == 1 || (channels > 1 && channel < step)) {
      for (int32_t i = 0; i < cells; ++i) yf::prefetch(data, offset + i * step, channel, channels);
    } else {
      for (int64_t at = 0; at < channels; ++at) yf::prefetch(data, offset + at * channel, step, cells);
    }
  }

  // The same for the cells that a walk along this line will reach a few steps on.
  YF_INLINE void look_ahead(int64_t channels) const { moved(64).prefetch(kLanes, channels); }

  // The same for those cells whose mark is above 0.
  YF_INLINE void prefetch_marked(const int32_t* marks, int32_t cells, int64_t channels) const {
    for (int32_t i = 0; kPrefetches && i < cells; i += kLanes) {
      const Mask marked = yf::load(marks + i, first_lanes(cells - i)) > 0;
      if (!any(marked)) continue;
      if (step == 1) {
        moved(i + lowest_bit(lane_bits(marked))).prefetch(1, min(channels, int64_t{128}));
      } else {
        for (const int lane : SetLanes(marked)) moved(i + lane).prefetch(1, min(channels, int64_t{128}));
      }
    }
  }

  // Zeroes all these channels of all these cells.
  YF_INLINE void clear(int32_t cells, int64_t channels) const {
    if ((channel == 1 && step == channels) || (step == 1 && channel == cells)) {
      yf::clear(data, offset, cells * channels);
    } else if (step == 1) {
      for (int64_t at = 0; at < channels; ++at) yf::clear(data, offset + at * channel, cells);
    } else if (channel == 1) {
      for (int32_t i = 0; i < cells; ++i) yf::clear(data, offset + i * step, channels);
    } else {
      for (int64_t at = 0; at < channels; ++at) {
        for (int32_t i = 0; i < cells; i += kLanes) moved(i).store(at, first_lanes(cells - i), splat(0.0f));
      }
    }
    sync_lanes();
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
