"""Small videos, made of a data set's images."""

import numpy as np
import pytest

from yolo_fast.data import read_image


def write_video(path, images, codec="mpeg4", rotation=0, **options):
    av = pytest.importorskip("av")
    with av.open(f"file:{path}", "w", options=options) as container:
        stream = container.add_stream(codec, 10, bit_rate=10**6)
        stream.codec_context.height, stream.codec_context.width = images[0].shape[:2]
        stream.codec_context.pix_fmt = {"mjpeg": "yuvj420p", "png": "rgb24"}.get(codec, "yuv420p")
        if rotation:
            stream.set_display_rotation(rotation)
        for image in images:
            container.mux(
                stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(image), format="rgb24"))
            )
        container.mux(stream.encode())
    return path


def read_video(path):
    with pytest.importorskip("av").open(f"file:{path}") as container:
        return [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]


def pictures(dataset, count=10, size=(96, 72)):
    samples = dataset.split("train")
    return [np.array(read_image(samples[i % len(samples)].path).resize(size)) for i in range(count)]


def assert_same(found, expected, atol=0.01):
    """Two ``ImageDetections``, of which there are some."""
    assert len(expected.labels)
    assert found.labels.tolist() == expected.labels.tolist()
    np.testing.assert_allclose(found.boxes, expected.boxes, atol=atol)
    np.testing.assert_allclose(found.scores, expected.scores, atol=atol / 10)
