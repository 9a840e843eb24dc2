"""Select images to label, check an annotated dataset, or convert it to another format."""

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import mmfruit
from mmfruit.cli import data_select
from mmfruit.cli.arguments import ANNOTATION_FORMATS, add_common_arguments, add_device, add_engine, add_group_by
from mmfruit.cli.error_handling import (
    EXIT_INPUT_ERROR,
    EXIT_PARTIAL_FAILURE,
    EXIT_SUCCESS,
    get_exit_status,
    print_message,
)
from mmfruit.errors import InputError
from mmfruit.utils.atomic_write import write_text
from mmfruit.utils.file_listing import DirectoryListing, scan_dataset
from mmfruit.utils.output_guard import validate_output_file

if TYPE_CHECKING:
    from mmfruit.data.dataset import AnnotatedDataset

# The `kind` of the one error that only `check` and `train` report.
_NO_BOXES = "no boxes"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the `select`, `check` and `convert` actions to `parser`."""
    subparsers = parser.add_subparsers(required=True, metavar="ACTION")
    select_parser = subparsers.add_parser("select", help=data_select.__doc__, description=data_select.__doc__)
    data_select.add_arguments(select_parser)
    add_common_arguments(select_parser)
    select_parser.set_defaults(action=data_select.run)
    check_parser = subparsers.add_parser("check", help="count the images and boxes, and list every problem")
    convert_parser = subparsers.add_parser("convert", help="write the images, annotations and splits in another format")
    for subparser, action in ((check_parser, _check_dataset), (convert_parser, _convert_dataset)):
        subparser.add_argument("data", metavar="DATA", type=Path, help="a directory of images and annotations")
        add_group_by(subparser)
        add_common_arguments(subparser)
        subparser.set_defaults(action=action)
    check_parser.add_argument("--json", action="store_true", help="print the result as JSON")
    check_parser.add_argument("--html", type=Path, metavar="FILE", help="also write a page with plots and samples")
    check_parser.add_argument(
        "--weights", help="rank suspected label errors with this model, which may have been trained on DATA"
    )
    add_device(check_parser)
    add_engine(check_parser)
    convert_parser.add_argument("out", metavar="OUT", type=Path, help="a new directory")
    convert_parser.add_argument("--to", required=True, choices=ANNOTATION_FORMATS)


def run(args: argparse.Namespace) -> int:
    """Run the action in `args`, and return the exit status."""
    return args.action(args)


def _check_dataset(args: argparse.Namespace) -> int:
    from mmfruit.data.summary_cache import SummaryCache

    if args.html:
        from mmfruit.reports.dataset_html import is_dataset_page, render_dataset_page

        if args.html.suffix.lower() not in {".html", ".htm"}:
            raise InputError(args.html, "--html expects a file name that ends in .html")
        validate_output_file(args.html, is_dataset_page, args.overwrite)
    detector = None if args.weights is None else mmfruit.load(args.weights, device=args.device, engine=args.engine)

    listing = scan_dataset(args.data)
    cache = SummaryCache(args.data, listing, args.group_by)
    if not (args.html or detector) and (summary := cache.read()):
        _print_summary(summary, args.json)
        return EXIT_SUCCESS if all(issue["level"] == "note" for issue in summary["problems"]) else EXIT_PARTIAL_FAILURE

    from mmfruit.data.issues import Severity
    from mmfruit.reports.dataset_summary import summarize_dataset, summarize_suspect

    dataset, split_was_made = _inspect_dataset(args.data, listing, args.group_by)
    errors = [issue for issue in dataset.issues if issue.level == Severity.ERROR]
    summary = summarize_dataset(dataset, split_was_made)
    if dataset.records and not errors:
        cache.write(summary)
    if detector:
        from mmfruit.evaluation.label_errors import rank_suspects

        summary["suspects"] = [summarize_suspect(suspect) for suspect in rank_suspects(detector, dataset)]
    _print_summary(summary, args.json)
    if args.html:
        write_text(args.html, render_dataset_page(dataset, summary))
    if errors and errors[0].kind != _NO_BOXES:
        print_message(f"{errors[0]}; train, test and convert reject the dataset until every error is fixed")
    elif errors or not dataset.records:
        print_message(dataset.issues[0])
    return get_exit_status(dataset.issues) if dataset.records else EXIT_INPUT_ERROR


def _inspect_dataset(root: Path, listing: DirectoryListing, group_by: str | None) -> tuple[AnnotatedDataset, bool]:
    """Return the dataset with its splits and every issue, and whether the splits were assigned here."""
    from mmfruit.data.dataset import EmptyDatasetError
    from mmfruit.data.formats.file_index import FileIndex
    from mmfruit.data.issues import DatasetIssue, Severity
    from mmfruit.data.label_checks import find_impossible_labels
    from mmfruit.data.loader import read_dataset
    from mmfruit.data.splits import has_declared_split, split_for_training

    split_was_made = True
    try:
        dataset = read_dataset(FileIndex(root, listing))
        split_was_made = not has_declared_split(dataset)
        dataset = split_for_training(dataset, group_by=group_by)
    except EmptyDatasetError as error:
        return error.dataset, split_was_made
    issues = find_impossible_labels(dataset)
    has_errors = any(issue.level == Severity.ERROR for issue in dataset.issues)
    # The reader accepts this, because `test` can count false positives on background images.
    if not has_errors and not any(record.boxes for record in dataset.records):
        message = "has no boxes, so no model can be trained on it"
        issues.append(DatasetIssue(dataset.root, message, Severity.ERROR, _NO_BOXES))
    return dataset.with_records(dataset.records, issues), split_was_made


def _print_summary(summary: dict[str, Any], as_json: bool) -> None:
    from mmfruit.reports.dataset_text import format_summary

    print(json.dumps(summary) if as_json else format_summary(summary))


def _convert_dataset(args: argparse.Namespace) -> int:
    from mmfruit.data.issues import report_issues
    from mmfruit.data.loader import load_dataset
    from mmfruit.data.splits import split_for_training
    from mmfruit.data.writer import validate_new_directory, write_dataset

    validate_new_directory(args.out, [args.data], args.overwrite)
    dataset = split_for_training(load_dataset(args.data), group_by=args.group_by)
    report_issues(dataset.issues)
    write_dataset(dataset.records, dataset.classes, args.out, args.to, overwrite=args.overwrite)
    print(args.out)
    return get_exit_status(dataset.issues)
