#include "nms/cpu/grid.h"

namespace yf::nms {
namespace {

constexpr uint32_t kPerColumn = 0xc13fa9a9, kPerRow = 0x91e10da5, kPerLevel = 0xd1b54a33,
                   kPerGroup = 0x9e3779b9;

// Never falls as the position rises.
template <class F>
YF_INLINE Ints cell_of(Floats position, F cells) {
  return truncate(min(splat(0x1p29f), max(splat(-0x1p29f), position * cells)));
}

YF_INLINE Words hash(Ints column, Ints row, Ints level, Ints group) {
  return (Words)column * kPerColumn + (Words)row * kPerRow + (Words)level * kPerLevel +
         (Words)group * kPerGroup;
}

}  // namespace

// How many cells of a level make one of the first.
template <class I>
YF_INLINE auto Grid::scale_of(I level) {
  return from_bits((127 - kOctaves * level) << 23);
}

// By the longer side.
YF_INLINE Ints Grid::level_of(const Corners<Floats>& boxes) const {
  const Floats side = max((boxes.x2 - boxes.x1) * per_width_, (boxes.y2 - boxes.y1) * per_height_);
  const Ints octave = (to_bits(side * sqrt(to_float(1 << kOctaves))) >> 23) - 127 + kOctaves * kLevels / 2;
  return min(splat(kLevels - 1), max(splat(0), octave) / kOctaves);
}

YF_INLINE Words Grid::home_of(const Boxes& boxes, Ints levels) const {
  const Ints column = cell_of(boxes.corners.x1, columns_ * scale_of(levels));
  return hash(column, cell_of(boxes.corners.y1, rows_ * scale_of(levels)), levels, boxes.groups);
}

YF_INLINE void Grid::prefetch_chunk(uint32_t chunk) const {
  const auto* corners = reinterpret_cast<const char*>(chunks_ + chunk);
  for (size_t line = 0; line < sizeof *chunks_; line += 64) __builtin_prefetch(corners + line);
  __builtin_prefetch(links_ + chunk);
  if (grouped_) __builtin_prefetch(groups_ + chunk);
}

void Grid::prefetch(const Boxes& boxes) const {
  const Words homes = home_of(boxes, level_of(boxes.corners));
  for (int lane = 0; lane < kLanes; ++lane) prefetch_chunk(bucket_of(homes[lane]));
}

Grid::Grid(Device& device, float threshold, bool grouped, int64_t capacity, const Sample& sample)
    : threshold_(threshold),
      per_width_(1 / clamp(sample.width, 0x1p-40f, 0x1p40f)),
      per_height_(1 / clamp(sample.height, 0x1p-40f, 0x1p40f)),
      grouped_(grouped),
      buckets_(capacity / (kLanes * 5 / 8) + 1),
      chunk_count_(buckets_) {
  // A search looks through a window. Large cells spare it buckets, as long as a chunk can hold one.
  const float window = 2 * max(1 - threshold, 1e-3f);  // in typical boxes
  const float room = sample.room * per_width_ * per_height_ / capacity;
  const float cell = min(8 * window, max(2.5f * window, sqrt(room * kLanes / 2)));
  columns_ = std::ldexp(per_width_ / cell, kOctaves * kLevels / 2);
  rows_ = std::ldexp(per_height_ / cell, kOctaves * kLevels / 2);

  const size_t most = buckets_ + capacity / kLanes, group_count = grouped ? most : 1;
  size_t bytes = (most + 1) * sizeof *chunks_ + group_count * sizeof *groups_ + most * sizeof *links_;
  void* start = device.scratch<char>(bytes);
  chunks_ = static_cast<Corners<Floats>*>(std::align(sizeof *chunks_, 0, start, bytes));
  groups_ = reinterpret_cast<Ints*>(chunks_ + most);
  links_ = reinterpret_cast<Link*>(groups_ + group_count);
  // Empty boxes, which touch no other. Threads pay only where this core's cache would not keep them.
  Device one_thread{Context{}};
  (outgrows_cache() ? device : one_thread).fill(chunks_, 0, buckets_ * sizeof *chunks_);
  memset(groups_, 0, (grouped ? buckets_ : 1) * sizeof *groups_);
  memset(links_, 0, buckets_ * sizeof *links_);
}

// A full bucket is copied to the chain and then written over. Until then it holds boxes twice, to no harm.
YF_INLINE void Grid::put(uint32_t bucket, const Box& box, int32_t group) {
  Link link = links_[bucket];
  if (link.used == kLanes) {
    chunks_[chunk_count_] = chunks_[bucket];
    groups_of(chunk_count_) = groups_of(bucket);
    links_[chunk_count_] = link;
    link = {chunk_count_++, 0};
  }
  links_[bucket] = {link.older, link.used + 1};
  set_lane(chunks_[bucket], link.used, box);
  set_lane(groups_of(bucket), link.used, group);
}

void Grid::insert(const Block& block, uint64_t chosen) {
  for (int first = 0; first < block.size; first += kLanes) {
    const Boxes& boxes = block.parts[first / kLanes];
    const Corners<Floats>& corners = boxes.corners;
    const Floats width = corners.x2 - corners.x1, height = corners.y2 - corners.y1, size = area(corners);
    const Mask wanted = can_overlap(corners, threshold_) & lanes_of(chosen >> first);
    const Ints numbers = level_of(corners);
    for (uint32_t left = lane_bits(wanted); left;) {
      const int number = numbers[lowest_bit(left)];
      const Mask here = wanted & (numbers == number);
      left &= ~lane_bits(here);
      Level& level = levels_[number];
      if (any(here & ((width > level.widest) | (height > level.tallest) | (size > level.largest) |
                      (size < level.smallest)))) {
        level.widest = max_lanes(select(here, max(width, level.widest), 0.0f));
        level.tallest = max_lanes(select(here, max(height, level.tallest), 0.0f));
        level.largest = max_lanes(select(here, max(size, level.largest), 0.0f));
        level.smallest = min_lanes(select(here, min(size, level.smallest), kInfinity));
        occupied_levels_ |= 1u << number;
      }
    }
    const Words hashes = home_of(boxes, numbers);
    for (int lane : SetLanes(wanted)) put(bucket_of(hashes[lane]), boxes.box(lane), boxes.groups[lane]);
  }
}

// The cells of one level in which the suppressors of each lane's box can be.
struct Grid::Window {
  Words first;  // the hash of the top left one
  Ints more_columns, more_rows;
};

// Buckets are listed first and tested later, so that no branch depends on a box and cache misses overlap.
class Grid::Search {
 public:
  Search(const Grid& grid, const Block& block) : grid_(grid), block_(block) {}

  uint64_t run() {
    for (int first = 0; first < block_.size; first += kLanes) plan(first);
    test_listed();
    return suppressed_;
  }

 private:
  static constexpr int kMostListed = 8 * Block::kSize;

  YF_INLINE void plan(int first) {
    const Boxes& boxes = block_.parts[first / kLanes];
    const Corners<Floats>& corners = boxes.corners;
    const Floats width = corners.x2 - corners.x1, height = corners.y2 - corners.y1, size = area(corners);
    const Floats share = least_share(corners, grid_.threshold_), reach = 1.0f - share;
    const Floats ratio = 1.0f / max(share, 0.0f);
    const Mask valid = first_lanes(block_.size - first) & can_overlap(corners, grid_.threshold_);

    for (uint32_t left = grid_.occupied_levels_; left; left &= left - 1) {
      const Level& level = grid_.levels_[lowest_bit(left)];
      const Mask alike = valid & (size * share <= level.largest) & (level.smallest * share <= size);
      if (!any(alike)) continue;
      const float columns = grid_.columns_ * scale_of(lowest_bit(left));
      const float rows = grid_.rows_ * scale_of(lowest_bit(left));
      const Ints column = cell_of(corners.x1 - reach * min(width * ratio, level.widest), columns);
      const Ints row = cell_of(corners.y1 - reach * min(height * ratio, level.tallest), rows);
      const Window window{hash(column, row, splat(lowest_bit(left)), boxes.groups),
                          cell_of(corners.x1 + reach * width, columns) - column,
                          cell_of(corners.y1 + reach * height, rows) - row};
      const Mask narrow = alike & (window.more_columns < 2) & (window.more_rows < 2);
      const uint32_t right = lane_bits(narrow & (window.more_columns > 0));
      const uint32_t down = lane_bits(narrow & (window.more_rows > 0));
      list(first, window.first,
           lane_bits(narrow) | right << kLanes | uint64_t{down} << 2 * kLanes |
               uint64_t{right & down} << 3 * kLanes);
      for (int lane : SetLanes(alike & ~narrow)) test_window(first + lane, window, lane);
    }
  }

  // `cells` has kLanes bits for each of the 2 x 2 cells.
  YF_INLINE void list(int first, Words hashes, uint64_t cells) {
    if (count_ + 4 * kLanes > kMostListed) test_listed();
    const Words all[] = {hashes, hashes + kPerColumn, hashes + kPerRow, hashes + (kPerColumn + kPerRow)};
    int count = count_;
    for (; cells; cells &= cells - 1) {
      const uint32_t i = __builtin_ctzll(cells);
      listed_[count++] = {grid_.bucket_of(all[i / kLanes][i % kLanes]), first + i % kLanes};
    }
    for (int k = count_; k < count && grid_.outgrows_cache(); ++k) grid_.prefetch_chunk(listed_[k].bucket);
    count_ = count;
  }

  YF_INLINE bool chunk_suppresses(uint32_t chunk, uint32_t i) const {
    return Boxes::overlapping(grid_.chunks_[chunk], grid_.groups_of(chunk), block_.box(i), block_.group(i),
                              grid_.threshold_);
  }

  YF_INLINE bool bucket_suppresses(uint32_t chunk, uint32_t i) const {
    bool hit = chunk_suppresses(chunk, i);
    while ((chunk = grid_.links_[chunk].older)) hit |= chunk_suppresses(chunk, i);
    return hit;
  }

  __attribute__((noinline)) void test_listed() {
    uint64_t suppressed = 0;
    const bool prefetches = grid_.outgrows_cache();
    for (int k = 0; k < count_ && prefetches; ++k) {
      if (const uint32_t older = grid_.links_[listed_[k].bucket].older) grid_.prefetch_chunk(older);
    }
    for (int k = 0; k < count_; ++k) {
      if (prefetches) grid_.prefetch_chunk(listed_[min(k + 24, count_ - 1)].bucket);  // if it was dropped
      suppressed |= uint64_t{bucket_suppresses(listed_[k].bucket, listed_[k].candidate)}
                    << listed_[k].candidate;
    }
    suppressed_ |= suppressed;
    count_ = 0;
  }

  // Beside much smaller boxes, the cells can outnumber the chunks.
  __attribute__((noinline)) void test_window(uint32_t i, const Window& window, int lane) {
    const uint32_t columns = window.more_columns[lane] + 1, rows = window.more_rows[lane] + 1;
    bool hit = suppressed_ >> i & 1;
    if (uint64_t{columns} * rows > grid_.chunk_count_) {
      for (uint32_t chunk = 0; chunk < grid_.chunk_count_ && !hit; ++chunk) hit = chunk_suppresses(chunk, i);
    } else {
      for (uint32_t y = 0; y < rows && !hit; ++y) {
        for (uint32_t x = 0; x < columns; ++x) {
          hit |= bucket_suppresses(grid_.bucket_of(window.first[lane] + x * kPerColumn + y * kPerRow), i);
        }
      }
    }
    suppressed_ |= uint64_t{hit} << i;
  }

  const Grid& grid_;
  const Block& block_;
  uint64_t suppressed_ = 0;
  int count_ = 0;
  struct {
    uint32_t bucket, candidate;
  } listed_[kMostListed];
};

uint64_t Grid::suppressed(const Block& block) const { return Search(*this, block).run(); }

}  // namespace yf::nms
