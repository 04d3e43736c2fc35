"""Darknet's models get the input, the names and the weights that darknet gives them."""

import numpy as np
import pytest
import torch
from darknet_files import HEADER
from label_files import put
from PIL import Image
from runs import train

from yolo_fast import models, training
from yolo_fast.evaluation.classes import match_classes

DOWN = "[convolutional]\nbatch_normalize=1\nfilters=8\nsize=3\nstride=4\npad=1\nactivation=leaky\n"


def write_cfg(path, classes=2, net="", yolo=""):
    """A detector of two levels at 64 px, each with an anchor of 30 x 30."""
    level = (
        f"[convolutional]\nfilters={5 + classes}\nactivation=linear\n"
        f"[yolo]\nmask=0\nanchors=30,30\nnum=1\nclasses={classes}\n{yolo}\n"
    )
    text = f"[net]\nwidth=64\nheight=64\n{net}\n{DOWN}{DOWN}{level}[route]\nlayers=-3\n{DOWN}{level}"
    return put(path, text)


def write_model(folder, classes=2, name="m", **lines):
    """That .cfg, with small weights beside it, which make it give about its anchor everywhere."""
    cfg = write_cfg(folder / f"{name}.cfg", classes, **lines)
    count = sum(x.numel() for x in models.load_darknet(cfg).state_dict().values() if x.dim())
    values = np.random.default_rng(0).uniform(0.005, 0.015, count).astype("<f4")
    put(cfg.with_suffix(".weights"), HEADER + values.tobytes())
    return cfg


@pytest.mark.parametrize(("net", "height"), [("", 30), ("letter_box=0", 30), ("letter_box=1", 60)])
def test_an_image_is_stretched_unless_the_cfg_letterboxes(tmp_path, net, height):
    detector = training.load_detector(write_model(tmp_path, net=net))
    boxes = detector(Image.new("RGB", (128, 64)), score_threshold=0.1, iou_threshold=1).boxes
    assert (boxes[:, 2:] - boxes[:, :2]).max(0).tolist() == pytest.approx([60, height], rel=0.05)


@pytest.mark.parametrize("letterbox", [0, 1])
def test_fine_tuning_keeps_how_the_input_is_fitted(tmp_path, shapes, letterbox):
    cfg = write_model(tmp_path, net=f"letter_box={letterbox}\nchannels=1")
    first = train(shapes, None, tmp_path / "a", weights=cfg.with_suffix(".weights")).out / "best.pt"
    second = train(shapes, None, tmp_path / "b", weights=first).out / "best.pt"
    assert training.load_detector(second).network.letterbox == letterbox


@pytest.mark.parametrize(
    ("lines", "beta"),
    [
        ("", None),
        ("nms_kind=default\nbeta_nms=2", None),
        ("nms_kind=greedynms\nbeta_nms=2", 0.6),
        ("nms_kind=diounms\nbeta_nms=2", 2),
        ("nms_kind=diounms", 0.6),
    ],
)
def test_the_cfgs_kind_of_nms_is_kept(tmp_path, lines, beta):
    network = models.load_darknet(write_cfg(tmp_path / "m.cfg", yolo=lines)).with_head(num_classes=5)
    assert models.Network.from_description(network.describe()).diou_beta == beta


def test_the_cfgs_kind_of_nms_is_followed(tmp_path):
    """Neighbouring boxes have an IoU of 0.30, and a DIoU of 0.07."""
    detector = training.load_detector(write_model(tmp_path, yolo="nms_kind=greedynms"))
    own, plain = (
        len(detector(Image.new("RGB", (64, 64)), score_threshold=0.1, iou_threshold=0.25, **options).boxes)
        for options in ({}, {"overlap": "iou"})
    )
    assert own > 14 > plain


def test_a_network_of_one_channel_sees_the_grey_image(tmp_path):
    network = training.load_detector(write_model(tmp_path, net="channels=1"), device="cpu").network
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), dtype=np.uint8))
    seen = []
    network.blocks[0].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    network(torch.tensor(np.array(image)).permute(2, 0, 1)[None] / 255)
    assert np.abs(255 * seen[0][0, 0].numpy() - np.array(image.convert("L"))).max() < 0.51
    with pytest.raises(ValueError, match="takes 4 channels"):
        training.load_detector(write_model(tmp_path, net="channels=4"))


@pytest.mark.parametrize(("stored", "wanted"), [(80, 3), (1, 3)])
def test_an_edited_cfg_starts_from_the_full_weights(tmp_path, shapes, stored, wanted):
    original = write_model(tmp_path, stored)
    edited, weights = write_cfg(tmp_path / "mine.cfg", wanted), original.with_suffix(".weights")
    with pytest.warns(UserWarning, match=f"weights for {stored} classes"):
        run = train(shapes, edited, tmp_path / "run", weights=weights, learning_rate=1e-12)
    tuned, trained = (
        training.load_detector(run.out / "best.pt", device="cpu").network,
        models.load_darknet(original, weights),
    )
    for layer in (1, 2, 5, 6):  # the last two come after the first output, which changed its size
        torch.testing.assert_close(tuned.blocks[layer][0].weight[:5], trained.blocks[layer][0].weight[:5])
    with pytest.raises(ValueError, match=f"as if the weights were for {stored} classes"):
        training.load_detector(edited, weights)


@pytest.mark.parametrize(
    ("files", "names"),
    [({"obj.names": "a\nb"}, "ab"), ({"obj.names": "a\nb", "m.names": "c\nd"}, "cd"), ({}, "01")],
)
def test_names_come_from_beside_the_cfg(tmp_path, files, names):
    for name, text in files.items():
        put(tmp_path / name, text)
    assert training.load_detector(write_model(tmp_path)).names == list(names)
    assert training.load_detector(tmp_path / "m.weights").names == list(names)
    assert training.load_detector(tmp_path / "m.cfg", names=["x", "y"]).names == ["x", "y"]


@pytest.mark.parametrize("files", [{"obj.names": "a\nb\nc"}, {"a.names": "a\nb", "b.names": "c\nd"}])
def test_names_in_doubt_are_not_used(tmp_path, files):
    for name, text in files.items():
        put(tmp_path / name, text)
    with pytest.warns(UserWarning, match="--names"):
        assert training.load_detector(write_model(tmp_path)).names == ["0", "1"]


def test_other_spellings_are_matched_by_position_and_named():
    with pytest.warns(UserWarning, match="by position: sofa = couch, tvmonitor = tv$"):
        matched = match_classes(
            ["Cat", "sofa", "dog", "tvmonitor", "cow"], ["cat", "couch", "dog", "tv", "cow"]
        )
    assert matched.tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("model", "data", "matched"),
    [("abx", "abcd", [0, 1, -1]), ("abxy", "abcd", [0, 1, -1, -1]), ("abcex", "abcde", [0, 1, 2, 4, -1])],
    ids=["other counts", "only half agree", "one agrees elsewhere"],
)
def test_other_classes_are_not_matched_by_position(model, data, matched):
    assert match_classes(list(model), list(data)).tolist() == matched
