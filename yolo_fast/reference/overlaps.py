"""How much two boxes overlap, by each measure that NMS can use. Boxes broadcast against each other."""

import torch
from torch import Tensor

_EPSILON = 1e-7


def iou(first: Tensor, second: Tensor) -> Tensor:
    """Of xyxy boxes, rounded step by step as in torchvision's CPU kernel. It may be NaN in place of 0."""
    ax1, ay1, ax2, ay2 = first.movedim(-1, 0).contiguous()
    bx1, by1, bx2, by2 = second.movedim(-1, 0).contiguous()
    width = (torch.minimum(ax2, bx2) - torch.maximum(ax1, bx1)).clamp(min=0)
    height = (torch.minimum(ay2, by2) - torch.maximum(ay1, by1)).clamp(min=0)
    intersection = width * height
    return intersection / ((ax2 - ax1) * (ay2 - ay1) + (bx2 - bx1) * (by2 - by1) - intersection)


def diou(first: Tensor, second: Tensor, beta: float, aspect: float) -> Tensor:
    """Darknet's, of xyxy boxes. Vertical distances count ``aspect`` times."""

    def squared_length(vector: Tensor) -> Tensor:
        return vector[..., 0] ** 2 + (vector[..., 1] * aspect) ** 2

    offset = first - second
    distance = squared_length((offset[..., :2] + offset[..., 2:]) / 2)
    diagonal = squared_length(
        first[..., 2:].maximum(second[..., 2:]) - first[..., :2].minimum(second[..., :2])
    )
    return iou(first, second) - ((distance / diagonal) ** beta).where(diagonal > 0, 0)


def probiou(first: Tensor, second: Tensor, floor: float = 0.0) -> Tensor:
    """Of ``(cx, cy, w, h, angle)`` boxes taken as Gaussians, with ``floor`` added to each side's variance."""
    (a1, b1, c1), (a2, b2, c2) = _covariance(first, floor), _covariance(second, floor)
    a, b, c = a1 + a2, b1 + b2, c1 + c2
    dx, dy = (first - second)[..., :2].unbind(-1)
    determinant = a * b - c**2
    spreads = ((a1 * b1 - c1**2).clamp(min=0) * (a2 * b2 - c2**2).clamp(min=0)).sqrt()
    offset_term = (a * dy**2 + b * dx**2 - 2 * c * dx * dy) / (4 * (determinant + _EPSILON))
    shape_term = (determinant / (4 * spreads + _EPSILON) + _EPSILON).log() / 2
    bhattacharyya = (offset_term + shape_term).clamp(_EPSILON, 100)
    return 1 - (1 - (-bhattacharyya).exp() + _EPSILON).sqrt()


def _covariance(boxes: Tensor, floor: float) -> tuple[Tensor, Tensor, Tensor]:
    along, across = (boxes[..., 2:4] ** 2 / 12 + floor).unbind(-1)
    cos, sin = boxes[..., 4].cos(), boxes[..., 4].sin()
    return along * cos**2 + across * sin**2, along * sin**2 + across * cos**2, (along - across) * cos * sin


def rotated_iou(first: Tensor, second: Tensor) -> Tensor:
    """Of ``(cx, cy, w, h, angle)`` boxes, by clipping the second with the first one's four sides."""
    radii = first[..., 2:4].norm(dim=-1) / 2 + second[..., 2:4].norm(dim=-1) / 2
    near = (first[..., :2] - second[..., :2]).norm(dim=-1) <= radii
    near &= (first[..., 2:4] > 0).all(-1) & (second[..., 2:4] > 0).all(-1)
    a, b = first.expand(*near.shape, 5)[near], second.expand(*near.shape, 5)[near]

    corners = b[:, None, 2:4] * b.new_tensor([[-0.5, -0.5], [0.5, -0.5], [0.5, 0.5], [-0.5, 0.5]])
    polygon = _rotate((b - a)[:, None, :2], -a[:, 4]) + _rotate(corners, b[:, 4] - a[:, 4])  # in a's frame
    for axis in (0, 1):
        for sign in (1, -1):
            polygon = _clip(polygon, axis, sign, a[:, None, 2 + axis] / 2)
    x, y = (polygon - polygon[:, :1]).unbind(-1)
    a_area, b_area = a[:, 2] * a[:, 3], b[:, 2] * b[:, 3]
    shared = ((x * y.roll(-1, 1) - x.roll(-1, 1) * y).sum(1) / 2).minimum(a_area.minimum(b_area))
    return a.new_zeros(near.shape).masked_scatter(near, shared / (a_area + b_area - shared))


def _rotate(points: Tensor, angle: Tensor) -> Tensor:
    (x, y), cos, sin = points.unbind(-1), angle.cos()[:, None], angle.sin()[:, None]
    return torch.stack([x * cos - y * sin, x * sin + y * cos], -1)


def _clip(polygon: Tensor, axis: int, sign: int, limit: Tensor) -> Tensor:
    """Sutherland-Hodgman: the part of ``polygon [n, m, 2]`` where ``sign * point[axis] <= limit``.

    The result has ``2 * m`` vertices: one that is not needed repeats the one before it.
    """
    depth = limit - sign * polygon[..., axis]
    inside, fraction = depth >= 0, depth / (depth - depth.roll(-1, 1))
    crossing = polygon + fraction.nan_to_num(0, 0, 0)[..., None] * (polygon.roll(-1, 1) - polygon)
    crossing[..., axis] = sign * limit
    vertices = torch.stack([polygon, crossing], 2).flatten(1, 2)
    needed = torch.stack([inside, inside != inside.roll(-1, 1)], 2).flatten(1)
    source = torch.arange(needed.shape[1], device=needed.device).where(needed, -1).cummax(1).values
    source = source.where(source >= 0, source[:, -1:].clamp(min=0))
    return vertices.take_along_dim(source[..., None], 1)
