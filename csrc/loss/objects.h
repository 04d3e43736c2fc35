// Target rows, checked and turned into objects; and the objects grouped by image.
#pragma once

#include <array>

#include "device.h"
#include "heads/coding.h"

namespace yf {

// Zeroed arrays of these lengths, from one allocation.
template <class... Counts>
std::array<int32_t*, sizeof...(Counts)> zeroed(Device& device, Counts... counts) {
  const int64_t total = (int64_t{counts} + ...);
  int32_t* next = device.scratch<int32_t>(total);
  device.fill(next, 0, total * sizeof(int32_t));
  return {((next += counts) - counts)...};
}

// What reading the rows reports, in zeroed memory.
enum Status { kBadRow, kDropped, kStatusSize };

// In units of the image.
struct Object {
  int32_t image, label;
  float x, y, w, h;
};

// By row. A row that takes no part has image -1, and harmless values elsewhere.
// Arrays that name objects hold the row plus 1, a "link", so that 0 means none.
struct Objects {
  int32_t count = 0;
  int32_t *status = nullptr, *image = nullptr, *label = nullptr;
  float* box = nullptr;  // [count][4]

  YF_INLINE Object at(int64_t row) const {
    const float* values = box + 4 * row;
    return {image[row], label[row], values[0], values[1], values[2], values[3]};
  }

  YF_INLINE Centred boxes(Ints rows, Mask mask) const {
    const Ints first = rows * 4;
    return {gather(box, first, mask), gather(box + 1, first, mask), gather(box + 2, first, mask),
            gather(box + 3, first, mask)};
  }

  // Links that come from outside the kernels, with 0 for any that names no row.
  YF_INLINE Ints checked(Ints links) const { return select((links > 0) & (links <= count), links, 0); }
};

YF_INLINE Centred in_every_lane(const Object& object) {
  return {splat(object.x), splat(object.y), splat(object.w), splat(object.h)};
}

YF_INLINE bool is_index(float value, int32_t count) {
  return value >= 0.0f && value < to_float(count) && value == to_float(truncate(value));
}

YF_INLINE bool is_normalised(float value) { return value >= -1.0f && value <= 2.0f; }

// A head with more targets than boxes checks them with a function more(row, object) that gives one of these.
enum class RowState { kKept, kDropped, kBad };

struct NothingMore {
  YF_INLINE RowState operator()(int64_t, const Object&) const { return RowState::kKept; }
};

// Calls found(objects, row, object) for each object, on one lane, in no stated order. That takes `cost` ns;
// 0 keeps a CPU to one thread, since several would spend longer on contended counters than on the rows.
template <class Found, class More = NothingMore>
Objects read_objects(Device& device, const Head& head, const Tensor& rows, int32_t* status, int64_t cost,
                     const Found& found, const More& more = {}) {
  const int64_t count = rows.size[0], row_stride = rows.stride[0], step = rows.stride[1];
  int32_t* memory = device.scratch<int32_t>(6 * count);
  const Objects objects{static_cast<int32_t>(count), status, memory, memory + count,
                        reinterpret_cast<float*>(memory + 2 * count)};
  const Data data = rows.data;
  const int32_t batch = head.batch, num_classes = head.num_classes;
  device.each(
      count, cost, YF_TASK(int64_t row) {
        const auto column = [&](int i) { return get(data, row * row_stride + i * step); };
        const float image = column(0), label = column(1), x = column(2), y = column(3), w = column(4),
                    h = column(5);
        Object object{-1, 0, 0.5f, 0.5f, 0.5f, 0.5f};
        if (image != -1.0f) {  // which is padding
          const bool is_good = is_index(image, batch) && is_index(label, num_classes) && is_normalised(x) &&
                               is_normalised(y) && is_normalised(w) && is_normalised(h);
          const RowState state = is_good ? more(row, Object{0, 0, x, y, w, h}) : RowState::kBad;
          if (state == RowState::kBad) {
            atomic_exchange(objects.status + kBadRow, 1);
          } else if (state == RowState::kDropped || w <= 0.0f || h <= 0.0f) {
            atomic_add(objects.status + kDropped, 1);
          } else {
            object = {truncate(image), truncate(label), x, y, w, h};
            found(objects, static_cast<int32_t>(row), object);
          }
        }
        objects.image[row] = object.image;
        objects.label[row] = object.label;
        float* box = objects.box + 4 * row;
        box[0] = object.x, box[1] = object.y, box[2] = object.w, box[3] = object.h;
      });
  return objects;
}

// The same, with nothing to do for each.
template <class More = NothingMore>
Objects read_objects(Device& device, const Head& head, const Tensor& rows, const More& more = {}) {
  int32_t* status = zeroed(device, int{kStatusSize})[0];
  return read_objects(device, head, rows, status, 0, YF_TASK(const Objects&, int32_t, const Object&){}, more);
}

// Each image's boxes side by side, for lanes to run over.
struct BoxLists {
  int32_t* counts = nullptr;  // by image
  int32_t* begins = nullptr;  // by image; without it, an image has `room` places
  int64_t room = 0, total = 0;
  float* fields = nullptr;  // [4][total]

  YF_INLINE int64_t begin(int32_t image) const { return begins ? begins[image] : image * room; }

  YF_INLINE Centred boxes(int64_t first, Mask mask) const {
    const float* x = fields + first;
    return {load(x, mask), load(x + total, mask), load(x + 2 * total, mask), load(x + 3 * total, mask)};
  }

  YF_INLINE Centred boxes(int64_t first, Ints places, Mask mask) const {
    const auto field = [&](int i) { return gather(fields + first + i * total, places, mask); };
    return {field(0), field(1), field(2), field(3)};
  }

  YF_INLINE Centred in_every_lane(int64_t i) const {
    const float* x = fields + i;
    return {splat(x[0]), splat(x[total]), splat(x[2 * total]), splat(x[3 * total])};
  }

  YF_INLINE void write(int64_t first, Mask mask, const Centred& boxes) const {
    const uint32_t bits = lane_bits(mask);
    each_lane(mask, [&](int lane) {
      float* x = fields + first + count_below(bits, lane);
      x[0] = own(boxes.x, lane), x[total] = own(boxes.y, lane);
      x[2 * total] = own(boxes.w, lane), x[3 * total] = own(boxes.h, lane);
    });
  }

  // To a list with `room`. The order of the list then differs from run to run.
  YF_INLINE void append(int32_t image, Mask mask, const Centred& boxes) const {
    write(image * room + reserve(counts + image, count_bits(lane_bits(mask))), mask, boxes);
  }

  static YF_INLINE int count_below(uint32_t bits, int lane) { return count_bits(bits & ((1u << lane) - 1)); }

  static YF_INLINE int32_t reserve(int32_t* used, int32_t count) {
    return at_lane(splat(is_leader() ? atomic_add(used, count) : 0), 0);
  }
};

// Lists that can take every predicted box. `counts` is zeroed.
inline BoxLists lists_with_room(Device& device, const Head& head, int32_t* counts) {
  const int64_t total = int64_t{head.batch} * head.boxes;
  return {counts, nullptr, head.boxes, total, device.scratch<float>(4 * total)};
}

// Each image's objects in the order of their rows.
struct Groups : BoxLists {
  int32_t* rows = nullptr;
};

// What grouping needs to know of each image: how many objects it has, and between which rows.
struct ImageCounts {
  int32_t* words;  // zeroed
  int32_t batch;

  static int64_t size(const Head& head) { return 3 * int64_t{head.batch} + 1; }

  YF_INLINE int32_t* objects() const { return words; }
  YF_INLINE int32_t* rows_from_first() const { return words + batch; }  // to the end of all rows
  YF_INLINE int32_t* row_ends() const { return words + 2 * int64_t{batch}; }
  YF_INLINE int32_t* places_given() const { return words + 3 * int64_t{batch}; }

  YF_INLINE void note(const Objects& all, int32_t row, const Object& object) const {
    atomic_add(objects() + object.image, 1);
    atomic_max(rows_from_first() + object.image, all.count - row);
    atomic_max(row_ends() + object.image, row + 1);
  }
};

Groups group_by_image(Device& device, const Objects& objects, const ImageCounts& image_counts);

// read_objects and group_by_image. `counts` is zeroed memory for ImageCounts.
template <class More = NothingMore>
std::pair<Objects, Groups> read_groups(Device& device, const Head& head, const Tensor& rows, int32_t* status,
                                       int32_t* counts, const More& more = {}) {
  const ImageCounts image_counts{counts, head.batch};
  const Objects objects = read_objects(
      device, head, rows, status, 0,
      YF_TASK(const Objects& all, int32_t row, const Object& object) { image_counts.note(all, row, object); },
      more);
  return {objects, group_by_image(device, objects, image_counts)};
}

}  // namespace yf
