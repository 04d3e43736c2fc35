// The losses and the target encoding. yolo_fast/ops has checked the arguments and allocated the results.
// Functions that give a bool say whether a target row is bad, where finding out means no wait.
#pragma once

#include <optional>
#include <vector>

#include "heads/head.h"
#include "platform/tensor.h"

namespace yf {

using Tensors = std::vector<Tensor>;
using MaybeTensor = std::optional<Tensor>;

// `saved` takes the part of the assignment that is dear to find again.
bool loss_forward(const Context& context, const Head& head, const Tensors& pred, const Tensors& targets,
                  const MaybeTensor& seen, const Tensor& loss, const MaybeTensor& terms,
                  const MaybeTensor& dropped, const MaybeTensor& saved);

// Writes all of `grads`, which are dense. Nothing in `saved` is trusted as an index.
void loss_backward(const Context& context, const Head& head, const Tensors& pred, const Tensors& targets,
                   const MaybeTensor& seen, const MaybeTensor& saved, const MaybeTensor& grad_loss,
                   const MaybeTensor& grad_terms, const Tensors& grads);

bool encode(const Context& context, const Head& head, const Tensor& rows, const Tensors& encoded);

}  // namespace yf
