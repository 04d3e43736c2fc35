"""Which images a detector is scored on, when no split is named."""

from yolo_fast.data import Dataset, Sample, hashes
from yolo_fast.evaluation import version_1
from yolo_fast.inference.detector import Detector


def unseen(detector: Detector, dataset: Dataset, split: str) -> list[Sample]:
    """A split without the images that the detector or its ancestors were trained on, and their copies."""
    marked = version_1.training_images(dataset, detector.trained_on) if split != "test" else []
    samples = dataset.split("all")
    is_known = hashes.recognised(hashes.merge(detector.image_hashes, marked), samples)
    seen = {sample.path for sample, known in zip(samples, is_known, strict=True) if known}
    return [sample for sample in dataset.split(split) if sample.path not in seen]


def has_objects(samples: list[Sample]) -> bool:
    return any(len(sample.boxes) for sample in samples)


def left_out(count: int) -> str:
    return f"{count} images are not scored: the model was trained on them, or on copies of them"
