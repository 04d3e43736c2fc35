// A tile: the next kTile candidates in order of score, one per thread of a block, and greedy NMS among them.
//
// Testing all pairs would be most of NMS's time, so a tile is indexed by bit sets. Each axis is cut into 32
// bins, and for each bin a word says which of 32 candidates begin at or before it, and another which end at
// or after it. Four such words and one for the group, ANDed, give the candidates that a box can meet, and
// only those are tested.
#pragma once

#include "nms/cuda/sort.h"
#include "nms/rules.h"

namespace yf::nms {

constexpr int kTileWords = kTile / kLanes;  // a set of a tile's candidates has a word per warp

YF_INLINE uint32_t earlier_lanes() { return (1u << lane_index()) - 1; }

// Only candidates of one group suppress each other.
template <class Rule>
struct alignas(8) Candidate {
  ShapeOf<Rule> shape;
  int64_t group;
};

template <class Rule>
YF_INLINE bool suppresses(const Rule& rule, const Candidate<Rule> earlier, const Candidate<Rule> later) {
  return rule.suppresses(earlier.shape, later.shape) & (earlier.group == later.group);
}

// Calls visit(i) for the members of a set of candidates, in order, until that returns false. `words` has a
// bit for each word that may have any, and set(word) gives them.
template <class Set, class Visit>
YF_INLINE void each_member(uint32_t words, const Set& set, const Visit& visit) {
  int word = 0;
  for (uint32_t bits = 0; bits | words; bits &= bits - 1) {
    if (!bits) {
      word = lowest_bit(words);
      words &= words - 1;
      bits = set(word);
    }
    if (bits && !visit(word * kLanes + lowest_bit(bits))) return;
  }
}

// The arguments of an op on one list.
template <class Rule>
struct ListReader {
  Tensor boxes, scores, groups;  // groups has no dimensions if there are none
  Rule rule;

  YF_INLINE Candidate<Rule> read(int32_t index) const {
    return {rule.shape(read_box<InputOf<Rule>>(boxes.data, index * boxes.stride[0], boxes.stride[1])),
            groups.dims ? read_group(groups, index) : 0};
  }
};

// All threads of the block must construct it together. After that, each searches on its own.
template <class Rule>
class TileIndex {
 public:
  struct Shared {
    Candidate<Rule> candidates[kTile];
    uint32_t begun_x[kTileWords][kLanes], begun_y[kTileWords][kLanes];
    uint32_t not_ended_x[kTileWords][kLanes], not_ended_y[kTileWords][kLanes], in_group[kTileWords][kLanes];
  };

  // `own` counts for the first `size` threads, of which there is one at least.
  YF_INLINE TileIndex(Shared& shared, const Rule& rule, int size, const Candidate<Rule>& own)
      : shared_(shared), rule_(rule), words_((size + kLanes - 1) / kLanes) {
    __syncthreads();
    shared.candidates[threadIdx.x] = own;
    __syncthreads();
    fit_bins(rule.bounds(shared.candidates[lane_index() * size / kLanes].shape));
    if (const int word = team_index(); word < words_) {
      const Bins bins = bins_of(own);
      const uint32_t present = lane_bits(static_cast<int>(threadIdx.x) < size && bins.valid);
      const int bin = lane_index();
      shared.begun_x[word][bin] = compare_lanes(bins.x1).at_most;
      shared.begun_y[word][bin] = compare_lanes(bins.y1).at_most;
      shared.not_ended_x[word][bin] = compare_lanes(bins.x2).at_least();
      shared.not_ended_y[word][bin] = compare_lanes(bins.y2).at_least();
      shared.in_group[word][bin] = compare_lanes(bins.group).equal & present;
    }
    __syncthreads();
  }

  YF_INLINE int words() const { return words_; }
  YF_INLINE const Candidate<Rule>& operator[](int i) const { return shared_.candidates[i]; }

  struct Bins {
    int x1, y1, x2, y2, group;
    bool valid;  // or else it meets nothing
  };

  YF_INLINE Bins bins_of(const Candidate<Rule>& box) const {
    const Box bounds = rule_.bounds(box.shape);
    const uint32_t hash = static_cast<uint32_t>(box.group) ^ static_cast<uint32_t>(box.group >> 32);
    return {x_.bin(bounds.x1),
            y_.bin(bounds.y1),
            x_.bin(bounds.x2),
            y_.bin(bounds.y2),
            static_cast<int>(hash % kLanes),
            bounds_meet(bounds, bounds) != 0};
  }

  // The candidates of this word that a box in these bins may meet.
  YF_INLINE uint32_t meeting(const Bins& bins, int word) const {
    const uint32_t sets[] = {shared_.begun_x[word][bins.x2], shared_.not_ended_x[word][bins.x1],
                             shared_.begun_y[word][bins.y2], shared_.not_ended_y[word][bins.y1],
                             shared_.in_group[word][bins.group]};
    return (sets[0] & sets[1]) & (sets[2] & sets[3]) & sets[4];
  }

  // Calls visit(i), in order, for the candidates that a box may meet, until that returns false. It looks at
  // every `step`-th word from `first` up to `end`, and there at the set wanted(word).
  template <class Wanted, class Visit>
  YF_INLINE void search(const Candidate<Rule>& box, int first, int end, int step, const Wanted& wanted,
                        const Visit& visit) const {
    const Bins bins = bins_of(box);
    if (!bins.valid) return;
    const auto set = [&](int word) { return wanted(word) & meeting(bins, word); };
    // Words are listed first, so that a warp goes round the costly loop only as often as its busiest lane.
    uint32_t words = 0;
    for (int word = first; word < end; word += step) words |= uint32_t{set(word) != 0} << word;
    each_member(words, set, visit);
  }

 private:
  // Sets of lanes.
  struct Comparison {
    uint32_t at_most, equal;

    YF_INLINE uint32_t at_least() const { return ~at_most | equal; }
  };

  // Compares every lane's bin with this lane's index, a bit at a time from the lowest.
  YF_INLINE static Comparison compare_lanes(int bin) {
    Comparison result{kAllLanes, kAllLanes};
#pragma unroll
    for (int bit = 1; bit < kLanes; bit *= 2) {
      const uint32_t theirs = lane_bits(bin & bit), mine = lane_index() & bit ? kAllLanes : 0;
      const uint32_t same = ~(theirs ^ mine);
      result = {(same & result.at_most) | (~same & mine), same & result.equal};
    }
    return result;
  }

  // Spreads the bins over a sample of the bounds, one per lane. Any choice gives the same results.
  YF_INLINE void fit_bins(const Box& sample) {
    const float x = sample.x1 + sample.x2, y = sample.y1 + sample.y2;
    const bool finite = abs(x) + abs(y) < kInfinity;
    float extremes[] = {finite ? x : kInfinity, finite ? y : kInfinity, finite ? -x : kInfinity,
                        finite ? -y : kInfinity};
#pragma unroll
    for (int distance = kLanes / 2; distance > 0; distance /= 2) {
      float others[4];
      for (int k = 0; k < 4; ++k) others[k] = __shfl_xor_sync(kAllLanes, extremes[k], distance);
      for (int k = 0; k < 4; ++k) extremes[k] = min(extremes[k], others[k]);
    }
    const auto axis = [](float low, float high) {  // of doubled centres
      return Axis{low < kInfinity ? 0.5f * low : 0.0f, 2.0f * kLanes / clamp(high - low, 1e-30f, 1e30f)};
    };
    x_ = axis(extremes[0], -extremes[2]), y_ = axis(extremes[1], -extremes[3]);
  }

  struct Axis {
    float origin, scale;

    // Never falls as the position rises.
    YF_INLINE int bin(float position) const {
      return truncate(fminf(fmaxf((position - origin) * scale, 0.0f), kLanes - 1.0f));
    }
  };

  Shared& shared_;
  const Rule& rule_;
  int words_;
  Axis x_, y_;
};

// All threads of the block must call each function.
template <class Rule>
class Tile {
 public:
  struct Shared {
    typename TileIndex<Rule>::Shared index;
    // For each candidate, those of earlier warps that may suppress it: the lower triangle of a bit matrix.
    // Bits are cleared as tests rule them out.
    uint32_t suppression_mask[kTileWords * (kTileWords - 1) / 2][kLanes];
    alignas(16) uint32_t alive[2][kTileWords];  // finish() alternates between the two
  };

  YF_INLINE Tile(Shared& shared, const Rule& rule, int size, const Candidate<Rule>& own)
      : shared_(shared), rule_(rule), own_(own), index_(shared.index, rule, size, own) {
    const bool present = static_cast<int>(threadIdx.x) < size;
    const uint32_t bits = lane_bits(present);
    if (is_leader()) shared.alive[0][team_index()] = bits;
    const auto bins = index_.bins_of(own);
    const uint32_t valid = present && bins.valid ? kAllLanes : 0;
    const int words = team_index() < index_.words() ? team_index() : 0;
#pragma unroll 4
    for (int word = 0; word < words; ++word) {
      const uint32_t earlier = mask(word) = index_.meeting(bins, word) & valid;
      mask_words_ |= uint32_t{earlier != 0} << word;
    }
    if (valid) untested_lanes_ = index_.meeting(bins, team_index()) & earlier_lanes();
    __syncthreads();
  }

  // Removes the candidates that one of read(0) to read(count - 1), which all come earlier, suppresses. Where
  // these are fewer than the threads, several threads share one, and each searches some of the words.
  template <class Read>
  YF_INLINE void suppress_by(int32_t count, const Read& read) {
    const int shift = 32 - __clz(clamp(count, +kLanes, +kTile) - 1);
    const volatile uint32_t* alive = shared_.alive[0];  // a stale word costs only a needless test
    for (uint32_t k = threadIdx.x & ((1 << shift) - 1); k < static_cast<uint32_t>(count); k += kTile) {
      const Candidate<Rule> earlier = read(k);
      index_.search(
          earlier, threadIdx.x >> shift, index_.words(), kTile >> shift,
          [=](int word) { return alive[word]; },
          [&](int i) {
            if (suppresses(rule_, earlier, index_[i])) remove(i);
            return true;
          });
    }
    __syncthreads();
  }

  // Finds each candidate's first suppressor in the tile. That decides Fast NMS, where it need not be kept.
  // For greedy NMS this call is optional, and does much of finish()'s work ahead of time.
  YF_INLINE void compare(bool greedy) {
    const bool suppressed =
        is_suppressed(mask_words_, [](int) { return kAllLanes; }) | is_suppressed_in_warp(kAllLanes);
    if (greedy) return;
    if (suppressed) remove(threadIdx.x);
    __syncthreads();
  }

  struct Verdict {
    int32_t place;  // of this thread's candidate among the tile's kept ones, or -1
    int32_t kept;
  };

  // Greedy NMS is the one solution of "kept = alive, and not suppressed by an earlier kept one", which
  // iteration finds. A warp solves its own word in each round, so a round decides one more word at least.
  // Real scenes need three or four.
  YF_INLINE Verdict finish() {
    const int warp = team_index();
    uint32_t *kept = shared_.alive[0], *next = shared_.alive[1], bits = kept[warp];
    const bool alive = bits >> lane_index() & 1;
    for (bool changed = true; changed;) {
      const bool free = alive && !is_suppressed(words_meeting(kept), [=](int word) { return kept[word]; });
      bits = lane_bits(free);
      for (uint32_t before = 0; bits != before;) {
        before = bits;
        bits = lane_bits(free && !is_suppressed_in_warp(before));
      }
      if (is_leader()) next[warp] = bits;
      changed = __syncthreads_or(bits != kept[warp]);
      uint32_t* const spare = kept;
      kept = next, next = spare;
    }

    uint32_t words[kTileWords];
#pragma unroll
    for (int word = 0; word < kTileWords; ++word) words[word] = kept[word];
    Verdict verdict{count_bits(bits & earlier_lanes()), 0};
#pragma unroll
    for (int word = 0; word < kTileWords; ++word) {
      verdict.kept += count_bits(words[word]);
      verdict.place += word < warp ? count_bits(words[word]) : 0;
    }
    if (!(bits >> lane_index() & 1)) verdict.place = -1;
    return verdict;
  }

 private:
  // A word of this thread's row, which no other thread touches.
  YF_INLINE uint32_t& mask(int word) const {
    return shared_.suppression_mask[team_index() * (team_index() - 1) / 2 + word][lane_index()];
  }

  YF_INLINE void remove(uint32_t i) const { atomicAnd(&shared_.alive[0][i / kLanes], ~(1u << i % kLanes)); }

  // The words in which this thread's row has a member of `set`.
  YF_INLINE uint32_t words_meeting(const uint32_t* set) const {
    uint32_t words = 0;
    for (int first = 0; mask_words_ >> first; first += 4) {
      const uint4 four = *reinterpret_cast<const uint4*>(set + first);
      uint32_t row[4];
      for (int k = 0; k < 4; ++k) row[k] = mask_words_ >> (first + k) & 1 ? mask(first + k) : 0;
      words |= (((row[0] & four.x) != 0) | ((row[1] & four.y) != 0) << 1 | ((row[2] & four.z) != 0) << 2 |
                ((row[3] & four.w) != 0) << 3)
               << first;
    }
    return words;
  }

  // Whether one of these words of the set among(word) suppresses this thread's candidate. Pairs are tested
  // only now, and the answers remembered, so in a cluster a candidate tests a few of its neighbours and not
  // all.
  template <class Among>
  YF_INLINE bool is_suppressed(uint32_t words, const Among& among) {
    if (suppressor_ >= 0 && among(suppressor_ / kLanes) >> suppressor_ % kLanes & 1) return true;
    bool found = false;
    each_member(
        words, [&](int word) { return mask(word) & among(word); },
        [&](uint32_t i) {
          found = suppresses(rule_, index_[i], own_);
          if (found) {
            suppressor_ = i;
          } else {
            mask(i / kLanes) &= ~(1u << i % kLanes);
          }
          return !found;
        });
    return found;
  }

  // The same for these lanes of its own warp.
  YF_INLINE bool is_suppressed_in_warp(uint32_t lanes) {
    while (!(suppressing_lanes_ & lanes) && untested_lanes_ & lanes) {
      const int lane = lowest_bit(untested_lanes_ & lanes);
      untested_lanes_ ^= 1u << lane;
      suppressing_lanes_ |= uint32_t{suppresses(rule_, index_[team_index() * kLanes + lane], own_)} << lane;
    }
    return suppressing_lanes_ & lanes;
  }

  Shared& shared_;
  const Rule& rule_;
  Candidate<Rule> own_;
  TileIndex<Rule> index_;
  uint32_t mask_words_ = 0;  // a bit for each word of this thread's row that may not be 0
  uint32_t untested_lanes_ = 0, suppressing_lanes_ = 0;
  int32_t suppressor_ = -1;  // the last that was found in an earlier warp
};

// Sorting and suppressing take turns, and together would not fit.
template <class Rule>
union SortOrTile {
  BlockSort sorter;
  typename Tile<Rule>::Shared tile;
};

}  // namespace yf::nms
