// Where a head's numbers lie in its tensors, whatever their layout and strides.
#pragma once

#include "heads/head.h"
#include "selection.h"

namespace yf {

// Some cells, one per lane, each with a first channel of its own.
struct PickedCursor {
  Data data;
  int64_t offset, channel;
  Offsets lanes;

  YF_INLINE Floats load(int64_t at, Mask mask) const {
    return yf::load(data, offset + at * channel, lanes, mask);
  }
  YF_INLINE void store(int64_t at, Mask mask, Floats x) const {
    yf::store(data, offset + at * channel, lanes, mask, x);
  }
  template <int kCount>
  YF_INLINE void load_batch(int64_t first, Mask mask, Floats (&x)[kCount]) const {
    yf::load_batch(data, offset + first * channel, lanes, channel, mask, x);
  }
};

// A line of cells, one per lane, and the way from each to its next channel.
struct Cursor {
  Data data;
  int64_t offset, step, channel, anchor = 0;

  YF_INLINE Floats load(int64_t at, Mask mask) const {
    return yf::load(data, offset + at * channel, step, mask);
  }
  YF_INLINE void store(int64_t at, Mask mask, Floats x) const {
    yf::store(data, offset + at * channel, step, mask, x);
  }
  template <int kCount>
  YF_INLINE void load_batch(int64_t first, Mask mask, Floats (&x)[kCount]) const {
    yf::load_batch(data, offset + first * channel, step, channel, mask, x);
  }

  // Lane i has cell cells[i], from channel channels[i] on.
  YF_INLINE PickedCursor picked(Ints cells, Ints channels = splat(0)) const {
    return {data, offset, channel, lane_offsets(cells, step, channels, channel)};
  }

  // Starts to fetch all these channels of all these cells.
  YF_INLINE void prefetch(int32_t cells, int64_t channels) const {
    if (cells == 1 || (channels > 1 && channel < step)) {
      for (int32_t i = 0; i < cells; ++i) yf::prefetch(data, offset + i * step, channel, channels);
    } else {
      for (int64_t at = 0; at < channels; ++at) yf::prefetch(data, offset + at * channel, step, cells);
    }
  }

  // The same for one vector of cells, in a walk along this line.
  YF_INLINE void prefetch_vector(int64_t channels) const {
    if (step != 1) return prefetch(kLanes, channels);
    for (int64_t at = 0; at < channels; ++at) yf::prefetch(data, offset + at * channel, 1, 1);
  }

  // The same for the vector that the walk will reach a few steps on.
  YF_INLINE void look_ahead(int64_t channels) const { moved(64).prefetch_vector(channels); }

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

  // Zeroes all these channels of all these cells. With `streams`, whole channels may bypass the cache.
  YF_INLINE void clear(int32_t cells, int64_t channels, bool streams) const {
    const bool is_one_run = (channel == 1 && step == channels) || (step == 1 && channel == cells);
    if (step == 1 || channel == 1) {
      const int64_t length = is_one_run ? cells * channels : step == 1 ? cells : channels;
      yf::clear(data, offset, length,
                is_one_run  ? 1
                : step == 1 ? channels
                            : cells,
                step * channel, streams && step == 1);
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
};

// One cell in every lane, whatever the mask. It uses no other lane, so on a GPU each thread may have its own.
struct OneCell {
  Cursor at;

  YF_INLINE Floats load(int64_t channel, Mask) const {
    return splat(get(at.data, at.offset + channel * at.channel));
  }
  template <int kCount>
  YF_INLINE void load_batch(int64_t first, Mask, Floats (&x)[kCount]) const {
    if constexpr (sizeof(Floats) == sizeof(float)) {
      yf::load_batch(at.data, at.offset + first * at.channel, int64_t{0}, at.channel, first_lanes(kLanes), x);
    } else {
      for (int i = 0; i < kCount; ++i) x[i] = load(first + i, Mask{});
    }
  }
  YF_INLINE OneCell moved(int64_t cells, int64_t channels) const { return {at.moved(cells, channels)}; }
};

template <class Line, class Change>
struct ChangedLine {
  const Line& line;
  Change change;

  YF_INLINE Floats load(int64_t at, Mask mask) const { return change(line.load(at, mask)); }
};

// The first `count` channels of a line (any of the three above), for one pass over them or several. If there
// are kHeld or more, so many are loaded at once and kept in registers.
template <class Line>
class Channels {
 public:
  static constexpr int kHeld = 16;

  YF_INLINE Channels(const Line& line, int32_t count, Mask mask) : line_(line), count_(count), mask_(mask) {
    if (count >= kHeld) line.load_batch(0, mask, held_);
  }

  // Calls visit(channel, values), in order.
  template <class Visit>
  YF_INLINE void each(Visit visit) const {
    if (count_ >= kHeld) {
      YF_UNROLL
      for (int32_t i = 0; i < kHeld; ++i) visit(i, held_[i]);
    }
    YF_NO_UNROLL
    for (int32_t i = count_ >= kHeld ? kHeld : 0; i < count_; ++i) visit(i, line_.load(i, mask_));
  }

  // change(values) of each channel. Those that are held are computed here, once.
  template <class Change>
  YF_INLINE auto changed(Change change) const {
    Channels<ChangedLine<Line, Change>> result({line_, change}, count_, mask_, nullptr);
    if (count_ >= kHeld) {
      YF_UNROLL
      for (int32_t i = 0; i < kHeld; ++i) result.held_[i] = change(held_[i]);
    }
    return result;
  }

 private:
  template <class>
  friend class Channels;

  YF_INLINE Channels(const Line& line, int32_t count, Mask mask, std::nullptr_t)
      : line_(line), count_(count), mask_(mask) {}

  std::conditional_t<std::is_same_v<Line, PickedCursor>, const Line&, Line> line_;  // Offsets are large
  int32_t count_;
  Mask mask_;
  Floats held_[kHeld];
};

// What a predicted box is made of. Box channels are x, y, w and h, or distances to the sides. kExtra and
// kSecondExtra are what a task adds, such as an angle or keypoints.
enum class Part { kBox, kObjectness, kClasses, kExtra, kSecondExtra };

struct View {
  Data data;
  int64_t first, image, anchor, row, column, channel;
};

struct Views {
  enum class Layout {
    kByLevel,  // a view for each level, whose channels are the box's four, objectness and the classes
    kByPart,   // a view for each Part of the only level
    kByPoint,  // a view for each Part, whose columns run through the points of all levels
  };

  Layout layout;
  View of[kMaxLevels];

  YF_SHARED const View& of_part(Part part) const { return of[static_cast<int>(part)]; }

  // The lanes run along the row. Where `is_flat`, they go on into the next rows.
  YF_INLINE Cursor at(const Head& head, Part part, Place place) const {
    const View& view = of[layout == Layout::kByLevel ? place.level : static_cast<int>(part)];
    int64_t offset = view.first + place.image * view.image + place.anchor * view.anchor +
                     place.row * view.row + place.column * view.column;
    if (layout == Layout::kByPoint) {
      const Level& level = head.levels[place.level];
      offset += (level.first_box + place.row * level.columns) * view.column;
    } else if (layout == Layout::kByLevel && part != Part::kBox) {
      offset += (part == Part::kObjectness ? 4 : 5) * view.channel;
    }
    return {view.data, offset, view.column, view.channel, view.anchor};
  }

  bool is_flat(const Head& head, int level) const {
    return layout == Layout::kByPoint || of[level].row == head.levels[level].columns * of[level].column;
  }
};

// For each level, [N, A(5 + C), H, W], or with `channels_last` [N, H, W, A(5 + C)].
Views view_levels(const Head& head, const Tensors& tensors, bool channels_last = false);

// Of [N, channels, A].
View view_points(const Tensor& tensor);

}  // namespace yf
