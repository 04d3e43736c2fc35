// The masks of kept detections. The prototypes are cut into bands of a few rows, and those into strips one
// vector wide. A team computes a strip's logits, and writes every output pixel that lies between them. So
// logits exist only in registers, and only where the box is.
//
// A GPU has a task for each strip of each detection. A CPU has one for each band of an image, and holds a
// strip's prototypes in its first cache while it goes through all the detections there.
#include "heads/views.h"
#include "masks/instances.h"
#include "masks/resize.h"
#include "masks/tile.h"

namespace yf {
namespace {

struct Assembler {
  // A task's rows of the prototypes. It computes one more, which it shares with the next task.
  static constexpr int32_t kRows = kOnGpu ? 4 : 8;

  Planes coefficients, prototypes, boxes, indices;
  float scale_x, scale_y;
  Axis across, down;
  uint8_t* masks;

  YF_SHARED int32_t bands() const { return (prototypes.height + kRows - 1) / kRows; }

  YF_SHARED bool resizes() const { return across.from != across.to || down.from != down.to; }

  // Where they are resized, strips share a column too.
  YF_SHARED int32_t strip_width() const { return kLanes - resizes(); }
  YF_SHARED int32_t strips() const { return (prototypes.width + strip_width() - 1) / strip_width(); }

  // Of the columns from x on, and the prototypes from `first` on.
  YF_INLINE Floats logits(int32_t image, int32_t point, int32_t y, int32_t x, Mask mask,
                          int32_t first = 0) const {
    constexpr int kBatch = 16;
    Floats sums[2] = {};
    for (; first < prototypes.channels; first += kBatch) {
      const int64_t of_point = coefficients.at(image, first, 0, point),
                    of_pixel = prototypes.at(image, first, y, x);
      if (prototypes.channels - first >= kBatch) {
        Floats weights[kBatch], values[kBatch];
        OneCell{{coefficients.data, of_point, 0, coefficients.channel}}.load_batch(0, mask, weights);
        load_batch(prototypes.data, of_pixel, prototypes.column, prototypes.channel, mask, values);
        YF_UNROLL
        for (int p = 0; p < kBatch; ++p) sums[p % 2] = multiply_add(weights[p], values[p], sums[p % 2]);
        continue;
      }
      YF_NO_UNROLL
      for (int32_t p = 0; p < prototypes.channels - first; ++p) {
        sums[0] += get(coefficients.data, of_point + p * coefficients.channel) *
                   load(prototypes.data, of_pixel + p * prototypes.channel, prototypes.column, mask);
      }
    }
    return sums[0] + sums[1];
  }

  // The point of a detection, or -1 for padding.
  YF_INLINE int32_t point_of(int32_t image, int32_t place) const {
    const int64_t index = static_cast<const int64_t*>(indices.data.address)[indices.at(image, 0, 0, place)];
    return index < 0 || index >= coefficients.width ? -1 : static_cast<int32_t>(index);
  }

  YF_INLINE Crop crop_of(int32_t image, int32_t place) const {
    const auto edge = [&](int side) { return get(boxes.data, boxes.at(image, place, 0, side)); };
    return crop_to(edge(0) * scale_x, edge(1) * scale_y, edge(2) * scale_x, edge(3) * scale_y, down.to,
                   across.to);
  }

  // Writes the pixels of `part`, which all read the strip from `column` on. logits_of(row) gives its logits,
  // and end_of(row) the first output row that begins to read below that one.
  template <class LogitsOf, class EndOf>
  YF_INLINE void write_strip(int64_t detection, const Crop& part, int32_t column, LogitsOf logits_of,
                             EndOf end_of) const {
    const auto [left, top, right, bottom] = part;
    const int64_t width = across.to;
    uint8_t* mask = masks + detection * down.to * width;
    if (!resizes()) {
      const Mask inside = first_lanes(right - column) & (lane_index() >= left - column);
      YF_NO_UNROLL
      for (int32_t y = top; y < bottom; ++y)
        store_bytes(mask + y * width + column, inside, logits_of(y) > 0.0f);
      return;
    }
    const Axis x_axis = across, y_axis = down;  // copies, which no store can alias
    int32_t upper_row = -1, lower_row = -1;
    Floats upper = splat(0.0f), lower = splat(0.0f);
    for (int32_t y = top, end; y < bottom; y = end) {
      const auto rows = y_axis.taps(y);
      while (upper_row != rows.low || lower_row != rows.high) {  // `lower` moves up, and a row enters
        const int32_t row = lower_row == rows.low ? rows.high : rows.low;
        upper = lower, upper_row = lower_row;
        if (row != lower_row) lower = logits_of(row);
        lower_row = row;
      }
      end = min(bottom, end_of(rows.low));
      for (int32_t x = left; x < right; x += kLanes) {
        const auto columns = x_axis.taps(min(lane_index() + x, right - 1));
        const auto line = [&](Floats z) {
          return columns.mix(permute_lanes(z, columns.low - column), permute_lanes(z, columns.high - column));
        };
        const Floats above = line(upper), below = line(lower);
        for (int32_t row = y; row < end; ++row) {
          store_bytes(mask + row * width + x, first_lanes(right - x),
                      y_axis.taps(row).mix(above, below) > 0.0f);
        }
      }
    }
  }

  // The output pixels that read a strip.
  YF_INLINE Crop outputs_of(int32_t band, int32_t column) const {
    return {across.first_reading(column), down.first_reading(band * kRows),
            across.first_reading(column + strip_width()), down.first_reading((band + 1) * kRows)};
  }

  // Strips count from the left of the detection's box.
  YF_INLINE void write_strip_of_one(int64_t detection, int32_t band, int32_t strip) const {
    const auto image = static_cast<int32_t>(detection / indices.width),
               place = static_cast<int32_t>(detection % indices.width);
    const int32_t point = point_of(image, place);
    if (point < 0) return;
    const Crop crop = crop_of(image, place);
    if (crop.is_empty() || down.taps(crop.top).low >= (band + 1) * kRows ||
        down.taps(crop.bottom - 1).low < band * kRows) {
      return;
    }
    const int32_t column = across.taps(crop.left).low + strip * strip_width(),
                  columns = across.taps(crop.right - 1).high + 1 - column;
    if (columns <= 0) return;
    const Crop part = overlap(crop, outputs_of(band, column));
    if (part.is_empty()) return;
    write_strip(
        detection, part, column,
        [&](int32_t row) { return logits(image, point, row, column, first_lanes(columns)); },
        [&](int32_t row) { return down.first_reading(row + 1); });
  }

  // What a band's task reads of a detection.
  struct Instance {
    Coefficients weights;  // of the first slab
    Crop crop;
    int32_t point;
  };

  YF_INLINE void read_instance(int64_t detection, Instance& instance) const {
    const auto image = static_cast<int32_t>(detection / indices.width),
               place = static_cast<int32_t>(detection % indices.width);
    instance.point = point_of(image, place);
    instance.crop = instance.point < 0 ? Crop{} : crop_of(image, place);
    for (int32_t p = 0; instance.point >= 0 && p < min(prototypes.channels, kSlab); ++p) {
      instance.weights.of[p] = get(coefficients.data, coefficients.at(image, p, 0, instance.point));
    }
  }

  // For the image's detections from `first` up to `last`, which are at most kInstancesEach.
  static constexpr int32_t kInstancesEach = 512;

  YF_INLINE void write_band_of_many(int32_t image, int32_t band, const Instance* instances, int64_t first,
                                    int64_t last) const {
    const int32_t top = band * kRows, rows = min(kRows + resizes(), prototypes.height - top),
                  slab = min(prototypes.channels, kSlab);
    Crop outputs = outputs_of(band, 0);
    int32_t touching[kInstancesEach], count = 0, ends[kRows];
    for (int64_t i = first; i < last; ++i) {
      touching[count] = static_cast<int32_t>(i - first);
      count += (instances[i].crop.top < outputs.bottom) & (instances[i].crop.bottom > outputs.top);
    }
    if (!count || outputs.top == outputs.bottom) return;
    for (int32_t row = 0; row < kRows; ++row) ends[row] = down.first_reading(top + row + 1);

    for (int32_t column = 0; column < prototypes.width; column += strip_width()) {
      outputs.right = across.first_reading(column + strip_width());
      const Mask exists = first_lanes(prototypes.width - column);
      Floats held[kSlab][kRows + 1];
      bool is_held = false;
      for (int32_t i = 0; i < count; ++i) {
        const Instance& instance = instances[first + touching[i]];
        const Crop part = overlap(instance.crop, outputs);
        if (part.is_empty()) continue;
        for (int32_t p = 0; !is_held && p < slab; ++p) {
          const int64_t start = prototypes.at(image, p, top, column);
          if (rows > kRows) {
            load_batch(prototypes.data, start, prototypes.column, prototypes.row, exists, held[p]);
            continue;
          }
          for (int32_t row = 0; row <= kRows; ++row) {
            held[p][row] =
                row < rows ? load(prototypes.data, start + row * prototypes.row, prototypes.column, exists)
                           : splat(0.0f);
          }
        }
        is_held = true;
        Floats sums[kRows + 1] = {}, z[kRows + 1];
        for (int32_t p = 0; p < slab; ++p) {
          YF_UNROLL
          for (int row = 0; row <= kRows; ++row)
            sums[row] = multiply_add(splat(instance.weights.of[p]), held[p][row], sums[row]);
        }
        YF_UNROLL
        for (int row = 0; row <= kRows; ++row) z[row] = sums[row];
        for (int32_t row = 0; slab < prototypes.channels && row < rows; ++row) {
          z[row] += logits(image, instance.point, top + row, column, exists, slab);
        }
        write_strip(
            first + touching[i], part, column, [&](int32_t row) { return z[row - top]; },
            [&](int32_t row) { return ends[row - top]; });
      }
      outputs.left = outputs.right;
    }
  }

  YF_INLINE static Crop overlap(const Crop& a, const Crop& b) {
    return {max(a.left, b.left), max(a.top, b.top), min(a.right, b.right), min(a.bottom, b.bottom)};
  }
};

template <bool kByDetection>
void write_masks(Device& device, const Assembler& assembler) {
  const int32_t strips = assembler.strips(), bands = assembler.bands();
  const int64_t images = assembler.indices.count, places = assembler.indices.width;
  if constexpr (kByDetection) {
    const int32_t parts = bands * strips;  // of a detection
    device.teams(
        images * places * parts, 2000, YF_TASK(int64_t task) {
          const auto part = static_cast<int32_t>(task % parts);
          assembler.write_strip_of_one(task / parts, part / strips, part % strips);
        });
  } else {
    auto* instances = device.scratch<Assembler::Instance>(images * places);
    device.each(
        images * places, 50, YF_TASK(int64_t i) { assembler.read_instance(i, instances[i]); });
    const int64_t each = Assembler::kInstancesEach;
    const int64_t groups = ceil_div(places, each);
    device.teams(
        images * groups * bands, strips * (300 + 50 * min(places, each)), YF_TASK(int64_t task) {
          const int64_t image = task / bands / groups, first = image * places + task / bands % groups * each;
          assembler.write_band_of_many(image, task % bands, instances, first,
                                       min(first + each, (image + 1) * places));
        });
  }
}

}  // namespace

void assemble_masks(const Context& context, const Tensor& coefficients, const Tensor& prototypes,
                    const Tensor& boxes, const Tensor& indices, float scale_x, float scale_y,
                    const Tensor& masks) {
  Device device(context);
  const Planes from = Planes::of(prototypes), to = Planes::of(masks);
  const Planes points{indices.data, indices.stride[0], 0, 0, indices.stride[1], to.count, 1, 1, to.channels};
  const Assembler assembler{Planes::of_points(coefficients),
                            from,
                            Planes::of_points(boxes),
                            points,
                            scale_x,
                            scale_y,
                            {from.width, to.width},
                            {from.height, to.height},
                            masks.as<uint8_t>()};
  device.prepare(masks.data.address, masks.elements());
  device.fill(masks.data.address, 0, masks.elements());
  write_masks<kOnGpu>(device, assembler);
}

}  // namespace yf
