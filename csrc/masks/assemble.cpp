// The masks of kept detections. A team computes one vector of logits at the prototypes' size for two rows at
// a time, and writes every output pixel that lies between them. So logits exist only in registers, and only
// inside the box.
#include "heads/views.h"
#include "masks/instances.h"
#include "masks/resize.h"

namespace yf {
namespace {

struct Assembler {
  // A task's rows of the prototypes. It computes one more, which it shares with the next task.
  static constexpr int32_t kRows = kOnGpu ? 4 : 16;

  Planes coefficients, prototypes, boxes, indices;
  float scale_x, scale_y;
  Axis across, down;
  uint8_t* masks;

  YF_SHARED int32_t bands() const { return (prototypes.height + kRows - 1) / kRows; }

  // A vector of logits serves kLanes - 1 columns of the prototypes. A GPU has a task for each such strip.
  YF_SHARED int32_t strips() const { return kOnGpu ? (prototypes.width + kLanes - 2) / (kLanes - 1) : 1; }

  // Of the columns from x on.
  YF_INLINE Floats logits(int32_t image, int32_t point, int32_t y, int32_t x, Mask mask) const {
    constexpr int kBatch = 16;
    Floats sums[2] = {};
    for (int32_t first = 0; first < prototypes.channels; first += kBatch) {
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

  YF_INLINE void write_band(int64_t detection, int32_t band, int32_t strip) const {
    const auto image = static_cast<int32_t>(detection / indices.width),
               place = static_cast<int32_t>(detection % indices.width);
    const int64_t index = static_cast<const int64_t*>(indices.data.address)[indices.at(image, 0, 0, place)];
    if (index < 0 || index >= coefficients.width) return;
    const auto edge = [&](int side) { return get(boxes.data, boxes.at(image, place, 0, side)); };
    const Crop crop = crop_to(edge(0) * scale_x, edge(1) * scale_y, edge(2) * scale_x, edge(3) * scale_y,
                              down.to, across.to);
    const int32_t top = max(crop.top, down.first_reading(band * kRows));
    const int32_t bottom = min(crop.bottom, down.first_reading((band + 1) * kRows));
    if (top >= bottom) return;
    uint8_t* mask = masks + detection * down.to * across.to;
    const int32_t last_column = across.taps(crop.right - 1).high;

    for (int32_t column = across.taps(crop.left).low + strip * (kLanes - 1); column <= last_column;
         column += strips() * (kLanes - 1)) {
      const int32_t left = max(crop.left, across.first_reading(column));
      const int32_t right = min(crop.right, across.first_reading(column + kLanes - 1));
      if (left >= right) continue;
      int32_t upper_row = -1, lower_row = -1;
      Floats upper = splat(0.0f), lower = splat(0.0f);
      for (int32_t y = top, end; y < bottom; y = end) {
        const auto rows = down.taps(y);
        while (upper_row != rows.low || lower_row != rows.high) {  // `lower` moves up, and a row enters
          const int32_t row = lower_row == rows.low ? rows.high : rows.low;
          upper = lower, upper_row = lower_row;
          if (row != lower_row)
            lower = logits(image, static_cast<int32_t>(index), row, column,
                           first_lanes(last_column + 1 - column));
          lower_row = row;
        }
        end = min(bottom, down.first_reading(rows.low + 1));
        for (int32_t x = left; x < right; x += kLanes) {
          const auto columns = across.taps(min(lane_index() + x, right - 1));
          const auto line = [&](Floats z) {
            return columns.mix(permute_lanes(z, columns.low - column),
                               permute_lanes(z, columns.high - column));
          };
          const Floats above = line(upper), below = line(lower);
          for (int32_t row = y; row < end; ++row) {
            store_bytes(mask + row * across.to + x, first_lanes(right - x),
                        down.taps(row).mix(above, below) > 0.0f);
          }
        }
      }
    }
  }
};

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
  const int32_t strips = assembler.strips(), parts = assembler.bands() * strips;  // of a detection
  device.teams(
      int64_t{to.count} * to.channels * parts, 2000, YF_TASK(int64_t task) {
        const auto part = static_cast<int32_t>(task % parts);
        assembler.write_band(task / parts, part / strips, part % strips);
      });
}

}  // namespace yf
