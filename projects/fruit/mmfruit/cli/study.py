"""Train and test a table of models, and evaluate claims about them."""

import argparse
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from mmfruit.cli.arguments import add_cfg_options, add_device, add_group_by, create_positive_parser
from mmfruit.cli.error_handling import (
    EXIT_INPUT_ERROR,
    EXIT_PARTIAL_FAILURE,
    EXIT_SUCCESS,
    get_exit_status,
    print_message,
)
from mmfruit.configs import PAPERS, find_deploy_config, find_study_config, get_recipe_path
from mmfruit.errors import InputError
from mmfruit.utils.table import format_table

if TYPE_CHECKING:
    from mmfruit.data.dataset import AnnotatedDataset
    from mmfruit.study.config import Study
    from mmfruit.study.runner import Job
    from mmfruit.study.worker import JobWorker


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `mmfruit study` to `parser`."""
    parser.add_argument("study", metavar="STUDY", help=f"{', '.join(PAPERS)}, or a .toml file")
    parser.add_argument("--data", type=Path, help="a dataset directory")
    parser.add_argument("--work-dir", type=Path, metavar="DIR", help="default: work_dirs/study-STUDY")
    parser.add_argument("--recipe", choices=["paper", *PAPERS], help="train every row with a paper's recipe")
    parser.add_argument("--epochs", type=create_positive_parser(int), metavar="N", help="for every row")
    runs = parser.add_mutually_exclusive_group()
    runs.add_argument("--seeds", type=create_positive_parser(int), metavar="N", help="use seeds 0 to N-1, on one split")
    runs.add_argument("--folds", type=create_positive_parser(int), metavar="K", help="cross-validate, on every image")
    parser.add_argument(
        "--no-convergence-test",
        dest="convergence_test",
        action="store_false",
        help="train no half-budget runs; accuracy then gets no verdict",
    )
    parser.add_argument("--rows", nargs="+", metavar="NAME", help="run only these; the report has all finished rows")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--dry-run", action="store_true", help="time a few steps, and estimate the remaining duration")
    mode.add_argument("--report", action="store_true", help="train nothing, and report the finished rows")
    mode.add_argument("--retime", action="store_true", help="train nothing, and measure the finished rows' FPS again")
    add_group_by(parser)
    add_device(parser)
    add_cfg_options(parser)


def run(args: argparse.Namespace) -> int:
    """Run `mmfruit study` with the parsed `args`, and return its exit status."""
    from mmfruit.data.issues import report_issues
    from mmfruit.study.report_files import validate_report_paths
    from mmfruit.study.storage import load_stored_results
    from mmfruit.study.worker import JobWorker

    if not (args.data or args.report):
        raise InputError("--data", "is required, except with --report")
    study = _load_study(args)
    study_dir = args.work_dir or Path("work_dirs", f"study-{study.name}")
    if not args.data:
        return _print_report(study, list(load_stored_results(study, study_dir)), study_dir, args.overwrite)
    if not args.dry_run:
        # Writing the report checks this too, but only after hours of training.
        validate_report_paths(study_dir, args.overwrite)
    datasets = _load_datasets(args.data, study)
    issues = datasets[0].issues
    report_issues(issues)

    status = get_exit_status(issues)
    with nullcontext() if args.report or args.retime else JobWorker(args.imports) as worker:
        jobs = _plan_jobs(args, study, datasets, study_dir)
        selected_jobs = [job for job in jobs if job.paths.row in (args.rows or study.rows)]
        _print_outdated_rows(selected_jobs)
        if worker and args.dry_run:
            return max(status, _print_estimates(selected_jobs, worker, args.convergence_test))
        if worker:
            status = max(status, _run_jobs(selected_jobs, worker, args.convergence_test))
    if not args.report:
        _time_jobs(selected_jobs, args.retime)
    result_paths = [job.paths.result_path for job in jobs if job.is_finished]
    return max(status, _print_report(study, result_paths, study_dir, args.overwrite))


def _load_study(args: argparse.Namespace) -> Study:
    """Read the study file, and apply the command line's overrides."""
    from mmfruit.study.config import MIN_FOLD_COUNT, read_study, validate_choice

    study_path = find_study_config(args.study)
    study = read_study(study_path)
    for name in args.rows or []:
        validate_choice("--rows", "row", name, study.rows)
    recipe = study.paper if args.recipe == "paper" else args.recipe
    if args.recipe and not recipe:
        raise InputError(study_path, f"has no `paper` key; pass --recipe with one of {', '.join(PAPERS)}")
    num_epochs = study.num_epochs
    if recipe:
        from mmengine import Config

        num_epochs = Config.fromfile(get_recipe_path(recipe)).train_cfg.max_epochs
    options = dict(study.options)
    if args.cfg_options:
        from mmfruit.engine.config.overrides import parse_options

        options |= parse_options(args.cfg_options)
    if args.group_by:
        options["group_by"] = args.group_by
    if args.folds and args.folds < MIN_FOLD_COUNT:
        raise InputError("--folds", f"expected at least {MIN_FOLD_COUNT}, got {args.folds}")
    if args.seeds or args.folds:
        study = replace(study, num_seeds=args.seeds or args.folds, has_folds=bool(args.folds))
    return replace(study, recipe=recipe, num_epochs=args.epochs or num_epochs, options=options)


def _load_datasets(data_root: Path, study: Study) -> list[AnnotatedDataset]:
    """Return the dataset with its splits assigned: once, or once per fold."""
    from mmfruit.data.loader import load_dataset
    from mmfruit.data.splits import split_for_training
    from mmfruit.study.folds import split_into_folds

    dataset = load_dataset(data_root)
    group_by = study.options.get("group_by")
    if study.has_folds:
        return split_into_folds(dataset, study.num_seeds, group_by)
    return [split_for_training(dataset, group_by=group_by)]


def _plan_jobs(
    args: argparse.Namespace, study: Study, datasets: Sequence[AnnotatedDataset], study_dir: Path
) -> list[Job]:
    from mmfruit.engine.device import select_device
    from mmfruit.study.scheduler import plan_jobs

    # An invalid device fails here once, instead of in every job.
    select_device(args.device)
    return plan_jobs(study, datasets, study_dir, {"device": args.device}, args.imports)


def _print_outdated_rows(jobs: Sequence[Job]) -> None:
    for row in dict.fromkeys(job.paths.row for job in jobs if not job.is_finished and job.paths.has_outdated_result):
        print_message(f"{row}: its config, code, budget or data has changed; earlier results are kept, not reported")


def _run_jobs(jobs: Sequence[Job], worker: JobWorker, convergence_test: bool) -> int:
    from mmfruit.study.runner import run_half_budget_job, run_job

    status = _print_errors(worker.run_jobs(run_job, [job for job in jobs if not job.is_finished]))
    untested_jobs = [job for job in jobs if convergence_test and job.is_finished and job.needs_half_budget_run]
    return max(status, _print_errors(worker.run_jobs(run_half_budget_job, untested_jobs, ", at half the epochs")))


def _print_errors(outputs: Iterable[tuple[object, object]]) -> int:
    """Print each error among the jobs' `outputs` as it occurs, and return the exit status."""
    status = EXIT_SUCCESS
    for _, output in outputs:
        if isinstance(output, InputError):
            print_message(output)
            status = EXIT_PARTIAL_FAILURE
    return status


def _time_jobs(jobs: Sequence[Job], retime: bool) -> None:
    """Measure the finished jobs' FPS. Their order interleaves the rows, so a change in load affects all of them."""
    from mmfruit.study.results import read_result
    from mmfruit.study.timing import update_fps

    results = [(job, read_result(job.paths.result_path)) for job in jobs if job.is_finished]
    # The runs of a row have one network, unless its input size is fitted to each fold.
    timed_jobs = [(job, (run.row, run.input_size)) for job, run in results if retime or not run.export_backend]
    jobs_by_network = {network: job for job, network in timed_jobs if job.checkpoint_path.exists()}
    with TemporaryDirectory() as directory:
        export_paths = {network: Path(directory, f"{index}.onnx") for index, network in enumerate(jobs_by_network)}
        for network, job in jobs_by_network.items():
            try:
                _export_job(job, export_paths[network])
            except Exception as error:  # Tracing runs the model's own code, and MMDeploy may not be installed.
                cause = " ".join(f"{type(error).__name__}: {error}".split())
                print_message(f"{job.paths.row}: FPS is not measured, because the export failed: {cause}")
                del export_paths[network]
        for job, network in timed_jobs:
            if network in export_paths:
                image_paths = [record.path for record in job.data.dataset.filter_split("test")]
                update_fps(job.paths.result_path, export_paths[network], image_paths)


def _export_job(job: Job, export_path: Path) -> None:
    """Write an export that is only timed, and so is not verified."""
    from mmengine import Config

    from mmfruit.export.tracing import build_export_metadata, trace_model
    from mmfruit.runtime.onnx_metadata import write_export

    detector = job.load_detector("cpu")
    metadata = build_export_metadata(detector, job.checkpoint_path)
    write_export(trace_model(detector, Config.fromfile(find_deploy_config("onnxruntime"))), metadata, export_path)


def _print_estimates(jobs: Sequence[Job], worker: JobWorker, convergence_test: bool) -> int:
    from mmfruit.study.estimate import estimate_duration

    pending_jobs = [job for job in jobs if not job.is_finished or (convergence_test and job.needs_half_budget_run)]
    # Every run of a row takes the same time, so one is measured.
    training_jobs = {job.training_job.paths.row: job.training_job for job in pending_jobs}
    outputs = worker.run_jobs(estimate_duration, list(training_jobs.values()))
    estimates = {job.paths.row: output for job, output in outputs}
    durations_by_row: dict[str, list[float]] = {}
    for job in pending_jobs:
        estimate = estimates[job.training_job.paths.row]
        if not isinstance(estimate, InputError):
            durations_by_row.setdefault(job.paths.row, []).append(estimate.sum_remaining(job, convergence_test))
    all_durations = [seconds for durations in durations_by_row.values() for seconds in durations]

    table = [["row", "runs left", "time"]]
    for row, durations in [*durations_by_row.items(), ("all", all_durations)]:
        table.append([row, str(len(durations)), str(timedelta(seconds=round(sum(durations))))])
    print(format_table(table))
    return _print_errors(estimates.items())


def _print_report(study: Study, result_paths: Sequence[Path], study_dir: Path, overwrite: bool) -> int:
    from mmfruit.study.report import write_report
    from mmfruit.study.results import read_result

    if not result_paths:
        print_message(InputError(study_dir, "holds no finished row to report"))
        return EXIT_INPUT_ERROR
    print(write_report(study, {path: read_result(path) for path in result_paths}, study_dir, overwrite))
    print_message(f"the report is {study_dir / 'report.html'}, with Markdown, LaTeX and CSV files beside it")
    return EXIT_SUCCESS
