"""Fixtures for tests that run the commands."""

import pytest
from runs import tiny, train

from yolo_fast.cli import main


@pytest.fixture
def empty_folder(tmp_path, monkeypatch):
    """Works in an empty folder, whose parent is the test's own too."""
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Runs a command in an empty folder, and gives its status, output and errors."""
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        capsys.readouterr()
        return main([str(argument) for argument in arguments]), *capsys.readouterr()

    return call


@pytest.fixture(scope="session")
def best(shapes, tmp_path_factory):
    return (
        train(shapes, tiny("v8"), tmp_path_factory.mktemp("run"), epochs=15, learning_rate=0.02).out
        / "best.pt"
    )
