// Quicksort cuts the keys into pieces that fit the first-level cache. There each key is shortened to 32 bits,
// its leading bits and its place, and a sorting network orders those without a branch. The few neighbours
// whose leading bits agree are then sorted again among themselves.
#include "nms/cpu/sort.h"

namespace yf::nms {
namespace {

constexpr int kFewKeys = 16, kPiece = 2048, kKeysWorthThreads = 1 << 16;

// A key's place is the number of smaller ones. `to` may be `from`.
void sort_few(const Key* from, Key* to, int count) {
  if (count == 2) {
    const Key low = min(from[0], from[1]), high = max(from[0], from[1]);
    to[0] = low, to[1] = high;
    return;
  }
  Key keys[kFewKeys];
  int64_t places[kFewKeys] = {};
  for (int i = 0; i < kFewKeys; ++i) keys[i] = i < count ? from[i] : 0;
  for (int other = 0; other < count; ++other) {
#pragma omp simd
    for (int i = 0; i < kFewKeys; ++i) places[i] += from[other] < keys[i];
  }
  for (int i = 0; i < count; ++i) to[places[i]] = keys[i];
}

// step(0) to step(kCount - 1). GCC unrolls a loop too late to keep an array that it indexes in registers.
template <int kCount, class Step>
YF_INLINE void unrolled(const Step& step) {
  if constexpr (kCount > 1) unrolled<kCount - 1>(step);
  step(kCount - 1);
}

// Batcher's bitonic network on a table whose element lane * rows + row is table[row][lane], so that most
// steps compare whole rows. A stretch that should fall is held complemented, so every step sorts upwards.
class Network {
 public:
  Network(Ints* table, int rows) : table_(table), rows_(rows) {}

  void sort() const {
    for (int size = 2; size <= rows_ * kLanes; size *= 2) {
      pass<true>(min(size, rows_), size);
      for (int span = min(size, rows_) / 8; span > 1; span /= 8) pass<false>(span, size);
    }
  }

 private:
  // The steps that compare rows span / 2 to span / kRows apart, in registers. If the merge of stretches of
  // `size` begins here, its steps across lanes come first.
  template <bool kBegins, int kRows = 8>
  __attribute__((flatten)) void pass(int span, int size) const {
    if constexpr (kRows > 2) {
      if (span < kRows) return pass<kBegins, kRows / 2>(span, size);
    }
    const int rows = rows_, stride = span / kRows, last_size = size / 2 & ~1;
    Ints* const table = table_;
    // Whether an element's direction in this merge differs from that in the last.
    const auto turns = [=](Ints index) { return ((index & size) != 0) ^ ((index & last_size) != 0); };
    const Ints columns = lane_index() * rows;
    for (int group = 0; group < rows / kRows; ++group) {
      const int first = (group & -stride) * kRows + (group & (stride - 1));
      Ints x[kRows];
      unrolled<kRows>([&](int k) { x[k] = table[first + k * stride]; });
      if constexpr (kBegins) {
        // Of the rows in registers, only the later half can differ from the first in a bit that counts.
        const Mask early = turns(columns + first), late = turns(columns + (first + span / 2));
        unrolled<kRows>([&](int k) { x[k] ^= k < kRows / 2 ? early : late; });
        for (int distance = size >> bit_width(rows); distance > 0; distance /= 2) {
          const Mask upper = (lane_index() & distance) != 0;
          unrolled<kRows>([&](int k) {
            const Ints other = permute_lanes(x[k], lane_index() ^ distance);
            x[k] = select(upper, max(x[k], other), min(x[k], other));
          });
        }
      }
      unrolled<3>([&](int step) {
        const int distance = 4 >> step;
        unrolled<kRows>([&](int k) {
          if (distance >= kRows || k & distance) return;
          const Ints low = min(x[k], x[k + distance]);
          x[k + distance] = max(x[k], x[k + distance]), x[k] = low;
        });
      });
      unrolled<kRows>([&](int k) { table[first + k * stride] = x[k]; });
    }
  }

  Ints* table_;
  int rows_;  // a power of two, and 2 at least
};

// The leading bits of a key's place in the range of some keys. Bits that all of them share between the score
// and the id are left out, as a 16-bit score and a small id leave many.
class LeadingBits {
 public:
  LeadingBits(const Key* keys, int count, int bits) {
    Key lowest = kHighestKey, highest = kLowestKey, varying = 0;
    for (int i = 0; i < count; ++i)
      lowest = min(lowest, keys[i]), highest = max(highest, keys[i]), varying |= keys[i] ^ keys[0];
    const int id_bits = bit_width(static_cast<uint32_t>(varying));
    gap_ = __builtin_ctzll((varying & ~Key{UINT32_MAX}) | INT64_MIN) - id_bits;
    id_mask_ = (Key{1} << id_bits) - 1;
    lowest_ = closed(lowest);
    shift_ = max(0, bit_width(closed(highest) - lowest_) - bits);
  }

  YF_INLINE uint32_t of(Key key) const { return (closed(key) - lowest_) >> shift_; }

 private:
  YF_INLINE uint64_t closed(Key key) const { return (key >> gap_ & ~id_mask_) | (key & id_mask_); }

  int gap_, shift_;
  Key id_mask_;
  uint64_t lowest_;
};

// Up to kPiece keys. `from` is written over.
void sort_piece(Key* __restrict from, Key* __restrict to, int count) {
  if (count <= kFewKeys) return sort_few(from, to, count);
  const int place_bits = bit_width(count - 1), rows = (1 << place_bits) / kLanes;
  const LeadingBits leading(from, count, 31 - place_bits);
  {
    alignas(Ints) int32_t codes[kPiece];
    for (int i = 0; i < count; ++i) codes[i] = leading.of(from[i]) << place_bits | i;
    std::fill(codes + count, codes + rows * kLanes, INT32_MAX);
    Network(reinterpret_cast<Ints*>(codes), rows).sort();
    const uint32_t place_mask = (1 << place_bits) - 1;
    for (int lane = 0; lane * rows < count; ++lane) {
      const int32_t* column = codes + lane;
#pragma GCC unroll 4
      for (Key *at = to + lane * rows, *end = min(at + rows, to + count); at < end; ++at, column += kLanes)
        *at = from[*column & place_mask];
    }
  }

  constexpr int kAtOnce = 32;
  for (int first = 1; first < count; first += kAtOnce) {
    const int last = min(first + kAtOnce, count);
    int64_t falls = 0;
    for (int i = first; i < last; ++i) falls += to[i] < to[i - 1];
    for (int i = first; falls && i < last; ++i) {
      if (to[i] > to[i - 1]) continue;
      const uint32_t bits = leading.of(to[i]);
      int begin = i - 1;
      while (begin > 0 && leading.of(to[begin - 1]) == bits) --begin;
      while (i + 1 < count && leading.of(to[i + 1]) == bits) ++i;
      std::copy(to + begin, to + i + 1, from);
      sort_piece(from, to + begin, i + 1 - begin);
    }
  }
}

// Copies the keys below `pivot` to the front of `to` and the others to its back. Gives the number below.
int64_t partition(const Key* from, Key* to, int64_t count, Key pivot) {
  Key *low = to, *high = to + count;
  int64_t i = 0;
#ifdef __AVX512F__
  for (; i + 16 <= count; i += 8) {  // so there is room for a whole vector at the front
    const __m512i keys = _mm512_loadu_si512(from + i);
    const __mmask8 below = _mm512_cmplt_epi64_mask(keys, _mm512_set1_epi64(pivot));
    const int lows = count_bits(below);
    _mm512_storeu_si512(low, _mm512_mask_compress_epi64(keys, below, keys));
    low += lows, high -= 8 - lows;
    _mm512_mask_storeu_epi64(high, 0xff >> lows, _mm512_mask_compress_epi64(keys, ~below, keys));
  }
#endif
  for (; i < count; ++i) {
    const bool below = from[i] < pivot;
    *low = high[-1] = from[i];
    low += below, high -= !below;
  }
  return low - to;
}

// Keys that lie in `now`, and must end in `sorted`, which is either that or `spare`.
struct Stretch {
  Key *now, *spare, *sorted;
  int64_t count;
  int cuts_left;

  // Calls each(stretch) on pieces of at most `longest` keys, or on longer ones where pivots keep failing.
  template <class Each>
  void cut(int64_t longest, const Each& each) const {
    if (count <= longest || cuts_left == 0) return each(*this);
    const int64_t below = partition(now, spare, count, estimate_key(now, count, count / 2));
    Stretch{spare, now, sorted, below, cuts_left - 1}.cut(longest, each);
    Stretch{spare + below, now + below, sorted + below, count - below, cuts_left - 1}.cut(longest, each);
  }

  void sort() const {
    cut(kPiece, [](Stretch piece) {
      if (piece.count > kPiece) {
        std::partial_sort_copy(piece.now, piece.now + piece.count, piece.spare, piece.spare + piece.count);
        std::copy_n(piece.spare, piece.count, piece.now);
      } else if (piece.now == piece.sorted) {
        std::copy_n(piece.now, piece.count, piece.spare);
        sort_piece(piece.spare, piece.sorted, piece.count);
      } else {
        sort_piece(piece.now, piece.sorted, piece.count);
      }
    });
  }
};

}  // namespace

void sort_keys(Device& device, Key* keys, int64_t count) {
  if (count <= kFewKeys) return sort_few(keys, keys, count);
  Key few[256];
  const Stretch all{keys, count <= 256 ? few : device.scratch<Key>(count), keys, count, 2 * bit_width(count)};
  if (count <= kKeysWorthThreads) return all.sort();  // fewer stay in the cache of the core that goes on
  std::vector<Stretch> parts;
  all.cut(count / (2 * device.threads()), [&](const Stretch& part) { parts.push_back(part); });
  device.each(parts.size(), count / parts.size(), [&](int64_t i) { parts[i].sort(); });
}

Key estimate_key(const Key* keys, int64_t count, int64_t rank) {
  constexpr int kSamples = 32;
  Key sample[kSamples], sorted[kSamples];
  for (int i = 0; i < kSamples; ++i) sample[i] = keys[count * i / kSamples];
  for (const Key key : sample) {
    int64_t smaller = 0;
    for (const Key other : sample) smaller += other < key;
    sorted[smaller] = key;
  }
  return sorted[clamp(rank * kSamples / count, int64_t{1}, int64_t{kSamples - 1})];
}

}  // namespace yf::nms
