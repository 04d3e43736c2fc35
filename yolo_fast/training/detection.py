"""Training a detector."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from yolo_fast import backends, ops, output_files
from yolo_fast.data import Dataset
from yolo_fast.data.batches import Batch, Scenes
from yolo_fast.data.dataset import match_names, table
from yolo_fast.data.load import Paths, as_dataset
from yolo_fast.evaluation import distributed, held_out, metrics, plots
from yolo_fast.evaluation.distributed import DistributedContext
from yolo_fast.evaluation.evaluator import Evaluator
from yolo_fast.evaluation.report import headline
from yolo_fast.inference import drawing
from yolo_fast.inference.detector import Detector, load_detector
from yolo_fast.models import Network
from yolo_fast.models.checkpoint import Checkpoint
from yolo_fast.training import run_folder
from yolo_fast.training.first_model import first_model
from yolo_fast.training.loop import Result, Task, Trainer
from yolo_fast.training.options import DetectionOptions
from yolo_fast.training.run_folder import BEST, SAMPLES, Row
from yolo_fast.training.training_data import prepared, remembering

_SCALES = (0.75, 1.5)  # YOLOv2 draws from 320 to 608 around its 416
_STEPS_PER_SCALE = 10


def train(
    data: str | Path | Dataset | None = None,
    model: str | Path | Network | None = None,
    out: str | Path | None = None,
    *,
    weights: str | Path | None = None,
    train: Paths = None,
    val: Paths = None,
    test: Paths = None,
    labels: str | Path | None = None,
    fractions: bool = False,
    resume: bool = False,
    overwrite: bool = False,
    skip_unreadable: bool = False,
    backend: str | None = None,
    device: str | torch.device | None = None,
    workers: int | None = None,
    quiet: bool = False,
    **options: Any,
) -> Result:
    """Train a detector, save it into ``out``, and score best.pt on the test split, or else on validation.

    ``model`` is a network's name, a darknet .cfg or a ``Network``, which is copied. ``weights`` is a
    checkpoint, of a detector or a classifier, or a darknet file. ``options`` are in ``DetectionOptions``.
    ``train``, ``val``, ``test``, ``labels`` and ``fractions`` are as in ``load_dataset``.
    """
    origin: run_folder.Origin = {"model": model, "weights": weights}
    with (
        distributed.joined(device, workers, quiet) as context,
        run_folder.begin(
            "train", DetectionOptions, data, origin, out, resume, overwrite, options, context
        ) as start,
    ):
        given = {"train": train, "val": val, "test": test, "labels": labels, "fractions": fractions}
        reading: dict[str, Any] = {name: value for name, value in given.items() if value}
        if start.last and start.last.training and not isinstance(start.data, Dataset):
            reading = (start.last.training["data_options"] or {}) | reading
        dataset = as_dataset(start.data, quiet or not context.leads, skip_unreadable or resume, **reading)
        dataset = prepared(dataset, start.last, context)
        first = remembering(
            start.last or first_model(dataset, model, weights, start.options, context), dataset
        )
        trainer = Trainer(Detection(dataset, first, start.options, context, backend), context)
        folder, history = start.out, trainer.run(start.out, start.started_from)
        # Only the leader is sure to see the folder, on several machines.
        best = context.on_leader(lambda: load_detector(folder / BEST, device="cpu", backend=backend))
        best.network.to(context.device)
        return Result(folder, history, _report(best, dataset, folder, context), dataset.held_out)


class Detection(Task):
    """Training on boxes, with the head's own loss."""

    job = "train"
    options: DetectionOptions

    def __init__(
        self,
        dataset: Dataset,
        model: Checkpoint,
        options: DetectionOptions,
        context: DistributedContext,
        backend: str | None,
    ) -> None:
        self.model, self.options, self.dataset = model, options, dataset
        self._detector, self._classes = Detector(model.network, model.names, backend), len(dataset.names)
        # A backend that cannot run raises here, before any file is written.
        backends.runs_reference(backend, context.device, False, "yolo_loss", self._detector.head.spec)
        self._sizes = _input_sizes(model.network) if options.multi_scale else [model.network.image_size]
        to_model = match_names(dataset.names, model.names)
        samples = [sample._replace(labels=to_model[sample.labels]) for sample in dataset.split("train")]
        self.source, self.count = (
            Scenes(samples, self._sizes[-1], model.network.letterbox, options.augmentation).preload(),
            len(samples),
        )
        self.validation_count = len(dataset.split("val"))
        share = max(1, options.batch_size // context.processes)
        self._evaluator = Evaluator(
            dataset.split("val"), dataset.names, self._detector, context, share
        ).preload()

    def size(self, step: int, late: bool) -> tuple[int, int]:
        if late or step < _STEPS_PER_SCALE or len(self._sizes) == 1:
            return self.model.network.image_size
        return self._sizes[
            np.random.default_rng([self.options.seed, step // _STEPS_PER_SCALE]).integers(len(self._sizes))
        ]

    def loss(self, output: Any, batch: Batch, seen: int) -> tuple[Tensor, dict[str, Tensor]]:
        detector, size = self._detector, batch.images.shape[2:]
        return ops.yolo_loss(
            output,
            batch.targets,
            detector.head,
            image_size=size,
            seen=seen,
            return_terms=True,
            backend=detector.backend,
        )

    def validate(self, late: bool) -> Row:
        samples, found = self._evaluator.samples, self._evaluator.find()
        return {
            f"val_map{percent}": metrics.mean(
                metrics.voc_ap(samples, found, self._classes, percent / 100).all_point
            )
            for percent in (50, 75)
        }

    def fitness(self, row: Row) -> tuple[float, ...]:
        # On easy data mAP50 levels off while the boxes still improve.
        return (row["val_map50"] + row["val_map75"],)


def _input_sizes(network: Network) -> list[tuple[int, int]]:
    """Those of multi-scale training, rising."""
    multiple = network.size_multiple
    if multiple is None:
        raise ValueError(
            "multi_scale needs a network that takes any size, and a YOLOv1 head has a fixed grid"
        )
    cells = np.array(network.image_size) / multiple
    longest = np.arange(np.ceil(_SCALES[0] * cells.max()), np.floor(_SCALES[1] * cells.max()) + 1)
    sizes = (longest[:, None] * cells / cells.max()).round().clip(1).astype(int) * multiple
    return [(height, width) for height, width in sizes.tolist()]


def _report(best: Detector, dataset: Dataset, out: Path, context: DistributedContext) -> float:
    """Score the detector as ``evaluate`` would, and draw its first detections."""
    whole, samples = dataset.split(dataset.held_out), held_out.unseen(best, dataset, dataset.held_out)
    if not held_out.has_objects(samples):
        samples = whole
        context.remark(f"The {dataset.held_out} images are training images, so the score is too high.")
    elif len(samples) < len(whole):
        context.remark(held_out.left_out(len(whole) - len(samples)))
    found = Evaluator(samples, dataset.names, best, context, 16).find()
    ap = metrics.voc_ap(samples, found, len(dataset.names)).all_point
    if context.leads:
        sheet = drawing.sheet(samples[:9], [best(sample.path) for sample in samples[:9]], best.names)
        with output_files.replacing(out / SAMPLES) as partial:
            sheet.save(partial, quality=90, comment=plots.MARK)
    rows = [
        [name, f"{value:.3f}"] for name, value in zip(dataset.names, ap, strict=True) if not np.isnan(value)
    ]
    context.say(f"Saved {out / BEST}, with its detections in {out / SAMPLES}\n{table([['', 'AP50'], *rows])}")
    context.say(headline(metrics.mean(ap), dataset.held_out, len(samples)))
    return metrics.mean(ap)
