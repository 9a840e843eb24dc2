import gc
import os
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest

from helpers import make_runner
from mmfruit.cli import main
from mmfruit.data.synthetic import write_synthetic_dataset
from mmfruit.visualization import plot_files

SHARED_DIRECTORY = Path(__file__).parents[2] / "shared"

# The runtime's tests also run on a device without PyTorch.
if find_spec("torch"):
    import mmfruit.stack  # noqa: F401  (the test modules import MMDetection before mmfruit)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Assign tests to xdist workers by the fixtures that they share, so that each fixture is built once."""
    for item in items:
        group_name = "trained" if "trained_work_dir" in item.fixturenames else item.path.stem
        item.add_marker(pytest.mark.xdist_group(group_name))
    # The imported libraries' objects are never freed, and would slow every garbage collection.
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA GPU")
    if item.get_closest_marker("hub") and not os.environ.get("MMFRUIT_TEST_HUB"):
        pytest.skip("downloads ImageNet weights; set MMFRUIT_TEST_HUB=1 to run it")
    if item.get_closest_marker("slow") and not os.environ.get("MMFRUIT_TEST_SLOW"):
        pytest.skip("takes minutes; set MMFRUIT_TEST_SLOW=1 to run it")


@pytest.fixture(autouse=True)
def change_to_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def save_empty_vector_files(request, monkeypatch):
    """A command's PDF and SVG repeat its PNG and take most of its plotting time, so only the plots' tests fill them."""
    if request.path.parent.name not in {"explain", "visualization"}:
        save_vector_file = plot_files._save_vector_file
        monkeypatch.setattr(
            plot_files, "_save_vector_file", lambda figure, path: save_vector_file(type(figure)(), path)
        )


@pytest.fixture
def mmdet_scope():
    from mmengine import DefaultScope

    import mmfruit.plugins  # noqa: F401

    with DefaultScope.overwrite_default_scope("mmdet"):
        yield


@pytest.fixture
def shared_directory():
    if not (SHARED_DIRECTORY / "data").is_dir():
        pytest.skip("needs the public datasets in ../shared")
    return SHARED_DIRECTORY


@pytest.fixture(scope="session")
def synthetic_dataset(tmp_path_factory):
    directory = tmp_path_factory.mktemp("scenes")
    write_synthetic_dataset(directory, train=17, val=4, test=4)
    return directory


@pytest.fixture
def mutable_dataset(synthetic_dataset, tmp_path):
    """A copy that a test may modify."""
    return Path(shutil.copytree(synthetic_dataset, tmp_path / "copy"))


@pytest.fixture(scope="session")
def trained_work_dir(tmp_path_factory):
    """The work directory of a run that detects fruit, with its dataset in `scenes`.

    Its SSD has a square input, as under the papers' recipes and in checkpoints from before release 0.6.0.
    """
    pytest.importorskip("torch")
    from mmengine import Config
    from mmfruit.configs import find_config

    schedule = Config.fromfile(find_config("fruitnet").parents[1] / "_base_/schedules/default.py")
    directory = tmp_path_factory.mktemp("trained")
    write_synthetic_dataset(directory / "scenes", seed=1, train=96, val=8, test=16)
    options = {"train_cfg__max_epochs": 16, "train_cfg__validations": 2, "input_size": 128}
    options |= {"keep_ratio": False, "train_pipeline": schedule.train_pipeline}
    make_runner(directory / "scenes", directory, **options).train()
    return directory


@pytest.fixture
def run_cli(capsys):
    """A function that runs `mmfruit`, and returns its exit status, its stdout and the lines of its stderr."""

    def run_command(*argv, entry=main):
        capsys.readouterr()
        status = entry([str(argument) for argument in argv])
        stdout, stderr = capsys.readouterr()
        return status, stdout, stderr.splitlines()

    return run_command


@pytest.fixture(scope="session")
def exported_model_path(trained_work_dir):
    assert main(["export", str(trained_work_dir / "best.pth"), str(trained_work_dir / "model.onnx")]) == 0
    return trained_work_dir / "model.onnx"
