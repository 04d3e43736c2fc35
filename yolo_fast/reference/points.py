"""What the anchor-free heads share: their points, and the choice of an object's best ones."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from yolo_fast.geometry import Geometry
from yolo_fast.heads import from_spec
from yolo_fast.reference.boxes import cell_grid, pair
from yolo_fast.reference.objects import Objects

_LIBRARY = torch.library.Library("yolo_fast_reference", "DEF")


def opaque(name: str, assign: Callable[..., list[Tensor]], blank: Callable[[Tensor], list[Tensor]]) -> Any:
    """``assign(*tensors, objects, head)`` as an op of ``(tensors, objects, head.spec)``.

    An assignment loops over the images that have objects, which ``torch.compile`` cannot trace; an op it
    calls as it is. ``blank(tensors[0])`` has the shapes of the results.
    """

    def run(tensors: list[Tensor], objects: list[Tensor], spec: str) -> list[Tensor]:
        return assign(*tensors, Objects(*objects), from_spec(spec))

    _LIBRARY.define(f"{name}(Tensor[] tensors, Tensor[] objects, str head) -> Tensor[]")
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, lambda tensors, objects, spec: blank(tensors[0]), "Meta")
    return getattr(torch.ops.yolo_fast_reference, name)


def points(strides: Sequence[int], geometry: Geometry, like: Tensor) -> tuple[Tensor, Tensor]:
    """Each point's cell ``[2, A]`` and stride ``[A]``, by level, row and column."""
    cells = [cell_grid(level.rows, level.columns, like).flatten(1) for level in geometry.levels]
    steps = [torch.full_like(cell[0], stride) for cell, stride in zip(cells, strides, strict=True)]
    return torch.cat(cells, 1), torch.cat(steps)


def in_pixels(objects: Objects, geometry: Geometry) -> Objects:
    pixels = pair(geometry.image_size[1], geometry.image_size[0], objects.centre)
    return Objects(
        objects.image, objects.label, objects.centre * pixels, objects.size * pixels, objects.valid
    )


def by_image(objects: Objects) -> Iterator[tuple[int, Tensor]]:
    """Each image that has objects, and their numbers."""
    for image in objects.image[objects.valid].unique().tolist():
        yield image, (objects.valid & (objects.image == image)).nonzero()[:, 0]


def highest(values: Tensor, counts: Tensor | int) -> Tensor:
    """A mask of the ``counts`` highest in each row of ``values [G, A]``: NaN first, ties to the lower."""
    values = values.nan_to_num(torch.inf)
    wanted = (
        torch.as_tensor(counts, device=values.device).clamp(max=values.shape[1]).expand(len(values))[:, None]
    )
    least = values.topk(int(wanted.max())).values.gather(1, wanted - 1)
    above, tied = values > least, values == least
    return above | (tied & (tied.cumsum(1) <= wanted - above.sum(1, keepdim=True)))


def settle(taken: Tensor, merit: Tensor) -> Tensor:
    """Give each contested point of ``taken [G, A]`` to the first object of highest merit, taker or not."""
    contested = (taken.sum(0) > 1).nonzero()[:, 0]
    settled = taken.index_fill(1, contested, False)
    settled[merit[:, contested].argmax(0), contested] = True
    return settled
