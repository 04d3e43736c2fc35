#include "nms_kept.h"

#include "device.h"

namespace yf::nms {
namespace {

constexpr int kGroupBuckets = 256;
constexpr int kChunksWorthAGrid = 16;  // a search costs about as much as testing so many
constexpr int kPlannedCells = 16;      // a candidate with more around it takes the slow way
constexpr int64_t kCachedBoxes = 8192;

YF_INLINE Corners<Floats> splat_box(const Box& box) {
  return {splat(box.x1), splat(box.y1), splat(box.x2), splat(box.y2)};
}

}  // namespace

// One candidate against chunks. It has no early exit, which would be mispredicted more often than it paid.
template <bool kGrouped>
struct Kept::Probe {
  YF_INLINE Probe(const Kept& kept, const Box& box, int32_t group)
      : table(kept.table_), box(splat_box(box)), group(group), threshold(kept.threshold_) {}

  YF_INLINE void test(uint32_t chunk) {
    const Mask hit = suppresses(table.chunks[chunk], box, threshold);
    hits |= kGrouped ? hit & (table.groups[chunk] == group) : hit;
  }

  YF_INLINE void test(Bucket bucket) {
    test(bucket.chunk);
    for (; bucket.count > kLanes; bucket.count -= kLanes) test(bucket.chunk = table.older[bucket.chunk]);
  }

  const Table& table;
  Chunk box;
  int32_t group;
  float threshold;
  Mask hits{};
};

// The box also fills the lanes after its own, so none is ever unset. Whole vectors are stored because the
// next candidate loads them at once, and a narrow store cannot be forwarded to a wide load.
YF_INLINE void Kept::insert(Bucket& bucket, const Box& box, int32_t group) {
  const int32_t lane = bucket.count++ & (kLanes - 1);
  const Chunk fresh = splat_box(box);
  ++size_;
  if (lane == 0) {
    table_.older[table_.chunk_count] = bucket.chunk;
    bucket.chunk = table_.chunk_count++;
    table_.chunks[bucket.chunk] = fresh;
    if (grouped_) table_.groups[bucket.chunk] = splat(group);
    return;
  }
  const Mask taken = lane_index() < lane;
  Chunk& chunk = table_.chunks[bucket.chunk];
  chunk = {select(taken, chunk.x1, fresh.x1), select(taken, chunk.y1, fresh.y1),
           select(taken, chunk.x2, fresh.x2), select(taken, chunk.y2, fresh.y2)};
  if (grouped_) table_.groups[bucket.chunk] = select(taken, table_.groups[bucket.chunk], group);
}

template <bool kGrouped>
uint64_t Kept::feed_groups(const Box* boxes, const int32_t* groups, int count) {
  uint64_t kept = 0;
  int64_t tested = 0;
  for (int i = 0; i < count; ++i) {
    const int32_t group = kGrouped ? groups[i] : 0;
    Bucket& bucket = table_.at(Grid::hash(0, 0, 0, static_cast<uint32_t>(group)));
    Probe<kGrouped> probe(*this, boxes[i], group);
    probe.test(bucket);
    tested += bucket.count;
    if (any(probe.hits)) continue;
    kept |= uint64_t{1} << i;
    if (can_clash(boxes[i], threshold_)) insert(bucket, boxes[i], group);
  }
  if (tested > kChunksWorthAGrid * kLanes * count && min(coming_, 4 * (capacity_ - size_)) > size_)
    lay_grid();
  return kept;
}

// The block's buckets are listed first, so that their cache misses overlap.
template <bool kGrouped>
uint64_t Kept::feed_cells(const Box* boxes, const int32_t* groups, int count) {
  Bucket *near[kBlock * kPlannedCells], *homes[kBlock];
  int ends[kBlock], listed = 0;
  uint64_t unplanned = 0;
  for (int i = 0; i < count; ++i) {
    const int32_t group = kGrouped ? groups[i] : 0;
    homes[i] = nullptr;
    if (can_clash(boxes[i], threshold_)) {
      homes[i] = &table_.at(grid_->enter(boxes[i], group));
      const int start = listed;
      const bool too_many = grid_->around(boxes[i], group, [&](uint64_t hash) {
        __builtin_prefetch(near[listed++] = &table_.at(hash));
        return listed - start == kPlannedCells;
      });
      unplanned |= uint64_t{too_many} << i;
    }
    ends[i] = listed;
  }
  for (int k = 0; k < listed && size_ > kCachedBoxes; ++k) {
    const auto* chunk = reinterpret_cast<const char*>(table_.chunks + near[k]->chunk);
    for (size_t line = 0; line < sizeof(Chunk); line += 64) __builtin_prefetch(chunk + line);
    if (kGrouped) __builtin_prefetch(table_.groups + near[k]->chunk);
  }

  uint64_t kept = 0;
  for (int i = 0, k = 0; i < count; ++i) {
    const int32_t group = kGrouped ? groups[i] : 0;
    Probe<kGrouped> probe(*this, boxes[i], group);
    for (; k < ends[i]; ++k) probe.test(*near[k]);
    if (any(probe.hits) || ((unplanned >> i & 1) && falls_anywhere<kGrouped>(boxes[i], group))) continue;
    kept |= uint64_t{1} << i;
    if (homes[i]) insert(*homes[i], boxes[i], group);
  }
  return kept;
}

// Searches cells until that has cost as much as testing every chunk, and then tests every chunk.
template <bool kGrouped>
__attribute__((noinline)) bool Kept::falls_anywhere(const Box& box, int32_t group) const {
  Probe<kGrouped> probe(*this, box, group);
  int64_t budget = table_.chunk_count / 4;
  const bool stopped = grid_->around(box, group, [&](uint64_t hash) {
    probe.test(table_.at(hash));
    return any(probe.hits) || --budget < 0;
  });
  for (uint32_t chunk = 1; stopped && chunk < table_.chunk_count && !any(probe.hits); ++chunk) {
    probe.test(chunk);
  }
  return any(probe.hits);
}

uint64_t Kept::feed(const Box* boxes, const int32_t* groups, int count) {
  coming_ -= count;
  if (grid_)
    return grouped_ ? feed_cells<true>(boxes, groups, count) : feed_cells<false>(boxes, groups, count);
  return grouped_ ? feed_groups<true>(boxes, groups, count) : feed_groups<false>(boxes, groups, count);
}

void Kept::expect(int64_t more, int64_t candidates) {
  coming_ = candidates;
  if (size_ + more <= capacity_) return;
  capacity_ = size_ + more;
  rebuild();
}

template <class Visit>
void Kept::each_box(const Table& table, bool grouped, Visit visit) {
  for (uint64_t i = 0; i < table.bucket_count; ++i) {
    for (Bucket rest = table.buckets[i]; rest.count-- > 0;) {
      const Chunk& chunk = table.chunks[rest.chunk];
      const int lane = rest.count % kLanes;
      visit(Box{chunk.x1[lane], chunk.y1[lane], chunk.x2[lane], chunk.y2[lane]},
            grouped ? table.groups[rest.chunk][lane] : 0);
      if (lane == 0) rest.chunk = table.older[rest.chunk];
    }
  }
}

void Kept::lay_grid() {
  int64_t widths = 0, heights = 0;  // a float's bits are nearly its logarithm, so this gives geometric means
  each_box(table_, grouped_, [&](const Box& box, int32_t) {
    widths += to_bits(box.x2 - box.x1);
    heights += to_bits(box.y2 - box.y1);
  });
  grid_.emplace(threshold_, from_bits(widths / size_), from_bits(heights / size_));
  capacity_ = min(capacity_, size_ + coming_);
  rebuild();
}

void Kept::rebuild() {
  const Table old = std::move(table_);
  const uint64_t buckets = grid_ ? capacity_ / (kLanes * 5 / 8) + 1 : grouped_ ? kGroupBuckets : 1;
  const uint64_t most = capacity_ + kBlock, chunks = 1 + min(buckets, most) + most / kLanes;
  const size_t chunk_bytes = sizeof(Chunk) + (grouped_ ? sizeof(Ints) : 0) + sizeof(uint32_t);
  size_t bytes = chunks * chunk_bytes + buckets * sizeof(Bucket) + sizeof(Chunk);
  table_.memory.reset(new char[bytes]);
  if (grid_) Device::prepare(table_.memory.get(), bytes);

  void* start = table_.memory.get();
  table_.chunks = static_cast<Chunk*>(std::align(sizeof(Chunk), 0, start, bytes));
  table_.groups = reinterpret_cast<Ints*>(table_.chunks + chunks);
  table_.buckets = reinterpret_cast<Bucket*>(table_.groups + (grouped_ ? chunks : 0));
  table_.older = reinterpret_cast<uint32_t*>(table_.buckets + buckets);
  table_.bucket_count = buckets;
  table_.chunk_count = 1;
  table_.chunks[0] = splat_box({});
  if (grouped_) table_.groups[0] = Ints{};
  std::fill_n(table_.buckets, buckets, Bucket{});

  size_ = 0;
  each_box(old, grouped_, [&](const Box& box, uint32_t group) {
    insert(table_.at(grid_ ? grid_->enter(box, group) : Grid::hash(0, 0, 0, group)), box, group);
  });
}

}  // namespace yf::nms
