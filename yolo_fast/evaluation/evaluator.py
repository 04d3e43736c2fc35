"""Running a detector over a split of a data set."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from yolo_fast.data import Sample
from yolo_fast.data.batches import Loader, Scenes, in_order
from yolo_fast.evaluation.classes import match_classes
from yolo_fast.evaluation.distributed import DistributedContext
from yolo_fast.inference import ImageDetections
from yolo_fast.inference.detector import Detector

# Average precision gains from every weak guess, so far more is kept than a picture would show.
NMS_OPTIONS = {"score_threshold": 0.001, "iou_threshold": 0.55, "max_detections": 300, "multi_label": True}
# A DIoU is below the IoU, so it suppresses less at the same threshold. This one is darknet's.
DIOU_THRESHOLD = 0.45


class Evaluator:
    """Runs a detector over a split. Each process takes its share of the images, and all get every result."""

    def __init__(
        self,
        samples: Sequence[Sample],
        names: Sequence[str],
        detector: Detector,
        context: DistributedContext,
        batch_size: int,
    ) -> None:
        self.samples, self._detector, self._context = samples, detector, context
        self.to_data = match_classes(detector.names, names)  # for each of the model's classes
        size = detector.network.image_size
        self._scenes = Scenes(samples[context.rank :: context.processes], size, detector.network.letterbox)
        self._specs = in_order(range(len(self._scenes.samples)), batch_size, size)
        self._loader = Loader(self._scenes, context.workers)

    def preload(self) -> "Evaluator":
        self._scenes.preload()
        return self

    def find(self, **nms_options: Any) -> list[ImageDetections]:
        """Each image's detections, labelled with the data's classes."""
        detector, to_data, context = self._detector, self.to_data, self._context
        classes = np.flatnonzero(to_data >= 0).tolist() if (to_data < 0).any() else None
        options = NMS_OPTIONS | detector.network.nms_options | nms_options
        if options.get("overlap") == "diou" and "iou_threshold" not in nms_options:
            options["iou_threshold"] = DIOU_THRESHOLD
        mine = []
        with context.bar("Evaluating", len(self._specs), delay=1) as bar:
            for spec, batch in zip(self._specs, self._loader(self._specs), strict=True):
                transforms = [detector.transform(self._scenes.samples[i].size) for i in spec.indices]
                found = detector.on_batch(batch.images, transforms, classes=classes, **options)
                mine += [image._replace(labels=to_data[image.labels]) for image in found]
                bar.update()
        shares = context.gather(mine)
        return [shares[i % context.processes][i // context.processes] for i in range(len(self.samples))]
