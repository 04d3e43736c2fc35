"""What YOLOv4 and v7 added to darknet: against OpenCV's boxes, and in fine-tuning."""

import math

import numpy as np
import pytest
import torch
from darknet_files import CONV, LAST, MIXED, NET, V3, YOLO
from opencv_boxes import OWN, PUBLISHED, STEP, STORED, as_rows, seeded
from runs import train

from yolo_fast import YOLOv3, heads, ops, training
from yolo_fast.data import write_shapes
from yolo_fast.models import Network, load_darknet


@pytest.fixture
def write(tmp_path):
    def write_cfg(text):
        (tmp_path / "model.cfg").write_text(text)
        return tmp_path / "model.cfg"

    return write_cfg


def assert_matches_opencv(name, pred, head, **options):
    """Both ``decode`` and ``detect``, which here keeps every box."""
    expected = torch.from_numpy(np.load(STORED)[name])
    boxes, scores = (x[0].cpu() for x in ops.decode(pred, head))
    torch.testing.assert_close(as_rows(boxes, scores)[::STEP], expected, rtol=0, atol=1e-3)
    found = ops.detect(pred, head, score_threshold=0, iou_threshold=1, max_detections=len(boxes), **options)
    rows = as_rows(found.boxes[0].cpu(), found.scores[0, :, None].cpu())[found.indices[0].cpu().argsort()]
    torch.testing.assert_close(rows[::STEP], expected, rtol=0, atol=1e-3)


@pytest.mark.backends("cpu", "cuda", "reference")
@pytest.mark.parametrize("name", OWN)
def test_small_networks_match_opencv(write, name, backend, device):
    network, image = seeded(write(OWN[name]))
    rebuilt = Network.from_description(network.describe()).eval()
    rebuilt.load_state_dict(network.state_dict())
    pred = [level.detach().to(device) for level in rebuilt(image)]
    assert_matches_opencv(name, pred, rebuilt.head, backend=backend)


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_networks_match_opencv_and_fine_tune(name, data_dir):
    network, image = seeded(data_dir / f"darknet_cfgs/{name}.cfg")
    pred = network(image)
    assert_matches_opencv(name, pred, network.head)

    rows = torch.tensor([[0, 3, 0.4, 0.6, 0.2, 0.3], [0, 70, 0.5, 0.5, 0.9, 0.8]])
    loss = ops.yolo_loss(pred, rows, network.head, backend="cpu")
    torch.testing.assert_close(loss, ops.yolo_loss(pred, rows, network.head, backend="reference"))
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(network.parameters(), 1)  # every weight has a gradient
    assert all(weight.grad is not None for weight in network.parameters())
    torch.optim.SGD(network.parameters(), 0.01 * loss.item() / norm.item()).step()  # 1% less, were it linear
    with torch.no_grad():
        assert ops.yolo_loss(network(image), rows, network.head, backend="cpu") < loss


def test_a_cfg_with_both_options_learns_to_detect(write, tmp_path):
    body = NET.replace("=8", "=48") + CONV.replace("filters=4", "filters=32") * 3
    body += CONV.replace("filters=4", "filters=32").replace("stride=2", "stride=1")
    cfg = write(body + LAST.replace("linear", "logistic") + YOLO + "scale_x_y=2\nnew_coords=1\n")
    shapes = write_shapes(tmp_path / "data", train=160, val=16, test=32, size=48)
    result = train(shapes, cfg, tmp_path / "run", epochs=16, mosaic=0, learning_rate=0.01, backend="cpu")
    assert result.score > 0.5
    best = training.load_detector(result.out / "best.pt", device="cpu")
    assert (best.head.scale_x_y, best.head.new_coords) == ((2,), (True,))
    assert training.evaluate(best, shapes)["map50"] == result.score


def test_training_leaves_out_an_anchor_that_is_on_no_level(write, shapes, tmp_path):
    """Boxes nearest to it would have no slot. The weights of such a run fit the .cfg again."""
    first = train(shapes, write(MIXED), tmp_path / "first", anchors="keep").out / "best.pt"
    again = train(shapes, write(MIXED), tmp_path / "again", weights=first).out / "best.pt"
    for path in (first, again):
        head = training.load_detector(path).head
        assert (head.anchors, head.masks) == (((9, 7), (14, 20), (30, 24)), ((1, 2), (0, 1)))


def test_scale_wh_gives_each_position_a_factor(write):
    gate = "[convolutional]\nfilters=1\nactivation=logistic\n[scale_channels]\nfrom=-2\nscale_wh=1\n"
    network, image = load_darknet(write(NET + CONV + gate + LAST + YOLO)), torch.rand(1, 3, 8, 8)
    features = network.blocks[0](image)
    expected = network.blocks[3](features * network.blocks[1](features))
    torch.testing.assert_close(network(image)[0], expected)


def test_neutral_options_give_the_plain_head(write):
    assert load_darknet(write(V3 + "scale_x_y=1\nnew_coords=0\n")).head == load_darknet(write(V3)).head


def test_a_spec_from_before_these_fields_opens():
    fields = (("num_classes", 2), ("anchors", ((4, 6),)), ("masks", ((0,),)), ("strides", (8,)))
    spec = repr(("YOLOv3", (*fields, ("ignore_threshold", 0.7), ("truth_threshold", 1.0))))
    assert heads.from_spec(spec) == YOLOv3(2, [(4, 6)], [(0,)], [8])


@pytest.mark.parametrize(
    "fields",
    [{"scale_x_y": bad} for bad in (0.9, math.nan, 1e30, "2", (1, 2), (), (1, None, 1))]
    + [{"new_coords": bad} for bad in (1, "yes", (True, False))],
    ids=str,
)
def test_bad_values_are_refused_by_name(fields):
    with pytest.raises(ValueError, match=f"YOLOv3.{next(iter(fields))} must be"):
        YOLOv3(**fields)
