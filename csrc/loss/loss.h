// The losses, the target encoding and the assignment. yolo_fast/ops has checked the arguments and allocated
// the results. Functions that give a bool say whether a target row is bad, where finding out means no wait.
#pragma once

#include <optional>

#include "heads/plan.h"

namespace yf {

using MaybeTensor = std::optional<Tensor>;

// `terms` takes the head's first terms, as many as fit. `saved` takes the part of the assignment that is
// costly to find again.
bool loss_forward(const Context& context, const Plan& plan, const Tensors& pred, const Tensors& targets,
                  const MaybeTensor& seen, const Tensor& loss, const MaybeTensor& terms,
                  const MaybeTensor& dropped, const MaybeTensor& saved);

// Writes all of `grads`, which are dense. Nothing in `saved` is trusted as an index.
void loss_backward(const Context& context, const Plan& plan, const Tensors& pred, const Tensors& targets,
                   const MaybeTensor& seen, const MaybeTensor& saved, const MaybeTensor& grad_loss,
                   const MaybeTensor& grad_terms, const Tensors& grads);

// Both of these on a CPU, for an upstream gradient that is known already. `grad_terms` may be empty.
bool loss_fused(const Context& context, const Plan& plan, const Tensors& pred, const Tensors& targets,
                const MaybeTensor& seen, const Tensor& loss, const MaybeTensor& terms,
                const MaybeTensor& dropped, const MaybeTensor& saved, float grad_loss,
                const std::vector<float>& grad_terms, const Tensors& grads);

bool encode(const Context& context, const Plan& plan, const Tensor& rows, const Tensors& encoded);

// `matches` (int64) and `weights` (float32) are [N, A] and contiguous.
bool assign(const Context& context, const Plan& plan, const Tensors& pred, const Tensors& targets,
            const Tensor& matches, const Tensor& weights);

}  // namespace yf
