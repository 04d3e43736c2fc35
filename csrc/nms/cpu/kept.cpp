#include "nms/cpu/kept.h"

namespace yf::nms {

YF_INLINE Boxes Kept::Newest::part(int first) const {
  return {{read_vector<Floats>(corners.x1 + first), read_vector<Floats>(corners.y1 + first),
           read_vector<Floats>(corners.x2 + first), read_vector<Floats>(corners.y2 + first)},
          read_vector<Ints>(groups + first)};
}

YF_INLINE void Kept::Newest::append(const Boxes& boxes, uint32_t lanes, const QuickIou& quick) {
  const Floats own_offsets = quick.offset(boxes.corners);
  const auto copy = [&](auto move) {
    move(corners.x1, boxes.corners.x1), move(corners.y1, boxes.corners.y1);
    move(corners.x2, boxes.corners.x2), move(corners.y2, boxes.corners.y2);
    move(groups, boxes.groups), move(offsets, own_offsets);
  };
  int end = size;
#ifdef __AVX512F__
  copy([&](auto* to, const auto& x) {
    _mm512_storeu_ps(to + end, _mm512_mask_compress_ps((__m512)x, lanes, (__m512)x));
  });
  end += count_bits(lanes);
#else
  for (; lanes; lanes &= lanes - 1, ++end)
    copy([&](auto* to, const auto& x) { to[end] = x[lowest_bit(lanes)]; });
#endif
  size = end;
}

// Drops the first `count`, which leave less than a vector.
YF_INLINE void Kept::Newest::drop(int count, const QuickIou& quick) {
  const int left = std::exchange(size, 0) - count;
  append(part(count), (1u << left) - 1, quick);
}

// By the exact test, against all but the grid.
__attribute__((noinline)) bool Kept::is_suppressed(const Box& box, int32_t group) {
  if (!can_overlap(box, quick_.threshold())) return false;
  uint32_t hits = 0;
  for (int first = 0; first < newest_.size; first += kLanes)
    hits |= newest_.part(first).overlapping(box, group, quick_.threshold()) &
            lane_bits(first_lanes(newest_.size - first));
  for (int number = 0; index_ && number < index_->pages() && !hits; ++number) {
    for (const Boxes& part : index_->page(number).parts)
      hits |= part.overlapping(box, group, quick_.threshold());
    work_ += 10 * kPage / kLanes;
  }
  return hits;
}

YF_INLINE uint32_t Kept::without_suppressed(const Boxes& boxes, uint32_t alive) {
  if (newest_.size == 0 && !index_) return alive;
  Ints most = index_ ? index_->most_excess(boxes, work_) : Ints{};
  const auto excess = [&](int i) {
    const auto& [x1, y1, x2, y2] = newest_.corners;
    return QuickIou::excess(boxes.corners, spread(Box{x1[i], y1[i], x2[i], y2[i]}),
                            splat(newest_.offsets[i]));
  };
  if (grouped_) {
    for (int i = 0; i < newest_.size; ++i)
      most = select(boxes.groups == newest_.groups[i], max(most, excess(i)), most);
  } else {
    for (int i = 0; i < newest_.size; ++i) most = max(most, excess(i));
  }
  const auto [suppressed, unsure] = quick_.verdict(boxes.corners, most);
  for (uint32_t left = alive & unsure; left; left &= left - 1)
    alive ^= is_suppressed(boxes.box(lowest_bit(left)), boxes.groups[lowest_bit(left)]) << lowest_bit(left);
  return alive & ~suppressed;
}

// Greedy NMS among the lanes. Only those that an earlier one may suppress take the exact test.
YF_INLINE uint32_t Kept::suppress_within(const Boxes& boxes, uint32_t alive) const {
  uint32_t doubtful = alive & (alive - 1);
  if (count_bits(alive) > 3) {
    const Floats offsets = quick_.offset(boxes.corners);
    Ints most{};
    for (uint32_t left = alive; left & (left - 1); left &= left - 1) {
      const int lane = lowest_bit(left);
      const Ints excess = QuickIou::excess(boxes.corners, spread(boxes.box(lane)), splat(offsets[lane]));
      const Mask later = (lane_index() > lane) & (boxes.groups == boxes.groups[lane]);
      most = select(later, max(most, excess), most);
    }
    const auto [suppressed, unsure] = quick_.verdict(boxes.corners, most);
    doubtful &= suppressed | unsure;
  }
  for (; doubtful; doubtful &= doubtful - 1) {
    const int lane = lowest_bit(doubtful);
    const uint32_t earlier =
        boxes.overlapping(boxes.box(lane), boxes.groups[lane], quick_.threshold()) & ~(-1u << lane);
    alive ^= ((earlier & alive) != 0) << lane;
  }
  return alive;
}

void Kept::turn_page() {
  KeptIndex::Page page;
  for (int first = 0; first < kPage; first += kLanes) {
    page.parts[first / kLanes] = newest_.part(first);
    page.offsets[first / kLanes] = read_vector<Floats>(newest_.offsets + first);
  }
  if (!index_) index_.emplace(device_, quick_.threshold(), grouped_, capacity_, page);
  index_->add(page);
  newest_.drop(kPage, quick_);
}

uint64_t Kept::feed(const Candidates<Box>& candidates, int64_t coming, const Candidates<Box>* next) {
  const Block block(candidates);
  const uint64_t alive = block.all() & ~(grid_ ? grid_->suppressed(block) : 0);
  uint64_t kept = 0;
  work_ = 0;
  for (int first = 0; first < block.size; first += kLanes) {
    // A few at a time, since a core drops prefetches that come in a burst.
    if (grid_ && next && first < next->size && grid_->outgrows_cache())
      grid_->prefetch(Boxes::of(*next, first));
    const Boxes& boxes = block.parts[first / kLanes];
    uint32_t lanes = alive >> first & kAllLanes;
    if (!lanes || !(lanes = without_suppressed(boxes, lanes))) continue;
    lanes = suppress_within(boxes, lanes);
    kept |= uint64_t{lanes} << first;
    newest_.append(boxes, lanes & lane_bits(can_overlap(boxes.corners, quick_.threshold())), quick_);
    if (!grid_ && newest_.size >= kPage) turn_page();
  }

  if (index_ && grid_pays(coming)) lay_grid();
  if (grid_) {
    const int whole = newest_.size & -kLanes;
    for (int first = 0; first < whole; first += kLanes) grid_->insert(newest_.part(first));
    if (whole) newest_.drop(whole, quick_);
  }
  return kept;
}

void Kept::lay_grid() {
  grid_.emplace(device_, quick_.threshold(), grouped_, capacity_, sample());
  for (int number = 0; number < index_->pages(); ++number) {
    for (const Boxes& part : index_->page(number).parts) grid_->insert(part);
  }
  index_.reset();
}

// All costs are rough, and in cycles.
bool Kept::grid_pays(int64_t coming) const {
  constexpr int64_t kSearch = 1800, kInsertion = 14;  // of a block; of a box
  if (index_->pages() + Block::kSize / kPage > KeptIndex::kMostPages) return true;
  const int64_t kept = index_->pages() * kPage, blocks = min(coming, 4 * (capacity_ - kept)) / Block::kSize;
  return (work_ - kSearch) * blocks > (kept + capacity_ / 4) * kInsertion;
}

Grid::Sample Kept::sample() const {
  // A float's bits are nearly its logarithm, so their means give geometric means.
  Floats widths{}, heights{};
  uint64_t groups = 0;
  Corners<Floats> extent = spread(index_->page(0).parts[0].box(0));
  const int pages = min(index_->pages(), 16);
  for (int number = 0; number < pages; ++number) {
    for (const Boxes& part : index_->page(number).parts) {
      const auto& [x1, y1, x2, y2] = part.corners;
      widths += to_float(to_bits(x2 - x1)), heights += to_float(to_bits(y2 - y1));
      extent = {min(extent.x1, x1), min(extent.y1, y1), max(extent.x2, x1), max(extent.y2, y1)};
      for (int lane = 0; lane < kLanes; ++lane) groups |= uint64_t{1} << (part.groups[lane] & 63);
    }
  }
  const auto mean = [&](Floats bits) {
    return from_bits(truncate(min(sum_lanes(bits) / (pages * kPage), to_float(to_bits(0x1p100f)))));
  };
  const Box whole{min_lanes(extent.x1), min_lanes(extent.y1), max_lanes(extent.x2), max_lanes(extent.y2)};
  return {mean(widths), mean(heights), area(whole) * __builtin_popcountll(groups)};
}

}  // namespace yf::nms
