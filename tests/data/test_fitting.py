"""Letterboxing and stretching."""

import numpy as np
import pytest
from PIL import Image

from yolo_fast.data import Sample
from yolo_fast.data.augment import Augmentation
from yolo_fast.data.batches import BatchSpec, Scenes
from yolo_fast.data.fitting import InputTransform

BOX = np.array([[100.0, 50, 700, 300]])


@pytest.fixture
def image():
    image = Image.new("RGB", (1000, 333))
    image.paste("white", (100, 50, 700, 300))
    return image


@pytest.mark.parametrize(("letterbox", "inner"), [(True, (107, 320)), (False, (320, 320))])
def test_a_box_is_mapped_in_and_back(image, letterbox, inner):
    transform = InputTransform((333, 1000), (320, 320), letterbox)
    assert transform.inner == inner
    drawn = transform.apply(image).convert("L").point(lambda value: 255 * (value > 128)).getbbox()
    assert np.abs(transform.to_canvas(BOX) - drawn).max() <= 0.5
    assert np.abs(transform.to_image(transform.to_canvas(BOX)) - BOX).max() < 1e-9


@pytest.mark.parametrize("seeds", [None, [(0,)]], ids=["evaluation", "training"])
def test_batches_are_stretched_too(image, tmp_path, seeds):
    image.save(tmp_path / "a.jpg")
    sample = Sample(tmp_path / "a.jpg", (333, 1000), BOX, np.array([0]), *np.zeros((2, 1), bool))
    images, rows = Scenes([sample], (64, 64), False, Augmentation(*[0] * 8))[BatchSpec([0], (64, 64), seeds)]
    assert rows[0, 2:].tolist() == pytest.approx([0.4, 175 / 333, 0.6, 250 / 333])
    assert (images > 128).float().mean() == pytest.approx(0.6 * 250 / 333, abs=0.02)
