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

// Lane i is the largest lane of vectors[i].
template <int kCount = kLanes>
YF_INLINE Ints largest_of_each(const Ints* vectors) {
  if constexpr (kCount == 1) {
    return *vectors;
  } else {
    const Floats a = from_bits(largest_of_each<kCount / 2>(vectors)),
                 b = from_bits(largest_of_each<kCount / 2>(vectors + kCount / 2));
    return max(to_bits(alternate_lanes(a, b, 0)), to_bits(alternate_lanes(a, b, 1)));
  }
}

}  // namespace

// A level's columns and rows to a pixel.
template <class I>
YF_INLINE auto Grid::cells_of(I level) const {
  const I size = 127 - kOctaves * (level / kShapes), flat = kShapeOctaves * (level % kShapes - kPlain);
  return std::pair{columns_ * from_bits((size - min(flat, I{})) << 23),
                   rows_ * from_bits((size + max(flat, I{})) << 23)};
}

// The size is that of the longer side.
YF_INLINE Ints Grid::level_of(const Corners<Floats>& boxes) const {
  const Floats width = abs(boxes.x2 - boxes.x1) * per_width_, height = abs(boxes.y2 - boxes.y1) * per_height_;
  const Ints octave =
      (to_bits(max(width, height) * sqrt(to_float(1 << kOctaves))) >> 23) - 127 + kOctaves * kSizes / 2;
  const Ints flat = ((to_bits(width) >> 8) - (to_bits(height) >> 8)) / (kShapeOctaves << 15);
  return min(splat(kSizes - 1), max(splat(0), octave) / kOctaves) * kShapes + kPlain +
         clamp(flat, splat(-kPlain), splat(+kPlain));
}

YF_INLINE Words Grid::home_of(const Boxes& boxes, Ints levels) const {
  const auto [columns, rows] = cells_of(levels);
  return hash(cell_of(boxes.corners.x1, columns), cell_of(boxes.corners.y1, rows), levels, boxes.groups);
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
  columns_ = std::ldexp(per_width_ / cell, kOctaves * kSizes / 2);
  rows_ = std::ldexp(per_height_ / cell, kOctaves * kSizes / 2);

  const size_t most = buckets_ + capacity / kLanes;
  chunks_ = aligned_scratch<Corners<Floats>>(device, most);
  groups_ = aligned_scratch<Ints>(device, grouped ? most : 1);
  links_ = device.scratch<Link>(most);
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

void Grid::insert(const Boxes& boxes) {
  const Corners<Floats>& corners = boxes.corners;
  const Floats width = corners.x2 - corners.x1, height = corners.y2 - corners.y1, size = area(corners);
  const Ints numbers = level_of(corners);
  for (uint32_t left = kAllLanes; left;) {
    const int number = numbers[lowest_bit(left)];
    const Mask here = numbers == number;
    left &= ~lane_bits(here);
    Level& level = levels_[number];
    if (any(here & ((width > level.widest) | (height > level.tallest) | (size > level.largest) |
                    (size < level.smallest)))) {
      if (level.largest == 0) occupied_levels_[occupied_count_++] = number;
      level.widest = max_lanes(select(here, max(width, level.widest), 0.0f));
      level.tallest = max_lanes(select(here, max(height, level.tallest), 0.0f));
      level.largest = max_lanes(select(here, max(size, level.largest), 0.0f));
      level.smallest = min_lanes(select(here, min(size, level.smallest), kInfinity));
    }
  }
  const Words hashes = home_of(boxes, numbers);
  for (int lane = 0; lane < kLanes; ++lane) put(bucket_of(hashes[lane]), boxes.box(lane), boxes.groups[lane]);
}

// The cells of one level in which the suppressors of each lane's box can be.
struct Grid::Window {
  Words first;  // the hash of the top left one
  Ints more_columns, more_rows;
};

// Buckets are listed first and tested later, so that no branch depends on a box and cache misses overlap.
class Grid::Search {
 public:
  Search(const Grid& grid, const Block& block) : grid_(grid), block_(block), quick_(grid.threshold_) {}

  uint64_t run() {
    const uint64_t unsure = run_quickly();
    if (!unsure) return suppressed_;
    exact_ = true;
    for (int first = 0; first < block_.size; first += kLanes) plan(first, unsure >> first);
    test_listed();
    return suppressed_;
  }

 private:
  static constexpr uint32_t kMostListed = 8 * Block::kSize;

  // Gives the candidates that QuickIou is not sure about.
  YF_INLINE uint64_t run_quickly() {
    std::fill_n(most_, ceil_div(block_.size, kLanes) * kLanes, Ints{});
    for (int first = 0; first < block_.size; first += kLanes) plan(first, kAllLanes);
    test_listed();
    uint64_t unsure = 0;
    for (int first = 0; first < block_.size; first += kLanes) {
      const auto verdict =
          quick_.verdict(block_.parts[first / kLanes].corners, largest_of_each(most_ + first));
      suppressed_ |= uint64_t{verdict.suppressed} << first, unsure |= uint64_t{verdict.unsure} << first;
    }
    return unsure & block_.all();
  }

  YF_INLINE void plan(int first, uint32_t lanes) {
    const Boxes& boxes = block_.parts[first / kLanes];
    const Corners<Floats>& corners = boxes.corners;
    const Floats width = corners.x2 - corners.x1, height = corners.y2 - corners.y1, size = area(corners);
    const Floats share = least_share(corners, grid_.threshold_), reach = 1.0f - share;
    const Floats ratio = 1.0f / max(share, 0.0f);
    const Mask valid = lanes_of(lanes) & can_overlap(corners, grid_.threshold_);

    for (int k = 0; k < grid_.occupied_count_; ++k) {
      const int32_t number = grid_.occupied_levels_[k];
      const Level& level = grid_.levels_[number];
      const Mask alike = valid & (size * share <= level.largest) & (level.smallest * share <= size) &
                         (width * share <= level.widest) & (height * share <= level.tallest);
      if (!any(alike)) continue;
      const auto [columns, rows] = grid_.cells_of(number);
      const Ints column = cell_of(corners.x1 - reach * min(width * ratio, level.widest), columns);
      const Ints row = cell_of(corners.y1 - reach * min(height * ratio, level.tallest), rows);
      const Window window{hash(column, row, splat(number), boxes.groups),
                          cell_of(corners.x1 + reach * width, columns) - column,
                          cell_of(corners.y1 + reach * height, rows) - row};
      const Mask narrow = alike & (window.more_columns < 2) & (window.more_rows < 2);
      const uint32_t right = lane_bits(narrow & (window.more_columns > 0));
      const uint32_t down = lane_bits(narrow & (window.more_rows > 0));
      list(first, window.first,
           lane_bits(narrow) | right << kLanes | uint64_t{down} << 2 * kLanes |
               uint64_t{right & down} << 3 * kLanes);
      for (int lane : SetLanes(alike & ~narrow)) list_window(first + lane, window, lane);
    }
  }

  // `cells` has kLanes bits for each of the 2 x 2 cells.
  YF_INLINE void list(int first, Words hashes, uint64_t cells) {
    if (count_ + 4 * kLanes > kMostListed) test_listed();
    const Words all[] = {hashes, hashes + kPerColumn, hashes + kPerRow, hashes + (kPerColumn + kPerRow)};
    uint32_t count = count_;
    for (; cells; cells &= cells - 1) {
      const uint32_t i = __builtin_ctzll(cells);
      listed_[count++] = {grid_.bucket_of(all[i / kLanes][i % kLanes]), first + i % kLanes};
    }
    for (uint32_t k = count_; k < count && grid_.outgrows_cache(); ++k)
      grid_.prefetch_chunk(listed_[k].chunk);
    count_ = count;
  }

  // Beside much smaller boxes, the cells can outnumber the buckets. A long search stops once it has its
  // answer.
  __attribute__((noinline)) void list_window(uint32_t i, const Window& window, int lane) {
    uint32_t added = 0;
    const auto add = [&](uint32_t bucket) {
      if (count_ == kMostListed) test_listed();
      listed_[count_++] = {bucket, i};
      if (++added < 16 || added & (added - 1)) return true;
      test_listed();
      return !(suppressed_ >> i & 1) && !quick_.verdict(spread(block_.rows.boxes[i]), most_[i]).suppressed;
    };
    const uint32_t columns = window.more_columns[lane] + 1, rows = window.more_rows[lane] + 1;
    if (uint64_t{columns} * rows > grid_.buckets_) {
      for (uint32_t bucket = 0; bucket < grid_.buckets_ && add(bucket);) ++bucket;
      return;
    }
    for (uint32_t y = 0; y < rows; ++y) {
      for (uint32_t x = 0; x < columns; ++x) {
        if (!add(grid_.bucket_of(window.first[lane] + x * kPerColumn + y * kPerRow))) return;
      }
    }
  }

  // Calls test(chunk, candidate) on all that is listed. A chunk's chain goes to the back, as in a ring.
  template <class Test>
  YF_INLINE void each_listed(Test test) {
    const Link* links = grid_.links_;
    const bool prefetches = grid_.outgrows_cache();
    for (uint32_t k = 0, end = std::exchange(count_, 0); k != end; ++k) {
      const auto [chunk, candidate] = listed_[k % kMostListed];
      if (prefetches && end - k > 24) grid_.prefetch_chunk(listed_[(k + 24) % kMostListed].chunk);
      const uint32_t older = links[chunk].older;
      listed_[end % kMostListed] = {older, candidate};
      end += older != 0;
      test(chunk, candidate);
    }
  }

  __attribute__((noinline)) void test_listed() {
    const Corners<Floats>* chunks = grid_.chunks_;
    const Candidates<Box>& rows = block_.rows;
    const auto excess = [&, quick = quick_](uint32_t chunk, uint32_t i) {
      return max(most_[i],
                 QuickIou::excess(spread(rows.boxes[i]), chunks[chunk], quick.offset(chunks[chunk])));
    };
    if (exact_) {
      each_listed([&](uint32_t chunk, uint32_t i) {
        const uint32_t hits = Boxes::overlapping(chunks[chunk], grid_.groups_of(chunk), rows.boxes[i],
                                                 rows.groups[i], grid_.threshold_);
        suppressed_ |= uint64_t{hits != 0} << i;
      });
    } else if (grid_.grouped_) {
      each_listed([&, groups = grid_.groups_](uint32_t chunk, uint32_t i) {
        most_[i] = select(groups[chunk] == rows.groups[i], excess(chunk, i), most_[i]);
      });
    } else {
      each_listed([&](uint32_t chunk, uint32_t i) { most_[i] = excess(chunk, i); });
    }
  }

  const Grid& grid_;
  const Block& block_;
  QuickIou quick_;
  bool exact_ = false;
  uint64_t suppressed_ = 0;
  uint32_t count_ = 0;
  Ints most_[Block::kSize];  // for each candidate, its largest excess with each lane of the chunks
  struct {
    uint32_t chunk, candidate;
  } listed_[kMostListed];
};

uint64_t Grid::suppressed(const Block& block) const { return Search(*this, block).run(); }

}  // namespace yf::nms
