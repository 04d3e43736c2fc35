"""Running a detector over a split of a data set."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from yolo_fast.data import Letterbox, Sample
from yolo_fast.data.batches import Loader, Scenes, in_order
from yolo_fast.data.dataset import match_names
from yolo_fast.evaluation.distributed import DistributedContext
from yolo_fast.inference import ImageDetections
from yolo_fast.inference.detector import Detector

# Average precision gains from every weak guess, so far more is kept than a picture would show.
NMS_OPTIONS = {"score_threshold": 0.001, "iou_threshold": 0.55, "max_detections": 300, "multi_label": True}


class Evaluator:
    """Runs detectors over a split. Each process takes its share of the images, and all get every result."""

    def __init__(
        self,
        samples: Sequence[Sample],
        names: Sequence[str],
        size: tuple[int, int],
        context: DistributedContext,
        batch_size: int,
    ) -> None:
        self.samples, self._names, self._size, self._context = samples, names, size, context
        self._scenes = Scenes(samples[context.rank :: context.processes], size)
        self._specs = in_order(range(len(self._scenes.samples)), batch_size, size)
        self._loader = Loader(self._scenes, context.workers)

    def preload(self) -> "Evaluator":
        self._scenes.preload()
        return self

    def find(self, detector: Detector, **nms_options: Any) -> list[ImageDetections]:
        """Each image's detections, labelled with the data's classes."""
        to_data, context = match_names(detector.names, self._names), self._context
        if (to_data < 0).all():
            raise ValueError(
                f"no class name is shared: the model has {', '.join(detector.names):.100}; "
                f"the data has {', '.join(self._names):.100}. Give the model's with --names"
            )
        classes = np.flatnonzero(to_data >= 0).tolist() if (to_data < 0).any() else None
        mine = []
        with context.bar("Evaluating", len(self._specs), delay=1) as bar:
            for spec, batch in zip(self._specs, self._loader(self._specs), strict=True):
                letterboxes = [Letterbox(self._scenes.samples[i].size, self._size) for i in spec.indices]
                found = detector.on_batch(
                    batch.images, letterboxes, classes=classes, **NMS_OPTIONS | nms_options
                )
                mine += [image._replace(labels=to_data[image.labels]) for image in found]
                bar.update()
        shares = context.gather(mine)
        return [shares[i % context.processes][i // context.processes] for i in range(len(self.samples))]
