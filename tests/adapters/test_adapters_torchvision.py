import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import libraries
import pytest
import torch
from doc_examples import run_examples

from yolo_fast import ops
from yolo_fast.adapters.torchvision import accelerate, restore

torchvision = pytest.importorskip("torchvision")

IMAGES = list(torch.rand(2, 3, 64, 64, generator=torch.Generator().manual_seed(0)))


@pytest.fixture
def calls(monkeypatch):
    """The number of boxes in each call of our NMS."""
    sizes, real = [], ops.batched_nms
    monkeypatch.setattr(
        ops, "batched_nms", lambda boxes, *rest: sizes.append(len(boxes)) or real(boxes, *rest)
    )
    return sizes


@pytest.mark.parametrize(
    ("name", "calls_an_image"), [("FasterRCNN", 2), ("RetinaNet", 1), ("FCOS", 1), ("SSD", 1)]
)
def test_one_model_gets_our_nms_and_the_same_detections(name, calls_an_image, calls):
    model, function = libraries.torchvision_model(name, 64), torchvision.ops.boxes.batched_nms
    other, expected, attributes = copy.deepcopy(model), model(IMAGES), [set(vars(m)) for m in model.modules()]
    assert all(len(image["boxes"]) > 5 for image in expected)

    torch.testing.assert_close(accelerate(accelerate(model))(IMAGES), expected, rtol=0, atol=0)
    assert len(calls) == 2 * calls_an_image
    assert torchvision.ops.boxes.batched_nms is function
    other(IMAGES)
    restore(model)(IMAGES)
    assert len(calls) == 2 * calls_an_image
    assert [set(vars(m)) for m in model.modules()] == attributes


def test_a_copy_is_accelerated_on_its_own_and_a_pickle_is_not(calls):
    model = accelerate(libraries.torchvision_model("SSD", 64))
    clone, saved = copy.deepcopy(model), pickle.dumps(model)
    clone.detections_per_img = 2
    assert len(clone(IMAGES[:1])[0]["boxes"]) == 2
    assert len(calls) == 1
    assert b"yolo_fast" not in saved
    torch.testing.assert_close(pickle.loads(saved)(IMAGES[:1]), model(IMAGES[:1]))
    assert len(calls) == 2


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::FutureWarning")
def test_a_compiled_model_is_accelerated_and_a_traced_one_is_not(calls, recwarn):
    model = libraries.torchvision_model("SSD", 64)
    expected = model(IMAGES[:1])
    accelerate(model)
    model.postprocess_detections = torch.compile(model.postprocess_detections, backend="eager")
    torch.testing.assert_close(model(IMAGES[:1]), expected, rtol=0, atol=0)
    assert len(calls) == 1
    assert not [warning for warning in recwarn if "Dynamo" in str(warning.message)]

    model = accelerate(libraries.torchvision_model("SSD", 64))
    traced = torch.jit.trace(lambda image: model([image])[0]["boxes"], IMAGES[0], check_trace=False)
    assert "torchvision::nms" in str(traced.inlined_graph)
    assert len(calls) == 1


def test_other_threads_keep_the_stock_nms_meanwhile(calls):
    boxes = torch.tensor([[0.0, 0, 1, 1]] * 3)

    def suppress(count):
        return torchvision.ops.boxes.batched_nms(boxes[:count], torch.ones(count), torch.zeros(count), 0.5)

    def postprocess_detections():
        with ThreadPoolExecutor(1) as pool:
            pool.submit(suppress, 2).result()
        suppress(3)
        raise KeyError

    model, function = torch.nn.Module(), torchvision.ops.boxes.batched_nms
    model.postprocess_detections = postprocess_detections
    with pytest.raises(KeyError):
        accelerate(model).postprocess_detections()
    assert calls == [3]
    assert torchvision.ops.boxes.batched_nms is function
    assert restore(model).postprocess_detections is postprocess_detections


def test_a_model_without_nms_is_an_error():
    with pytest.raises(TypeError, match="got Linear"):
        accelerate(torch.nn.Linear(1, 1))


def test_the_example_in_the_docs(calls):
    variables = run_examples("adapters.md", "torchvision")
    assert len(variables["detections"]) == len(calls) == 1
