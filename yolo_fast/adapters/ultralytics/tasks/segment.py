"""Ultralytics' ``v8SegmentationLoss`` and ``SegmentLoss26``."""

from typing import Any

import torch
from torch import Tensor

from yolo_fast.adapters.ultralytics import probes
from yolo_fast.adapters.ultralytics.tasks.detect import Batch, Detect, number
from yolo_fast.heads import YOLOv8Seg

_PROBE_PROTOTYPES = 8


class Segment(Detect):
    HEAD = YOLOv8Seg
    TERMS = ("box", "mask", "class", "distance", "semantic")

    def pred(self, preds: Batch) -> list[Tensor]:
        proto = preds["proto"]  # in training, YOLO26's is a pair with the semantic logits
        return [
            *super().pred(preds),
            preds["mask_coefficient"],
            *(proto if isinstance(proto, tuple) else [proto]),
        ]

    def extras(self, criterion: Any, batch: Batch) -> dict[str, Tensor]:
        return {"mask_map" if criterion.overlap else "masks": batch["masks"]}

    def fields(self, criterion: Any, preds: Batch) -> dict[str, Any]:
        gain = number(criterion.hyp, "box")
        return super().fields(criterion, preds) | {
            "num_prototypes": preds["mask_coefficient"].shape[1],
            "semantic": isinstance(preds["proto"], tuple),
            "lambda_mask": gain,
            "lambda_semantic": gain,
        }

    def losses(self, criterion: Any, head: Any, preds: Batch, batch: Batch) -> Tensor:
        losses = super().losses(criterion, head, preds, batch)
        if not head.semantic:
            return losses
        # Ultralytics skips the semantic term if no point is matched, which is when these two are 0.
        has_matches = losses[:2].any()
        return torch.cat([losses[:4], losses[4:].where(has_matches, 0)])

    def probe(self, criterion: Any, generator: torch.Generator) -> tuple[Batch, Batch]:
        preds, batch = super().probe(criterion, generator)
        preds["mask_coefficient"] = self.probe_output(preds, _PROBE_PROTOTYPES, generator)
        preds["proto"] = self.probe_map(preds, _PROBE_PROTOTYPES, 4, generator)
        masks = self.probe_targets(criterion, preds, batch, generator)[1]["masks"]
        mask_map, classes = probes.painted(masks, batch, probes.IMAGES)
        return preds, batch | {"masks": mask_map if criterion.overlap else masks, "sem_masks": classes}

    def probe_map(self, preds: Batch, channels: int, stride: int, generator: torch.Generator) -> Tensor:
        sides = (-(-side // stride) for side in self.image_size(preds))
        return torch.randn(probes.IMAGES, channels, *sides, generator=generator).to(preds["scores"].device)


class Segment26(Segment):
    RULES = (("assign_by_mask", True),)

    def probe(self, criterion: Any, generator: torch.Generator) -> tuple[Batch, Batch]:
        preds, batch = super().probe(criterion, generator)
        preds["proto"] = preds["proto"], self.probe_map(preds, criterion.nc, 8, generator)
        return preds, batch
