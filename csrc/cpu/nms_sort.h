#pragma once

#include "device.h"
#include "nms/decisions.h"

namespace yf::nms {

// Sorts distinct keys in place, in linear time.
void sort_keys(Device& device, Key* keys, int64_t count);

// One of more than 32 distinct keys that about `rank` others are below, and one at least.
Key estimate_key(const Key* keys, int64_t count, int64_t rank);

// Moves about `wanted` of the smallest keys to the front, or more if that spares little. Gives their number.
int64_t move_best_forward(Key* keys, int64_t count, int64_t wanted);

}  // namespace yf::nms
