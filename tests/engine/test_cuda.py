import numpy as np
import pytest
import torch
from mmfruit.configs import list_builtin_configs

import mmfruit
from helpers import get_min_input_size, make_runner
from mmfruit.data.synthetic import write_synthetic_dataset

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", [name for name in list_builtin_configs() if not name.endswith("-paper")])
def test_cuda_training_uses_mixed_precision_and_loads_on_cpu(name, synthetic_dataset, tmp_path):
    options = {"input_size": get_min_input_size(name), "train_cfg__max_epochs": 4, "train_cfg__validations": 1}
    runner = make_runner(synthetic_dataset, tmp_path, name, device="cuda", **options)
    runner.train()
    assert type(runner.optim_wrapper).__name__ == "AmpOptimWrapper"
    assert next(runner.model.parameters()).is_cuda
    assert mmfruit.load(tmp_path / "best.pth", device="cpu").classes == tuple(runner.cfg.classes)
    for checkpoint_path in tmp_path.glob("*.pth"):
        checkpoint_path.unlink()


def test_cuda_checkpoint_gives_same_boxes_on_cpu(tmp_path):
    write_synthetic_dataset(tmp_path / "data", seed=1, train=96, val=8)
    options = {"input_size": 160, "train_cfg__max_epochs": 25, "train_cfg__validations": 1}
    runner = make_runner(tmp_path / "data", tmp_path / "run", "fruitnet", device="cuda", **options)
    runner.train()
    assert runner.message_hub.get_info("history")[-1]["ap50"] > 0.5

    gpu_detector = mmfruit.load(tmp_path / "run/best.pth", tile=False)
    cpu_detector = mmfruit.load(tmp_path / "run/best.pth", device="cpu", tile=False)
    assert gpu_detector.device_name == torch.cuda.get_device_name()
    image_path = runner.dataset.select_split("val")[0].path
    actual = gpu_detector(image_path)
    expected = cpu_detector(image_path)
    assert len(expected)
    assert actual.class_ids.tolist() == expected.class_ids.tolist()
    np.testing.assert_allclose(actual.boxes, expected.boxes, atol=0.5)
    np.testing.assert_allclose(actual.scores, expected.scores, atol=0.01)
