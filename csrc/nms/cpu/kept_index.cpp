#include "nms/cpu/kept_index.h"

namespace yf::nms {
namespace {

constexpr int kPage = KeptIndex::kPage, kParts = kPage / kLanes;
constexpr int kLookUpCycles = kLanes == 16 ? 7 : 16, kTestCycles = kLanes == 16 ? 10 : 22;

// Lane i gets entry index[i] % 32 of the vectors part(0), part(1) and so on.
template <class Part>
YF_INLINE auto look_up(Ints index, Part part) {
  using V = std::decay_t<decltype(part(0))>;
#if defined(__AVX512F__)
  return (V)_mm512_permutex2var_ps((__m512)part(0), (__m512i)index, (__m512)part(1));
#elif defined(__AVX2__)
  const auto of = [&](int k) { return _mm256_permutevar8x32_ps((__m256)part(k), (__m256i)index); };
  const auto odd = (__m256)((Words)index << 28), late = (__m256)((Words)index << 27);
  return (V)_mm256_blendv_ps(_mm256_blendv_ps(of(0), of(1), odd), _mm256_blendv_ps(of(2), of(3), odd), late);
#else
  const Words at = (Words)index % kPage;
  const auto of = [&](int lane) { return part(at[lane] / kLanes)[at[lane] % kLanes]; };
  return V{of(0), of(1), of(2), of(3)};
#endif
}

// The lanes that are not 0.
YF_INLINE uint32_t nonzero(Words x) {
#ifdef __AVX512F__
  return _mm512_test_epi32_mask((__m512i)x, (__m512i)x);
#else
  return lane_bits(x != 0);
#endif
}

// The set of a page's boxes for which holds(part) is not 0, in every lane.
template <class Holds>
YF_INLINE Ints set_of(Holds holds) {
  uint32_t set = 0;
  for (int part = 0; part < kParts; ++part) set |= nonzero((Words)holds(part)) << part * kLanes;
  return splat(static_cast<int32_t>(set));
}

// For each bin, the set of the boxes whose own bin(part) % 32 is at most that one (or with kBelow, below it).
// The numbers are compared a bit at a time from the lowest.
template <bool kBelow, class Bin>
YF_INLINE void fill_at_most(Ints (&table)[kParts], Bin bin) {
  for (Ints& sets : table) sets = splat(kBelow ? 0 : -1);
  YF_UNROLL
  for (int bit = 1; bit < kPage; bit *= 2) {
    const Ints clear = ~set_of([&](int part) { return bin(part) & bit; });
    for (int part = 0; part < kParts; ++part) {
      const Mask ours = ((lane_index() + part * kLanes) & bit) != 0;
      table[part] = (ours & (clear | table[part])) | (clear & table[part]);
    }
  }
}

// The binary exponent of an area, shifted by a number that the group decides. Only its low five bits count.
YF_INLINE Ints kind_of(Floats area, Ints groups) { return (to_bits(area) >> 23) + (groups & 31) * 13; }

}  // namespace

KeptIndex::KeptIndex(Device& device, float threshold, bool grouped, int64_t capacity, const Page& first)
    : share_(max(least_share(Box{0, 0, 1, 1}, threshold), 0.0f)),
      grouped_(grouped),
      pages_(aligned_scratch<IndexedPage>(device, min(capacity / kPage, int64_t{kMostPages}))) {
  const auto fit = [&](auto centre) {
    Floats lows = centre(first.parts[0].corners), highs = lows;
    for (const Boxes& part : first.parts)
      lows = min(lows, centre(part.corners)), highs = max(highs, centre(part.corners));
    const float low = min_lanes(lows), span = clamp(max_lanes(highs) - low, 1e-30f, 1e30f);
    return Axis{low - span / kPage, (kPage - 2) / span};
  };
  x_ = fit([](const Corners<Floats>& box) { return 0.5f * box.x1 + 0.5f * box.x2; });
  y_ = fit([](const Corners<Floats>& box) { return 0.5f * box.y1 + 0.5f * box.y2; });
}

YF_INLINE Corners<Ints> KeptIndex::bins_of(const Corners<Floats>& boxes) const {
  const Corners<Floats> middle = core(boxes, share_);
  return {x_.bin(middle.x1), y_.bin(middle.y1), x_.bin(middle.x2), y_.bin(middle.y2)};
}

void KeptIndex::add(const Page& page) {
  Corners<Ints> bins[kParts];
  Ints least[kParts], most[kParts];  // the kinds of the boxes that one can suppress
  for (int part = 0; part < kParts; ++part) {
    const auto& [corners, groups] = page.parts[part];
    bins[part] = bins_of(corners);
    least[part] = kind_of(area(corners) * share_, groups),
    most[part] = kind_of(area(corners) / share_, groups);
  }
  Table begun_x, begun_y, ended_x, ended_y, reached, passed;
  fill_at_most<false>(begun_x.parts, [&](int part) { return bins[part].x1; });
  fill_at_most<false>(begun_y.parts, [&](int part) { return bins[part].y1; });
  fill_at_most<true>(ended_x.parts, [&](int part) { return bins[part].x2; });
  fill_at_most<true>(ended_y.parts, [&](int part) { return bins[part].y2; });
  fill_at_most<false>(reached.parts, [&](int part) { return least[part]; });
  fill_at_most<true>(passed.parts, [&](int part) { return most[part]; });
  const Ints wraps = set_of([&](int part) { return (least[part] ^ most[part]) & kPage; });
  const Ints all_kinds = set_of([&](int part) { return most[part] - least[part] >= kPage; });

  IndexedPage& added = pages_[count_++];
  added.begun_x = begun_x, added.begun_y = begun_y, added.boxes = page;
  for (int part = 0; part < kParts; ++part) {
    added.not_ended_x.parts[part] = ~ended_x.parts[part],
    added.not_ended_y.parts[part] = ~ended_y.parts[part];
    added.alike.parts[part] = (reached.parts[part] ^ passed.parts[part] ^ wraps) | all_kinds;
  }
}

// Pages are listed first and tested later, so that no branch depends on a box.
Ints KeptIndex::most_excess(const Boxes& candidates, int64_t& work) const {
  Words suspects[kMostPages];  // a ring. For each lane, a set of a page's boxes
  const Page* pages[kMostPages];
  const Corners<Ints> bins = bins_of(candidates.corners);
  const Ints kinds = kind_of(area(candidates.corners), candidates.groups);
  uint32_t end = 0;
  for (const IndexedPage *page = pages_, *last = pages_ + count_; page < last; ++page) {
    const auto in = [](const Table& table, Ints bin) {
      return (Words)look_up(bin, [&](int part) -> const Ints& { return table.parts[part]; });
    };
    const Words sets = in(page->begun_x, bins.x2) & in(page->not_ended_x, bins.x1) &
                       in(page->begun_y, bins.y2) & in(page->not_ended_y, bins.y1) & in(page->alike, kinds);
    suspects[end] = sets, pages[end] = &page->boxes;
    end += nonzero(sets) != 0;
  }

  // Each lane tests the first box of its set, and the rest go round again. For an empty set any box will do.
  Ints most{};
  for (uint32_t i = 0; i < end; ++i) {
    const Page& page = *pages[i % kMostPages];
    const Words sets = suspects[i % kMostPages], rest = sets & (sets - 1);
    suspects[end % kMostPages] = rest, pages[end % kMostPages] = &page;
    end += nonzero(rest) != 0;
    const Ints slots = (to_bits(to_float((Ints)(sets ^ rest))) >> 23) - 127;
    const auto side = [&](Floats Corners<Floats>::*field) {
      return look_up(slots, [&](int part) -> const Floats& { return page.parts[part].corners.*field; });
    };
    const Corners<Floats> kept{side(&Corners<Floats>::x1), side(&Corners<Floats>::y1),
                               side(&Corners<Floats>::x2), side(&Corners<Floats>::y2)};
    const Floats offset = look_up(slots, [&](int part) -> const Floats& { return page.offsets[part]; });
    const Ints excess = QuickIou::excess(candidates.corners, kept, offset);
    if (grouped_) {
      const Ints groups = look_up(slots, [&](int part) -> const Ints& { return page.parts[part].groups; });
      most = select(groups == candidates.groups, max(most, excess), most);
    } else {
      most = max(most, excess);
    }
  }
  work += count_ * kLookUpCycles + end * kTestCycles;
  return most;
}

}  // namespace yf::nms
