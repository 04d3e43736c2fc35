"""Augmentation, and the order and shape of batches."""

from dataclasses import fields

import numpy as np
import pytest
from PIL import Image

from yolo_fast.data import DataError
from yolo_fast.data.augment import Augmentation, Scene
from yolo_fast.data.batches import BatchSpec, Loader, Scenes, fitted_canvas, shuffled

NONE = {field.name: 0 for field in fields(Augmentation)}


def scene(channel=0):
    """A box of one pure colour on black, labelled with that colour's channel."""
    image = Image.new("RGB", (120, 80))
    image.paste(tuple(200 * (channel == c) for c in range(3)), (20, 10, 70, 50))
    return Scene(image, np.array([[20.0, 10, 70, 50]]), np.array([channel]))


def test_boxes_follow_their_pixels_through_every_augmentation():
    augment, checked = Augmentation(scale=0.8, stretch=0.3, shift=0.4, saturation=0, exposure=0.1), 0
    for seed in range(200):
        others = iter(
            [scene(1), scene(2), Scene(Image.new("RGB", (9, 9)), np.zeros((0, 4)), np.zeros(0, int))]
        )
        image, boxes, labels = augment(scene(), others.__next__, (96, 128), np.random.default_rng(seed))
        pixels = np.asarray(image, dtype=int)
        for box, label in zip(boxes, labels, strict=True):
            rows, columns = np.nonzero(pixels[..., label] - np.delete(pixels, label, 2).max(2) > 90)
            assert np.abs(box - [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]).max() <= 1
            checked += 1
    assert checked > 200


@pytest.mark.parametrize("name", NONE)
def test_each_augmentation_acts_alone(name):
    def pixels(**chosen):
        result = Augmentation(**NONE | chosen)(scene(), scene, (80, 120), np.random.default_rng(0))
        return np.asarray(result.image)

    assert np.array_equal(pixels(), scene().image)
    assert not np.array_equal(pixels(**{name: 1}), scene().image)


def test_an_epoch_has_every_image_in_full_batches():
    first, second = (shuffled(10, 4, seed=0, epoch=epoch) for epoch in (0, 1))
    assert first.shape == (3, 4, 2)
    assert sorted(first[..., 0].ravel()[:10]) == list(range(10))
    assert not np.array_equal(first, second)


@pytest.mark.parametrize(
    ("sizes", "canvas"),
    [([(480, 640)], (256, 320)), ([(480, 640), (640, 480)], (320, 320)), ([(1000, 10)], (320, 32))],
)
def test_the_input_takes_the_shape_of_the_images(sizes, canvas):
    assert fitted_canvas(sizes * 5, 320, 32) == canvas


def test_an_image_that_vanishes_is_named_from_a_worker(shapes, tmp_path):
    gone = shapes.split("train")[0]._replace(path=tmp_path / "gone.png")
    with pytest.raises(DataError, match=f"^{tmp_path}/gone.png: not a readable image"):
        next(Loader(Scenes([gone], (32, 32), True), workers=1)([BatchSpec([0], (32, 32))]))
