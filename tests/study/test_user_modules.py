"""Studies of a user's own modules."""

import csv
import sys
from pathlib import Path

import pytest
from mmdet.registry import MODELS
from mmfruit.configs import find_config

from mmfruit.data.loader import load_dataset
from mmfruit.study.config import read_study
from mmfruit.study.scheduler import plan_jobs
from mmfruit.utils.import_graph import find_user_sources
from mmfruit.utils.user_modules import import_user_modules

SOURCES = {
    "study_gate.py": """
import numpy
from mmdet.registry import MODELS
from torch import nn

from study_layers.activation import activate

@MODELS.register_module()
class StudyGate(nn.Conv2d):
    def __init__(self, in_channels):
        super().__init__(in_channels, 1, 1)

    def forward(self, x):
        import study_constants

        return x * activate(super().forward(x)) * study_constants.GAIN
""",
    "study_constants.py": "GAIN = 1\n",
    "study_layers/__init__.py": "",
    "study_layers/activation.py": "from . import scale\nactivate = lambda x: scale.SCALE * x.sigmoid()\n",
    "study_layers/scale.py": "SCALE = 1\n",
    "study_patch.py": "",
    "study_unused.py": "",
}
OPTIONS_TOML = "seeds = 1\nepochs = 1\noptions = { pretrained = false, input_size = 64 }\n"
GATE_ROW_TOML = '{ name = "gate", model = "mobilenetv3-ssd", options.model.neck.attention.type = "StudyGate" }'


@pytest.fixture(autouse=True)
def write_user_sources(change_to_tmp_path, monkeypatch):
    for name, source in SOURCES.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(source)
    monkeypatch.syspath_prepend(Path.cwd())
    yield
    MODELS.module_dict.pop("StudyGate", None)
    for name in [name for name in sys.modules if name.startswith("study_")]:
        del sys.modules[name]


def edit_file(name):
    Path(name).write_text(Path(name).read_text() + "EDITED = True\n")


def compute_row_hashes(data_root, rows_toml, user_modules=()):
    Path("user.toml").write_text(f"{OPTIONS_TOML}rows = [{rows_toml}]")
    import_user_modules(user_modules)
    jobs = plan_jobs(read_study(Path("user.toml")), [load_dataset(data_root)], Path(), {}, user_modules)
    return [job.paths.config_hash for job in jobs]


@pytest.mark.parametrize(
    "user_modules", [[], ["study_gate"], ["study_gate.py"]], ids=["custom_imports", "name", "path"]
)
def test_edited_source_outdates_only_rows_that_use_it(synthetic_dataset, user_modules):
    Path("gate.py").write_text(
        f"_base_ = {str(find_config('mobilenetv3-ssd'))!r}\n"
        "custom_imports = dict(imports=['mmfruit.plugins', 'study_gate'])\n"
        "model = dict(neck=dict(attention=dict(type='StudyGate')))\n"
    )
    rows_toml = f'"mobilenetv3-ssd", {GATE_ROW_TOML if user_modules else repr("gate.py")}'
    (expected_builtin_hash,) = compute_row_hashes(synthetic_dataset, '"mobilenetv3-ssd"')
    gate_hashes = set()
    # The first edit is of a file that nothing imports.
    edited_names = ["study_unused.py", "study_gate.py", "study_constants.py", "study_layers/scale.py"]
    gate_hashes.add(compute_row_hashes(synthetic_dataset, rows_toml, user_modules)[1])
    for expected_count, name in enumerate(edited_names, 1):
        edit_file(name)
        builtin_hash, gate_hash = compute_row_hashes(synthetic_dataset, rows_toml, user_modules)
        gate_hashes.add(gate_hash)
        assert (builtin_hash, len(gate_hashes)) == (expected_builtin_hash, expected_count)


def test_edited_module_that_registers_nothing_outdates_every_row(synthetic_dataset):
    original_hashes = compute_row_hashes(synthetic_dataset, '"mobilenetv3-ssd"', ["study_patch"])
    edit_file("study_patch.py")
    assert compute_row_hashes(synthetic_dataset, '"mobilenetv3-ssd"', ["study_patch"]) != original_hashes


def test_user_sources_omit_libraries_and_run_nothing():
    Path("study_patch.py").write_text("import importlib, absent\nimportlib.import_module('study_gate')\n1 / 0\n")
    expected = {Path(name).absolute() for name in SOURCES if name != "study_unused.py"}
    assert set(find_user_sources(["study_patch", "mmfruit.plugins"]).values()) == expected


@pytest.mark.slow
@pytest.mark.parametrize("mode", [[], ["--dry-run"]], ids=["run", "dry-run"])
def test_worker_imports_user_module_and_continues_after_failed_row(synthetic_dataset, run_cli, mode):
    # VGG's last layers need a larger input.
    Path("user.toml").write_text(f'{OPTIONS_TOML}rows = ["vgg16-ssd", {GATE_ROW_TOML}]')
    status, stdout, messages = run_cli(
        "study", "user.toml", "--data", synthetic_dataset, "--import", "study_gate", *mode
    )
    assert status == 1 and any("vgg16-ssd, seed 0: failed" in message for message in messages)
    if mode:
        assert stdout.splitlines()[1].split()[:2] == ["gate", "1"]
        assert not Path("work_dirs").exists()
    else:
        lines = Path("work_dirs/study-user/rows.csv").read_text(encoding="utf-8-sig").splitlines()
        assert [row["seeds"] for row in csv.DictReader(lines)] == ["0", "1"]
        assert "training variance is not measured" in stdout
