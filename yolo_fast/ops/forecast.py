"""Guessing the upstream gradient of a loss, so that a CPU can run both passes as one.

A training loop backpropagates the same number at every step: 1, or the weight that it gives the loss. Once
that has repeated, forward also computes the gradients for it. Backward hands them over if the number came
again, and otherwise computes its own. The bits are the same either way.
"""

import torch
from torch import Tensor

Upstream = tuple[float, list[float]]  # the gradient of the loss, and those of its terms, if any
EarlyGradients = tuple[Upstream, list[Tensor]]


class Forecast:
    """Of one head on one geometry."""

    _last: Upstream | None = None
    _expected: Upstream | None = None

    def begin(self, pred: tuple[Tensor, ...]) -> EarlyGradients | None:
        """What forward is to fill. Only one call gets it for each backward, so unused losses waste little."""
        expected, self._expected = self._expected, None
        return None if expected is None else (expected, [torch.empty_like(tensor) for tensor in pred])

    def settle(
        self, early: EarlyGradients | None, grad_loss: Tensor | None, grad_terms: Tensor | None
    ) -> list[Tensor] | None:
        """Learn from a backward pass, and give the early gradients if they are the right ones."""
        upstream = (
            0.0 if grad_loss is None else grad_loss.item(),
            [] if grad_terms is None else grad_terms.tolist(),
        )
        self._last, self._expected = upstream, upstream if upstream == self._last else None
        return early[1] if early is not None and early[0] == upstream else None
