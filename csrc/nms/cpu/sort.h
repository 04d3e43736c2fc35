#pragma once

#include "device.h"
#include "nms/decisions.h"

namespace yf::nms {

inline int bit_width(uint64_t x) { return 64 - __builtin_clzll(x | 1); }

// Sorts distinct keys in place.
void sort_keys(Device& device, Key* keys, int64_t count);

// One of more than 32 distinct keys that about `rank` others are below, and one at least.
Key estimate_key(const Key* keys, int64_t count, int64_t rank);

// Copies the keys that pass, without a branch, and gives the end of the copy. `to` may be `first`.
template <class Passes>
YF_INLINE Key* filter_keys(const Key* first, const Key* last, Key* to, Passes passes) {
  for (; first < last; ++first) {
    const Key key = *first;
    *to = key;
    to += passes(key);
  }
  return to;
}

// Passes the keys from `low` up to, but not including, `high`.
YF_INLINE auto between(Key low, Key high) {
  const uint64_t start = low, span = max(low, high) - start;
  return [=](Key key) { return key - start < span; };
}

}  // namespace yf::nms
