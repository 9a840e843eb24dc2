import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from data.test_sequences import assert_splits_have_no_common_object, get_splits, record_belt
from image_duplicates import save_dataset
from mmfruit.data.image_hashes import compute_content_hash
from mmfruit.data.loader import load_dataset
from mmfruit.engine.checkpoint import CheckpointMetadata, read_checkpoint
from mmfruit.errors import InputError
from mmfruit.structures.annotations import SPLITS, Box
from mmfruit.study.config import read_study
from mmfruit.study.folds import split_into_folds
from mmfruit.study.results import read_result
from mmfruit.study.runner import run_job
from mmfruit.study.scheduler import plan_jobs
from mmfruit.study.storage import load_stored_results

FOLDS_TOML = 'folds = 2\nepochs = 1\noptions = { pretrained = false, input_size = 64 }\nrows = ["mobilenetv3-ssd"]\n'
NUM_ORIGINALS = 50


@pytest.fixture(scope="module")
def dataset_with_duplicates(tmp_path_factory):
    """Image `NUM_ORIGINALS + i` is image `i` flipped. Five images have the rare class, and the last is in no split."""
    rng = np.random.default_rng(0)
    images = [Image.fromarray(rng.integers(0, 255, (6, 8, 3), np.uint8)).resize((96, 72)) for _ in range(NUM_ORIGINALS)]
    images += [image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) for image in images[:11]]
    corners = rng.uniform(0, 50, (len(images), 2)).tolist()
    boxes = [[Box("unripe" if 20 <= i < 25 else "ripe", x, y, x + 20, y + 20)] for i, (x, y) in enumerate(corners)]
    dataset = save_dataset(tmp_path_factory.mktemp("duplicates"), images, boxes)
    splits = [*(SPLITS * 20), None]
    return dataset.with_records(
        replace(record, split=split) for record, split in zip(dataset.records, splits, strict=True)
    )


@pytest.mark.parametrize("num_folds", [2, 3, 5])
def test_folds_test_every_image_once_and_keep_duplicates_together(dataset_with_duplicates, num_folds):
    folds = split_into_folds(dataset_with_duplicates, num_folds)
    splits = np.array([get_splits(fold) for fold in folds])
    assert splits.shape == (num_folds, 60)
    assert ((splits == "test").sum(0) == 1).all()
    assert (splits[:, :10] == splits[:, NUM_ORIGINALS:]).all()
    assert (splits == "test").sum(1) == pytest.approx(60 / num_folds, abs=2)
    assert (splits == "val").sum(1) == pytest.approx(6 * (1 - 1 / num_folds), abs=2)
    assert np.ptp((splits[:, 20:25] == "test").sum(1)) <= 1
    assert [issue.file for issue in folds[0].issues] == [dataset_with_duplicates.records[-1].path]


def test_folds_do_not_depend_on_image_order(dataset_with_duplicates):
    reversed_dataset = dataset_with_duplicates.with_records(reversed(dataset_with_duplicates.records))
    expected_splits = [get_splits(fold) for fold in split_into_folds(dataset_with_duplicates, 3)]
    assert [get_splits(fold)[::-1] for fold in split_into_folds(reversed_dataset, 3)] == expected_splits


def test_folds_of_one_sequence_have_no_object_in_two_splits(tmp_path):
    frames, boxes, object_ids = record_belt(120, speed=45)
    folds = split_into_folds(save_dataset(tmp_path, frames, boxes), 3)
    splits_by_fold = [get_splits(fold) for fold in folds]
    for splits in splits_by_fold:
        assert_splits_have_no_common_object(splits, object_ids)
        assert set(splits) == {*SPLITS, None}
    assert all(splits.count("test") == 1 for splits in zip(*splits_by_fold, strict=True))


def test_folds_need_as_many_groups(dataset_with_duplicates):
    with pytest.raises(InputError, match="5 folds need at least 5 groups of near-duplicates, got 1"):
        split_into_folds(dataset_with_duplicates, 5, group_by="folder")


def test_fold_job_trains_without_its_test_images(synthetic_dataset):
    Path("user.toml").write_text(FOLDS_TOML)
    study = read_study(Path("user.toml"))
    folds = split_into_folds(load_dataset(synthetic_dataset), 2)
    _, job = plan_jobs(study, folds, Path("study"), {"device": "cpu"})
    run_job(job)

    image_splits = CheckpointMetadata.from_checkpoint(read_checkpoint(job.checkpoint_path)).image_splits
    assert [image_splits[compute_content_hash(record)] for record in folds[1].records] == get_splits(folds[1])
    trained_names = json.loads((job.paths.work_dir / "split.json").read_text())["train"]
    assert len(trained_names) == len(folds[1].filter_split("train"))
    result = read_result(job.paths.result_path)
    assert (result.seed, len(result.evidence.groups)) == (1, len(folds[1].filter_split("test")))
    assert list(load_stored_results(study, Path("study"))) == [job.paths.result_path]
    with pytest.raises(InputError, match="holds no row"):
        load_stored_results(replace(study, has_folds=False), Path("study"))
    with pytest.raises(InputError, match="lies inside"):
        plan_jobs(study, folds, synthetic_dataset / "study", {})


@pytest.mark.slow
def test_cross_validated_study_estimates_runs_and_reports(synthetic_dataset, run_cli):
    Path("user.toml").write_text(FOLDS_TOML.replace("folds", "seeds"))
    argv = ["study", "user.toml", "--data", synthetic_dataset, "--folds", 2, "--epochs", 2]
    status, stdout, _ = run_cli(*argv, "--dry-run")
    assert status == 0 and stdout.splitlines()[1].split()[:2] == ["mobilenetv3-ssd", "2"]
    assert not Path("work_dirs").exists()

    status, stdout, _ = run_cli(*argv)
    assert status == 0 and "from 25 test images" in stdout and "in 2 of 2 folds" in stdout
    results = [read_result(path) for path in Path("work_dirs/study-user/rows").iterdir()]
    assert [(len(result.history), len(result.half_budget_history)) for result in results] == [(2, 1)] * 2
    assert all(result.export_backend and result.evidence.figures["fps"] > 0 for result in results)
