"""timm backbones. No test downloads anything: seeded weights stand in for the published ones."""

import sys

import pytest
import torch
from runs import fail_at, same_weights, train

from yolo_fast import geometry, models, training
from yolo_fast.models import checkpoint
from yolo_fast.training import detection, optimiser
from yolo_fast.training.options import Options

timm = pytest.importorskip("timm")
create_model = timm.create_model

NAME = "test_resnet.r160_in1k"


def published(name, **options):
    """The classifier, or with ``features_only`` its backbone, always with the same weights."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(7)
        classifier, model = create_model(name), create_model(name, **options)
    assert not model.load_state_dict(classifier.state_dict(), strict=False).missing_keys
    return model


@pytest.fixture(autouse=True)
def downloads(monkeypatch):
    """The names of the models whose trained weights were asked for."""
    asked = []

    def create(name, pretrained=False, **options):
        asked.extend([name] * pretrained)
        return (published if pretrained else create_model)(name, **options)

    monkeypatch.setattr(timm, "create_model", create)
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)  # a plot takes longer than these runs
    return asked


# These have ImageNet's mean and deviation, and 0.5 for both with an epsilon of 1e-3 in the batch norms.
@pytest.mark.parametrize("name", ["resnet10t.c3_in1k", "tf_mobilenetv3_small_minimal_100.in1k"])
def test_a_backbone_sees_images_as_its_classifier_does(name):
    network, classifier = models.build("yolov8-small", 3, backbone=name).eval(), published(name).eval()
    models.load_backbone_weights(network)
    images = torch.rand(2, 3, 64, 96, generator=torch.Generator().manual_seed(0))
    config = timm.data.resolve_model_data_config(classifier)
    mean, std = (torch.tensor(config[key])[:, None, None] for key in ("mean", "std"))
    expected = classifier.forward_intermediates(
        (images - mean) / std, indices=[2, 3], intermediates_only=True
    )
    torch.testing.assert_close(network.blocks[0](images)[:2], expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize("model", ["yolov8-small", "yolov1-small", "yolov2-tiny", "yolov3-tiny"])
def test_a_backbone_fits_under_a_network_and_every_weight_learns(model, downloads):
    network = models.build(model, 3, image_size=(64, 96), backbone=NAME)
    pred = geometry.as_tensors(network(torch.rand(2, 3, 64, 96)))
    network.head.geometry_of([tensor.shape for tensor in pred], (64, 96))
    sum(tensor.sum() for tensor in pred).backward()
    # Training in several processes fails on a weight without a gradient.
    assert [name for name, weight in network.named_parameters() if weight.grad is None] == []
    assert downloads == []


def test_a_run_starts_from_the_published_weights_and_its_checkpoint_needs_no_download(
    run, shapes, downloads, monkeypatch
):
    options = ["--epochs", 1, "--size", 64, "--learning-rate", 1e-9, "--device", "cpu"]
    status, printed, errors = run("train", shapes.path, "--backbone", NAME, "--out", "run", *options)
    assert (status, downloads) == (0, [NAME])
    assert NAME in printed + errors
    backbone = checkpoint.load("run/best.pt").network.blocks[0].model
    expected = published(NAME, features_only=True)
    torch.testing.assert_close(dict(backbone.named_parameters()), dict(expected.named_parameters()))

    assert run("eval", "run/best.pt", shapes.path)[0] == 0
    assert run("train", shapes.path, "--weights", "run/best.pt", "--out", "tuned", *options)[0] == 0
    assert downloads == [NAME]

    monkeypatch.setitem(sys.modules, "timm", None)
    status, _, errors = run("eval", "run/best.pt", shapes.path)
    assert status == 1
    assert 'pip install "yolo_fast[timm]"' in errors


def test_a_resumed_run_ends_with_the_same_weights(shapes, tmp_path, downloads, monkeypatch):
    options = {"backbone": NAME, "epochs": 2, "size": 64}
    train(shapes, out=tmp_path / "whole", **options)
    fail_at(monkeypatch, detection.Detection, "validate", 2, KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        train(shapes, out=tmp_path / "cut", **options)
    with pytest.raises(ValueError, match=f"was started with backbone={NAME}"):
        train(shapes, out=tmp_path / "cut", resume=True, backbone="resnet18")
    train(shapes, out=tmp_path / "cut", resume=True)
    assert same_weights(tmp_path / "whole/last.pt", tmp_path / "cut/last.pt")
    assert downloads == [NAME, NAME]


def test_the_backbone_learns_at_a_tenth_of_the_rate():
    network = models.build("yolov8-small", 3, backbone=NAME)
    weights = [network.backbone_parameters()[0], network.blocks[2][0].weight]
    before = [weight.detach().clone() for weight in weights]
    optimiser.Optimiser(network, Options(warmup=0), torch.float32).step(sum(map(torch.sum, weights)), 0)
    moved = [(old - new).mean().item() for old, new in zip(before, weights, strict=True)]
    assert moved == pytest.approx([optimiser.RATE / 10, optimiser.RATE], rel=0.01)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"backbone": "resnet81"}, "timm has no model 'resnet81'"),
        ({"backbone": "hf-hub:timm/resnet18"}, "timm has no model"),
        ({"backbone": "resnet18.no_such_tag"}, "no_such_tag"),
        ({"backbone": "test_vit"}, r"at strides \[8, 16, 32\], and the backbone test_vit has them at \[16\]"),
        ({"backbone": 18}, "backbone must be a name"),
        ({"backbone": NAME, "weights": "best.pt"}, "bring their own backbone"),
        ({"backbone": NAME, "model": "yolov4.cfg"}, "bring their own backbone"),
    ],
)
def test_a_backbone_that_cannot_be_used_is_refused_before_any_download(
    shapes, tmp_path, downloads, arguments, message
):
    with pytest.raises(ValueError, match=message):
        train(shapes, out=tmp_path / "run", **arguments)
    assert (downloads, list(tmp_path.iterdir())) == ([], [])


def test_a_failed_download_is_a_message(run, shapes, monkeypatch):
    def create(name, pretrained=False, **options):
        if pretrained:
            raise RuntimeError("no connection")
        return create_model(name, **options)

    monkeypatch.setattr(timm, "create_model", create)
    status, _, errors = run("train", shapes.path, "--backbone", NAME)
    assert status == 1
    assert f"could not load the trained weights of {NAME}: no connection" in errors


def test_a_checkpoint_cannot_make_timm_fetch_a_model(tmp_path):
    network = models.build("yolov8-small", 1, backbone=NAME)
    checkpoint.save(tmp_path / "m.pt", checkpoint.Checkpoint("m", network, ["a"]))
    content = torch.load(tmp_path / "m.pt", weights_only=True)
    content["network"]["layers"][0]["name"] = f"local-dir:{tmp_path}"
    torch.save(content, tmp_path / "m.pt")
    with pytest.raises(ValueError, match="timm has no model"):
        training.load_detector(tmp_path / "m.pt")


def test_a_checkpoint_that_names_a_larger_backbone_than_it_holds_is_refused(tmp_path):
    network = models.build("yolov8-small", 3, backbone=NAME)
    checkpoint.save(tmp_path / "a.pt", checkpoint.Checkpoint("a", network, list("abc")))
    content = torch.load(tmp_path / "a.pt", weights_only=True)
    content["network"]["layers"][0]["name"] = "resnet152"
    torch.save(content, tmp_path / "a.pt")
    with pytest.raises(ValueError, match="layers need about"):
        checkpoint.load(tmp_path / "a.pt")
