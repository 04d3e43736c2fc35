"""A head owns its rules: no other file asks which head it has, and one can be added from outside."""

import ast
import dataclasses
import inspect
import pickle
import re
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch
import toy_head
from loss_cases import HEADS, SIZE, assert_equal, random_pred, random_rows, run
from task_cases import TASK_HEADS
from toy_head import Toy

import yolo_fast
from yolo_fast import Head, YOLOv1, YOLOv8, backends, heads, ops, reference
from yolo_fast.heads import from_spec

PACKAGE = Path(yolo_fast.__file__).parent
# Where two heads of one family part ways.
OWN_FILES = {"reference/darknet.py", "kernels/darknet.py", "kernels/darknet_loss.py"}


def questions(source):
    """The lines that ask which head they have. A table by kind is a registry, and no question."""
    kinds = {name for name, value in vars(heads).items() if inspect.isclass(value)} - {"Head"}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("isinstance", "issubclass"):
            asked = ast.unparse(node.args[1])
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("hasattr", "getattr"):
            is_probe = ast.unparse(node.args[0]).endswith("head") and isinstance(node.args[1], ast.Constant)
            asked = "YOLOv1" if is_probe else ""
        elif isinstance(node, ast.Compare | ast.MatchClass | ast.MatchValue):
            asked = ast.unparse(node)
        else:
            continue
        if kinds & set(re.findall(r"\w+", asked)):
            yield node.lineno


@pytest.mark.parametrize(
    "line",
    [
        "isinstance(head, YOLOv2 | heads.YOLOv3)",
        "type(head) is YOLOX",
        "plan.head.kind in ('YOLOv8Seg', 'other')",
        "hasattr(self.head, 'anchors')",
        "match head:\n case YOLOv5(): pass",
    ],
)
def test_the_search_finds_a_question(line):
    assert list(questions(line))


def test_no_file_outside_a_heads_own_asks_which_head_it_has():
    files = {path.relative_to(PACKAGE).as_posix(): path for path in PACKAGE.glob("**/*.py")}
    files |= {f"kernels/{path.name}": path for path in (PACKAGE / "kernels").glob("*.py")}
    assert files.keys() >= OWN_FILES
    others = [name for name in files if name not in OWN_FILES]
    assert [f"{name}:{line}" for name in others for line in questions(files[name].read_text())] == []


def test_a_toy_head_from_outside_runs_on_the_reference():
    assert len(inspect.getsource(toy_head).splitlines()) < 40
    head, rows = Toy(3), torch.tensor([[0, 2, 0.6, 0.3, 0.25, 0.5], [-1, 0, 0, 0, 0, 0]])
    pred = [torch.zeros(shape, requires_grad=True) for shape in head.shapes(head.geometry(2, SIZE))]
    loss, terms = ops.yolo_loss(pred, rows, head, image_size=SIZE, reduction="sum", return_terms=True)
    assert {name: term.item() for name, term in terms.items()} == {"heat": 0.5, "size": 1.5, "dropped": 0}
    heat, size = torch.autograd.grad(loss, pred)
    found = ops.detect([-1e4 * heat, -size / 8], head, image_size=SIZE).to_list()
    assert (found[0]["boxes"].tolist(), found[0]["labels"].tolist()) == ([[44, 16, 68, 32]], [2])
    assert not len(found[1]["boxes"])

    assert from_spec(head.spec) == head
    with pytest.raises(ValueError, match="row 0"):
        ops.yolo_loss(pred, rows + 1, head, image_size=SIZE)
    with pytest.raises(ValueError, match=r"pred for Toy .* must be \[2, 3, 4, 6\], \[2, 2, 4, 6\]"):
        ops.decode(pred[:1], head, image_size=SIZE)
    with pytest.raises(backends.Unavailable, match="no kernels"):
        ops.yolo_loss(pred, rows, head, image_size=SIZE, backend="cpu")


def test_a_forgotten_piece_is_an_error():
    pred, rows = [torch.zeros(1, 80, 4, 6), torch.zeros(1, 2, 4, 6)], torch.zeros(0, 6)
    with pytest.raises(TypeError, match="no kind"):
        Head()
    with pytest.raises(NotImplementedError, match="does not define grids"):
        ops.decode(pred, type("Bare", (Head,), {"kind": "Bare"})(), image_size=SIZE)
    with pytest.raises(NotImplementedError, match="Lone has no reference"):
        ops.decode(pred, type("Lone", (Toy,), {"kind": "Lone"})(), image_size=SIZE)
    with pytest.raises(RuntimeError, match="gives the terms"):
        ops.yolo_loss(pred, rows, type("More", (Toy,), {"terms": ("heat",)})(), image_size=SIZE)
    with pytest.raises(TypeError, match="needs a function loss"):
        reference.register(type("Empty", (Toy,), {"kind": "Empty"}), object())
    with pytest.raises(ValueError, match="kind of its own"):
        reference.register(Tuned, toy_head.ToyReference)


@pytest.mark.parametrize("kind", heads.BUILT_IN.values())
def test_a_built_in_head_has_every_piece_and_explains_every_field(kind):
    head = kind()
    assert head.saved_size(head.geometry(1, SIZE)) >= 0
    assert getattr(yolo_fast, head.kind) is kind
    needs = {"loss": True, "decode": True, "assign": head.has_assignment}
    needs |= dict.fromkeys(["encode", "encoded_loss", "encoding_faults"], head.has_encoding)
    assert {name: hasattr(reference.registry.module_of(head), name) for name in needs} == needs
    explained = kind.__doc__ + (YOLOv8.__doc__ if issubclass(kind, YOLOv8) else "")
    for each in dataclasses.fields(head):
        assert not each.init or re.search(rf"^ {{8}}(\w+, )*{each.name}[,:]", explained, re.M), each.name


@dataclass(frozen=True)
class Tuned(YOLOv8):
    note: str = "mine"
    shift: float = -1.0
    sizes: list = field(default_factory=lambda: [20, 24])

    @property
    def widening(self):
        return self.sizes


@pytest.mark.backends("cpu", "cuda", "reference")
def test_a_subclass_with_fields_of_its_own_keeps_its_heads_rules(backend, device):
    plain, pred, rows = HEADS["v8"], random_pred(HEADS["v8"]), random_rows(HEADS["v8"])
    expected = run(pred, rows, plain, backend, device)
    assert_equal(run(pred, rows, Tuned(4, reg_max=8, sizes=[16, 16]), backend, device), expected)
    wider = Tuned(4, reg_max=8, sizes=[40, 60])
    found = run(pred, rows, wider, backend, device).loss
    assert found != expected.loss
    torch.testing.assert_close(found, reference.yolo_loss(pred, rows, wider, image_size=SIZE))


def test_a_subclass_goes_through_the_torch_ops_and_the_compiler():
    head = Tuned(4, reg_max=8, note="it's")
    pred, rows = random_pred(head), random_rows(head)
    assert from_spec(head.spec) == pickle.loads(pickle.dumps(head)) == head
    expected = run(pred, rows, head, None, "cpu")
    assert torch.ops.yolo_fast.yolo_loss(pred, [rows], None, head.spec, SIZE, True, None)[0] == expected.loss
    torch.compiler.reset()
    compiled = torch.compile(ops.yolo_loss, fullgraph=True, backend="aot_eager")
    assert_equal(run(pred, rows, head, None, "cpu", function=compiled), expected)
    found = ops.detect(pred, head, image_size=SIZE)
    torch.testing.assert_close(found, ops.detect(pred, HEADS["v8"], image_size=SIZE))
    with pytest.raises(ValueError, match="note must be None, a finite number"):
        Tuned(note=print)


def test_a_class_defined_again_is_another_head():
    def define(widening):
        return type("Again", (YOLOv8,), {"widening": widening})(4, reg_max=8)

    pred, rows = random_pred(HEADS["v8"]), random_rows(HEADS["v8"])
    losses = [ops.yolo_loss(pred, rows, define(sizes), image_size=SIZE) for sizes in [(0, 0), (40, 60)]]
    assert losses[0] != losses[1]


@pytest.mark.parametrize("head", (HEADS | TASK_HEADS).values(), ids=HEADS | TASK_HEADS)
def test_a_spec_gives_its_head_back(head):
    assert from_spec(head.spec) == head


def test_the_first_releases_spec_opens():
    spec = (
        "('YOLOv1', (('num_classes', 3), ('grid_size', (4, 5)), ('boxes_per_cell', 2), ('layout', 'cells'), "
        "('lambda_coord', 5.0), ('lambda_obj', 1.0), ('lambda_noobj', 0.5), ('lambda_class', 1.0), "
        "('rescore', True), ('predicts_sqrt', False)))"
    )
    assert from_spec(spec) == YOLOv1(3, (4, 5), rescore=True)
    assert from_spec(spec).spec == spec


def test_version():
    assert re.fullmatch(r"\d+\.\d+\.\d+.*", yolo_fast.__version__)
