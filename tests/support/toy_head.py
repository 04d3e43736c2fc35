"""A head from outside the package: each cell gives a heat per class, and one size."""

from dataclasses import dataclass

import torch

from yolo_fast import Head, reference


@dataclass(frozen=True)
class Toy(Head):
    stride: int = 16
    kind, terms = "Toy", ("heat", "size")
    grids = property(lambda self: [(1, self.stride)])  # per level: boxes per cell, stride

    def shapes(self, geometry):
        return [(geometry.batch, channels, *geometry.levels[0][1:]) for channels in (self.num_classes, 2)]


class ToyReference:
    def loss(pred, objects, head, geometry):
        (heat, size), last = pred, pred[0].new_tensor(pred[0].shape[:1:-1])[:, None] - 1
        x, y = (objects.centre * (last + 1)).clamp(min=0).minimum(last).long()
        target = torch.zeros_like(heat)
        target.index_put_((objects.image, objects.label, y, x), objects.valid.to(heat), accumulate=True)
        error = (size[objects.image, :, y, x].T - objects.size).abs() * objects.valid
        return {"heat": (heat.sigmoid() - target.clamp(max=1)).square().mean(), "size": error.sum()}

    def decode(pred, head, geometry):
        heat, size = (tensor.flatten(2).mT for tensor in pred)
        cells = torch.cartesian_prod(*map(torch.arange, geometry.levels[0][1:])).flip(1).to(heat)
        centre, half = (cells + 0.5) * head.stride, size * size.new_tensor(geometry.image_size[::-1]) / 2
        return torch.cat([centre - half, centre + half], 2), heat.sigmoid()


reference.register(Toy, ToyReference)
