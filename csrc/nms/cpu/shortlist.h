// A sink (nms/source.h) that holds only the best candidates, so that a cap spares the rest from being stored
// or sorted. When it is full it drops its worse half, and its threshold rises.
#pragma once

#include <algorithm>
#include <memory>

#include "nms/cpu/sort.h"

namespace yf::nms {

class Shortlist {
 public:
  static constexpr int kMostAtOnce = 4096;

  // Of an image with so many scores, holds every candidate with a key from `from` up to, but not including,
  // cut().
  Shortlist(const Options& options, int32_t classes, int64_t scores, int64_t capacity, Key from = kLowestKey)
      : options_(options),
        classes_(classes),
        capacity_(capacity),
        from_(from),
        keys_(new Key[min(capacity + kMostAtOnce, scores)]) {}

  Key* keys() { return keys_.get(); }
  int64_t size() const { return size_; }
  Key cut() const { return cut_; }

  YF_INLINE bool allows(int32_t id) const { return is_allowed(options_, id, classes_); }
  YF_INLINE float threshold(int32_t id) const {
    return id < id_of(cut_) ? threshold_before_cut_ : threshold_;
  }

  YF_INLINE void offer(Floats scores, Mask passing, Ints ids) {
    Key* end = keys() + size_;
    for (int lane : SetLanes(passing)) *end++ = make_key(scores[lane], ids[lane]);
    admit(end);
  }

  // Offers key_at(0) to key_at(count - 1), of which there are kMostAtOnce or fewer.
  template <class KeyAt>
  YF_INLINE void offer_keys(int count, KeyAt key_at) {
    Key* __restrict end = keys() + size_;
    for (int i = 0; i < count; ++i) end[i] = key_at(i);
    admit(end + count);
  }

  void merge(const Shortlist& other) {
    if (other.cut_ < cut_) cut_at(other.cut_);
    for (int64_t first = 0; first < other.size_; first += kMostAtOnce) {
      offer_keys(min(other.size_ - first, int64_t{kMostAtOnce}),
                 [&](int i) { return other.keys_[first + i]; });
    }
  }

 private:
  // The keys from the list's end up to `last` are new.
  YF_INLINE void admit(Key* last) {
    Key* first = keys() + size_;
    last = filter_keys(first, last, first, between(from_, min(cut_, failing_)));
    if (options_.allowed) {
      last = filter_keys(first, last, first, [&](Key key) { return allows(id_of(key)); });
    }
    size_ = last - keys();
    while (size_ > capacity_) cut_at(estimate_key(keys(), size_, capacity_ / 2));
  }

  __attribute__((noinline)) void cut_at(Key cut) {
    size_ = filter_keys(keys(), keys() + size_, keys(), between(kLowestKey, cut)) - keys();
    cut_ = cut;
    threshold_ = score_of(cut);
    threshold_before_cut_ = std::nextafter(threshold_, -kInfinity);  // a lower id wins a tie
  }

  Options options_;
  int32_t classes_;
  int64_t capacity_, size_ = 0;
  Key from_, cut_ = kHighestKey, failing_ = make_key(options_.score_threshold, 0);
  float threshold_ = options_.score_threshold, threshold_before_cut_ = threshold_;
  std::unique_ptr<Key[]> keys_;
};

}  // namespace yf::nms
