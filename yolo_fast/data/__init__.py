"""Detection data sets in Pascal VOC, YOLO and COCO form, and the batches made from them.

Start at load.py. It lists the files (survey), reads what the data states (config, lists) and its labels (voc,
yolo, coco), gives each image a split (splits, words), opens the images (samples) and reports (assemble).
copies.py and hashes.py keep training images out of a score. batches.py feeds a network.
"""

from yolo_fast.data.dataset import DataError, Dataset, Sample
from yolo_fast.data.images import read_image
from yolo_fast.data.load import load_dataset
from yolo_fast.data.shapes import write_shapes

__all__ = ["DataError", "Dataset", "Sample", "load_dataset", "read_image", "write_shapes"]
