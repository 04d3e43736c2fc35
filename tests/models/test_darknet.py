import struct
import subprocess
import sys

import darknet_files
import numpy as np
import pytest
import torch
from darknet_files import CONV, CONV_FLOATS, HEADER, LAST, LAST_FLOATS, NET, V1, V2, V3, V7, YOLO
from torch.nn import functional

from yolo_fast import YOLOv1, YOLOv2, YOLOv3, geometry, ops
from yolo_fast.models import Network, load_darknet, load_darknet_weights


@pytest.fixture
def load(tmp_path):
    """``load(text, floats)`` writes the two files and loads them. ``floats`` is an array or a count."""

    def write_and_load(text, floats=None, header=HEADER, **options):
        cfg, weights = tmp_path / "model.cfg", tmp_path / "model.weights"
        cfg.write_bytes(text if isinstance(text, bytes) else text.encode())
        if floats is None:
            return load_darknet(cfg)
        values = np.linspace(0.1, 1, floats) if isinstance(floats, int) else np.asarray(floats)
        weights.write_bytes(header + values.astype("<f4").tobytes())
        return load_darknet(cfg, weights, **options)

    return write_and_load


@pytest.fixture(params=["yolo-fastest-1.1", "yolo-fastest-voc"])
def trained(request, data_dir):
    """A trained model, its ``pred`` for an image, and what OpenCV made of the same."""
    stem = data_dir / "darknet" / request.param
    model, opencv = load_darknet(f"{stem}.cfg", f"{stem}.weights"), np.load(f"{stem}.opencv.npz")
    with torch.no_grad():
        return model, model(torch.from_numpy(opencv["image_rgb_u8"]).permute(2, 0, 1)[None] / 255), opencv


def test_raw_heads_match_opencv(trained):
    model, pred, opencv = trained
    assert (model.head.strides, model.head.masks) == ((32, 16), ((3, 4, 5), (0, 1, 2)))
    expected = [torch.from_numpy(opencv[name]) for name in ("head0", "head1")]
    torch.testing.assert_close(pred, expected, rtol=0, atol=1e-3)


def opencv_rows(opencv):
    """Normalised (cx, cy, w, h, objectness, scores), in the order of ``decode``."""
    levels = torch.from_numpy(opencv["opencv_decoded"]).split([10 * 10 * 3, 20 * 20 * 3])
    return torch.cat([level.unflatten(0, (-1, 3)).transpose(0, 1).flatten(0, 1) for level in levels])


def as_opencv(boxes):
    return torch.cat([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]], 1) / 320


def test_decoded_boxes_match_opencv(trained):
    model, pred, opencv = trained
    (boxes, scores), rows = (x[0] for x in ops.decode(pred, model.head)), opencv_rows(opencv)
    torch.testing.assert_close(as_opencv(boxes), rows[:, :4], rtol=0, atol=1e-3)
    assert rows[:, 5:].max() > 0.5
    torch.testing.assert_close(scores * (scores > 0.2), rows[:, 5:], rtol=0, atol=1e-3)  # OpenCV's own cut


def test_detections_match_opencv(trained):
    model, pred, opencv = trained
    rows = opencv_rows(opencv)
    found = ops.detect(pred, model.head, score_threshold=0.2, iou_threshold=1, multi_label=True)
    boxes, scores, labels, indices = (x[0, : found.counts[0]] for x in found[:4])
    assert sorted(torch.stack([indices, labels], 1).tolist()) == rows[:, 5:].nonzero().tolist()
    torch.testing.assert_close(as_opencv(boxes), rows[indices, :4], rtol=0, atol=1e-3)
    torch.testing.assert_close(scores, rows[indices, 5 + labels], rtol=0, atol=1e-3)


def test_heads_come_from_the_cfg(load):
    assert load(V1).head == YOLOv1.darknet(num_classes=1, grid_size=2, boxes_per_cell=1)
    assert load(V2).head == YOLOv2(3, anchors=[(4, 2)], stride=4, rescore=False)
    assert load(V3).head == YOLOv3(1, [(1, 2), (3, 4)], [(0, 1)], [2], ignore_threshold=0.5)


def test_a_tree_is_found_from_darknets_folder(load, tmp_path):
    text = V2 + "tree=data/9k.tree\n"
    with pytest.raises(ValueError, match=r"tree=data/9k\.tree: there is no such file"):
        load(text)
    (tmp_path / "9k.tree").write_text("thing -1\ncat 0\ndog 0\n")
    assert load(text).head.tree == (-1, 0, 0)


@pytest.mark.parametrize("version", [(0, 1), (0, 2), (1001, 0)])
def test_arrays_are_read_in_darknets_order(load, version):
    generator, stored = torch.Generator().manual_seed(0), []

    def take(*shape, positive=False):
        values = torch.randn(shape, generator=generator)
        stored.append(values.abs() + 0.5 if positive else values)
        return stored[-1]

    def norm(n):
        scale, mean, variance = take(n), take(n), take(n, positive=True)
        return lambda x, bias: functional.batch_norm(x, mean, variance, scale, bias, eps=1e-6)

    def matrix(outputs, inputs):
        return take(inputs, outputs) if version[0] > 1000 else take(outputs, inputs).T

    images = torch.rand(2, 3, 8, 8, generator=generator)
    bias, normalise, weight = take(4), norm(4), take(4, 3, 3, 3)
    x = functional.leaky_relu(normalise(functional.conv2d(images, weight, stride=2, padding=1), bias), 0.1)
    x = functional.pad(norm(4)(x, None), (1, 1, 1, 1))
    bias, weight = take(2, 4, 4), take(4, 4, 2, 4, 3, 3)
    x = bias + torch.einsum("ncyxij,yxocij->noyx", x.unfold(2, 3, 1).unfold(3, 3, 1), weight)
    bias, weight, normalise = take(5), matrix(5, 32), norm(5)
    x = normalise(x.flatten(1) @ weight, bias).relu()
    expected = take(24) + x @ matrix(24, 5)

    header = struct.pack("<3iq" if version == (0, 2) else "<4i", *version, 0, 7)
    model = load(V1, torch.cat([values.flatten() for values in stored]).numpy(), header)
    torch.testing.assert_close(model(images), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("text", [V1, V2, V3], ids=["v1", "v2", "v3"])
def test_a_loaded_model_is_rebuilt_and_fine_tuned(load, text):
    model, images = load(text), torch.rand(2, 3, 8, 8)
    rebuilt = Network.from_description(model.describe()).eval()
    rebuilt.load_state_dict(model.state_dict())
    torch.testing.assert_close(rebuilt(images), model(images), rtol=0, atol=0)
    tuned = model.with_head(num_classes=6)
    tuned.head.geometry_of([p.shape for p in geometry.as_tensors(tuned(images))], (8, 8))
    torch.testing.assert_close(tuned.blocks[0].state_dict(), model.blocks[0].state_dict())


def test_a_backbone_loads_only_on_request(load):
    with pytest.raises(ValueError, match=r"layer 1 \(Conv\) is cut off.*backbone_only=True"):
        load(V3, CONV_FLOATS)
    assert load(V3, CONV_FLOATS, backbone_only=True).blocks[0][0].weight.flatten()[-1] == 1
    with pytest.raises(ValueError, match=r"layer 1 \(Conv\) is cut off$"):
        load(V3, CONV_FLOATS + 1, backbone_only=True)


@pytest.mark.parametrize(
    ("floats", "options", "message"),
    [
        (CONV_FLOATS + LAST_FLOATS - 1, {}, "truncated"),
        (CONV_FLOATS + LAST_FLOATS + 1, {}, "for another network"),
        (0, {"backbone_only": True}, "truncated"),
        (0, {"header": b""}, "only 0 bytes"),
        (9, {"header": b"<!DOCTYPE html>"}, "not a darknet .weights file"),
        (-np.ones(CONV_FLOATS + LAST_FLOATS), {}, r"layer 0 \(Conv\) gets an impossible variance"),
    ],
)
def test_weights_that_do_not_fit_are_named(load, floats, options, message):
    with pytest.raises(ValueError, match=rf"model\.weights.*{message}"):
        load(V3, floats, **options)


def test_a_damaged_file_leaves_the_network_as_it_was(load, tmp_path):
    model = load(V3)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    values = np.array([1] * (CONV_FLOATS + LAST_FLOATS - 1) + [np.nan], "<f4")
    (tmp_path / "nan.weights").write_bytes(bytes(16) + values.tobytes())
    with pytest.raises(ValueError, match="damaged"):
        load_darknet_weights(model, tmp_path / "nan.weights")
    torch.testing.assert_close(model.state_dict(), before)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (NET + "[lstm]\n", r"line 5: \[lstm\]: this layer is not supported"),
        (
            NET + CONV + "dilation=2\n" + LAST + YOLO,
            r"line 12: \[convolutional\] dilation=2: only dilation=1",
        ),
        (NET + CONV + "stride_x=1\n" + LAST + YOLO, "stride_x=1: this option is not supported"),
        (V2 + "scale_x_y=1.05\n", r"\[region\] scale_x_y=1.05"),
        (V3 + "scale_x_y=0.5\n", "scale_x_y=0.5: expected one number from 1"),
        (V3 + "new_coords=1\n", "new_coords=1: needs a .* activation=logistic"),
        (V7.replace("layers=-3", "layers=-2"), "new_coords=1: a later layer that reads the same input"),
        (NET + CONV + CONV + "[sam]\nfrom=-2\n", r"\[sam\]: a factor per value of 4 x 4 x 4"),
        (NET + CONV + "[scale_channels]\nfrom=0\n", "needs an input of 4 x 1 x 1, got 4 x 4 x 4"),
        (V7.replace("from=-3", "from=-3\nweights_type=per_feature"), "weights_type=per_feature: this option"),
        (V1.replace("softmax=0", "softmax=1"), r"\[detection\] softmax=1"),
        (V3.replace("leaky", "plse"), "activation=plse: not supported"),
        (V3.replace("leaky", ""), "activation=: not supported"),
        (V3.replace("classes=1", "classes=2"), "need 14 inputs, but the layer before gives 12"),
        (V3.replace("num=2", "num=3"), "needs 6 numbers"),
        (V3.replace("mask=0,1", "mask=0,2"), r"\[yolo\]: YOLOv3.masks"),
        (V3.replace("=8", "=9"), "does not divide"),
        (V3.replace("filters=4", "filters=four"), "filters=four: expected numbers"),
        (V3.replace("width=8\n", ""), r"\[net\] width: is missing"),
        (V3 + LAST + YOLO, "output of a detection layer"),
        (V3 + "[route]\nlayers=-2\n" + YOLO.replace("3,4", "3,5"), "anchors=1,2,3,5: differs"),
        (V2.replace("layers=-2", "layers=7"), "source 7 is not an earlier layer"),
        (V2.replace("from=-1", "from=0"), "differ in size"),
        (V3.replace("filters=4", "filters=16000000"), "more than 536,870,912 parameters"),
        (NET + "[dropout]\n" * 5000, "more than 4096 sections"),
        (NET + CONV, "not a detector"),
        ("", r"must begin with a \[net\]"),
        ("version https://git-lfs", "line 1: expected"),
        (V3.encode("utf-16"), "UTF-16"),
    ],
    ids=lambda value: value[-24:] if len(value) < 70 else "",
)
def test_a_cfg_that_would_be_misread_is_refused_by_name(load, text, message):
    with pytest.raises(ValueError, match=rf"model\.cfg.*{message}"):
        load(text)


@pytest.mark.parametrize(
    "saved",
    [
        V3.replace("\n", "\r\n").encode("utf-8-sig"),
        V3.replace("\n", "\r").rstrip().encode(),
        ("# Größe\n; 8 x 8\n" + V3).encode("latin-1"),
        V3.replace("=", "\t= ").replace("\n", "  # a note\n\n  ").encode(),
        (V3.replace("3,4", "3.0,4,") + "classes=9\n").encode(),
    ],
    ids=["windows", "old mac", "latin-1 comment", "spaces and notes", "second key"],
)
def test_a_cfg_as_people_save_it(load, saved):
    assert load(saved).describe() == load(V3).describe()


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory needs Linux")
def test_mutated_files_are_refused_or_run_within_caps_on_time_and_memory():
    printed = subprocess.check_output([sys.executable, darknet_files.__file__, "800"], text=True)
    ran, filled = map(int, printed.split())
    assert ran > filled > 30
