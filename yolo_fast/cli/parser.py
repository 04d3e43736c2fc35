"""The subcommands' options."""

import argparse
from collections.abc import Callable
from dataclasses import fields
from typing import Any

import yolo_fast
from yolo_fast import backends, models
from yolo_fast.cli import commands
from yolo_fast.data.dataset import SPLITS
from yolo_fast.evaluation import evaluator
from yolo_fast.inference.results import FORMATS
from yolo_fast.inference.runtimes import PRECISIONS, RUNTIMES
from yolo_fast.training.demo import MINUTES
from yolo_fast.training.options import DEFAULT_MODEL, DetectionOptions, Options, PretrainingOptions

_DATA = "a Pascal VOC, YOLO or COCO data set: its folder, data.yaml, .data or JSON file"
_NMS_DEFAULTS = {"score_threshold": 0.25, "iou_threshold": 0.45, "max_detections": 300}
_RUNNING = ("--runtime", "--precision", "--backend", "--device", "--quiet")
_SHARED: dict[str, dict[str, Any]] = {
    "--backend": {"choices": backends.NAMES, "help": "of the ops (default: the fastest that runs)"},
    "--runtime": {"choices": ["auto", *RUNTIMES], "help": "of the network (default: the fastest installed)"},
    "--precision": {"choices": PRECISIONS, "help": "of the network (default float32)"},
    "--device": {"help": "such as cpu, cuda:1 or just 1 (default: a GPU if there is one)"},
    "--workers": {
        "type": int,
        "metavar": "N",
        "help": "processes that make batches (default: up to 8 for a GPU)",
    },
    "--overwrite": {"action": "store_true", "help": "replace the run that DIR holds"},
    "--skip-unreadable": {"action": "store_true", "help": "leave out bad images and labels"},
    "--quiet": {"action": "store_true", "help": "print no progress"},
    "--json": {"action": "store_true", "help": "print JSON", "dest": "as_json"},
}


def make_parser() -> argparse.ArgumentParser:
    root = argparse.ArgumentParser(
        "yolo-fast", description="Train, evaluate and run YOLO detectors on fused kernels."
    )
    root.add_argument("--version", action="version", version=f"%(prog)s {yolo_fast.__version__}")
    subparsers = root.add_subparsers(required=True, metavar="COMMAND")

    def add(command: Callable[..., int | None], text: str) -> argparse.ArgumentParser:
        # What is not given is not passed on, so that defaults stand in the functions alone.
        parser = subparsers.add_parser(
            command.__name__.removeprefix("run_"),
            help=text,
            description=text,
            argument_default=argparse.SUPPRESS,
        )
        parser.set_defaults(command=command)
        return parser

    parser = add(commands.run_demo, "time the ops, then train on generated shapes for a minute")
    parser.add_argument("--out", metavar="DIR", help="default: a new folder under runs/")
    parser.add_argument("--minutes", type=float, metavar="M", help=f"how long to train (default {MINUTES})")
    _add_shared(parser, "--overwrite", "--backend", "--device")

    add(commands.run_check, "list the backends, and compare each with the reference")

    parser = add(commands.run_ultralytics, "run Ultralytics' yolo command, accelerated")
    parser.add_argument("arguments", metavar="ARGS", nargs=argparse.REMAINDER, help="as for yolo")

    parser = add(commands.run_train, "train a detector")
    _add_run(parser, _DATA, "a darknet .cfg or one of", DetectionOptions)
    _add_shared(parser, "--backend")
    _add_reading(parser)

    parser = add(commands.run_pretrain, "train a detector's backbone as a classifier")
    _add_run(
        parser, "one folder of images per class, in train/ and val/ or not", "one of", PretrainingOptions
    )

    parser = add(commands.run_eval, "measure a detector's VOC and COCO mAP")
    _add_detector(parser, evaluator.NMS_OPTIONS)
    parser.add_argument("data", metavar="DATA", help=_DATA)
    _add_shared(parser, *_RUNNING)
    parser.add_argument(
        "--split",
        choices=["train", "val", "test", "all"],
        help="default: test, else val, less the images that MODEL was trained on",
    )
    parser.add_argument("--batch-size", type=int, metavar="N")
    parser.add_argument(
        "--plot", metavar="FILE", help="draw precision, recall and F1, into a file such as pr.png"
    )
    _add_shared(parser, "--json", "--skip-unreadable", "--workers")
    _add_reading(parser)

    parser = add(commands.run_detect, "find objects in images, videos or a camera's view")
    _add_detector(parser, _NMS_DEFAULTS)
    parser.add_argument(
        "images", metavar="SOURCE", nargs="+", help="images, folders of them, videos, or a camera's number"
    )
    parser.add_argument("--out", metavar="DIR", required=True)
    parser.add_argument(
        "--format", choices=FORMATS, action="append", dest="formats", help="results beside detections.json"
    )
    parser.add_argument("--no-draw", action="store_false", dest="draw", help="write no pictures or videos")
    _add_shared(parser, *_RUNNING)

    parser = add(commands.run_export, "write a detector as one ONNX file, with its decoding and NMS")
    _add_detector(parser, _NMS_DEFAULTS)
    parser.add_argument("--out", metavar="FILE", required=True)

    parser = add(commands.run_anchors, "fit anchors to a data set's boxes")
    parser.add_argument("data", metavar="DATA", help=_DATA)
    parser.add_argument("-k", type=int, help="how many (default 5)")
    parser.add_argument("--size", type=int, metavar="N", help="the side of the square input (default 416)")
    parser.add_argument(
        "--stride", type=int, metavar="N", help="of the grid on which boxes collide (default 32)"
    )
    parser.add_argument("--seed", type=int, metavar="N")
    parser.add_argument("--plot", metavar="FILE", default="anchors.png", help="default: anchors.png")
    _add_shared(parser, "--json", "--skip-unreadable")
    _add_reading(parser)
    return root


def _add_shared(parser: argparse.ArgumentParser, *flags: str) -> None:
    for flag in flags:
        parser.add_argument(flag, **_SHARED[flag])


def _add_reading(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("reading DATA")
    for split in SPLITS:
        text = f"the {split} split: a folder, list, COCO file or pattern of images; may be repeated"
        group.add_argument(f"--{split}", action="append", metavar="PATH", help=text)
    text = "which labels to read if there are several: voc, yolo, coco, or their folder"
    group.add_argument("--labels", metavar="WHICH", help=text)
    group.add_argument("--fractions", action="store_true", help="VOC's or COCO's boxes are not in pixels")


def _add_run(parser: argparse.ArgumentParser, data: str, model: str, options: type[Options]) -> None:
    parser.add_argument("data", metavar="DATA", nargs="?", help=data)
    parser.add_argument(
        "--model", metavar="NAME", help=f"{model} {', '.join(models.NETWORKS)} (default {DEFAULT_MODEL})"
    )
    parser.add_argument("--weights", metavar="FILE", help="a checkpoint or darknet weights to start from")
    parser.add_argument("--out", metavar="DIR", help="default: a new folder under runs/")
    parser.add_argument(
        "--resume", action="store_true", help="go on with the run in DIR, or the latest under runs/"
    )
    _add_shared(parser, "--overwrite", "--skip-unreadable", "--device", "--workers", "--quiet")
    recipe = parser.add_argument_group("the recipe")
    for option in fields(options):
        kind, text = option.metadata["kind"], option.metadata["help"]
        how: dict[str, Any] = {"type": kind, "metavar": "N" if kind is int else "X"}
        if kind is bool:
            how = {"action": argparse.BooleanOptionalAction}
        elif kind is str:
            how = {"choices": option.metadata["limits"]} if option.metadata["limits"] else {"metavar": "NAME"}
        text += "" if option.default is None else f" (default {option.default})"
        recipe.add_argument(f"--{option.name.replace('_', '-')}", help=text, **how)


def _add_detector(parser: argparse.ArgumentParser, nms: dict[str, Any]) -> None:
    parser.add_argument("model", metavar="MODEL", help="a checkpoint; or a darknet .cfg or a network's name")
    parser.add_argument("--weights", metavar="FILE", help="darknet weights (default: those beside the .cfg)")
    parser.add_argument(
        "--names",
        metavar="FILE",
        help="the model's class names, one per line (default: the .names beside the .cfg)",
    )
    parser.add_argument(
        "--size", type=int, metavar="N", help="the side of a square input (default: the model's)"
    )
    for name in ("score_threshold", "iou_threshold", "max_detections"):
        kind = type(nms[name])
        parser.add_argument(
            f"--{name.replace('_', '-')}",
            type=kind,
            metavar="N" if kind is int else "X",
            help=f"default {nms[name]}",
        )
    parser.add_argument(
        "--overlap",
        choices=["iou", "diou"],
        help="of NMS (default: the model's). With diou, eval's threshold is 0.45",
    )
