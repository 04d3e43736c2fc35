#include "nms/cpu/kept.h"

namespace yf::nms {
namespace {

// A rough point is x and y as 15-bit floats in the halves of a word. With these bits set in a high corner,
// subtracting a low corner leaves them set exactly where it is not past it: two comparisons in one step.
constexpr uint32_t kGuards = 0x80008000;

// Never falls as x rises. It has 9 bits of precision from 2^-8 to 2^24.
YF_INLINE Words rough(Floats x) {
  const Ints size = min(splat(0x3fff), max(splat(0), (to_bits(abs(x)) >> 14) - (119 << 9)));
  return (Words)(0x4000 + select(x < 0.0f, -size, size));
}

YF_INLINE Words rough(Floats x, Floats y) { return rough(x) | rough(y) << 16; }

YF_INLINE bool any_zero(Words x) {
#ifdef __AVX512F__
  return _mm512_testn_epi32_mask((__m512i)x, (__m512i)x) != 0;
#else
  return any(x == 0);
#endif
}

}  // namespace

YF_INLINE uint32_t Kept::feed_lanes(const Boxes& boxes, uint32_t alive) {
  const Corners<Floats>& corners = boxes.corners;
  const Floats areas = area(corners);
  const float threshold = threshold_;

  const Corners<Floats> middle = core(corners, threshold);
  const Words low = rough(middle.x1, middle.y1), high = rough(middle.x2, middle.y2) | kGuards;
  const Entry* suspects[kLongestList + Block::kSize];
  size_t count = 0;
#pragma GCC unroll 4
  for (int i = 0; i < size_; ++i) {
    const Entry& entry = list_[i];
    const Words apart = ~((high - entry.low) & (entry.high - low)) & kGuards;
    suspects[count] = &entry;
    count += any_zero(apart | (Words)(boxes.groups ^ entry.group));
  }
  Mask suppressed{};
  for (size_t i = 0; i < count; ++i) {
    const Entry& entry = *suspects[i];
    suppressed |= iou_exceeds(corners, areas, spread(entry.box), splat(entry.area), threshold) &
                  (boxes.groups == entry.group);
  }
  alive &= ~lane_bits(suppressed);

  // Every lane that is alive now is tested, even if it is suppressed meanwhile, so that tests overlap.
  for (uint32_t left = alive; left; left &= left - 1) {
    const int lane = lowest_bit(left);
    const uint32_t later = boxes.overlapping(boxes.box(lane), boxes.groups[lane], threshold) & -2u << lane;
    alive &= ~(later & -(alive >> lane & 1));
  }

  Entry* end = list_ + size_;
  for (uint32_t left = alive & lane_bits(can_overlap(corners, threshold)); left; left &= left - 1) {
    const int lane = lowest_bit(left);
    *end++ = {boxes.box(lane), areas[lane], boxes.groups[lane], low[lane], high[lane]};
  }
  size_ = end - list_;
  return alive;
}

uint64_t Kept::feed(const Block& block, int64_t coming, const Block* next) {
  const uint64_t alive = block.all() & ~(grid_ ? grid_->suppressed(block) : 0);
  uint64_t kept = 0;
  for (int first = 0; first < block.size; first += kLanes) {
    // A few at a time, since a core drops prefetches that come in a burst.
    if (next && grid_ && grid_->outgrows_cache()) grid_->prefetch(next->parts[first / kLanes]);
    kept |= uint64_t{feed_lanes(block.parts[first / kLanes], alive >> first & kAllLanes)} << first;
  }
  if (grid_) {
    grid_->insert(block, kept);
    size_ = 0;
  } else if (size_ > kLongestList || (size_ > kLongList && min(coming, 4 * (capacity_ - size_)) > size_)) {
    lay_grid();
  }
  return kept;
}

Grid::Sample Kept::sample() const {
  int64_t widths = 0, heights = 0;  // a float's bits are nearly its logarithm, so this gives geometric means
  uint64_t groups = 0;
  Box extent = list_[0].box;
  for (int i = 0; i < size_; ++i) {
    const Box& box = list_[i].box;
    widths += to_bits(box.x2 - box.x1);
    heights += to_bits(box.y2 - box.y1);
    groups |= uint64_t{1} << (list_[i].group & 63);
    extent = {min(extent.x1, box.x1), min(extent.y1, box.y1), max(extent.x2, box.x1), max(extent.y2, box.y1)};
  }
  return {from_bits(widths / size_), from_bits(heights / size_), area(extent) * __builtin_popcountll(groups)};
}

void Kept::lay_grid() {
  grid_.emplace(device_, threshold_, grouped_, capacity_ + Block::kSize, sample());
  Block block;
  for (const Entry* entry = list_; size_ > 0; size_ -= block.size) {
    block.size = min(size_, Block::kSize);
    for (int i = 0; i < block.size; ++i, ++entry) block.set(i, entry->box, entry->group);
    grid_->insert(block, block.all());
  }
}

}  // namespace yf::nms
