"""The bounded queue of uploaded images, and the thread that runs the detector on them."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future
from itertools import groupby
from typing import NamedTuple, Self

import numpy as np
from starlette.exceptions import HTTPException

from mmfruit.errors import InputError
from mmfruit.runtime.base_detector import Detector
from mmfruit.serving.images import validate_image
from mmfruit.serving.limits import Limits
from mmfruit.serving.responses import create_overload_error
from mmfruit.structures.detections import Detections
from mmfruit.utils.logging import logger


class _Job(NamedTuple):
    content: bytes
    score_threshold: float | None
    future: Future[Detections]


class DetectionQueue:
    """Passes all waiting images to one call of the detector's `stream`. It runs inside a `with` block.

    A lone image thus gets every core, and concurrent ones get the throughput mode or a batch. Only one thread calls
    the detector, since a checkpoint's is not thread-safe.

    Args:
        detector: The detector, which nothing else may use.
        limits: The service's limits.

    Attributes:
        pending_count: The number of images that are waiting or being processed.
    """

    def __init__(self, detector: Detector, limits: Limits) -> None:
        self.detector = detector
        self.limits = limits
        self.pending_count = 0
        self._jobs: list[_Job] = []
        self._is_closed = False
        self._changed = threading.Condition()
        self._worker = threading.Thread(target=self._run_worker, daemon=True)

    def __enter__(self) -> Self:
        self._warm_up_detector()
        self._worker.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
        self._worker.join()

    def close(self) -> None:
        """Fail the waiting images, and any later ones, with status 503."""
        with self._changed:
            self._is_closed = True
            self._changed.notify()

    def submit_image(self, content: bytes, score_threshold: float | None = None) -> Future[Detections]:
        """Queue an image, or raise `HTTPException` if the queue is full.

        Args:
            content: An image file's bytes, which are untrusted.
            score_threshold: The minimum score. By default the detector's.

        Returns:
            The future detections. If the image is unusable, the future raises `HTTPException`.
        """
        future: Future[Detections] = Future()
        # A running future cannot be canceled, so the worker can always complete it.
        future.set_running_or_notify_cancel()
        with self._changed:
            if self._is_closed:
                raise _create_shutdown_error()
            if self.pending_count >= self.limits.max_queue:
                raise create_overload_error(f"the queue is full, at --max-queue {self.limits.max_queue}")
            self.pending_count += 1
            self._jobs.append(_Job(content, score_threshold, future))
            self._changed.notify()
        return future

    def _warm_up_detector(self) -> None:
        """Compile the model for one image and for many, so that it fails at the start and delays no request."""
        image = np.zeros((self.detector.input_size, self.detector.input_size, 3), np.uint8)
        for sources in ([image], iter([image])):
            list(self.detector.stream(sources))

    def _run_worker(self) -> None:
        while jobs := self._take_jobs():
            valid_jobs = [job for job in jobs if self._validate_job(job)]
            for _, batch in groupby(valid_jobs, lambda job: job.score_threshold):
                self._process_batch(list(batch))

    def _take_jobs(self) -> list[_Job]:
        """Wait for jobs, and return them all. The list is empty only after `close`."""
        with self._changed:
            self._changed.wait_for(lambda: self._jobs or self._is_closed)
            jobs, self._jobs = self._jobs, []
        return jobs

    def _validate_job(self, job: _Job) -> bool:
        try:
            validate_image(job.content, self.limits.max_megapixels)
        except HTTPException as error:
            self._complete_job(job, error)
            return False
        return True

    def _process_batch(self, jobs: Sequence[_Job]) -> None:
        try:
            if not self._is_closed:
                self._detect_batch(jobs)
        except Exception as error:
            for job in _filter_unfinished_jobs(jobs):
                # One image must not fail the others of its batch.
                if len(jobs) > 1:
                    self._process_batch([job])
                else:
                    logger.error("detection failed on an upload: %s: %s", type(error).__name__, error)
                    self._complete_job(job, HTTPException(500, "detection failed; the server's log has the cause"))
        for job in _filter_unfinished_jobs(jobs):
            self._complete_job(job, _create_shutdown_error())

    def _detect_batch(self, jobs: Sequence[_Job]) -> None:
        results = self.detector.stream([job.content for job in jobs], jobs[0].score_threshold)
        for job, result in zip(jobs, results, strict=True):
            if isinstance(result, InputError):
                self._complete_job(job, HTTPException(400, f"upload: {result.cause}"))
            else:
                self._complete_job(job, result)
            if self._is_closed:
                return

    def _complete_job(self, job: _Job, result: Detections | HTTPException) -> None:
        with self._changed:
            self.pending_count -= 1
        if isinstance(result, HTTPException):
            job.future.set_exception(result)
        else:
            job.future.set_result(result)


def _filter_unfinished_jobs(jobs: Sequence[_Job]) -> list[_Job]:
    return [job for job in jobs if not job.future.done()]


def _create_shutdown_error() -> HTTPException:
    return create_overload_error("the server is shutting down")
