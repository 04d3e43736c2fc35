"""Detection data sets in Pascal VOC, YOLO and COCO form, and the batches made from them."""

from yolo_fast.data.dataset import DataError, Dataset, Sample
from yolo_fast.data.images import read_image
from yolo_fast.data.load import load_dataset
from yolo_fast.data.shapes import write_shapes

__all__ = ["DataError", "Dataset", "Sample", "load_dataset", "read_image", "write_shapes"]
