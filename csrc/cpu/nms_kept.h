// The boxes kept so far, in a hash table whose buckets are chains of SIMD-wide chunks. At first a bucket is
// a group (a class). Once the chains cost more than a search would, it becomes a cell of a Grid.
#pragma once

#include <memory>
#include <optional>

#include "nms_grid.h"

namespace yf::nms {

class Kept {
 public:
  static constexpr int kBlock = 64;

  Kept(float threshold, bool grouped) : threshold_(threshold), grouped_(grouped) {}

  // Makes room for `more` boxes to be kept, out of `candidates` that are about to be fed.
  void expect(int64_t more, int64_t candidates);

  // Takes up to kBlock candidates, best first. Bit i of the result says that the i-th is kept. The room that
  // expect() made may be overrun by one block.
  uint64_t feed(const Box* boxes, const int32_t* groups, int count);

 private:
  using Chunk = Corners<Floats>;

  struct Bucket {
    uint32_t chunk;  // the newest; chunk 0 holds empty boxes, so an empty bucket needs no branch
    int32_t count;
  };

  struct Table {
    std::unique_ptr<char[]> memory;
    Chunk* chunks;
    Ints* groups;
    uint32_t* older;
    Bucket* buckets;
    uint64_t bucket_count = 0;
    uint32_t chunk_count = 0;

    Bucket& at(uint64_t hash) const { return buckets[(hash >> 32) * bucket_count >> 32]; }
  };

  template <bool kGrouped>
  struct Probe;

  template <bool kGrouped>
  uint64_t feed_groups(const Box* boxes, const int32_t* groups, int count);
  template <bool kGrouped>
  uint64_t feed_cells(const Box* boxes, const int32_t* groups, int count);
  template <bool kGrouped>
  bool falls_anywhere(const Box& box, int32_t group) const;
  template <class Visit>
  static void each_box(const Table& table, bool grouped, Visit visit);

  void insert(Bucket& bucket, const Box& box, int32_t group);
  void lay_grid();
  void rebuild();

  float threshold_;
  bool grouped_;
  int64_t size_ = 0, capacity_ = 0, coming_ = 0;
  Table table_;
  std::optional<Grid> grid_;
};

}  // namespace yf::nms
