"""OpenCV 4's decoded boxes for darknet networks with seeded weights, which opencv_boxes.npz keeps.

To write that file again, run this one with ``opencv-python-headless<5`` (OpenCV 5 reads no darknet files) and
YOLO_FAST_DATA. It also prints the largest difference over all boxes, of which the file holds a sample.
"""

import math
import os
import tempfile
from pathlib import Path

import darknet_files
import numpy as np
import torch
from torch import nn

from yolo_fast import ops
from yolo_fast.models import darknet_weights, load_darknet

STORED = Path(__file__).with_suffix(".npz")
OWN = {"v4": darknet_files.V4, "v7": darknet_files.V7, "mixed": darknet_files.MIXED}
PUBLISHED = [
    "enet-coco", "yolov3-spp", "yolov3-tiny", "yolov3-tiny-prn", "yolov4", "yolov4-csp", "yolov4-tiny",
    "yolov7", "yolov7-tiny",
]  # fmt: skip
SIZE = (96, 128)
STEP = 7  # the file holds every seventh box
CUT = 0.2  # OpenCV zeroes lower scores


@torch.no_grad()
def seeded(cfg):
    """The network with seeded weights, and an image. Its batch norms are fitted to that image: in a deep
    network the image would otherwise leave no trace on the output."""
    network, generator = load_darknet(cfg), torch.Generator().manual_seed(0)
    for module in network.modules():
        if isinstance(module, nn.Conv2d):
            bound = 1 / math.sqrt(module.weight[0].numel())
            module.weight.uniform_(-bound, bound, generator=generator)
            if module.bias is not None:
                module.bias.uniform_(-0.5, 0.5, generator=generator)
        elif isinstance(module, nn.BatchNorm2d):
            module.weight.uniform_(0.5, 1, generator=generator)
            module.bias.uniform_(0, 1, generator=generator)
            module.momentum = 1
            module.train()
    image = torch.rand(1, 3, *SIZE, generator=generator)
    network(image)
    return network.eval(), image


def as_rows(boxes, scores):
    """Normalised ``(cx, cy, w, h)`` and the best class's score, or CUT, from pixel xyxy and all scores."""
    centred = torch.cat([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]], 1)
    best = scores.amax(1, keepdim=True)
    return torch.cat([centred / torch.tensor(SIZE[::-1]).repeat(2), best.clamp(min=CUT)], 1)


def from_opencv(cfg, network, image, folder):
    """The same rows, in the order of ``decode``."""
    import cv2

    weights = folder / "seeded.weights"
    with weights.open("wb") as file:
        file.write(darknet_files.HEADER)
        for position in range(len(network.layers)):
            for tensor in darknet_weights._arrays(network, position).values():
                file.write(tensor.detach().numpy().tobytes())
    net = cv2.dnn.readNetFromDarknet(str(cfg), str(weights))
    net.enableWinograd(False)  # it rounds far more than the plain convolution
    net.setInput(image.numpy())
    levels = zip(net.forward(net.getUnconnectedOutLayersNames()), network.head.masks, strict=True)
    rows = np.concatenate(
        [np.concatenate([x[a :: len(mask)] for a in range(len(mask))]) for x, mask in levels]
    )
    return np.column_stack([rows[:, :4], rows[:, 5:].max(1).clip(CUT)])


@torch.no_grad()
def write(folder):
    stored = {}
    for name in [*OWN, *PUBLISHED]:
        cfg = Path(folder if name in OWN else f"{os.environ['YOLO_FAST_DATA']}/darknet_cfgs", f"{name}.cfg")
        if name in OWN:
            cfg.write_text(OWN[name])
        network, image = seeded(cfg)
        theirs = from_opencv(cfg, network, image, folder)
        network = load_darknet(cfg, folder / "seeded.weights")
        ours = as_rows(*(x[0] for x in ops.decode(network(image), network.head)))
        print(f"{name}: {np.abs(ours.numpy() - theirs).max():.1e} over {len(theirs)} boxes", flush=True)
        stored[name] = theirs[::STEP]
    np.savez_compressed(STORED, **stored)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        write(Path(temporary))
