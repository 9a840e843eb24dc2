"""Loading a checkpoint as a `Detector`."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from itertools import groupby
from os import PathLike
from typing import Any, Self, override
from uuid import uuid4

import numpy as np
import torch
from mmdet.registry import MODELS
from mmengine import Config, DefaultScope
from mmengine.dataset import Compose, pseudo_collate
from mmengine.logging import MMLogger
from mmengine.structures import InstanceData
from torch.utils.flop_counter import FlopCounterMode

import mmfruit.plugins  # noqa: F401
from mmfruit.apis.class_scores import compute_prior_scores, look_up_class_scores
from mmfruit.datasets import ResizePhoto
from mmfruit.engine.checkpoint import CheckpointMetadata, load_weights, read_checkpoint
from mmfruit.engine.config.build_errors import translate_build_errors, translate_forward_error
from mmfruit.engine.config.dataset_defaults import copy_trained_priors
from mmfruit.engine.config.derived_values import remove_derived_values
from mmfruit.engine.config.optional_parts import copy_optional_parts
from mmfruit.engine.config.propagation import build_detector_config
from mmfruit.engine.config.validation import load_detector_config
from mmfruit.engine.device import limit_threads, select_device
from mmfruit.engine.evaluator import to_detections
from mmfruit.media.image_io import DecodedImage
from mmfruit.runtime.base_detector import Detector, StageCallback, ignore_stage_end
from mmfruit.structures.detections import Detections
from mmfruit.structures.metadata_types import find_max_train_box_size
from mmfruit.utils.memory import keep_freed_memory

# The score thresholds in a head's `test_cfg`. The second is YOLOv3's, for objectness.
_THRESHOLD_KEYS = ("score_thr", "conf_thr")


def get_final_head(model: Any) -> Any:
    """Return the head of `model` whose `test_cfg` selects the output boxes."""
    return model.roi_head if getattr(model, "with_roi_head", False) else model.bbox_head


class TorchDetector(Detector):
    """Runs an MMDetection model in PyTorch.

    Args:
        model: The detector, with its weights loaded.
        cfg: What `build_detector_config` returns for it.
        metadata: The metadata of its checkpoint.
        source: What the error names if the model fails on an input.
    """

    def __init__(self, model: Any, cfg: Config, metadata: CheckpointMetadata, source: object = "config") -> None:
        self.source = source
        self.model = model.eval()
        self.cfg = cfg
        self.run_config = metadata.run_config
        self.classes = tuple(cfg.classes)
        self.input_size = cfg.input_size
        self.score = metadata.score_threshold
        self.image_splits = metadata.image_splits
        self.train_image_size = metadata.train_image_size
        self.max_train_box_size = find_max_train_box_size(metadata.run_config)
        self.class_agnostic_nms = bool(get_final_head(model).test_cfg.nms.get("class_agnostic"))
        with DefaultScope.overwrite_default_scope("mmdet"):
            self.pipeline = Compose(cfg.test_pipeline)
        self.keep_ratio = any(isinstance(step, ResizePhoto) and step.keep_ratio for step in self.pipeline.transforms)

    @override
    def with_input_size(self, input_size: int) -> Self:
        detector = super().with_input_size(input_size)
        detector.pipeline = deepcopy(self.pipeline)
        for step in detector.pipeline.transforms:
            if isinstance(step, ResizePhoto):
                step.size = input_size
        return detector

    @override
    @torch.inference_mode()
    def detect(
        self, images: Sequence[DecodedImage], score_threshold: float, on_stage_end: StageCallback = ignore_stage_end
    ) -> list[Detections]:
        head = get_final_head(self.model)
        # A box never suppresses one with a higher score, so filtering before NMS changes only the run time.
        head.test_cfg.update({key: score_threshold * (1 - 1e-6) for key in _THRESHOLD_KEYS if key in head.test_cfg})
        samples = (self.pipeline({"decoded_image": image}) for image in images)
        predictions = []
        # A batch has inputs of one shape only, so that none is padded.
        for _, batch_samples in groupby(samples, lambda sample: sample["inputs"].shape):
            batch = self.model.data_preprocessor(pseudo_collate(list(batch_samples)), False)
            on_stage_end("prepare")
            predictions += self._predict_with_prior_scores(batch, on_stage_end)
        results = [
            self._build_detections(instances, prior_scores, image).filter_by_score(score_threshold)
            for (instances, prior_scores), image in zip(predictions, images, strict=True)
        ]
        on_stage_end("nms")
        return results

    def _predict_with_prior_scores(
        self, batch: dict[str, Any], on_stage_end: StageCallback
    ) -> list[tuple[InstanceData, torch.Tensor | None]]:
        """Return each image's `pred_instances`, and its row of `compute_prior_scores` if the head has those."""
        head = get_final_head(self.model)
        last_module = getattr(head, "bbox_head", head)
        recorded_outputs = []

        def record_outputs(_module: object, _inputs: object, outputs: Sequence[Any]) -> None:
            on_stage_end("network")
            recorded_outputs.append(outputs)

        with last_module.register_forward_hook(record_outputs):
            samples = self._predict(batch)
        # A box head does not run if there is no proposal.
        scores = compute_prior_scores(last_module, recorded_outputs[-1], len(samples)) if recorded_outputs else None
        return [
            (sample.pred_instances, None if scores is None else scores[index]) for index, sample in enumerate(samples)
        ]

    def _build_detections(
        self, instances: InstanceData, prior_scores: torch.Tensor | None, image: DecodedImage
    ) -> Detections:
        detections = to_detections(instances, self.classes, image.width, image.height)
        if prior_scores is None:
            return detections
        return replace(detections, class_scores=look_up_class_scores(detections, prior_scores))

    def _predict(self, batch: dict[str, Any]) -> list[Any]:
        try:
            return self.model(**batch, mode="predict")
        except Exception as error:  # A stored value can be invalid for a layer that builds with it.
            if input_error := translate_forward_error(error, self.model, self.source):
                raise input_error from error
            raise

    @property
    def device_name(self) -> str:
        """The GPU's product name, or "cpu"."""
        device = self.model.data_preprocessor.device
        return torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"

    @override
    def describe(self) -> dict[str, int | str]:
        size = self.input_size
        square_image = DecodedImage(np.zeros((size, size, 3), np.uint8), size, size)
        batch = self.model.data_preprocessor(pseudo_collate([self.pipeline({"decoded_image": square_image})]), False)
        with torch.no_grad(), FlopCounterMode(display=False) as flop_counter:
            self.model(**batch, mode="tensor")
        return {
            "parameters": sum(parameter.numel() for parameter in self.model.parameters()),
            "macs": flop_counter.get_total_flops() // 2,
            "nms": "one box per fruit" if self.class_agnostic_nms else "per class",
            "device": str(self.model.data_preprocessor.device),
        }


def load_detector(
    weights: str | PathLike[str], device: str | None = None, user_cfg: Config | None = None
) -> TorchDetector:
    """Build the detector that a checkpoint stores.

    Args:
        weights: A checkpoint file, or the name of a pretrained model.
        device: "cpu", "cuda" or "cuda:N". None selects a GPU if there is one.
        user_cfg: A config whose model and thresholds replace the stored ones.
    """
    checkpoint = read_checkpoint(weights)
    cfg = load_detector_config(checkpoint, weights, user_cfg)
    if user_cfg:
        user_cfg = remove_derived_values(user_cfg)
        user_cfg.classes = cfg.classes
        user_cfg.input_size = user_cfg.input_size or cfg.input_size
        with translate_build_errors(user_cfg):
            copy_optional_parts(user_cfg, cfg)
            copy_trained_priors(user_cfg, cfg, replace=True)
            cfg = build_detector_config(user_cfg)
    torch_device = select_device(device)
    limit_threads()
    # Backbones log to the current logger as they are built, and the default one prints to standard output.
    MMLogger.get_instance(f"mmfruit-{uuid4().hex}", log_level="ERROR")
    with translate_build_errors(cfg, "config" if user_cfg else weights):
        with DefaultScope.overwrite_default_scope("mmdet"):
            model = MODELS.build(cfg.model)
        load_weights(model, checkpoint, weights)
        torch.nn.Module.to(model, memory_format=torch.channels_last)
        keep_freed_memory()
        return TorchDetector(model.to(torch_device), cfg, CheckpointMetadata.from_checkpoint(checkpoint), weights)
