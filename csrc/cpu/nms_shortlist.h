// A sink (nms/source.h) that holds only the best candidates, so that a cap spares the rest from being stored
// or sorted. When it is full it drops its worse half, and its bar rises.
#pragma once

#include <algorithm>
#include <vector>

#include "nms/decisions.h"

namespace yf::nms {

class Shortlist {
 public:
  // Holds every candidate with a key from `from` up to, but not including, cut().
  Shortlist(const Options& options, int32_t classes, int64_t capacity, Key from = kLowestKey)
      : options_(options), classes_(classes), capacity_(capacity), from_(from) {}

  std::vector<Key>& keys() { return keys_; }
  Key cut() const { return cut_; }

  YF_INLINE float bar(int32_t id) const { return id < id_of(cut_) ? bar_before_cut_ : bar_; }

  YF_INLINE void offer(Floats scores, Mask passing, int32_t first_id, int32_t step) {
    for (int lane : SetLanes(passing)) add(scores[lane], first_id + lane * step);
  }

  void merge(const Shortlist& other) {
    keys_.insert(keys_.end(), other.keys_.begin(), other.keys_.end());
    if (min(cut_, other.cut_) != kHighestKey) cut_at(min(cut_, other.cut_));
  }

 private:
  YF_INLINE void add(float score, int32_t id) {
    const Key key = make_key(score, id);
    if (key < from_ || key >= cut_ || !is_allowed(options_, id, classes_)) return;
    keys_.push_back(key);
    if (static_cast<int64_t>(keys_.size()) >= capacity_) halve();
  }

  // Any cut is right, so the median of a sample will do.
  __attribute__((noinline)) void halve() {
    constexpr int kSamples = 31;
    Key sample[kSamples];
    for (int i = 0; i < kSamples; ++i) sample[i] = keys_[keys_.size() / kSamples * i];
    std::nth_element(sample, sample + kSamples / 2, sample + kSamples);
    cut_at(sample[kSamples / 2]);
  }

  void cut_at(Key cut) {
    size_t size = 0;
    for (const Key key : keys_) {
      keys_[size] = key;
      size += key < cut;
    }
    keys_.resize(size);
    cut_ = cut;
    bar_ = score_of(cut);
    bar_before_cut_ = std::nextafter(bar_, -kInfinity);  // a lower id wins a tie
  }

  Options options_;
  int32_t classes_;
  int64_t capacity_;
  Key from_, cut_ = kHighestKey;
  float bar_ = options_.score_threshold, bar_before_cut_ = bar_;
  std::vector<Key> keys_;
};

}  // namespace yf::nms
