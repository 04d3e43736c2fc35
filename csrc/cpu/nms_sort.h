#pragma once

#include "device.h"
#include "nms/decisions.h"

namespace yf::nms {

// Sorts distinct keys in place, in linear time.
void sort_keys(Device& device, Key* keys, int64_t count);

}  // namespace yf::nms
