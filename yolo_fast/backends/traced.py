"""The choice of a backend as ``torch.compile`` sees it: made once, while it traces.

The decorator imports the compiler, which takes a second, so only the compiler imports this file.
"""

from typing import Any

import torch

from yolo_fast import backends


@torch.compiler.assume_constant_result
def runs_reference(*arguments: Any) -> bool:
    return backends.runs_reference(*arguments)
