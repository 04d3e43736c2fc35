// Keys are dealt into buckets by their leading bits until no bucket holds more than a window. Each is then
// within a window of its place, which counting its smaller neighbours finds without a branch.
#include "nms/cpu/sort.h"

namespace yf::nms {
namespace {

constexpr int kWindow = 8;
constexpr int kMaxBits = 11;  // so many buckets' ends still fit the first-level cache
constexpr int kPiece = 512, kKeysWorthThreads = 1 << 16;

// Deals `from` into `to`, and lists the buckets that hold more than a window.
class Buckets {
 public:
  Buckets(Key* from, Key* to, int64_t count) : from_(from), to_(to) {
    Key lowest = kHighestKey, highest = kLowestKey;
    for (int64_t i = 0; i < count; ++i) {
      lowest = min(lowest, from[i]);
      highest = max(highest, from[i]);
    }
    const auto above_lowest = [=](Key key) { return static_cast<uint64_t>(key) - lowest; };
    const int shift = max(0, bit_width(above_lowest(highest)) - min(kMaxBits, bit_width(count) + 1));
    const int64_t buckets = (above_lowest(highest) >> shift) + 1;

    std::fill_n(starts_, buckets + 1, 0);
    for (int64_t i = 0; i < count; ++i) ++starts_[above_lowest(from[i]) >> shift];
    uint32_t end = 0;
    int64_t crowded = 0;
    for (int64_t i = 0; i <= buckets; ++i) {
      crowded_[crowded] = i;
      crowded += starts_[i] > kWindow;
      starts_[i] = end += starts_[i];
    }
    crowded_count_ = crowded;
    for (int64_t i = count - 1; i >= 0; --i) to[--starts_[above_lowest(from[i]) >> shift]] = from[i];
  }

  int64_t crowded() const { return crowded_count_; }

  // Deals the i-th crowded bucket again, and so on down.
  void refine(int64_t i) const {
    const int64_t start = starts_[crowded_[i]], count = starts_[crowded_[i] + 1] - start;
    const Buckets inner(to_ + start, from_ + start, count);
    for (int64_t k = 0; k < inner.crowded(); ++k) inner.refine(k);
    std::copy_n(from_ + start, count, to_ + start);
  }

 private:
  Key *from_, *to_;
  int64_t crowded_count_;
  uint32_t starts_[(1 << kMaxBits) + 1];
  uint16_t crowded_[(1 << kMaxBits) + 1];
};

void place_by_counting(const Key* dealt, Key* sorted, int64_t begin, int64_t end) {
  int64_t smaller[kPiece];
  for (int64_t i = begin; i < end; ++i) {
    int64_t count = 0;
    for (int k = 1; k < kWindow; ++k) count += int64_t{dealt[i - k] < dealt[i]} + (dealt[i + k] < dealt[i]);
    smaller[i - begin] = count;
  }
  for (int64_t i = begin; i < end; ++i) sorted[i - (kWindow - 1) + smaller[i - begin]] = dealt[i];
}

}  // namespace

void sort_keys(Device& device, Key* keys, int64_t count) {
  if (count < 2) return;
  Key* dealt = device.scratch<Key>(count + 2 * kWindow) + kWindow;
  std::fill_n(dealt - kWindow, kWindow, kLowestKey);
  std::fill_n(dealt + count, kWindow, kHighestKey);
  const Buckets buckets(keys, dealt, count);
  const int64_t cost = count > kKeysWorthThreads;  // a key; fewer stay in the cache of the core that goes on
  device.each(buckets.crowded(), 1 + 4 * cost * count / max(buckets.crowded(), 1),
              [&](int64_t i) { buckets.refine(i); });
  device.each(ceil_div(count, kPiece), 1 + cost * kPiece,
              [=](int64_t i) { place_by_counting(dealt, keys, i * kPiece, min(count, (i + 1) * kPiece)); });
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
