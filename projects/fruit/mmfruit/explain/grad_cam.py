"""Class activation maps for detectors."""

from collections.abc import Sequence
from typing import ClassVar, override

import numpy as np
import torch
from torch import Tensor, nn
from torchcam.methods import GradCAM, LayerCAM

from mmfruit.apis.inference import TorchDetector
from mmfruit.errors import InputError
from mmfruit.explain.base_explainer import Explainer, Heatmap, resize_map
from mmfruit.explain.class_scores import compute_scores_and_logits
from mmfruit.explain.layers import Batch, record_feature_maps, select_layer
from mmfruit.structures.detections import Detections

# Of a model with more classes, only this many are explained by default, which fills a figure.
_MAX_DEFAULT_CLASSES = 7


class GradCamExplainer(Explainer):
    """Grad-CAM of each class. The target is the sum of the class's logits over the priors that detect it.

    Args:
        detector: The model.
        layer_name: The layer to explain. By default the head's input. The maps of a pyramid's levels are summed.
        class_names: The classes to explain. By default all, or of many classes those with the best detections.
    """

    quantity: ClassVar[str] = "Grad-CAM"
    _extractor_type: ClassVar[type[GradCAM | LayerCAM]] = GradCAM

    def __init__(self, detector: TorchDetector, layer_name: str | None = None, class_names: Sequence[str] = ()) -> None:
        super().__init__(detector)
        for class_name in class_names:
            if class_name not in detector.classes:
                raise InputError(detector.source, f"has no class {class_name!r}, only {', '.join(detector.classes)}")
        self.class_names = class_names
        self.layer_name = select_layer(detector, layer_name)

    @override
    @torch.enable_grad()
    def _compute_maps(self, batch: Batch, detections: Detections, score_threshold: float) -> dict[str, Tensor]:
        with record_feature_maps(self.detector.model, [self.layer_name]) as feats_by_layer:
            scores, logits = compute_scores_and_logits(self.detector, batch)
        if not logits.requires_grad:
            raise InputError(self.detector.source, f"its class scores do not depend on layer {self.layer_name!r}")
        class_maps = {}
        for class_name in self._select_classes(detections):
            class_id = self.detector.classes.index(class_name)
            top_score = scores[:, class_id].max().item()
            # Without a detection, the best prior is explained.
            target_mask = scores[:, class_id] >= min(score_threshold, top_score)
            target = logits[target_mask, class_id].sum()
            class_map = self._compute_class_map(target, feats_by_layer[self.layer_name])
            # With the top score as its peak, a tile without the class stays faint beside one that has it.
            class_maps[class_name] = class_map * top_score / class_map.max() if class_map.any() else class_map
        return class_maps

    def _select_classes(self, detections: Detections) -> Sequence[str]:
        """Default classes are sorted by name, so that those of two checkpoints line up."""
        if self.class_names:
            return self.class_names
        if len(detections.classes) <= _MAX_DEFAULT_CLASSES:
            return sorted(detections.classes)
        return sorted(list(dict.fromkeys(detections.labels))[:_MAX_DEFAULT_CLASSES])

    def _compute_class_map(self, target: Tensor, feats: Sequence[Tensor]) -> Tensor:
        """Return the map of the scalar `target`, at the resolution of the largest of `feats`."""
        # TorchCAM requires a gradient for every level, but an RoI head ignores the coarsest.
        target = target + 0 * sum(feat.sum() for feat in feats)
        # It also hooks one tensor per module, so each level passes through a module of its own.
        level_modules = nn.ModuleList(nn.Identity() for _ in feats)
        with self._extractor_type(level_modules, list(level_modules)) as extractor:
            for level_module, feat in zip(level_modules, feats, strict=True):
                level_module(feat)
            level_maps = extractor(0, target.view(1, 1), normalized=False, retain_graph=True)
        shape = max(feat.shape[2:] for feat in feats)
        return torch.stack([resize_map(self._weigh_level(level_map[0]), shape) for level_map in level_maps]).sum(0)

    def _weigh_level(self, level_map: Tensor) -> Tensor:
        """Undo Grad-CAM's division by the cell count, with which large fruit would outshine those on finer levels."""
        return level_map * level_map.numel()

    @override
    def _scale_map(self, name: str, values: np.ndarray, detections: Detections, score_threshold: float) -> Heatmap:
        """The map of a class that is not detected peaks below 1, at its top score over `score_threshold`."""
        num_detections = detections.labels.count(name)
        peak = values.max() if num_detections else max(values.max(), score_threshold)
        return Heatmap(name, f"{num_detections} detected", values / peak if peak else values)


class LayerCamExplainer(GradCamExplainer):
    """LayerCAM, which weights each cell by its own gradient, not by the mean one. It stays sharp in early layers."""

    quantity: ClassVar[str] = "LayerCAM"
    _extractor_type = LayerCAM

    @override
    def _weigh_level(self, level_map: Tensor) -> Tensor:
        return level_map
