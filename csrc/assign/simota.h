// YOLOX's assignment, SimOTA. A candidate is a point near some object's centre. Each object claims its
// cheapest candidates, as many as its top_k best IoUs add up to, and a contested point goes to the cheapest
// object.
//
// The cost's class term is a cross-entropy over all classes. It is split into that against no class, found
// once for each candidate, and a change for the object's one class, so no tensor of objects by points by
// classes exists.
#pragma once

#include "heads/yolox/head.h"
#include "loss/objects.h"

namespace yf {

// Reads the rows, and writes a link for every point of the batch to `matched_gt`.
Objects assign_simota(Device& device, const Yolox& head, const Views& pred, const Tensor& rows,
                      int32_t* matched_gt);

}  // namespace yf
