"""Images of every format, depth and size."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from data_files import ROW, photo, text
from PIL import Image

from yolo_fast.data import DataError, load_dataset, read_image

RAMP = np.tile(np.linspace(0, 1, 64), (48, 1))

pytestmark = pytest.mark.usefixtures("empty_folder")


@pytest.mark.parametrize("suffix", ["avif", "jp2", "mpo", "tga", "pcx", "jpe", "pnm", "WEBP"])
def test_every_format_of_pillow_is_an_image(suffix):
    try:
        photo(f"a.{suffix}"), text("a.txt", ROW)
    except (ValueError, OSError):
        pytest.skip("this Pillow lacks the format")
    assert load_dataset(".").split("all")[0].size == (48, 64)


def test_postscript_is_not_run():
    photo("a.jpg", format="EPS")
    # Ultralytics, once imported, answers a file that Pillow cannot identify by importing a HEIF reader.
    with pytest.raises(DataError, match=r"cannot identify|pi_heif"):
        read_image("a.jpg")


@pytest.mark.parametrize("options", [{}, {"progressive": True}], ids=["baseline", "progressive"])
@pytest.mark.parametrize("missing", [1, 2, 20, 200])
def test_a_jpeg_without_its_last_bytes_loads(missing, options):
    whole = np.asarray(read_image(photo("a.jpg", (256, 256), **options)))
    text("a.jpg", Path("a.jpg").read_bytes()[:-missing]), text("a.txt", ROW)
    assert np.abs(np.asarray(read_image("a.jpg"), int) - whole)[:224].mean() < 1
    assert load_dataset(".").split("all")[0].size == (256, 256)


@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
def test_half_an_image_is_refused(name):
    data = photo(name, (256, 256)).read_bytes()
    with pytest.raises(DataError, match="truncated"):
        read_image(text(name, data[: len(data) // 2]))


@pytest.mark.parametrize(
    "pixels",
    [
        (RAMP * 1.01).astype(np.float32),
        (RAMP * 20 + 290).astype(np.float32),
        (RAMP * 4000 + 300).astype(np.float32),
        (RAMP * 2 - 1).astype(np.float32),
        (RAMP * 1e-6).astype(np.float32),
        np.where(np.arange(48)[:, None] == 5, [[np.nan, -3.4e38] * 32], RAMP + 7).astype(np.float32),
        (RAMP * 255).astype(np.int32),
        (RAMP * 2e6 - 1e6).astype(np.int32),
        (RAMP * 4095).astype(np.uint16),
        (RAMP * 300 + 29000).astype(np.uint16),
        np.where(np.arange(48)[:, None] > 40, -9999, RAMP * 20 + 290).astype(np.float32),
        np.where(np.arange(48 * 64).reshape(48, 64) == 999, 65535, RAMP * 4095).astype(np.uint16),
    ],
    ids=lambda pixels: f"{pixels.dtype} from {np.nanmin(pixels):g} to {np.nanmax(pixels):g}",
)
def test_deep_images_keep_their_contrast(pixels):
    Image.fromarray(pixels).save("a.tif")
    assert np.abs(np.asarray(read_image("a.tif"))[0, :, 0] - RAMP[0] * 255).max() <= 3


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize("greys", [(0, 0), (255, 255), (128, 128), (0, 255)])
def test_shapes_on_a_transparent_background_show(mode, greys):
    image = Image.new("RGBA", (64, 48), (*[greys[0]] * 3, 0))
    for at, grey in enumerate(greys):
        image.paste((grey, grey, grey, 255), (10 + 20 * at, 10, 20 + 20 * at, 20))
    image.convert(mode).save("a.png")
    pixels = np.asarray(read_image("a.png"), int)[..., 0]
    assert np.abs(pixels[15, [15, 35]] - pixels[0, 0]).min() > 120


def test_a_black_drawing_on_a_nearly_transparent_background_shows():
    image = Image.new("RGBA", (64, 48), (0, 0, 0, 3))
    image.paste((0, 0, 0, 255), (10, 10, 20, 20)), image.save("a.png")
    assert np.ptp(np.asarray(read_image("a.png"))) > 240


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["a.jpg", "a.tif", "a.png"])
def test_pillows_size_limit_does_not_apply_and_stays_as_it_was(name, monkeypatch):
    photo(name), monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert (read_image(name).size, Image.MAX_IMAGE_PIXELS) == ((64, 48), 100)


def test_an_aerial_photo_loads():
    Image.new("L", (16000, 12000), 90).save("a.jpg"), text("a.txt", ROW)
    assert load_dataset(".").split("all")[0].size == (12000, 16000)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [23_000, 100_000])
def test_an_image_past_the_limit_is_refused_by_its_header(side):
    photo("a.png")
    data = bytearray(Path("a.png").read_bytes())
    data[16:24] = struct.pack(">2I", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    with pytest.raises(DataError, match="larger than the limit of 500,000,000 pixels"):
        read_image(text("a.png", bytes(data)))
