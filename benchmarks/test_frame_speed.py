"""A whole frame, from a 640 x 480 array to its boxes, beside the bare network and other pipelines."""

import functools
import io
import warnings

import numpy as np
import pytest
import torch
from harness.cases import cases, need
from harness.results import FLOOR, OURS
from PIL import Image

from yolo_fast import models, training
from yolo_fast.data.fitting import stack
from yolo_fast.geometry import as_tensors
from yolo_fast.inference.runtimes import Runtime, openvino_core

FASTEST = "Yolo-Fastest"
BARE, PLAIN, OPENCV = f"{FLOOR}: the bare network in OpenVINO", "plain PyTorch and Pillow", "OpenCV 4"
BY_NAME = [f"{OURS}, onnxruntime", f"{OURS}, torch"]


@functools.lru_cache(maxsize=1)
def load(name, data_dir):
    """Yolo-Fastest has its trained weights, and the others seeded ones."""
    if name == FASTEST:
        network = models.load_darknet(*darknet_files(data_dir))
    else:
        torch.manual_seed(0)
        network = models.build(name)
        for module in network.modules():
            module.momentum = None  # one batch then sets the statistics, and the signal does not fade
        with torch.no_grad():
            network(torch.rand(2, 3, *network.image_size))
    return network.eval().requires_grad_(False).to(memory_format=torch.channels_last)


def darknet_files(data_dir):
    return [str(data_dir / f"darknet/yolo-fastest-1.1.{suffix}") for suffix in ("cfg", "weights")]


def plain_frame(detector, frame, **options):
    transform = detector.transform(frame.shape[:2])
    return detector.on_batch(stack([transform.apply(Image.fromarray(frame))]), [transform], **options)[0]


def bare_network(network, images):
    """A call of the network alone on an input that is in place, with OpenVINO's own settings for latency."""
    graph, core = io.BytesIO(), openvino_core()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(network, (images,), graph, dynamo=False)
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32"}
    request = core.compile_model(core.read_model(graph.getvalue()), "CPU", settings).create_infer_request()
    request.get_input_tensor().data[...] = images.numpy()
    return functools.partial(request.infer, share_outputs=True)


def opencv_frame(data_dir, frame):
    cv2 = need("cv2")
    if not hasattr(cv2.dnn, "readNetFromDarknet"):
        pytest.skip("OpenCV 5 reads no darknet files: install opencv-python-headless<5")
    cv2.setNumThreads(torch.get_num_threads())
    model = cv2.dnn.DetectionModel(cv2.dnn.readNetFromDarknet(*darknet_files(data_dir)))
    model.setInputParams(1 / 255, (320, 320))
    return functools.partial(model.detect, frame, 0.25, 0.45)


@cases(
    "name",
    [(FASTEST,), ("yolov8-small",), ("yolov3-tiny",), ("fast-yolo",), ("yolov1",)],
    lambda on_gpu, name: [PLAIN, BARE, *BY_NAME, *[OPENCV] * (name == FASTEST)],
    small=[("yolov8-small",)],
    cpu_only=[BARE, OPENCV, *BY_NAME],
)
def test_frame(measure, data_dir, name, device, contender):
    if device.type == "cpu" and contender not in (PLAIN, OPENCV, BY_NAME[1]):
        for package in ("onnx", "onnxruntime", "openvino"):
            need(package)
    photo = np.load(data_dir / "darknet/yolo-fastest-1.1.opencv.npz")["image_rgb_u8"]
    frame, network = np.array(Image.fromarray(photo).resize((640, 480))), load(name, data_dir).to(device)
    plain = training.Detector(network, [str(label) for label in range(network.head.num_classes)])
    best = {"score_threshold": -1.0, "max_detections": 3}
    expected, case = plain_frame(plain, frame, **best), f"frame, {name}, {max(network.image_size)} px"

    if contender == PLAIN:
        measure(case, contender, functools.partial(plain_frame, plain, frame))
    elif contender == BARE:
        images = stack([plain.transform(frame.shape[:2]).apply(Image.fromarray(frame))]).contiguous() / 255
        call = bare_network(network, images)
        outputs = [torch.from_numpy(output) for output in call().values()]
        torch.testing.assert_close(outputs, as_tensors(network(images)), rtol=1e-2, atol=1e-2)
        measure(case, contender, call)
    elif contender == OPENCV:  # its resize differs, so only its best box is compared
        labels, scores, boxes = measure(case, contender, opencv_frame(data_dir, frame))
        x, y, width, height = boxes[np.argmax(scores)]
        distances = np.abs(expected.boxes - [x, y, x + width, y + height]).max(1)
        assert distances[expected.labels == labels[np.argmax(scores)]].min() < 15
    else:
        runtime = Runtime(network, contender.partition(", ")[2] or "auto")
        detector = training.Detector(network, plain.names, runtime=runtime)
        assert detector(frame, **best).scores == pytest.approx(expected.scores, abs=0.01)
        measure(case, contender, functools.partial(detector, frame))
