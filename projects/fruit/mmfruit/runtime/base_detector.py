"""The interface of what `mmfruit.load` returns, for every backend."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from typing import Self

from mmfruit.errors import InputError
from mmfruit.media.image_io import DecodedImage, to_decoded_image
from mmfruit.runtime.inputs import InputItem, Source, is_live_source, is_small_input, iter_input_items, iter_live_items
from mmfruit.runtime.read_ahead import iter_newest, map_ahead
from mmfruit.structures.detections import Detections

# Called with the name of each stage as it ends.
type StageCallback = Callable[[str], None]

# AP is computed from every detection down to this score.
MIN_EVALUATION_SCORE = 0.001


def ignore_stage_end(_stage: str) -> None:
    """The `StageCallback` of a caller that does not time the stages."""


class Detector(ABC):
    """An object detector for images, arrays and videos.

    Attributes:
        classes: The class names, in the order of their ids.
        input_size: The size of the network's input, in pixels.
        keep_ratio: Whether `input_size` is the long edge of an input with the image's aspect ratio, not a square's.
        score: The default score threshold.
        class_agnostic_nms: Whether boxes of different classes suppress each other.
        image_splits: The split of each image of the training dataset, by content hash.
        train_image_size: The width and height of the median training image, if the weights store it.
        max_train_box_size: The size in input pixels up to which training scaled the objects, if it did.
    """

    classes: tuple[str, ...]
    input_size: int
    keep_ratio: bool
    score: float
    class_agnostic_nms: bool = True
    image_splits: dict[str, str]
    train_image_size: Sequence[int] | None = None
    max_train_box_size: float | None = None
    _batch_size = 8

    @abstractmethod
    def detect(
        self, images: Sequence[DecodedImage], score_threshold: float, on_stage_end: StageCallback = ignore_stage_end, /
    ) -> list[Detections]:
        """Run the network on decoded images.

        Args:
            images: Images as `read` returns them.
            score_threshold: The minimum score of a detection.
            on_stage_end: Called after each of the stages "prepare", "network" and "nms".

        Returns:
            The detections of each image.
        """

    @abstractmethod
    def describe(self) -> dict[str, int | str]:
        """Return the `parameters`, `macs`, `nms` and `device` entries of a report."""

    def without_auto_tiling(self) -> Detector:
        """Return this detector without automatic tiling, for callers that need the same latency on every frame."""
        return self

    def with_input_size(self, input_size: int) -> Self:
        """Return a detector that runs the same network at another `input_size`. It needs `keep_ratio`."""
        detector = copy(self)
        detector.input_size = input_size
        return detector

    def read(self, source: Source) -> DecodedImage:
        """Decode `source`, at no higher a resolution than the network needs."""
        return to_decoded_image(source, self.input_size, self.keep_ratio)

    def __call__(self, source: Source, score: float | None = None) -> Detections:
        """Detect the objects in one image.

        Args:
            source: A path, an image file's bytes, a PIL image, or a uint8 array of shape (H, W, 3) in BGR order.
            score: The score threshold. By default `self.score`.

        Returns:
            The detections, in descending order of score.
        """
        return self.detect([self.read(source)], self._resolve_score_threshold(score))[0]

    def stream(
        self,
        sources: Iterable[Source] | str | os.PathLike[str] | bytes | int,
        score: float | None = None,
        *,
        live: bool = False,
    ) -> Iterator[Detections | InputError]:
        """Detect the objects in many images, in bounded memory.

        Args:
            sources: Images as `__call__` takes them, directories of images, and videos; or one of these; or a
                camera's number or device path, or a stream's URL. An iterator is advanced on another thread.
            score: The score threshold. By default `self.score`.
            live: Detect in the newest image each time, and skip older ones. A camera or a URL is always live.

        Returns:
            One result per image or frame, in input order. An unreadable source gives its `InputError`.
        """
        score_threshold = self._resolve_score_threshold(score)
        if isinstance(sources, int):
            sources = str(sources)
        if isinstance(sources, str) and is_live_source(sources):
            return self._stream_newest(iter_live_items(sources), score_threshold)
        if isinstance(sources, str | os.PathLike | bytes | bytearray | memoryview):
            sources = [sources]
        if live:
            return self._stream_newest(iter_input_items(sources), score_threshold)
        return self._stream(iter_input_items(sources), score_threshold, not is_small_input(sources))

    def _stream_newest(self, items: Iterable[InputItem], score_threshold: float) -> Iterator[Detections | InputError]:
        """One image at a time on all threads, for the lowest latency. A result's `frame` is its index in `items`."""
        for index, item in iter_newest(enumerate(items)):
            if isinstance(item.content, InputError):
                yield item.content
                continue
            try:
                detections = self(item.content, score_threshold)
            except InputError as error:
                yield error
            else:
                yield replace(detections, path=item.path, frame=index)

    def _stream(
        self, items: Iterable[InputItem], score_threshold: float, throughput_mode: bool, /
    ) -> Iterator[Detections | InputError]:
        """With `throughput_mode`, a backend may trade the latency of one image for more images per second."""
        batch_size = self._batch_size
        for batch in map_ahead(lambda item: (item, self._decode(item)), items, batch_size, batch_size):
            images = [image for _, image in batch if isinstance(image, DecodedImage)]
            batch_detections = iter(self.detect(images, score_threshold) if images else [])
            for item, image in batch:
                yield item.attach_source(next(batch_detections)) if isinstance(image, DecodedImage) else image

    def _decode(self, item: InputItem) -> DecodedImage | InputError:
        if isinstance(item.content, InputError):
            return item.content
        try:
            return self.read(item.content)
        except InputError as error:
            return error

    def _resolve_score_threshold(self, score: float | None) -> float:
        score_threshold = self.score if score is None else score
        if not 0 <= score_threshold <= 1:
            raise InputError("score", f"expected a number in [0, 1], got {score_threshold}")
        return score_threshold
