#include "masks/resize.h"

#include "loss/terms.h"

namespace yf {
namespace {

// Tasks that are one vector wide and a few rows high, so that what a column reads is worked out once for
// many.
struct Strips {
  static constexpr int32_t kRows = kOnGpu ? 4 : 16;
  Planes planes;
  int64_t across, down;

  explicit Strips(const Planes& planes)
      : planes(planes), across(ceil_div(planes.width, kLanes)), down(ceil_div(planes.height, kRows)) {}

  int64_t count() const { return int64_t{planes.count} * planes.channels * down * across; }

  struct Strip {
    int64_t image, channel;
    int32_t x, top, bottom;
  };

  YF_INLINE Strip at(int64_t task) const {
    const int64_t plane = task / (down * across);
    const auto top = static_cast<int32_t>(task / across % down) * kRows;
    return {plane / planes.channels, plane % planes.channels, static_cast<int32_t>(task % across) * kLanes,
            top, min(top + kRows, planes.height)};
  }
};

// Lane i reads column columns[i] of a row; they rise from lane to lane. A CPU's gather is slow, so where they
// lie within one vector it loads that and shuffles it.
class ColumnReader {
 public:
  YF_INLINE ColumnReader(const Planes& planes, Ints columns)
      : planes_(planes),
        columns_(columns),
        first_(at_lane(columns, 0)),
        span_(at_lane(columns, kLanes - 1) + 1 - first_) {}

  YF_INLINE Floats operator()(int64_t line) const {
    if (kOnGpu || span_ > 2 * kLanes) {
      return load(planes_.data, line, lane_offsets(columns_, planes_.column, splat(0), 0),
                  first_lanes(kLanes));
    }
    const auto part = [&](int32_t from) {
      const Floats x = load(planes_.data, line + (first_ + from) * planes_.column, planes_.column,
                            first_lanes(span_ - from));
      return permute_lanes(x, (columns_ - first_) & (kLanes - 1));
    };
    return span_ > kLanes ? select(columns_ - first_ < kLanes, part(0), part(kLanes)) : part(0);
  }

 private:
  const Planes& planes_;
  Ints columns_;
  int32_t first_, span_;
};

}  // namespace

Planes resized(Device& device, const Planes& from, const Planes& like) {
  const Planes to =
      Planes::make<float>(device, DType::kFloat32, from.count, from.channels, like.height, like.width);
  const Axis across(from.width, to.width), down(from.height, to.height);
  const Strips strips(to);
  device.teams(
      strips.count(), 10 * Strips::kRows, YF_TASK(int64_t task) {
        const auto strip = strips.at(task);
        const auto columns = across.taps(lane_index() + strip.x);
        const ColumnReader low(from, columns.low), high(from, columns.high);
        const auto line = [&](int32_t y) {
          const int64_t first = from.at(strip.image, strip.channel, y);
          return columns.mix(low(first), high(first));
        };
        for (int32_t y = strip.top; y < strip.bottom; ++y) {
          const auto rows = down.taps(y);
          store(static_cast<float*>(to.data.address) + to.at(strip.image, strip.channel, y, strip.x),
                first_lanes(to.width - strip.x), rows.mix(line(rows.low), line(rows.high)));
        }
      });
  return to;
}

// Each source pixel gathers from the outputs that read it, so no two tasks write one element.
void resize_backward(Device& device, const Planes& of_result, const Planes& of_source) {
  const Axis across(of_source.width, of_result.width), down(of_source.height, of_result.height);
  const Strips strips(of_source);
  device.teams(
      strips.count(), 40 * Strips::kRows, YF_TASK(int64_t task) {
        const auto strip = strips.at(task);
        const Ints columns = lane_index() + strip.x;
        Ints begins = splat(0), ends = splat(0);
        each_lane(first_lanes(kLanes), [&](int lane) {
          begins = select(lane_index() == lane, across.first_reading(strip.x + lane - 1), begins);
          ends = select(lane_index() == lane, across.first_reading(strip.x + lane + 1), ends);
        });
        const int32_t most = max_lanes(ends - begins);
        Floats sums[Strips::kRows] = {};
        for (int32_t i = 0; i < most; ++i) {
          const Ints outputs = min(begins + i, of_result.width - 1);
          const ColumnReader read(of_result, outputs);
          const Floats share = select(begins + i < ends, across.taps(outputs).weight_of(columns), 0.0f);
          int32_t row = down.first_reading(strip.top - 1);
          Floats next = splat(0.0f);  // what the outputs so far give to the source's next row
          YF_UNROLL_OVER_ARRAY
          for (int k = -1; k < Strips::kRows; ++k) {
            Floats sum = next;
            next = splat(0.0f);
            YF_NO_UNROLL
            for (; row < down.to; ++row) {
              const auto rows = down.taps(row);
              if (rows.low != strip.top + k) break;
              const Floats x = read(of_result.at(strip.image, strip.channel, row));
              sum += rows.weight_of(rows.low) * x;
              next += weighted(splat(rows.weight_of(rows.low + 1)), x);
            }
            if (k >= 0) sums[k] += weighted(share, sum);
          }
        }
        YF_UNROLL_OVER_ARRAY
        for (int k = 0; k < Strips::kRows; ++k) {
          store(of_source.data, of_source.at(strip.image, strip.channel, strip.top + k, strip.x),
                of_source.column, first_lanes(strip.top + k < strip.bottom ? of_source.width - strip.x : 0),
                sums[k]);
        }
      });
}

}  // namespace yf
