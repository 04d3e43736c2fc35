// YOLOX's assignment, SimOTA.
#pragma once

#include "loss/objects.h"

namespace yf {

// Reads the rows, and writes a link for every point of the batch to `owners`.
Objects assign_simota(Device& device, const Head& head, const Views& pred, const Tensor& rows,
                      int32_t* owners);

}  // namespace yf
