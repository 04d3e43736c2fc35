"""What a figure was measured on."""

import functools
import importlib.metadata

import cpuinfo
import torch

# A word of a contender's name, and the module that it stands for.
_MODULES = {"opencv": "cv2"}
_LIBRARIES = (
    "torchvision",
    "ultralytics",
    "onnxruntime",
    "openvino",
    "opencv",
    "lsnms",
    "powerboxes",
    "triton",
)


@functools.cache
def hardware(device):
    if device == "cuda":
        return torch.cuda.get_device_name()
    vectors = torch.backends.cpu.get_cpu_capability()
    return f"{torch.get_num_threads()} threads of {cpuinfo.get_cpu_info()['brand_raw']} ({vectors})"


def versions(contenders):
    """Those of torch and of the libraries that the contenders are named after."""
    names = " ".join(contenders).lower()
    return {name: _version(name) for name in ("torch", *_LIBRARIES) if name == "torch" or name in names}


def _version(library):
    if library in _MODULES:  # it comes in several distributions
        return importlib.import_module(_MODULES[library]).__version__
    return importlib.metadata.version(library)
