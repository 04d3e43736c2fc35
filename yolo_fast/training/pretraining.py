"""Training a detector's backbone as a classifier."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from yolo_fast import models
from yolo_fast.data import Dataset
from yolo_fast.data.batches import Batch, Loader, in_order
from yolo_fast.data.folders import Crops, load_folders
from yolo_fast.evaluation import distributed
from yolo_fast.evaluation.distributed import DistributedContext
from yolo_fast.inference.runtimes import as_input
from yolo_fast.models import sources
from yolo_fast.models.checkpoint import Checkpoint
from yolo_fast.training import run_folder
from yolo_fast.training.loop import Result, Task, Trainer
from yolo_fast.training.options import DEFAULT_MODEL, PretrainingOptions
from yolo_fast.training.run_folder import BEST, Row
from yolo_fast.training.training_data import prepared, remembering

SIZE = 224


def pretrain(
    data: str | Path | None = None,
    model: str | None = None,
    out: str | Path | None = None,
    *,
    weights: str | Path | None = None,
    resume: bool = False,
    overwrite: bool = False,
    skip_unreadable: bool = False,
    device: str | torch.device | None = None,
    workers: int | None = None,
    quiet: bool = False,
    **options: Any,
) -> Result:
    """Train this network's backbone on one folder of images per class. ``train`` takes the best.pt.

    ``weights`` is a checkpoint or a darknet file to start from. ``options`` are in ``PretrainingOptions``.
    """
    origin: run_folder.Origin = {"model": model, "weights": weights}
    with (
        distributed.joined(device, workers, quiet) as context,
        run_folder.begin(
            "pretrain", PretrainingOptions, data, origin, out, resume, overwrite, options, context
        ) as start,
    ):
        folders = load_folders(start.data, skip_unreadable=skip_unreadable or resume, quiet=quiet)
        folders = prepared(folders, start.last, context)
        first = start.last or _first_model(folders.names, model, weights, start.options)
        task = Classification(folders, remembering(first, folders), start.options, context)
        trainer = Trainer(task, context)
        folder, history = start.out, trainer.run(start.out, start.started_from)
        accuracy = max(history, key=task.fitness)["val_accuracy"]
        context.say(f"Saved {folder / BEST}: give it to train as --weights\naccuracy {accuracy:.4f}")
        return Result(folder, history, accuracy, "val")


def _first_model(
    names: list[str], model: str | None, weights: str | Path | None, options: PretrainingOptions
) -> Checkpoint:
    torch.manual_seed(options.seed)
    trained = None if weights is None else sources.load_weighted(model, weights, partial=True)
    batch_norm = options.batch_norm if trained is None else sources.has_batch_norm(trained.network)
    name, side = model or (trained.model if trained else DEFAULT_MODEL), options.size or SIZE
    network = models.build_classifier(name, len(names), image_size=(side, side), batch_norm=batch_norm)
    if trained is None:
        return Checkpoint(name, network, names)
    network.copy_weights(trained.network)
    return trained._replace(model=name, network=network, names=names)


class Classification(Task):
    """Training on one label per image, with cross-entropy."""

    job = "pretrain"

    def __init__(
        self,
        folders: Dataset,
        model: Checkpoint,
        options: PretrainingOptions,
        context: DistributedContext,
    ) -> None:
        self.model, self.options, self.dataset, self._context = model, options, folders, context
        train, val = folders.split("train"), folders.split("val")
        self.source, self.count = Crops(train), len(train)
        self._loader, self.validation_count = Loader(Crops(val), context.workers), len(val)
        side = model.network.image_size[0]
        self._final_side = options.final_size or models.NETWORKS[model.model].head.pretraining_scale * side

    def size(self, step: int, late: bool) -> tuple[int, int]:
        return (self._final_side, self._final_side) if late else self.model.network.image_size

    def loss(self, output: Any, batch: Batch, seen: int) -> tuple[Tensor, dict[str, Tensor]]:
        return functional.cross_entropy(output, batch.targets.to(output.device, non_blocking=True)), {}

    @torch.no_grad()
    def validate(self, late: bool) -> Row:
        context, size, right = self._context, self.size(0, late), 0
        mine = range(context.rank, self.validation_count, context.processes)
        for images, labels in self._loader(
            in_order(mine, self.options.batch_size // context.processes, size)
        ):
            right += int(
                (self.model.network(as_input(images, context.device)).argmax(1).cpu() == labels).sum()
            )
        return {"size": size[0], "val_accuracy": sum(context.gather(right)) / self.validation_count}

    def fitness(self, row: Row) -> tuple[float, ...]:
        return row["size"] == self._final_side, row["val_accuracy"]
