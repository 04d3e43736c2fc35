"""Checkpoints that are old, damaged, or not ours."""

import random
import sys
import types
import zipfile
from pathlib import Path

import pytest
import torch
from runs import tiny, train

from yolo_fast.models import Network, checkpoint


@pytest.fixture
def saved(tmp_path):
    network = tiny("v3", width=32)
    network.letterbox = False
    checkpoint.save(tmp_path / "a.pt", checkpoint.Checkpoint("custom", network, list("abc")))
    return tmp_path / "a.pt"


def test_how_the_input_is_fitted_is_stored_and_version_1_letterboxed(saved):
    assert not checkpoint.load(saved).network.letterbox
    assert checkpoint.load(Path(__file__).parents[1] / "support/checkpoint_v1.pt").network.letterbox


def test_damage_anywhere_is_refused_or_changes_nothing(saved):
    content, whole, rng, refused = saved.read_bytes(), checkpoint.load(saved), random.Random(0), 0
    for _ in range(150):
        at, length = rng.randrange(len(content)), rng.choice([1, 4096])
        rest = rng.choice([b"", *[rng.randbytes(length) + content[at + length :]] * 4])
        saved.write_bytes(content[:at] + rest)
        try:
            found = checkpoint.load(saved)
        except ValueError as error:
            refused += "a.pt is damaged" in str(error)
            continue
        assert found.network.describe() == whole.network.describe()
        torch.testing.assert_close(found.network.state_dict(), whole.network.state_dict(), rtol=0, atol=0)
    assert refused > 130


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda content: content.update(names=["a", "b"]), "2 names for 3 classes"),
        (lambda content: content.update(names={0: "a", 1: "b", 2: "c"}), "a list of strings"),
        (lambda content: content["network"].update(epsilon=-1), "epsilon"),
        (lambda content: content["network"].update(diou_beta=0), "diou_beta"),
        (lambda content: content["network"]["layers"][0].update(stride=0), "stride"),
        (lambda content: content["network"]["layers"][0].update(padding=1.0), "padding"),
        (lambda content: content["network"]["layers"][0].update(filters=2**20), "layers need about"),
        (lambda content: content["network"]["layers"].extend([{"kind": "Output"}] * 2**14), "16,384 layers"),
        (lambda content: content.update(trained_on=7), "trained_on"),
    ],
)
def test_a_file_that_was_rewritten_wrongly_is_refused_when_opened(saved, change, message):
    content = torch.load(saved, weights_only=True)
    change(content)
    torch.save(content, saved)
    with pytest.raises(ValueError, match=f"a.pt is damaged.*{message}"):
        checkpoint.load(saved)


@pytest.mark.parametrize("weights", ["its own", "expanded"])
def test_a_huge_network_is_refused_before_it_is_built(saved, monkeypatch, weights):
    content = torch.load(saved, weights_only=True)
    content["network"]["layers"][1:1] = [
        content["network"]["layers"][0] | {"filters": 2**15, "stride": 1}
    ] * 2
    if weights == "expanded":
        content["weights"]["more"] = torch.zeros(1).expand(2**40)
    torch.save(content, saved)
    monkeypatch.delattr(Network, "_build")
    with pytest.raises(ValueError, match=r"layers need about 9,\d+,\d+,\d+ weights"):
        checkpoint.load(saved)


def test_a_file_that_unpacks_to_a_huge_size_is_refused(saved):
    with zipfile.ZipFile(saved, "a") as archive:
        archive.writestr("archive/zeros", bytes(2**25), zipfile.ZIP_DEFLATED)
    with pytest.raises(ValueError, match="100 times its size"):
        checkpoint.load(saved)


def test_checksums_are_written_whatever_torch_is_set_to(saved):
    torch.serialization.set_crc32_options(False)
    try:
        checkpoint.save(saved, checkpoint.load(saved))
    finally:
        torch.serialization.set_crc32_options(True)
    assert checkpoint.load(saved).names == list("abc")


@pytest.mark.parametrize("module", ["ultralytics.nn.tasks", "models.yolo"])
def test_another_librarys_model_is_named_as_such(tmp_path, monkeypatch, module):
    kind = type("DetectionModel", (), {"__module__": module})
    for name in (module.partition(".")[0], module):
        monkeypatch.setitem(sys.modules, name, types.SimpleNamespace(DetectionModel=kind))
    torch.save({"model": kind()}, tmp_path / "yolo.pt")
    with pytest.raises(ValueError, match=r"yolo\.pt is an Ultralytics or YOLOv5 model.*adapters"):
        checkpoint.load(tmp_path / "yolo.pt")


def test_a_best_pt_of_version_1_gives_what_it_gave_and_starts_a_run(shapes, tmp_path):
    stored = Path(__file__).parents[1] / "support/checkpoint_v1_best.pt"
    opened = checkpoint.load(stored)
    assert opened.names == ["Platelets", "RBC", "WBC"]
    (level,) = opened.network(torch.linspace(0, 1, 3 * 96 * 128).view(1, 3, 96, 128))
    assert level[0, :4, 2, 3].tolist() == pytest.approx([-0.284137, 0.458659, 0.113173, 0.189534], abs=1e-5)
    assert (
        checkpoint.load(train(shapes, None, tmp_path, weights=stored).out / "best.pt").names == shapes.names
    )
