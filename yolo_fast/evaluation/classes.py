"""Which of a data set's classes each of a model's classes is."""

import warnings
from collections.abc import Sequence

import numpy as np

from yolo_fast.data.dataset import match_names


def match_classes(model: Sequence[str], data: Sequence[str]) -> np.ndarray:
    """For each of the model's class names, its position in ``data``, or -1.

    Two lists may be the same classes in other spellings, as darknet's "tvmonitor" is COCO's "tv". They are
    taken to be so if they are equally long, most names agree by position, and none agrees elsewhere.
    """
    matched, positions = match_names(model, data), np.arange(len(model))
    unmatched = matched < 0
    if unmatched.all():
        raise ValueError(
            f"no class name is shared: the model has {', '.join(model):.100}; "
            f"the data has {', '.join(data):.100}. Give the model's with --names"
        )
    is_aligned = len(model) == len(data) and (unmatched | (matched == positions)).all()
    if not (is_aligned and 0 < 2 * unmatched.sum() < len(model)):
        return matched
    pairs = ", ".join(f"{model[label]} = {data[label]}" for label in positions[unmatched])
    warnings.warn(f"these classes of the model and the data are matched by position: {pairs}", stacklevel=2)
    return positions
