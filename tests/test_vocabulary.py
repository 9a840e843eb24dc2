"""Identifiers use the field's technical terms, such as image, directory, expected, ground truth and index."""

import ast
import re
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[1]
# As a word of an identifier. `replace` and `shared` are other words.
AVOIDED_WORD_PATTERN = re.compile(
    r"(photos?|(sub)?folders?|(un)?wanted|guess(es|ed)?|truths?|found|places?|shares?|figures)\d*"
)
# Standard terms that contain one of those words.
STANDARD_TERM_PATTERN = re.compile(r"ground_truths?|not_found|in_place")
# Documented, or stored in users' files.
PUBLIC_NAMES = {
    "LoadPhoto",
    "ResizePhoto",
    "photo_size",
    "photo_splits",
    "leaked_photos",
    "photos_per_second",
}
# Names in other libraries: `mimetypes` and PyAV.
LIBRARY_NAMES = {"guess_file_type", "guessed_rate"}
# Public in one sense only, and so allowed only below these paths.
PUBLIC_NAMES_BY_PATH = {
    # An argument of `FruitDataset`.
    "folder": ("projects/fruit/mmfruit/datasets/fruit_dataset.py",),
    # A key of a study row's `evidence`.
    "figures": ("projects/fruit/mmfruit/study/", "tests/study/", "tests/simulated_runs.py"),
}


def iter_identifiers(path):
    """Yield the file's name, and each name that it defines or uses. Strings and comments are not identifiers."""
    yield path.stem
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        for field in ("id", "attr", "arg", "name", "asname"):
            if isinstance(identifier := getattr(node, field, None), str):
                yield identifier


def has_avoided_word(identifier):
    snake_case = re.sub(r"(?<=[a-z\d])(?=[A-Z])", "_", identifier).lower()
    words = re.split(r"[_.]", STANDARD_TERM_PATTERN.sub("", snake_case))
    return any(map(AVOIDED_WORD_PATTERN.fullmatch, words))


@pytest.mark.parametrize(
    ("identifier", "expected"),
    [
        ("_LEAST_SHARE", True),
        ("LabelledFolder", True),
        ("truth", True),
        ("replace", False),
        ("FileNotFoundError", False),
    ],
)
def test_avoided_word_matches_only_complete_words(identifier, expected):
    assert has_avoided_word(identifier) == expected


@pytest.mark.parametrize("directory", ["projects", "tests", "tools", "benchmarks"])
def test_no_identifier_contains_avoided_word(directory):
    violations = []
    for path in sorted((REPOSITORY / directory).rglob("*.py")):
        relative_path = path.relative_to(REPOSITORY).as_posix()
        local_names = {name for name, prefixes in PUBLIC_NAMES_BY_PATH.items() if relative_path.startswith(prefixes)}
        identifiers = set(iter_identifiers(path)) - PUBLIC_NAMES - LIBRARY_NAMES - local_names
        violations += [f"{relative_path}: {name}" for name in sorted(filter(has_avoided_word, identifiers))]
    assert not violations, "\n".join(violations)
