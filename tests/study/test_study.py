import csv
import json
import shutil
import subprocess
import sys
import time
from dataclasses import asdict, replace
from pathlib import Path

import psutil
import pytest
from mmfruit.configs import PAPERS, find_config, find_study_config
from PIL import Image

from helpers import read_directory_contents
from mmfruit.cli import main
from mmfruit.data.loader import load_dataset
from mmfruit.data.splits import split_for_training
from mmfruit.engine.checkpoint import read_checkpoint, write_checkpoint
from mmfruit.errors import InputError
from mmfruit.study.config import read_study
from mmfruit.study.results import read_result, write_result
from mmfruit.study.runner import run_half_budget_job, run_job
from mmfruit.study.scheduler import plan_jobs

# Has a special meaning in spreadsheets, HTML, Markdown and LaTeX.
UNSAFE_NAME = "=1+1 <b>|_%成熟"
STUDY_TOML = f"""
seeds = 2
epochs = 2
options = {{ pretrained = false, input_size = 64 }}

[[rows]]
model = "mobilenetv3-ssd"

[[rows]]
name = "{UNSAFE_NAME}"
model = "mobilenetv3-sam-ssd"

[[rows]]
name = "ciou"
model = "mobilenetv3-sam-ssd"
weights_of = "{UNSAFE_NAME}"
options.model.test_cfg.nms.type = "ciou_nms"

[[claims]]
row = "{UNSAFE_NAME}"

[[claims]]
row = "{UNSAFE_NAME}"
on = "parameters"

[[claims]]
row = "ciou"
on = "recall_medium"
"""


@pytest.fixture(scope="module")
def study_dir(tmp_path_factory, synthetic_dataset):
    """The directory of a finished study, without half-budget runs, whose file is `study.toml` in it."""
    directory = tmp_path_factory.mktemp("study")
    study_path = directory / "study.toml"
    study_path.write_text(STUDY_TOML, encoding="utf-8")
    argv = ["study", str(study_path), "--data", str(synthetic_dataset), "--work-dir", str(directory)]
    assert main([*argv, "--no-convergence-test"]) == 0
    return directory


def read_csv(directory, name="rows.csv"):
    return list(csv.DictReader(Path(directory, name).read_text(encoding="utf-8-sig").splitlines()))


def read_rows_without_fps(directory):
    return [{key: value for key, value in row.items() if "fps" not in key} for row in read_csv(directory)]


def read_losses(directory):
    histories = {path.name: json.loads(path.read_text())["history"] for path in Path(directory).glob("rows/[!.]*")}
    return {name: [entry["loss"] for entry in history] for name, history in histories.items()}


def test_report_has_every_row_and_claim_and_escapes_names(study_dir):
    rows = read_csv(study_dir)
    claims = read_csv(study_dir, "claims.csv")
    assert [row["row"] for row in rows] == ["mobilenetv3-ssd", f"'{UNSAFE_NAME}", "ciou"]
    assert [row["seeds"] for row in rows] == ["2"] * 3
    assert (rows[0]["starts from"], rows[0]["still improving"]) == ("random", "True")
    assert (claims[0]["verdict"], claims[0]["note"]) == ("no verdict", "convergence is not tested")
    assert claims[1]["verdict"] == "supported"
    assert all(float(row["fps"]) > 0 for row in rows)
    assert {path.name for path in study_dir.glob("plots.*")} == {"plots.png", "plots.pdf", "plots.svg"}
    assert float(claims[1]["difference"]) == float(rows[1]["parameters"]) - float(rows[0]["parameters"]) < 0
    html = (study_dir / "report.html").read_text("utf-8")
    assert "<b>" not in html and "&lt;b&gt;" in html and "http:" not in html
    assert html.count("data:image/jpeg") == 12
    markdown = (study_dir / "report.md").read_text("utf-8")
    assert r"| =1+1 \<b\>\|\_%" in markdown and "2 epochs" in markdown and "exports in" in markdown
    latex = (study_dir / "report.tex").read_text("utf-8")
    assert latex.count(r"\ensuremath{<}b\ensuremath{>}\textbar{}\_\%") == latex.count("=1+1") > 4
    assert "±" not in latex and r"\begin{tabular}{lrrrrrrrrr}" in latex
    assert len(list(study_dir.glob("runs/*/best.pth"))) == 4


@pytest.mark.slow
def test_killed_study_resumes_without_repeating_rows(study_dir, synthetic_dataset, run_cli):
    argv = ["study", str(study_dir / "study.toml"), "--data", str(synthetic_dataset), "--work-dir", "resumed"]
    argv.append("--no-convergence-test")
    process = psutil.Popen([sys.executable, "-m", "mmfruit", *argv], stderr=subprocess.DEVNULL)
    while not list(Path("resumed").glob("runs/*seed1*/last.pth")):
        assert process.poll() is None
        time.sleep(0.02)
    workers = process.children(recursive=True)
    process.kill()
    deadline = time.monotonic() + 20
    while any(worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE for worker in workers):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert 3 <= len(list(Path("resumed/rows").glob("[!.]*"))) < 6
    modification_times = {path: path.stat().st_mtime_ns for path in Path("resumed").glob("runs/*seed0*/drawn/0.jpg")}
    assert run_cli(*argv)[0] == 0
    assert modification_times == {path: path.stat().st_mtime_ns for path in modification_times}
    assert read_rows_without_fps("resumed") == read_rows_without_fps(study_dir)
    assert read_losses("resumed") == read_losses(study_dir)
    assert read_csv("resumed", "claims.csv") == read_csv(study_dir, "claims.csv")


def test_report_needs_only_copied_row_files(study_dir, run_cli):
    shutil.copytree(study_dir / "rows", "merged/rows")
    argv = ["study", study_dir / "study.toml", "--report", "--work-dir", "merged"]
    assert run_cli(*argv)[0] == 0
    assert Path("merged/report.md").read_bytes() == (study_dir / "report.md").read_bytes()
    row_path = next(Path("merged/rows").iterdir())
    assert str(study_dir.parent) not in row_path.read_text()
    assert row_path.stat().st_size < 20_000

    fields = json.loads(row_path.read_text())
    fields["setting"]["data"] = "other"
    row_path.write_text(json.dumps(fields))
    status, _, (message,) = run_cli(*argv)
    assert status == 2 and "several configs or datasets" in message
    row_path.write_text("{")
    assert row_path.name in run_cli(*argv)[2][0]


@pytest.mark.parametrize(
    "name", ["report.html", "report.md", "report.tex", "plots.png", "plots.pdf", "rows.csv", "claims.csv"]
)
def test_study_refuses_to_replace_user_file_before_training(study_dir, synthetic_dataset, run_cli, name):
    user_path = Path("results", name)
    user_path.parent.mkdir()
    if name == "plots.png":
        Image.new("RGB", (8, 8)).save(user_path)
    else:
        user_path.write_text("row,yield\n1,20\n")
    content = user_path.read_bytes()
    argv = ["study", study_dir / "study.toml", "--data", synthetic_dataset, "--work-dir", "results"]
    status, _, (message,) = run_cli(*argv)
    assert status == 2 and name in message
    assert read_directory_contents(Path("results")) == {user_path: content}


def test_report_replaces_earlier_report_and_with_overwrite_any_file(study_dir, run_cli):
    shutil.copytree(study_dir, "copy", ignore=shutil.ignore_patterns("runs"))
    argv = ["study", study_dir / "study.toml", "--report", "--work-dir", "copy"]
    assert run_cli(*argv)[0] == 0
    Path("copy/report.md").write_text("# Notes")
    assert run_cli(*argv)[0] == 2
    assert Path("copy/report.md").read_text() == "# Notes"
    assert run_cli(*argv, "--overwrite")[0] == 0
    assert Path("copy/report.md").read_bytes() == (study_dir / "report.md").read_bytes()


def test_rows_are_outdated_by_changed_data_or_config_but_not_by_moved_data(study_dir, mutable_dataset, run_cli):
    shutil.copytree(study_dir / "rows", "copy/rows")

    def is_outdated(*extra_argv):
        argv = ["study", study_dir / "study.toml", "--data", mutable_dataset, "--work-dir", "copy", "--report"]
        return "has changed" in "\n".join(run_cli(*argv, *extra_argv)[2])

    assert not is_outdated()
    assert is_outdated("--cfg-options", "optim_wrapper.optimizer.lr=0.1")
    image_path = min(mutable_dataset.rglob("*.jpg"))
    image_path.write_bytes(image_path.read_bytes() + b" ")
    assert is_outdated()


def test_half_budget_run_is_trained_once_and_reused_when_epochs_double(study_dir, synthetic_dataset):
    shutil.copytree(study_dir / "rows", "copy/rows")
    study = read_study(study_dir / "study.toml")
    datasets = [split_for_training(load_dataset(synthetic_dataset))]
    job, sam_job, ciou_job, *_ = plan_jobs(study, datasets, Path("copy"), {})
    assert ciou_job.half_budget_job == sam_job.half_budget_job
    original_result = read_result(job.paths.result_path)
    assert job.needs_half_budget_run
    run_half_budget_job(job)
    result = read_result(job.paths.result_path)
    assert [entry["epoch"] for entry in result.half_budget_history] == [1]
    assert replace(result, half_budget_history=None) == original_result
    assert not job.needs_half_budget_run

    doubled_job, *_ = plan_jobs(replace(study, num_epochs=4), datasets, Path("copy"), {})
    shutil.copy(job.paths.result_path, doubled_job.paths.result_path)
    run_half_budget_job(doubled_job)
    assert read_result(doubled_job.paths.result_path).half_budget_history == result.history
    assert len(list(Path("copy/runs").iterdir())) == 1


def test_format_1_row_opens_whole():
    row_path = min(Path(__file__).parents[1].glob("stored/release-0.3.0/*.seed0.*.json"))
    fields = json.loads(row_path.read_bytes())
    assert fields.pop("format") == 1
    assert asdict(read_result(row_path)) == fields | {"half_budget_history": None, "export_backend": None}


def test_report_is_written_before_any_row_is_timed(study_dir, run_cli):
    for row_path in shutil.copytree(study_dir / "rows", Path("untimed/rows")).iterdir():
        result = read_result(row_path)
        del result.evidence.figures["fps"]
        write_result(replace(result, machine="", export_backend=None), row_path)
    status, stdout, _ = run_cli("study", study_dir / "study.toml", "--report", "--work-dir", "untimed")
    assert status == 0 and "FPS has not been measured" in stdout


def test_nectarine_study_scores_quality_loss_as_paper_does(synthetic_dataset):
    study = replace(read_study(find_study_config("nectarine")), num_seeds=1, num_epochs=1)
    study = replace(study, rows={name: study.rows[name] for name in ("yolov5s-bq", "yolov5s-bqc")})
    jobs = plan_jobs(study, [load_dataset(synthetic_dataset)], Path(), {})
    assert [job.read_config().joint_score for job in jobs] == [True, True]


def test_retime_changes_only_fps(study_dir, synthetic_dataset, run_cli):
    shutil.copytree(study_dir, "copy")
    argv = ["--data", synthetic_dataset, "--work-dir", "copy", "--retime", "--rows", "ciou"]
    assert run_cli("study", study_dir / "study.toml", *argv)[0] == 0
    assert read_rows_without_fps("copy") == read_rows_without_fps(study_dir)
    row_pairs = zip(read_csv("copy"), read_csv(study_dir), strict=True)
    assert [new_row["fps"] == old_row["fps"] for new_row, old_row in row_pairs] == [True, True, False]


@pytest.mark.parametrize(
    ("study_toml", "expected_cause"),
    [
        ("rows = [", "cannot be read as TOML"),
        ("seeds = 2", "`rows` is missing"),
        ('rows = ["rc-ssd"]\nepoch = 3', "did you mean 'epochs'"),
        ('rows = ["rc-ssd"]\nseeds = "3"', "expected an integer for `seeds`, got '3'"),
        ('rows = ["rc-ssd"]\nseeds = 0', "expected at least 1 in `seeds`, got 0"),
        ('rows = ["rc-ssd"]\nfolds = 1', "expected at least 2 in `folds`, got 1"),
        ('rows = ["rc-ssd"]\nfolds = 3\nseeds = 3', "got both"),
        ('rows = ["rc-ssd", "rc-ssd"]', "two rows named"),
        ('rows = ["rc-ssd"]\nclaims = [{row = "rc-ssd"}]', "with itself"),
        ('rows = ["rc-ssd", "yolov3"]\nclaims = [{row = "yolov3", on = "ap5"}]', "did you mean 'ap50'"),
        ('rows = [{model = "rc-ssd", weights_of = "yolov3"}, "yolov3"]', "no earlier, trained row"),
    ],
)
def test_invalid_study_file_gives_one_line_error(synthetic_dataset, run_cli, study_toml, expected_cause):
    Path("user.toml").write_text(study_toml)
    status, _, (message,) = run_cli("study", "user.toml", "--data", synthetic_dataset)
    assert status == 2 and "user.toml" in message and expected_cause in message


@pytest.mark.parametrize("paper", PAPERS)
def test_builtin_study_gives_every_row_same_epochs_and_seeds(paper, synthetic_dataset, tmp_path):
    study = read_study(find_study_config(paper))
    jobs = plan_jobs(study, [load_dataset(synthetic_dataset)], tmp_path, {})
    assert study.paper == paper
    assert len({job.paths.result_path for job in jobs}) == 3 * len(study.rows)
    epochs_and_seeds = {(job.options["train_cfg.max_epochs"], job.options["randomness.seed"]) for job in jobs}
    assert epochs_and_seeds == {(study.num_epochs, seed) for seed in range(3)}
    assert {name for claim in study.claims for name in (claim.row, claim.beats)} | {"fruitnet"} == study.rows.keys()


def test_job_rejects_initial_weights_trained_on_test_images(study_dir, synthetic_dataset, tmp_path):
    checkpoint = read_checkpoint(next(study_dir.glob("runs/mobilenetv3-ssd.seed0*/best.pth")))
    metadata = checkpoint["meta"]["mmfruit"]
    metadata["photo_splits"] = dict.fromkeys(metadata["photo_splits"], "train")
    write_checkpoint(checkpoint, tmp_path / "leaked.pth")
    dataset = load_dataset(synthetic_dataset)
    job, *_ = plan_jobs(read_study(study_dir / "study.toml"), [dataset], tmp_path, {"load_from": "leaked.pth"})
    with pytest.raises(InputError, match="is not held out from its initial weights"):
        run_job(job)


def test_config_hash_ignores_env_cfg(synthetic_dataset):
    config_hashes = set()
    for override in ("", "env_cfg = dict(cudnn_benchmark=True)"):
        Path("user.py").write_text(f"_base_ = {str(find_config('fruitnet'))!r}\n{override}\n")
        Path("user.toml").write_text('seeds = 1\nrows = ["user.py"]\n')
        (job,) = plan_jobs(read_study(Path("user.toml")), [load_dataset(synthetic_dataset)], Path(), {})
        config_hashes.add(job.paths.config_hash)
    assert len(config_hashes) == 1
