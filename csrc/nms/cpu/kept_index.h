// Up to a few thousand kept boxes, in pages of 32 that are indexed by bit sets, as a GPU's tile is.
//
// Each axis is cut into 32 bins. For each bin, a word says which of a page's boxes begin at or before it, and
// another which end at or after it; a third kind of word stands for areas and groups. A table of 32 words
// fits two registers, so five shuffles tell 16 candidates which of 32 boxes they can meet, and only those
// pairs are tested.
#pragma once

#include "device.h"
#include "nms/cpu/quick_iou.h"

namespace yf::nms {

class KeptIndex {
 public:
  static constexpr int kPage = 32, kMostPages = 64;

  struct Page {
    Boxes parts[kPage / kLanes];
    Floats offsets[kPage / kLanes];  // QuickIou's
  };

  // The first page sets the bins. Any would give the same answers.
  KeptIndex(Device& device, float threshold, bool grouped, int64_t capacity, const Page& first);

  int pages() const { return count_; }
  const Page& page(int number) const { return pages_[number].boxes; }
  void add(const Page& page);

  // Each candidate's largest excess (quick_iou.h) among the boxes that may suppress it. Adds the rough cost,
  // in cycles, to `work`.
  Ints most_excess(const Boxes& candidates, int64_t& work) const;

 private:
  struct Table {
    Ints parts[kPage / kLanes];
  };

  struct IndexedPage {
    Table begun_x, begun_y, not_ended_x, not_ended_y, alike;
    Page boxes;
  };

  struct Axis {
    float origin, scale;

    // Never falls as the position rises.
    YF_INLINE Ints bin(Floats position) const {
      return truncate(
          from_bits(clamp(to_bits((position - origin) * scale), splat(0), splat(to_bits(kPage - 1.0f)))));
    }
  };

  Corners<Ints> bins_of(const Corners<Floats>& boxes) const;

  float share_;  // least_share() of any box that QuickIou is sure about
  bool grouped_;
  Axis x_, y_;
  int count_ = 0;
  IndexedPage* pages_;
};

}  // namespace yf::nms
