"""Training and testing one seed or fold of one row."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from mmengine import Config

from mmfruit.apis.config import read_config
from mmfruit.apis.inference import TorchDetector, load_detector
from mmfruit.apis.train import build_train_runner
from mmfruit.data.dataset import AnnotatedDataset
from mmfruit.data.image_hashes import compute_content_hash
from mmfruit.engine.checkpoint import read_checkpoint
from mmfruit.engine.config.initial_weights import select_initial_weights
from mmfruit.engine.config.overrides import apply_options
from mmfruit.engine.config.propagation import is_imagenet_pretrained
from mmfruit.errors import InputError
from mmfruit.evaluation.average_precision import RankedDetections
from mmfruit.evaluation.inference import detect_on_split
from mmfruit.evaluation.matching import ImageEvaluation
from mmfruit.study.folds import write_fold
from mmfruit.study.results import History, RunResult, TestResults, read_result, write_result
from mmfruit.study.storage import DRAWN_DIRECTORY, RunPaths
from mmfruit.utils.work_dir import BEST_CHECKPOINT, LAST_CHECKPOINT, RunFinished
from mmfruit.visualization.boxes import draw_detections

# The report shows this many test images.
_NUM_DRAWN_IMAGES = 4
# The size in pixels at which the report displays them, which sets the line width and font size.
_DISPLAY_SIZE = 440


class JobData(NamedTuple):
    """What a job trains and tests on.

    Args:
        dataset: The study's dataset, with the job's splits assigned.
        fold_directory: In cross-validation, where a copy that declares those splits is written.
    """

    dataset: AnnotatedDataset
    fold_directory: Path | None = None

    def prepare_data_root(self) -> str:
        """Return the directory that training reads, after writing it if it is a fold's."""
        if self.fold_directory:
            write_fold(self.dataset, self.fold_directory)
        return str(self.fold_directory or self.dataset.root)


@dataclass(frozen=True)
class Job:
    """One seed or fold of one row.

    Args:
        paths: Where its run and its result are stored.
        config_path: The row's config file.
        recipe: The paper whose recipe replaces the config's own.
        options: Config overrides, by dotted key.
        setting: The `setting` of its row file.
        data: Its dataset.
        weights_job: The job whose weights it tests, instead of training.
        half_budget_job: Its training job at half the epochs, for the convergence test. None for a single epoch.
    """

    paths: RunPaths
    config_path: Path
    recipe: str | None
    options: dict[str, Any]
    setting: dict[str, Any]
    data: JobData
    weights_job: Job | None = None
    half_budget_job: Job | None = None

    @property
    def training_job(self) -> Job:
        """The job that trains this job's weights."""
        return self.weights_job or self

    @property
    def checkpoint_path(self) -> Path:
        """The weights to test."""
        return self.training_job.paths.work_dir / BEST_CHECKPOINT

    @property
    def name(self) -> str:
        """The row, and its seed or fold, for messages."""
        return f"{self.paths.row}, {'fold' if self.data.fold_directory else 'seed'} {self.paths.seed}"

    @property
    def is_finished(self) -> bool:
        """Whether its row file exists."""
        return self.paths.result_path.exists()

    @property
    def needs_half_budget_run(self) -> bool:
        """Whether `run_half_budget_job` is still to be called for it."""
        has_history = self.is_finished and read_result(self.paths.result_path).half_budget_history
        return self.half_budget_job is not None and not has_history

    def read_config(self) -> Config:
        """Return the config with the recipe and the overrides applied."""
        cfg = read_config(self.config_path, self.recipe)
        apply_options(cfg, self.options)
        return cfg

    def load_detector(self, device: str | None) -> TorchDetector:
        """Return the trained detector on `device`, built from this job's config if the weights are another job's."""
        user_cfg = self.read_config() if self.weights_job else None
        return load_detector(self.checkpoint_path, device, user_cfg)


def run_job(job: Job) -> None:
    """Train or resume `job`, test it, and write its row file, which has no FPS yet."""
    dataset = job.data.dataset
    training_job = job.training_job
    _train_model(training_job)
    detector = job.load_detector(job.options.get("device"))
    _validate_test_images_unseen(detector, dataset, training_job.config_path)
    if job.weights_job:
        detector.score = RankedDetections(detect_on_split(detector, dataset, "val")).find_best_threshold()
    evaluations = detect_on_split(detector, dataset, "test")
    _draw_test_images(evaluations, detector.score, job.paths.work_dir / DRAWN_DIRECTORY)

    description: dict[str, Any] = detector.describe()
    test_results = TestResults.from_evaluations(evaluations, detector.score)
    test_results.figures.update(
        parameters=description["parameters"],
        macs=description["macs"],
        # The weights only: the rest of a checkpoint grows with the dataset.
        file_mb=sum(tensor.nbytes for tensor in detector.model.state_dict().values()) / 1e6,
    )
    result = RunResult(
        row=job.paths.row,
        seed=job.paths.seed,
        setting=job.setting,
        starts_from=_describe_initial_weights(training_job.read_config(), detector.classes),
        input_size=detector.input_size,
        nms=description["nms"],
        leaked_photos=sum(evaluation.record.leaked for evaluation in evaluations),
        history=_read_history(training_job),
        machine="",
        evidence=test_results,
    )
    write_result(result, job.paths.result_path)


def run_half_budget_job(job: Job) -> None:
    """Train the `half_budget_job` of the finished `job`, and add its history to the row file of `job`."""
    half_budget_job = job.half_budget_job
    assert half_budget_job is not None
    if half_budget_job.is_finished:
        history = read_result(half_budget_job.paths.result_path).history
    else:
        _train_model(half_budget_job)
        history = _read_history(half_budget_job)
    result = read_result(job.paths.result_path)
    write_result(replace(result, half_budget_history=history), job.paths.result_path)


def _read_history(job: Job) -> History:
    return read_checkpoint(job.paths.work_dir / LAST_CHECKPOINT)["message_hub"]["runtime_info"]["history"]


def _train_model(job: Job) -> None:
    options: dict[str, Any] = job.options | {"work_dir": str(job.paths.work_dir), "resume": True}
    options["data_root"] = job.data.prepare_data_root()
    initial_weights = options.pop("load_from", None)
    with suppress(RunFinished):
        build_train_runner(job.config_path, options, job.recipe, initial_weights).train()


def _validate_test_images_unseen(detector: TorchDetector, dataset: AnnotatedDataset, config_path: Path) -> None:
    for record in dataset.filter_split("test"):
        if not record.leaked and detector.image_splits.get(compute_content_hash(record)) != "test":
            message = f"test image {record.path.name} is not held out from its initial weights, or by its own split"
            raise InputError(config_path, message)


def _draw_test_images(evaluations: Sequence[ImageEvaluation], score_threshold: float, output_directory: Path) -> None:
    image_indices = np.unique(np.linspace(0, len(evaluations) - 1, _NUM_DRAWN_IMAGES, dtype=int))
    for output_index, image_index in enumerate(image_indices):
        evaluation = evaluations[image_index]
        detections = evaluation.detections.filter_by_score(score_threshold)
        draw_detections(evaluation.record.path, detections, output_directory / f"{output_index}.jpg", _DISPLAY_SIZE)


def _describe_initial_weights(cfg: Config, classes: Sequence[str]) -> str:
    if initial_weights := select_initial_weights(cfg):
        return Path(initial_weights).name
    cfg.classes = list(classes)
    return "ImageNet" if is_imagenet_pretrained(cfg) else "random"
