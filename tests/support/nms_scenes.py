"""Seeded boxes and scores for the NMS tests and benchmarks."""

import math

import torch


def corners(centres, sizes):
    return torch.cat([centres - sizes / 2, centres + sizes / 2], -1)


def _uniform(generator, *shape, low=0.0, high=1.0):
    return torch.rand(*shape, generator=generator) * (high - low) + low


def clustered(count, generator):
    """Fifty noisy guesses at each object, on an image that grows with their number."""
    objects = max(1, count // 50)
    which = torch.randint(objects, (count,), generator=generator)
    centres = _uniform(generator, objects, 2, high=150 * math.sqrt(objects))[which]
    sizes = _uniform(generator, objects, 2, low=30, high=150)[which]
    noise = torch.randn(2, count, 2, generator=generator) * 0.08
    return corners(centres + sizes * noise[0], sizes * noise[1].exp())


def scattered(count, generator):
    """Small boxes over an aerial image that grows with their number."""
    centres = _uniform(generator, count, 2, high=60 * math.sqrt(count))
    return corners(centres, _uniform(generator, count, 2, low=8, high=32))


def mixed(count, generator):
    """Nine tiny boxes to each one that spans up to half the image."""
    side = 60 * math.sqrt(count)
    huge = _uniform(generator, count, 1) < 0.1
    sizes = torch.where(
        huge,
        _uniform(generator, count, 2, low=side / 20, high=side / 2),
        _uniform(generator, count, 2, low=4, high=16),
    )
    return corners(_uniform(generator, count, 2, high=side), sizes)


def untrained(count, generator):
    """A box at every point of a grid, each about five cells wide."""
    columns = math.isqrt(count) + 1
    point = torch.arange(count)
    centres = torch.stack([point % columns, point // columns], 1) * 8.0
    noise = torch.randn(2, count, 2, generator=generator)
    return corners(centres + noise[0], 40 * (0.1 * noise[1]).exp())


SCENES = {scene.__name__: scene for scene in (clustered, scattered, mixed, untrained)}


def scene(name, count, seed=0):
    """``boxes [count, 4]`` and ``scores [count]``."""
    generator = torch.Generator().manual_seed(seed)
    return SCENES[name](count, generator), _uniform(generator, count)


def hostile(count, seed):
    """A scene made of what indexes and sorts get wrong: ties, exact ratios, wild scales and broken boxes."""
    generator = torch.Generator().manual_seed(seed)

    def whole(high, *shape):
        return torch.randint(high, shape, generator=generator)

    style = seed % 4
    if style == 0:  # small whole numbers, whose IoUs often equal a threshold
        low = whole(math.isqrt(count) + 2, count, 2).float()
        boxes = torch.cat([low, low + whole(6, count, 2)], 1)
    elif style == 1:  # sides from 2^-10 to 2^10, unrelated to each other
        sizes = _uniform(generator, count, 2, low=-10, high=10).exp2()
        boxes = corners(torch.randn(count, 2, generator=generator) * sizes, sizes)
    else:  # a scene at scales where areas underflow or overflow, or far from the origin
        boxes = (untrained, mixed)[style - 2](count, generator)
        boxes = boxes * torch.tensor([1.0, 2.0**-78, 2.0**-56, 2.0**58])[whole(4, count), None]
        boxes = boxes - 2.0**26 * (whole(8, count, 1) == 0)
    odd = torch.tensor([math.nan, math.inf, -math.inf, 0.0, -0.0, 3e38, -3e38, 1e-44])
    boxes = boxes.where(whole(100, count, 4) > 0, odd[whole(len(odd), count, 4)])
    boxes = boxes.where(whole(30, count, 1) > 0, boxes.roll(2, 1))
    scores = (whole(7, count) - 2) / 4 if seed % 3 else torch.randn(count, generator=generator)
    return boxes, scores.where(whole(20, count) > 0, odd[whole(len(odd), count)])


def rotate(boxes, seed=0):
    """xyxy boxes as ``(cx, cy, w, h, angle)``. Guesses at one object get like angles."""
    centres, sizes = (boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]
    noise = torch.randn(boxes.shape[:-1], generator=torch.Generator().manual_seed(seed))
    angles = math.pi * (centres.sum(-1).nan_to_num(0, 0, 0) / 500).sin() + 0.1 * noise
    return torch.cat([centres, sizes, angles[..., None]], -1)


def assert_soft_close(found, expected):
    """Of two results of ``soft_nms``. Scores that are equal up to rounding may come in either order."""
    assert (found[1][:-1] >= found[1][1:]).all()
    by_index = [(indices.sort().values, scores[indices.argsort()]) for indices, scores in (found, expected)]
    torch.testing.assert_close(*by_index, rtol=1e-4, atol=0)


def batch(images, count, classes, seed=0, passing=0.02):
    """``boxes [N, A, 4]`` and ``scores [N, A, C]``, of which about the share ``passing`` is above 0.25."""
    generator = torch.Generator().manual_seed(seed)
    boxes = clustered(images * count, generator).view(images, count, 4)
    power = math.log(0.25) / math.log1p(-passing)
    return boxes, _uniform(generator, images, count, classes) ** power
