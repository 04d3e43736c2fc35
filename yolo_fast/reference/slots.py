"""One level of a darknet head as slots, which are its predicted boxes, by image, anchor, row and column."""

import math
from typing import NamedTuple

from torch import Tensor
from torch.nn.functional import logsigmoid

from yolo_fast.geometry import Geometry
from yolo_fast.heads import YOLOv2, YOLOv3
from yolo_fast.reference.boxes import anchor_sizes, cell_grid, pair, size_factor


class Layer(NamedTuple):
    """One level of a head, on a batch."""

    head: YOLOv2 | YOLOv3
    geometry: Geometry
    level: int

    @property
    def shape(self) -> tuple[int, int, int, int]:
        anchors, rows, columns = self.geometry.levels[self.level]
        return self.geometry.batch, anchors, rows, columns

    @property
    def slots(self) -> int:
        batch, anchors, rows, columns = self.shape
        return batch * anchors * rows * columns

    def locate(self, slot: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Image, anchor, row and column."""
        _, anchors, rows, columns = self.shape
        plane = slot // (rows * columns)
        return plane // anchors, plane % anchors, slot // columns % rows, slot % columns

    def anchor_sizes(self, like: Tensor) -> Tensor:
        """``[2, A]``, in pixels."""
        return anchor_sizes(self.head.anchors, self.head.masks[self.level], like)

    def pixels(self, like: Tensor) -> Tensor:
        return pair(self.geometry.image_size[1], self.geometry.image_size[0], like)

    def cells(self, like: Tensor) -> Tensor:
        return pair(self.shape[3], self.shape[2], like)

    def split(self, pred: Tensor) -> tuple[Tensor, ...]:
        """The logits of boxes, objectness and classes, each ``[N, A, channels, H, W]``."""
        num_classes = self.head.num_classes
        # After unflatten, ONNX's tracing exporter would fix the batch size.
        return pred.reshape(pred.shape[0], self.shape[1], 5 + num_classes, *self.shape[2:]).split(
            [4, 1, num_classes], 2
        )

    def at(self, values: Tensor, slot: Tensor, valid: Tensor) -> Tensor:
        """``[P, channels]`` of ``values [N, A, channels, H, W]``, with 0 where a slot is not valid."""
        image, anchor, row, column = self.locate(slot)
        return values[image, anchor, :, row, column].where(valid[:, None], 0)

    def box(self, offset: Tensor, log_size: Tensor, cell: Tensor, anchor: Tensor) -> tuple[Tensor, Tensor]:
        """The normalised centre and size that a code stands for."""
        return (cell + offset) / self.cells(offset), anchor * size_factor(log_size) / self.pixels(log_size)

    def offset(self, logit: Tensor) -> Tensor:
        """A centre's offset in its cell, which ``scale_x_y`` stretches about the middle."""
        scale = self.head.codings[self.level].scale_x_y
        return logit.sigmoid() if scale == 1 else logit.sigmoid() * scale - (scale - 1) / 2

    def sigmoid_for(self, offset: Tensor) -> Tensor:
        """The value of the sigmoid that gives this offset."""
        scale = self.head.codings[self.level].scale_x_y
        return offset if scale == 1 else (offset + (scale - 1) / 2) / scale

    def log_size(self, logit: Tensor) -> Tensor:
        """The logarithm of a size over its anchor's."""
        return 2 * (math.log(2) + logsigmoid(logit)) if self.head.codings[self.level].new_coords else logit

    def predicted(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The normalised centres and sizes ``[2, N, AHW]`` of box logits ``[N, A, 4, H, W]``."""
        xy, wh = logits.movedim(2, 0).chunk(2)
        cell = cell_grid(self.shape[2], self.shape[3], logits)[:, None, None]
        centre, size = self.box(
            self.offset(xy), self.log_size(wh), cell, self.anchor_sizes(logits)[:, None, :, None, None]
        )
        return centre.flatten(2), size.flatten(2)


def layers(head: YOLOv2 | YOLOv3, geometry: Geometry) -> list[Layer]:
    return [Layer(head, geometry, level) for level in range(len(geometry.levels))]
