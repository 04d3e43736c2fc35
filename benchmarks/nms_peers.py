"""Other libraries' NMS. Each is timed on inputs that are already in the form it likes best."""

import functools
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from harness.cases import need

from yolo_fast.inference.runtimes import openvino_core

PREDICT = {"score_threshold": 0.25, "iou_threshold": 0.45, "max_detections": 300, "multi_label": False}
VALIDATE = {"score_threshold": 0.001, "iou_threshold": 0.7, "max_detections": 300, "multi_label": True}


class Prepared(NamedTuple):
    call: Callable  # what is timed
    read: Callable = lambda result: result.tolist()  # the answer in its result


# A list peer takes boxes [n, 4], scores [n], groups [n] or None, and the threshold. Its answer is indices.


def _apart(boxes, groups):
    """For a peer that knows no groups: each group's boxes moved to a place of their own."""
    return boxes if groups is None else boxes + groups[:, None] * (boxes.max() - boxes.min() + 1)


def _torchvision(path, boxes, scores, groups, threshold):
    ops = need("torchvision.ops.boxes")
    if groups is None:
        return Prepared(partial(ops.nms, boxes, scores, threshold))
    return Prepared(partial(getattr(ops, path), boxes, scores, groups, threshold))


def _opencv(boxes, scores, groups, threshold):
    dnn = need("cv2").dnn
    sized = torch.cat([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]], 1).double().numpy()
    if groups is None:
        call = partial(dnn.NMSBoxes, sized, scores.numpy(), 0.0, threshold)
    else:
        call = partial(dnn.NMSBoxesBatched, sized, scores.numpy(), groups.int().numpy(), 0.0, threshold)
    return Prepared(call, list)


def _lsnms(boxes, scores, groups, threshold):
    boxes = _apart(boxes, groups)
    return Prepared(partial(need("lsnms").nms, (boxes - boxes.min()).numpy(), scores.numpy(), threshold))


def _powerboxes(function, boxes, scores, groups, threshold):
    nms = getattr(need("powerboxes"), function)
    return Prepared(partial(nms, _apart(boxes, groups).numpy(), scores.double().numpy(), threshold, 0.0))


def _runtime(operator, boxes, scores, groups, threshold):
    call = operator(_apart(boxes, groups)[None], scores[None, :, None], 0.0, threshold, len(scores))
    return Prepared(call, lambda rows: rows[:, 2].tolist())


# An operator takes boxes [N, A, 4] and scores [N, A, C]. It lets every box compete in every class, keeps up
# to `limit` per class, and gives a call whose result has the rows (image, class, box).


def _onnxruntime(boxes, scores, score_threshold, iou_threshold, limit):
    runtime, helper = need("onnxruntime"), need("onnx.helper")
    inputs = {"boxes": boxes.contiguous().numpy(), "scores": scores.mT.contiguous().numpy()}
    constants = {
        "limit": np.int64(limit),
        "iou": np.float32(iou_threshold),
        "score_threshold": np.float32(score_threshold),
    }
    graph = helper.make_graph(
        [helper.make_node("NonMaxSuppression", [*inputs, *constants], ["kept"])],
        "nms",
        [
            helper.make_tensor_value_info(name, helper.TensorProto.FLOAT, x.shape)
            for name, x in inputs.items()
        ],
        [helper.make_tensor_value_info("kept", helper.TensorProto.INT64, None)],
        [need("onnx.numpy_helper").from_array(np.array([x]), name) for name, x in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 11)], ir_version=7)
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = runtime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return lambda: session.run(None, inputs)[0]


def _openvino(boxes, scores, score_threshold, iou_threshold, limit):
    openvino, opset = need("openvino"), need("openvino.opset9")
    inputs = [boxes.contiguous().numpy(), scores.mT.contiguous().numpy()]
    parameters = [opset.parameter(x.shape, np.float32) for x in inputs]
    constants = [np.int64(limit), np.float32(iou_threshold), np.float32(score_threshold)]
    node = opset.non_max_suppression(
        *parameters, *map(opset.constant, constants), sort_result_descending=False
    )
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    model = openvino_core().compile_model(openvino.Model([node.output(0)], parameters), "CPU", settings)
    request = model.create_infer_request()
    for number, x in enumerate(inputs):
        request.set_input_tensor(number, openvino.Tensor(x))
    return lambda: request.infer(share_outputs=True)[0]


OPERATORS = {"onnxruntime": _onnxruntime, "OpenVINO": _openvino}
LIST_PEERS = {
    "torchvision": partial(_torchvision, "batched_nms"),
    "torchvision, by offsets": partial(_torchvision, "_batched_nms_coordinate_trick"),
    "torchvision, by class": partial(_torchvision, "_batched_nms_vanilla"),
    **{name: partial(_runtime, operator) for name, operator in OPERATORS.items()},
    "OpenCV": _opencv,
    "lsnms": _lsnms,
    "powerboxes": partial(_powerboxes, "nms"),
    "powerboxes, R-tree": partial(_powerboxes, "rtree_nms"),
}


def assert_nearly_same(found, expected):
    """Peers round coordinates and order ties in their own ways, which changes a few decisions."""
    assert len(set(found) ^ set(expected)) <= 0.02 * len(expected)


def rows_of(found):
    """The (image, class, box) of our ``Detections``."""
    image, place = (found.labels >= 0).nonzero(as_tuple=True)
    rows = torch.stack([image, found.labels[image, place], found.indices[image, place]], 1)
    return [*map(tuple, rows.tolist())]


@functools.cache
def real_output(data_dir, name):
    """``boxes [N, A, 4]`` and ``scores [N, A, C]`` of a trained detector, before NMS."""
    with np.load(data_dir / "prenms" / f"{name}.npz") as file:
        return torch.from_numpy(file["boxes"]), torch.from_numpy(file["scores"])


def passing(scores, score_threshold, multi_label):
    """The boxes, classes and scores of the candidates in one image's ``scores [A, C]``."""
    if not multi_label:
        best = scores.amax(1)
        index = (best > score_threshold).nonzero()[:, 0]
        return index, scores[index].argmax(1), best[index]
    index, label = (scores > score_threshold).nonzero(as_tuple=True)
    return index, label, scores[index, label]


def batch_peer(name, boxes, scores, score_threshold, iou_threshold, max_detections, multi_label):
    """A peer of ``multiclass_nms``. Its answer is the rows (image, class, box)."""
    if name in OPERATORS:
        call = OPERATORS[name](boxes.float(), scores.float(), score_threshold, iou_threshold, max_detections)

        def best_rows(rows):
            rows = torch.tensor(rows)
            rows = rows[scores[rows[:, 0], rows[:, 2], rows[:, 1]].argsort(descending=True, stable=True)]
            return torch.cat([rows[rows[:, 0] == i][:max_detections] for i in range(len(scores))]).tolist()

        return Prepared(call, best_rows)

    if name == "Ultralytics":
        need("torchvision")  # without it, ultralytics takes a slower NMS
        sized = [(boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]]
        prediction = torch.cat([*sized, scores], 2).mT.contiguous()
        call = partial(need("ultralytics.utils.nms").non_max_suppression, prediction, score_threshold)
        call = partial(call, iou_threshold, multi_label=multi_label, max_det=max_detections, max_time_img=60)
        return Prepared(
            call,
            lambda _: [
                [image, int(label), box]
                for image, (found, index) in enumerate(zip(*call(return_idxs=True), strict=True))
                for label, box in zip(found[:, 5].tolist(), index.flatten().tolist(), strict=True)
            ],
        )

    # A list peer needs PyTorch to filter for it. It is not charged for gathering and converting the boxes.
    images = {}
    for image in range(len(scores)):
        index, label, score = passing(scores[image], score_threshold, multi_label)
        if len(index):
            peer = LIST_PEERS[name](boxes[image, index].float(), score.float(), label, iou_threshold)
            images[image] = peer, label.tolist(), index.tolist()

    def filter_and_suppress():
        for image in scores:
            passing(image, score_threshold, multi_label)
        return [peer.call() for peer, _, _ in images.values()]

    return Prepared(
        filter_and_suppress,
        lambda results: [
            [image, label[i], index[i]]
            for (image, (peer, label, index)), result in zip(images.items(), results, strict=True)
            for i in peer.read(result)[:max_detections]
        ],
    )
