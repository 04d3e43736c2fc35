"""Data sets as real tools lay them out."""

import re
from pathlib import Path

import pytest
from data_files import BOX
from exports import EXPORTS

from yolo_fast.data import load_dataset


@pytest.mark.parametrize("name", EXPORTS)
def test_an_export_gives_its_own_splits_and_lists_the_other_images(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    expected = EXPORTS[name]()
    dataset = load_dataset(tmp_path)
    for split, images in expected.items():
        assert sorted(sample.path for sample in dataset.split(split)) == sorted(
            map(tmp_path.joinpath, images)
        )
    assert list(dataset.splits) == (["train", "val"] if "all" in expected else list(expected))
    assert dataset.made_validation == ("all" in expected)
    assert all(sample.boxes.tolist() == [BOX] for sample in dataset.split("all"))
    assert dataset.names in (["nut"], ["0"])
    images = {path.as_posix() for path in Path().rglob("*") if re.search(r"\.(jpg|png)$", path.name)}
    assert images <= {case for cases in [*expected.values(), *dataset.notes.values()] for case in cases}
