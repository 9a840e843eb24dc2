import argparse
import inspect
import subprocess
import sys
import typing
from importlib.metadata import version

import pytest

import mmfruit
from mmfruit.cli import main
from mmfruit.cli.error_handling import run_command
from mmfruit.runtime.base_detector import Detector
from mmfruit.utils.logging import logger


def test_version_flag_prints_installed_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"mmfruit {version('mmfruit')}\n"


def test_load_annotations_can_be_evaluated():
    assert list(inspect.signature(mmfruit.load).parameters) == ["weights", "device", "score", "engine", "tile"]
    assert typing.get_type_hints(mmfruit.load)["return"] is Detector


def test_command_line_imports_no_slow_library():
    code = "import sys, mmfruit.cli; print(*{'numpy', 'tabulate', 'importlib.metadata'} & sys.modules.keys())"
    assert not subprocess.check_output([sys.executable, "-c", code], text=True).strip()


def test_run_command_counts_repeated_note(capsys):
    def log_notes(args):
        for message in ["repeated"] * 72 + ["single"]:
            logger.warning(message)
        return 0

    assert run_command(log_notes, argparse.Namespace(threads=None, imports=[])) == 0
    assert capsys.readouterr().err.splitlines() == [
        "mmfruit: repeated",
        "mmfruit: single",
        "mmfruit: repeated (72 times)",
    ]
