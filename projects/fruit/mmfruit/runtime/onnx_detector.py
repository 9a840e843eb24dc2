"""An export as a `Detector`."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from os import PathLike
from typing import override

import numpy as np

from mmfruit.errors import InputError
from mmfruit.media.image_io import DecodedImage
from mmfruit.media.resize import get_input_shape, resize_image
from mmfruit.runtime.backends import InferenceFunction, select_backend
from mmfruit.runtime.base_detector import Detector, StageCallback, ignore_stage_end
from mmfruit.runtime.inputs import InputItem
from mmfruit.runtime.onnx_graph import CLASS_SCORES, IMAGE, adapt_graph, add_class_scores
from mmfruit.runtime.onnx_metadata import CANDIDATES, OUTPUTS, SCORE_THRESHOLD, read_export
from mmfruit.runtime.read_ahead import map_ahead
from mmfruit.structures.detections import Detections
from mmfruit.structures.metadata_types import find_max_train_box_size
from mmfruit.structures.nms import run_nms
from mmfruit.utils.logging import logger

# The number of images that a stream processes ahead of its consumer.
_PREFETCH_COUNT = 16


class OnnxDetector(Detector):
    """Runs an export without PyTorch.

    Args:
        path: The ONNX file.
        device: "cpu", "cuda" or "cuda:N". None selects the fastest.
        backend_name: "onnxruntime" or "openvino". None selects the faster one.
        use_graph_nms: Run the graph's own NMS, as other programs do, and not the faster one in NumPy. It
            gives no class scores.
    """

    def __init__(
        self,
        path: str | PathLike[str],
        device: str | None = None,
        backend_name: str | None = None,
        use_graph_nms: bool = False,
    ) -> None:
        model, metadata = read_export(path)
        self.path = path
        self.metadata = metadata
        self.use_graph_nms = use_graph_nms
        self.classes = tuple(metadata.classes)
        self.score = metadata.score_threshold
        self.image_splits = metadata.photo_splits
        self.input_size = metadata.input_size
        self.keep_ratio = metadata.keep_ratio
        self.class_agnostic_nms = metadata.one_box_per_fruit
        self.train_image_size = metadata.config.get("photo_size")
        self.max_train_box_size = find_max_train_box_size(metadata.config)
        self.backend = select_backend(backend_name, device, metadata.precision)
        self._has_class_scores = not use_graph_nms and add_class_scores(model.graph, len(self.classes))
        if self._has_class_scores:
            adapt_graph(model, metadata, [CANDIDATES, CLASS_SCORES])
        elif use_graph_nms:
            adapt_graph(model, metadata, OUTPUTS)
        else:
            logger.warning("%s: its graph was rewritten, so each probability is 1 or 0; export it again", path)
            adapt_graph(model, metadata, [CANDIDATES])
        self._serialized_model = model.SerializeToString()
        # By throughput mode.
        self._inference_functions: dict[bool, InferenceFunction] = {}

    @override
    def detect(
        self, images: Sequence[DecodedImage], score_threshold: float, on_stage_end: StageCallback = ignore_stage_end
    ) -> list[Detections]:
        infer = self._get_inference_function(throughput_mode=False)
        return [self._detect_image(infer, image, score_threshold, on_stage_end) for image in images]

    @override
    def describe(self) -> dict[str, int | str]:
        return {
            "parameters": self.metadata.parameters,
            "macs": self.metadata.macs,
            "nms": "one box per fruit" if self.class_agnostic_nms else "per class",
            "device": f"{self.backend.device}, {self.backend.name}, {self.metadata.precision}",
        }

    @override
    def _stream(
        self, items: Iterable[InputItem], score_threshold: float, throughput_mode: bool
    ) -> Iterator[Detections | InputError]:
        """Each thread takes an image from file to detections, so decoding overlaps inference."""
        infer = self._get_inference_function(throughput_mode)

        def process_item(item: InputItem) -> Detections | InputError:
            image = self._decode(item)
            if isinstance(image, InputError):
                return image
            return item.attach_source(self._detect_image(infer, image, score_threshold))

        for batch in map_ahead(process_item, items, _PREFETCH_COUNT):
            yield from batch

    def _get_inference_function(self, throughput_mode: bool) -> InferenceFunction:
        if throughput_mode not in self._inference_functions:
            with self._translate_backend_error():
                infer = self.backend.compile_model(self._serialized_model, throughput_mode)
            self._inference_functions[throughput_mode] = infer
        return self._inference_functions[throughput_mode]

    @contextmanager
    def _translate_backend_error(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except Exception as error:  # ONNX Runtime's exceptions have no other common base class.
            cause = str(error).strip().rpartition("\n")[2]
            raise InputError(self.path, f"{self.backend.name} cannot run it: {cause}") from error

    def _detect_image(
        self,
        infer: InferenceFunction,
        image: DecodedImage,
        score_threshold: float,
        on_stage_end: StageCallback = ignore_stage_end,
    ) -> Detections:
        input_shape = get_input_shape(image.width, image.height, self.input_size, self.keep_ratio)
        resized_image = resize_image(image.image, *input_shape)
        on_stage_end("prepare")
        with self._translate_backend_error():
            outputs = infer({IMAGE: resized_image[None], SCORE_THRESHOLD: np.array([score_threshold], np.float32)})
        on_stage_end("network")

        # Each row is x0, y0, x1, y1, score and label.
        rows = np.column_stack([output[0] for output in outputs]) if self.use_graph_nms else outputs[0]
        class_scores = outputs[1] if self._has_class_scores else None
        self._validate_output(rows, class_scores)
        # The graph gives a rejected candidate a score of zero.
        kept_indices = np.flatnonzero(rows[:, 4] > 0)
        if not self.use_graph_nms:
            kept_indices = kept_indices[self._run_nms(rows[kept_indices])]
        rows = rows[kept_indices].astype(np.float32, copy=False)
        image_extent = np.array([image.width, image.height] * 2, np.float32)
        scale_factor = image_extent / np.array(input_shape * 2, np.float32)
        boxes = (rows[:, :4] * scale_factor).clip(0, image_extent)
        class_ids = rows[:, 5].astype(np.int64)
        detections = Detections(boxes, rows[:, 4], class_ids, self.classes, image.width, image.height)
        if class_scores is not None:
            detections = replace(detections, class_scores=class_scores[kept_indices])
        on_stage_end("nms")
        return detections

    def _validate_output(self, rows: np.ndarray, class_scores: np.ndarray | None) -> None:
        if rows.shape[1:] != (6,):
            raise InputError(self.path, f"expected {CANDIDATES} of shape (N, 6), got {rows.shape}")
        labels = rows[:, 5]
        if not ((labels >= 0) & (labels < len(self.classes))).all():
            raise InputError(self.path, f"outputs a label outside the {len(self.classes)} classes of its metadata")
        if class_scores is not None and class_scores.shape != (expected_shape := (len(rows), len(self.classes))):
            raise InputError(self.path, f"expected class scores of shape {expected_shape}, got {class_scores.shape}")

    def _run_nms(self, rows: np.ndarray) -> np.ndarray:
        """Return the indices of the `rows` that NMS keeps, by descending score."""
        metadata = self.metadata
        labels = None if self.class_agnostic_nms else rows[:, 5]
        kept_indices = run_nms(rows[:, :4], rows[:, 4], metadata.nms_threshold, metadata.nms_measure, labels)
        return kept_indices[: metadata.most_boxes]
