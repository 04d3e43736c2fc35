"""Resuming from a last.pt that was rewritten by hand. tests/support/fuzz_commands.py tries random edits."""

import math
import shutil
import sys

import pytest
import torch
from runs import fail_at, same_weights, tiny, train

from yolo_fast.training.optimiser import Optimiser


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)


@pytest.fixture(scope="module")
def stopped(shapes, tmp_path_factory):
    """A run that was cut off in the last of three epochs, of one step each."""
    out = tmp_path_factory.mktemp("stopped")
    with pytest.MonkeyPatch.context() as patch:
        fail_at(patch, Optimiser, "step", 3, KeyboardInterrupt)
        with pytest.raises(KeyboardInterrupt):
            train(shapes, tiny("v3"), out, epochs=3, batch_size=len(shapes.split("train")))
    return out


def rewritten(stopped, out, change):
    content = torch.load(shutil.copytree(stopped, out) / "last.pt", weights_only=True)
    change(content)
    torch.save(content, out / "last.pt")
    return out


def optimiser(content):
    return content["training"]["optimiser"]["optimiser"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: c["training"]["options"].update(epochs=9), "a run of another length"),
        (lambda c: c["training"]["options"].update(colour=1), "colour"),
        (lambda c: c["training"].pop("data"), "lacks 'data'"),
        (lambda c: c["training"].update(data_options={"quiet": True}), "data_options"),
        (lambda c: c["training"]["history"].clear(), "steps do not fit"),
        (lambda c: c["training"]["history"].pop(), "steps do not fit"),
        (lambda c: c["training"]["history"].reverse(), "row 1"),
        (lambda c: c["training"]["history"][0].pop("val_map75"), "lacks 'val_map75'"),
        (lambda c: optimiser(c)["state"][0].update(exp_avg=torch.zeros(1)), "exp_avg does not fit"),
        (lambda c: optimiser(c)["state"][0]["exp_avg_sq"].fill_(-1), "exp_avg_sq does not fit"),
        (lambda c: optimiser(c)["param_groups"][0].update(eps=0), "settings"),
        (lambda c: c["weights"]["blocks.0.0.weight"].fill_(math.nan), "not finite"),
        (lambda c: c.update(names=["circle", "square", "wedge"]), "class names"),
    ],
)
@pytest.mark.filterwarnings("ignore:these classes")
def test_a_state_that_no_run_saves_is_refused_and_nothing_is_lost(shapes, stopped, tmp_path, change, message):
    out = rewritten(stopped, tmp_path / "run", change)
    before = {path: path.read_bytes() for path in out.glob("[!.]*")}
    with pytest.raises(ValueError, match=f"last.pt is damaged.*{message}"):
        train(shapes, out=out, resume=True)
    assert {path: path.read_bytes() for path in out.glob("[!.]*")} == before


def test_moments_in_another_memory_format_give_the_same_weights(shapes, stopped, tmp_path):
    def make_contiguous(content):
        for moments in optimiser(content)["state"].values():
            moments.update({name: moment.contiguous() for name, moment in moments.items()})

    runs = [rewritten(stopped, tmp_path / "a", make_contiguous), shutil.copytree(stopped, tmp_path / "b")]
    assert same_weights(*(train(shapes, out=out, resume=True).out / "last.pt" for out in runs))
