"""YOLOv1: one class vector and B boxes per cell, with squared errors."""

import torch
from torch import Tensor

from yolo_fast.geometry import Geometry
from yolo_fast.heads import YOLOv1
from yolo_fast.reference.boxes import as_xyxy, cell_grid, centred, cornered, iou, nearest_cell, pair
from yolo_fast.reference.encoding_checks import EMPTY_AT_MOST, Faults, object_faults
from yolo_fast.reference.nms import first_max
from yolo_fast.reference.objects import Objects, is_last_on_slot, one_hot, only, spread

_LINEAR_BELOW = 1e-3


def loss(pred: list[Tensor], objects: Objects, head: YOLOv1, geometry: Geometry) -> dict[str, Tensor]:
    """The terms, summed over the batch: the squared errors against the perfect prediction."""
    perfect, dropped = _perfect(objects, head, geometry)
    return encoded_loss(pred, [perfect], head, geometry) | {"dropped": dropped}


def _perfect(objects: Objects, head: YOLOv1, geometry: Geometry) -> tuple[Tensor, Tensor]:
    """The perfect prediction, and the number of objects that lost their cell to an earlier one."""
    (rows, columns), batch, per_cell = head.grid, geometry.batch, head.boxes_per_cell
    position = objects.centre * pair(columns, rows, objects.centre)
    cell = nearest_cell(position, rows, columns)
    slot, slots = (objects.image * rows + cell[1].long()) * columns + cell[0].long(), batch * rows * columns
    first = is_last_on_slot(slot.flip(0), objects.valid.flip(0), slots).flip(0)

    box = torch.cat([position - cell, objects.size.sqrt() if head.predicts_sqrt else objects.size]).T
    confidence = torch.ones_like(box[:, :1])
    classes = one_hot(objects.label, head.num_classes, box.dtype)
    if head.layout == "darknet":
        parts = [classes, _in_box_zero(confidence, per_cell), _in_box_zero(box, per_cell)]
        blocks = [
            spread(part, slot, first, slots).view(batch, rows * columns * part.shape[1]) for part in parts
        ]
        encoded = torch.cat(blocks, 1)
    else:
        values = torch.cat([_in_box_zero(torch.cat([box, confidence], 1), per_cell), classes], 1)
        encoded = spread(values, slot, first, slots).unflatten(0, (batch, rows, columns))
    return encoded, (objects.valid & ~first).sum()


def _in_box_zero(values: Tensor, per_cell: int) -> Tensor:
    return torch.nn.functional.pad(values, (0, (per_cell - 1) * values.shape[1]))


def encoded_loss(
    pred: list[Tensor], encoded: list[Tensor], head: YOLOv1, geometry: Geometry
) -> dict[str, Tensor]:
    """In a cell with an object, one box is responsible for it. Every other box learns a confidence of 0."""
    box, confidence, classes = split(pred[0], head)
    true_box, true_confidence, true_classes = split(encoded[0], head)
    true_box, true_confidence = true_box[:, :, :1], true_confidence[:, :, :1]
    has_object = true_confidence != 0

    chosen, overlap = _responsible(box.detach(), true_box, head)
    responsible = has_object & (chosen == torch.arange(head.boxes_per_cell, device=box.device))
    box = box.gather(2, chosen[..., None].expand(-1, -1, 1, 4))
    box, true_box = (_regressed(part.where(has_object[..., None], 0), head) for part in (box, true_box))
    if head.rescore:
        true_confidence = true_confidence * overlap
    error = (confidence - true_confidence.where(responsible, 0)).square()
    return {
        "box": head.lambda_coord * (box - true_box).square().sum(),
        "objectness": torch.where(responsible, head.lambda_obj * error, head.lambda_noobj * error).sum(),
        "class": head.lambda_class * (classes - true_classes).where(has_object, 0).square().sum(),
    }


def _responsible(box: Tensor, true_box: Tensor, head: YOLOv1) -> tuple[Tensor, Tensor]:
    """Each cell's box of highest IoU, or the nearest if all are 0, and that IoU: both ``[N, cells, 1]``."""
    ours, theirs = _in_image_units(box, head), _in_image_units(true_box, head)
    predicted, truth = (centred(vector[:2], vector[2:]) for vector in (ours, theirs))
    overlap = iou(cornered(predicted.low, predicted.high), cornered(truth.low, truth.high))
    best, first = overlap.max(2, keepdim=True)
    nearest = (ours - theirs).square().sum(0).argmin(2, keepdim=True)
    return torch.where(best == 0, nearest, first), best


def _in_image_units(box: Tensor, head: YOLOv1) -> Tensor:
    offset, size = box.movedim(3, 0).chunk(2)
    rows, columns = head.grid
    return torch.cat([offset / pair(columns, rows, offset), size.square() if head.predicts_sqrt else size])


def _regressed(box: Tensor, head: YOLOv1) -> Tensor:
    """Offsets and roots of sizes. The root is signed, and linear near 0 to keep its slope finite."""
    if head.predicts_sqrt:
        return box
    offset, size = box.chunk(2, -1)
    magnitude = size.abs()
    return torch.cat(
        [offset, size / magnitude.masked_fill(magnitude < _LINEAR_BELOW, _LINEAR_BELOW).sqrt()], -1
    )


def encode(objects: Objects, head: YOLOv1, geometry: Geometry) -> list[Tensor]:
    return [_perfect(objects, head, geometry)[0]]


def encoding_faults(encoded: list[Tensor], head: YOLOv1) -> list[Faults]:
    box, confidence, classes = (part.unflatten(1, head.grid) for part in split(encoded[0], head))
    (offset, size), has_object = box[..., 0, :].movedim(3, 0).chunk(2), confidence[..., 0] != 0
    cell, last = cell_grid(*head.grid, box)[:, None], pair(head.grid[1] - 1, head.grid[0] - 1, offset)
    in_cell = ((offset >= 0) | (cell == 0)) & ((offset <= 1) | (cell == last))  # or outside the image
    is_size = (size > 0) & (size <= 2)
    values = torch.cat([box.flatten(3), confidence, classes], 3)
    holds_something = ((values < 0) | (values > EMPTY_AT_MOST)).any(3)
    broken = {
        "a cell whose first box has a confidence of 0 must be empty": ~has_object & holds_something,
        **object_faults(confidence[..., 0], offset[0], classes),
        "x and y must be offsets within the cell, from 0 to 1": has_object & ~in_cell.all(0),
        "w and h must be above 0, in units of the image's size": has_object & ~is_size.all(0),
    }
    in_cells = (
        f"{head.boxes_per_cell} x (x, y, w, h, confidence) and then the classes, with the object in box 0"
    )
    layout = "all classes, then all confidences, then all boxes" if head.is_flat else in_cells
    return [Faults("image, row, column", layout, broken)]


def decode(pred: list[Tensor], head: YOLOv1, geometry: Geometry) -> tuple[Tensor, Tensor]:
    box, confidence, classes = split(pred[0], head)
    return _pixel_boxes(box, head, geometry), _scores(confidence, classes)


def decode_one_label(pred: list[Tensor], head: YOLOv1, geometry: Geometry) -> tuple[Tensor, Tensor]:
    """Only each cell's most confident box and highest class."""
    box, confidence, classes = split(pred[0], head)
    scores = _scores(only(confidence, first_max(confidence)), only(classes, first_max(classes)))
    return _pixel_boxes(box, head, geometry), scores


def _pixel_boxes(box: Tensor, head: YOLOv1, geometry: Geometry) -> Tensor:
    (rows, columns), (height, width) = head.grid, geometry.image_size
    offset, size = box.permute(3, 0, 2, 1).chunk(2)
    centre = (cell_grid(rows, columns, box).view(2, 1, 1, -1) + offset) / pair(columns, rows, offset)
    size = size.square() if head.predicts_sqrt else size
    pixels = pair(width, height, size)
    return as_xyxy(centred((centre * pixels).flatten(2), (size * pixels).flatten(2)))


def _scores(confidence: Tensor, classes: Tensor) -> Tensor:
    """``[N, A, C]``, by box number and then cell."""
    return (confidence.transpose(1, 2)[..., None] * classes[:, None]).flatten(1, 2)


def split(tensor: Tensor, head: YOLOv1) -> tuple[Tensor, Tensor, Tensor]:
    """Coordinates ``[N, cells, B, 4]``, confidences ``[N, cells, B]`` and classes ``[N, cells, C]``."""
    batch, cells = tensor.shape[0], head.grid[0] * head.grid[1]
    per_cell, num_classes = head.boxes_per_cell, head.num_classes
    if head.layout == "darknet":
        parts = tensor.split([cells * num_classes, cells * per_cell, cells * per_cell * 4], 1)
        sizes = [(num_classes,), (per_cell,), (per_cell, 4)]
        classes, confidence, box = (x.reshape(batch, cells, *s) for x, s in zip(parts, sizes, strict=True))
        return box, confidence, classes
    boxes, classes = tensor.reshape(batch, cells, 5 * per_cell + num_classes).split(
        [5 * per_cell, num_classes], 2
    )
    box, confidence = boxes.unflatten(2, (per_cell, 5)).split([4, 1], 3)
    return box, confidence.squeeze(3), classes
