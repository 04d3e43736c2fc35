"""Batches for training and evaluation. Each follows from its ``BatchSpec`` alone, in any process."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.utils.data
from PIL import Image
from torch import Tensor

from yolo_fast.data.augment import Augmentation, Scene
from yolo_fast.data.dataset import DataError, Sample
from yolo_fast.data.fitting import InputTransform, stack
from yolo_fast.data.images import xyxy
from yolo_fast.ops import pack_targets

CACHE_BYTES = 2**30  # of decoded images, for each split


class BatchSpec(NamedTuple):
    """What a batch is to hold."""

    indices: Sequence[int]
    size: tuple[int, int]  # (height, width)
    seeds: Sequence[Sequence[int]] | None = None  # one per image; None for no augmentation
    late: bool = False  # in the last stretch of training


class Batch(NamedTuple):
    """What a training or evaluation step takes."""

    images: Tensor  # uint8 [N, 3, H, W], channels last
    targets: Tensor  # rows [T, 6], or a classifier's labels [N]


Source = torch.utils.data.Dataset[Batch]  # indexed by a BatchSpec


class Scenes(Source):
    """Detection samples, fitted to ``canvas`` and kept in memory if they fit ``CACHE_BYTES``."""

    def __init__(
        self,
        samples: Sequence[Sample],
        canvas: tuple[int, int],
        letterbox: bool,
        augmentation: Augmentation | None = None,
    ) -> None:
        self.samples, self.augmentation = samples, augmentation
        self.canvas, self.letterbox = canvas, letterbox
        self._cache: list[Image.Image] = []

    def preload(self) -> "Scenes":
        """Decode the images now, so that worker processes share one copy."""
        if 4 * self.canvas[0] * self.canvas[1] * len(self.samples) <= CACHE_BYTES:
            with ThreadPoolExecutor(torch.get_num_threads()) as pool:
                self._cache = list(pool.map(self._read, range(len(self.samples))))
        return self

    def __getitem__(self, spec: BatchSpec) -> Batch:
        if spec.seeds is None or self.augmentation is None:
            scenes = [self._fitted(index, spec.size) for index in spec.indices]
        else:
            # Mosaics cut objects and crowd the input, so training ends on whole images.
            augmentation = replace(self.augmentation, mosaic=0) if spec.late else self.augmentation
            scenes = [
                self._augmented(index, spec.size, augmentation, np.random.default_rng(seed))
                for index, seed in zip(spec.indices, spec.seeds, strict=True)
            ]
        images, boxes, labels = zip(*scenes, strict=True)
        return Batch(stack(images), as_rows(boxes, labels, spec.size))

    def _read(self, index: int) -> Image.Image:
        sample = self.samples[index]
        return InputTransform(sample.size, self.canvas, self.letterbox).read(sample.path)

    def _scene(self, index: int) -> Scene:
        sample, image = self.samples[index], self._cache[index] if self._cache else self._read(index)
        boxes = sample.boxes * xyxy((image.height, image.width)) / xyxy(sample.size)
        return Scene(image, boxes[~sample.crowd], sample.labels[~sample.crowd])

    def _fitted(self, index: int, size: tuple[int, int]) -> Scene:
        sample, scene = self.samples[index], self._scene(index)
        transform = InputTransform(sample.size, size, self.letterbox)
        return Scene(
            transform.apply(scene.image), transform.to_canvas(sample.boxes[~sample.crowd]), scene.labels
        )

    def _augmented(
        self, index: int, size: tuple[int, int], augmentation: Augmentation, random: np.random.Generator
    ) -> Scene:
        return augmentation(
            self._scene(index), lambda: self._scene(int(random.integers(len(self.samples)))), size, random
        )


class Loader:
    """Makes a source's batches in ``workers`` processes, which last from call to call, or in this one."""

    def __init__(self, source: Source, workers: int, pin_memory: bool = False) -> None:
        self._specs: list[BatchSpec] = []
        self._loader = torch.utils.data.DataLoader(
            _Guarded(source),
            batch_size=None,
            sampler=self._specs,
            num_workers=workers,
            persistent_workers=workers > 0,
            pin_memory=pin_memory,
            generator=torch.Generator(),  # or it would draw from the generator that dropout uses
        )

    def __call__(self, specs: Iterable[BatchSpec]) -> Iterator[Batch]:
        self._specs[:] = specs
        for batch in self._loader:
            if isinstance(batch, DataError):
                raise batch
            yield batch


class _Guarded(torch.utils.data.Dataset[Batch | DataError]):
    """Hands a bad file's error over as it is: raised in a worker, it would come wrapped in a traceback."""

    def __init__(self, source: Source) -> None:
        self._source = source

    def __getitem__(self, spec: BatchSpec) -> Batch | DataError:
        try:
            return self._source[spec]
        except DataError as error:
            return error


def as_rows(boxes: Sequence[np.ndarray], labels: Sequence[np.ndarray], size: tuple[int, int]) -> Tensor:
    """Each image's pixel xyxy boxes and labels as target rows."""
    return pack_targets([*map(torch.from_numpy, boxes)], [*map(torch.from_numpy, labels)], size).float()


def in_order(indices: Sequence[int], batch_size: int, size: tuple[int, int]) -> list[BatchSpec]:
    """These images once each, without augmentation."""
    return [
        BatchSpec(indices[start : start + batch_size], size) for start in range(0, len(indices), batch_size)
    ]


def shuffled(count: int, batch_size: int, seed: int, epoch: int) -> np.ndarray:
    """An epoch as ``[steps, batch_size, 2]`` of (image, position). The first batch fills up the last."""
    steps = -(-count // batch_size)
    images = np.resize(np.random.default_rng([seed, epoch]).permutation(count), steps * batch_size)
    return np.column_stack([images, np.arange(len(images))]).reshape(steps, batch_size, 2)


def fitted_canvas(shapes: Sequence[tuple[int, int]], long_side: int, multiple: int) -> tuple[int, int]:
    """The least ``(height, width)`` that shows nine in ten images of these shapes as a square would."""
    sizes = np.array(shapes)
    shares = np.quantile(sizes / sizes.max(axis=1, keepdims=True), 0.9, axis=0)
    height, width = np.ceil((shares / shares.max() * long_side).round() / multiple).clip(1) * multiple
    return int(height), int(width)
