"""What ``train`` and ``pretrain`` both do with their data."""

from yolo_fast.data import DataError, Dataset, hashes
from yolo_fast.evaluation import version_1
from yolo_fast.evaluation.distributed import DistributedContext
from yolo_fast.models.checkpoint import Checkpoint


def prepared(dataset: Dataset, last: Checkpoint | None, context: DistributedContext) -> Dataset:
    """Report on the data, and refuse it if it cannot be trained on. ``last`` is the checkpoint to resume."""
    if last and last.training and last.training["data_options"] is None:
        dataset = version_1.resumed(dataset, last.names, last.training["fingerprint"])
    context.say(dataset.summary())
    if context.quiet:
        context.remark(*dataset.remarks())
    if "train" not in dataset.splits:
        raise DataError(f"{dataset.path} has no train split, only {', '.join(dataset.splits)}: give --train")
    if "val" not in dataset.splits:
        raise DataError(f"{dataset.path}: training needs two or more images with boxes")
    return dataset


def remembering(model: Checkpoint, dataset: Dataset) -> Checkpoint:
    """``model`` with the training images added to those that it has been trained on."""
    return model._replace(image_hashes=hashes.merge(model.image_hashes, dataset.split("train")))
