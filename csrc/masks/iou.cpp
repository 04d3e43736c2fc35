// The IoU of every pair of masks. Each mask is read once and becomes bits; a pair then counts common bits
// only in the stretch of words where both have some. Small masks have too few words to fill a vector, so
// on a CPU each lane takes a pair of its own.
#include "masks/instances.h"
#include "masks/planes.h"

namespace yf {

// The pixels of a row are 32 to a word, and each row starts a new word.
struct MaskBits {
  int32_t words;  // of one mask
  int32_t* bits;

  // By mask, zeroed: its pixels; how many words there are from its first set one on; the end of its last.
  int32_t *areas, *from_first, *ends;
};

// A word from 32 bytes. In each eight, a carry marks those that are not 0, and a product lines the marks up.
YF_INLINE uint32_t word_of_bytes(const uint8_t* from) {
  constexpr uint64_t kLow = 0x7f7f7f7f7f7f7f7f;
  uint32_t word = 0;
  for (int part = 0; part < 32; part += 8) {
    uint64_t bytes;
    memcpy(&bytes, from + part, sizeof bytes);
    word |= (((((bytes & kLow) + kLow) | bytes) & ~kLow) * 0x0002040810204081 >> 56) << part;
  }
  return word;
}

// The word of a row's pixels from x on. A CPU has short cuts for the usual types, and fetches 4 KiB ahead.
YF_INLINE uint32_t read_word(const Planes& planes, int64_t mask, int32_t y, int32_t x) {
  uint32_t word = 0;
  if (!kOnGpu && planes.column == 1 && x + 32 <= planes.width) {
    const int64_t offset = planes.at(mask, 0, y, x);
    if (planes.data.type == DType::kUInt8) {
      prefetch({planes.data.address, DType::kFloat32}, offset / 4 + 1024, 1, 1);
      return word_of_bytes(static_cast<const uint8_t*>(planes.data.address) + offset);
    }
    if (planes.data.type == DType::kFloat32) {
      const float* from = static_cast<const float*>(planes.data.address) + offset;
      prefetch({planes.data.address, DType::kFloat32}, offset + 1024, 1, 17);
      for (int part = 0; part < 32; part += kLanes)
        word |= lane_bits(load(from + part, first_lanes(kLanes)) != 0.0f) << part;
      return word;
    }
  }
  for (int part = 0; part < 32; part += kLanes) {
    const int64_t offset = planes.at(mask, 0, y, x + part);
    word |= lane_bits(load_numbers(planes.data, offset, planes.column,
                                   first_lanes(planes.width - x - part)) != 0.0f)
            << part;
  }
  return word;
}

// With `interleaved`, the same word of all masks lies together.
MaskBits to_mask_bits(Device& device, const Planes& planes, bool interleaved) {
  constexpr int32_t kWordsEach = kTaskElements / 32;  // of a task
  const auto per_row = static_cast<int32_t>(ceil_div(planes.width, 32));
  const int64_t count = planes.count, words = int64_t{per_row} * planes.height,
                pieces = ceil_div(words, kWordsEach);
  int32_t* notes = device.scratch<int32_t>(3 * count);
  device.fill(notes, 0, 3 * count * sizeof(int32_t));
  const MaskBits found{static_cast<int32_t>(words), device.scratch<int32_t>(count * words), notes,
                       notes + count, notes + 2 * count};
  device.teams(
      count * pieces, 2 * min(words, int64_t{kWordsEach}) + 20, YF_TASK(int64_t task) {
        const int64_t mask = task / pieces;
        const auto begin = static_cast<int32_t>(task - mask * pieces) * kWordsEach;
        int32_t area = 0, first = found.words, end = 0, y = begin / per_row, x = begin % per_row * 32;
        for (int32_t i = begin; i < min(begin + kWordsEach, found.words); ++i) {
          const uint32_t word = read_word(planes, mask, y, x);
          const int64_t place = !kOnGpu && interleaved ? i * count + mask : mask * found.words + i;
          if (is_leader()) found.bits[place] = static_cast<int32_t>(word);
          if (word) area += count_bits(word), first = min(first, i), end = i + 1;
          x += 32;
          if (x >= planes.width) x = 0, ++y;
        }
        if (!area || !is_leader()) return;
        atomic_add(found.areas + mask, area);
        atomic_max(found.from_first + mask, found.words - first);
        atomic_max(found.ends + mask, end);
      });
  return found;
}

// The set bits of each lane: by pairs, fours and bytes, without the sign bit, which would overflow.
YF_INLINE Ints count_lane_bits(Ints word) {
  Ints x = word & 0x7fffffff;
  x -= x >> 1 & 0x55555555;
  x = (x & 0x33333333) + (x >> 2 & 0x33333333);
  x = (x + (x >> 4)) & 0x0f0f0f0f;
  x += x >> 8;
  return ((x + (x >> 16)) & 0x3f) + (word >> 31 & 1);
}

template <class I>
YF_INLINE auto iou_of(I shared, int32_t area, I other_area) {
  return to_float(shared) / (to_float(area - shared + other_area) + 1e-7f);
}

// Masks with one axis of pixels are planes of one row.
Planes planes_of(const Tensor& masks) {
  if (masks.dims == 3) return Planes::of(masks);
  return Planes::of(
      {masks.data, 3, {masks.size[0], 1, masks.size[1]}, {masks.stride[0], 0, masks.stride[1]}});
}

void mask_iou(const Context& context, const Tensor& masks, const Tensor& others, const Tensor& iou) {
  Device device(context);
  Planes first = planes_of(masks), second = planes_of(others);
  if (first.flattened().height == 1 && second.flattened().height == 1)
    first = first.flattened(), second = second.flattened();
  const MaskBits a = to_mask_bits(device, first, false);
  const bool is_small = !kOnGpu && a.words <= 64;
  const MaskBits b = to_mask_bits(device, second, is_small);
  const int64_t columns = second.count;
  float* result = iou.as<float>();
  if (is_small) {
    const int64_t vectors = ceil_div(columns, kLanes);
    device.teams(
        first.count * vectors, 10 + a.words, YF_TASK(int64_t task) {
          const int64_t i = task / vectors, j = (task - i * vectors) * kLanes;
          const Mask mask = first_lanes(columns - j);
          Ints shared = splat(0);
          for (int32_t word = a.words - a.from_first[i]; word < a.ends[i]; ++word) {
            shared += count_lane_bits(load(b.bits + word * columns + j, mask) & a.bits[i * a.words + word]);
          }
          store(result + i * columns + j, mask, iou_of(shared, a.areas[i], load(b.areas + j, mask)));
        });
    return;
  }
  device.teams(
      first.count * columns, 20 + a.words / 16, YF_TASK(int64_t pair) {
        const int64_t i = pair / columns, j = pair - i * columns;
        const int32_t end = min(a.ends[i], b.ends[j]);
        Ints counts = splat(0);
        for (int32_t word = a.words - min(a.from_first[i], b.from_first[j]); word < end; word += kLanes) {
          const Mask mask = first_lanes(end - word);
          const Ints common =
              load(a.bits + i * a.words + word, mask) & load(b.bits + j * a.words + word, mask);
          counts += count_lane_bits(common);
        }
        const int32_t shared = sum_lanes(counts);
        if (is_leader()) result[pair] = iou_of(shared, a.areas[i], b.areas[j]);
      });
}

}  // namespace yf
