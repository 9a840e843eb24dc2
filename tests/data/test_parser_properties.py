"""Seeded property tests of every annotation parser."""

import json
import os
import random
import re

import pytest

from annotation_files import BOXES, DATASETS_BY_FORMAT, write_files
from mmfruit.data.loader import load_dataset
from mmfruit.errors import InputError

MUTATION_COUNT = 500 if os.environ.get("MMFRUIT_TEST_SLOW") else 60
JSON_VALUES = [
    None,
    True,
    -1,
    0,
    1e308,
    10**400,
    float("nan"),
    "",
    " ",
    "x",
    "\0",
    "\ud800",
    [],
    [[]],
    [1],
    {},
    {"a": 1},
]
TOKENS = [
    "",
    "0",
    "-1",
    "1e308",
    "1e-320",
    "nan",
    "9" * 5000,
    "x",
    "²",
    "\0",
    "[",
    "{",
    "<",
    "\n",
    "..",
    "/",
    "*a",
    ",",
]


def mutate_json(text, rng):
    """Replace or delete one node of the document."""
    document = [json.loads(text)]
    parent, key = document, 0
    while isinstance(node := parent[key], dict | list) and node and rng.random() < 0.9:
        parent = node
        key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
    if parent is not document and rng.random() < 0.3:
        del parent[key]
    else:
        parent[key] = rng.choice(JSON_VALUES)
    return json.dumps(document[0]).encode()


def mutate_token(text, rng):
    """Replace every occurrence of a word or number, which keeps XML well formed, or only the first."""
    token = rng.choice(re.findall(r"[\w.]+|\W", text))
    return text.replace(token, rng.choice(TOKENS), rng.choice([1, -1])).encode()


def mutate_bytes(text, rng):
    content = text.encode()
    start = rng.randrange(len(content))
    return content[:start] + rng.randbytes(rng.randrange(4)) + content[start + rng.choice([0, 1, 20, len(content)]) :]


@pytest.mark.parametrize("files", DATASETS_BY_FORMAT.values(), ids=DATASETS_BY_FORMAT)
def test_load_dataset_returns_valid_boxes_or_input_error_for_mutated_file(tmp_path, files):
    rng = random.Random(0)
    write_files(tmp_path, files)
    text_files = {name: content for name, content in files.items() if isinstance(content, str)}
    error_count = 0
    for _ in range(MUTATION_COUNT):
        name, text = rng.choice(list(text_files.items()))
        mutations = [mutate_token, mutate_bytes, *[mutate_json] * 3 * name.endswith(".json")]
        (tmp_path / name).write_bytes(rng.choice(mutations)(text, rng))
        try:
            dataset = load_dataset(tmp_path)
        except InputError as error:
            assert error.source.startswith(str(tmp_path))
            error_count += 1
        else:
            assert all(dataset.classes)
            for record in dataset.records:
                for box in record.boxes:
                    assert box.label in dataset.classes
                    assert 0 <= box.x0 < box.x1 <= record.width and 0 <= box.y0 < box.y1 <= record.height
        (tmp_path / name).write_bytes(text.encode())
    assert 0 < error_count < MUTATION_COUNT


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("ascii", "\r")])
@pytest.mark.parametrize("files", DATASETS_BY_FORMAT.values(), ids=DATASETS_BY_FORMAT)
def test_load_dataset_reads_resaved_files_identically(tmp_path, files, encoding, newline):
    resaved_files = {
        name.upper(): content.replace("\n", newline).encode(encoding) if isinstance(content, str) else content
        for name, content in files.items()
    }
    original = load_dataset(write_files(tmp_path / "original", files))
    resaved = load_dataset(write_files(tmp_path / "resaved", resaved_files))
    assert [(record.boxes, record.split) for record in resaved.records] == [(BOXES, original.records[0].split)]
    assert resaved.issues == ()
