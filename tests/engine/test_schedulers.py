from itertools import chain, pairwise

import pytest
import torch
from mmengine.hooks import Hook
from PIL import Image

import mmfruit
from helpers import TINY_MODEL, make_runner
from mmfruit.data.synthetic import write_synthetic_dataset
from mmfruit.engine import loops
from mmfruit.engine.checkpoint import read_checkpoint, write_checkpoint
from mmfruit.errors import InputError

JUJUBE_PAPER_MODEL = "mobilenetv3-rfb-sam-ssd-paper"


class RecordingHook(Hook):
    """Records each iteration's learning rate and batch size, and the parameters that each epoch updates."""

    def __init__(self):
        self.learning_rates_by_epoch = []
        self.updated_names_by_epoch = []
        self.batch_sizes = []
        self.max_iters = None

    def before_train_epoch(self, runner):
        self.previous_parameters = {name: parameter.clone() for name, parameter in runner.model.named_parameters()}
        self.learning_rates_by_epoch.append([])

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        self.learning_rates_by_epoch[-1].append(runner.optim_wrapper.optimizer.param_groups[-1]["lr"])
        self.batch_sizes.append(len(data_batch["inputs"]))
        self.max_iters = runner.max_iters

    def after_train_epoch(self, runner):
        parameters = runner.model.named_parameters()
        updated_names = {name for name, value in parameters if not value.equal(self.previous_parameters[name])}
        self.updated_names_by_epoch.append(updated_names)

    @property
    def first_learning_rates(self):
        return [learning_rates[0] for learning_rates in self.learning_rates_by_epoch]


class ValLossOverrideHook(Hook):
    priority = "HIGHEST"

    def __init__(self, losses):
        self.losses = losses

    def after_val_epoch(self, runner, metrics=None):
        assert metrics["val_loss"] > 0
        metrics["val_loss"] = self.losses[runner.epoch - 1]


class InterruptHook(Hook):
    def __init__(self, epoch):
        self.epoch = epoch

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        if runner.epoch == self.epoch:
            raise KeyboardInterrupt


@pytest.fixture(scope="module")
def small_dataset(tmp_path_factory):
    directory = tmp_path_factory.mktemp("small")
    write_synthetic_dataset(directory, train=4, val=2)
    return directory


def train_and_record(runner, *extra_hooks):
    recorder = RecordingHook()
    for hook in (recorder, *extra_hooks):
        runner.register_hook(hook)
    runner.train()
    return recorder


def test_jujube_recipe_trains_frozen_then_unfrozen(synthetic_dataset):
    options = {"train_cfg__max_epochs": 2, "train_dataloader__batch_size": 16}
    runner = make_runner(synthetic_dataset, "run", JUJUBE_PAPER_MODEL, **options)
    recorder = train_and_record(runner)
    backbone_names = {name for name, _ in runner.model.named_parameters() if name.startswith("backbone.")}
    attention_names = {name for name in backbone_names if ".se." in name}
    updated_while_frozen, updated_after_unfreezing = recorder.updated_names_by_epoch
    assert len(attention_names) == 8
    assert updated_while_frozen & backbone_names == attention_names
    assert {name.split(".")[0] for name in updated_while_frozen - backbone_names} == {"neck", "bbox_head"}
    assert updated_after_unfreezing >= {name for name in backbone_names if name.endswith("weight")}
    assert recorder.batch_sizes == [16, 2, 8, 8, 2]
    assert recorder.first_learning_rates == pytest.approx([5e-4, 1e-4])
    assert recorder.max_iters == runner.iter == 5


def test_unfreeze_hook_resets_frozen_stages_of_upstream_backbone(small_dataset, tmp_path):
    weights_path = tmp_path / "imagenet.pth"
    write_checkpoint({"state_dict": {}}, weights_path)
    backbone = {"_delete_": True, "type": "MobileNetV2", "out_indices": (4, 7), "frozen_stages": 2}
    backbone["init_cfg"] = {"type": "Pretrained", "checkpoint": str(weights_path)}
    options = {"model__backbone": backbone, "model__neck__out_channels": (96, 1280, 512, 256, 256, 128)}
    recorder = train_and_record(
        make_runner(small_dataset, "run", JUJUBE_PAPER_MODEL, train_cfg__max_epochs=2, **options)
    )
    assert ["backbone.conv1.conv.weight" in names for names in recorder.updated_names_by_epoch] == [False, True]


def test_unfreeze_hook_never_freezes_randomly_initialized_backbone(small_dataset):
    recorder = train_and_record(make_runner(small_dataset, "run", "yolov5s", "jujube", train_cfg__max_epochs=2))
    assert ["backbone.stem.conv.weight" in names for names in recorder.updated_names_by_epoch] == [True, True]


@pytest.fixture(scope="module")
def mixed_shape_runner(synthetic_dataset, tmp_path_factory):
    """A finished run with weight averaging, on landscape and portrait images."""
    directory = tmp_path_factory.mktemp("mixed_shapes")
    data_root = synthetic_dataset.copy(directory / "data")
    for image_path in sorted(data_root.rglob("*.jpg"))[::2]:
        Image.open(image_path).rotate(90, expand=True).save(image_path)
    runner = make_runner(data_root, directory / "run", "yolov5s", train_cfg__max_epochs=1, input_size=128)
    runner.train()
    return runner


def test_best_checkpoint_has_averaged_weights_and_last_has_both(mixed_shape_runner):
    best_checkpoint = read_checkpoint(f"{mixed_shape_runner.work_dir}/best.pth")
    last_checkpoint = read_checkpoint(f"{mixed_shape_runner.work_dir}/last.pth")
    name = "backbone.stem.conv.weight"
    trained_weight = mixed_shape_runner.detector.get_parameter(name)
    assert "ema_state_dict" not in best_checkpoint
    assert last_checkpoint["ema_state_dict"][f"module.{name}"].equal(trained_weight)
    assert best_checkpoint["state_dict"][name].equal(last_checkpoint["state_dict"][name])
    assert not best_checkpoint["state_dict"][name].equal(trained_weight)


def record_input_shapes(model, run_inference):
    shapes = set()
    with model.backbone.register_forward_pre_hook(lambda _, inputs: shapes.add(inputs[0].shape[2:])):
        run_inference()
    return shapes


def test_inference_pads_no_image_to_shape_of_its_batch(mixed_shape_runner):
    expected = {(96, 128), (128, 96)}
    detector = mmfruit.load(f"{mixed_shape_runner.work_dir}/best.pth", tile=False)
    data_root = mixed_shape_runner.cfg.data_root
    assert record_input_shapes(mixed_shape_runner.detector, mixed_shape_runner.val) == expected
    assert record_input_shapes(detector.model, lambda: list(detector.stream(data_root))) == expected


def test_plateau_lr_halves_after_three_epochs_without_lower_val_loss(small_dataset):
    options = {"train_cfg__max_epochs": 12, "train_dataloader__batch_size": 32}
    runner = make_runner(small_dataset, "run", JUJUBE_PAPER_MODEL, **options)
    recorder = train_and_record(runner, ValLossOverrideHook([5, 4, 4, 4.5, 4, 3, 9, 8, 8, 8, 8, 8]))
    assert recorder.first_learning_rates == pytest.approx([5e-4] * 5 + [2.5e-4] + [1e-4] * 5 + [5e-5])


def test_default_recipe_freezes_stem_only_when_pretrained(small_dataset):
    stem_name = "backbone.timm_model.conv_stem.weight"
    runner = make_runner(small_dataset, "scratch", train_cfg__max_epochs=1)
    assert stem_name in train_and_record(runner).updated_names_by_epoch[0]
    runner = make_runner(small_dataset, "tuned", train_cfg__max_epochs=1, pretrained=True, load_from="scratch/best.pth")
    (updated_names,) = train_and_record(runner).updated_names_by_epoch
    assert stem_name not in updated_names
    assert "backbone.timm_model.blocks.2.0.conv_pw.weight" in updated_names


def test_minutes_budget_spans_complete_schedule(synthetic_dataset, monkeypatch):
    options = {"train_cfg__minutes": 0.3, "train_cfg__max_epochs": 2, "train_cfg__validations": 2}
    runner = make_runner(synthetic_dataset, "run", **options)
    recorder = RecordingHook()
    runner.register_hook(recorder)
    # A clock on which every iteration takes one second.
    runner.started = 0
    monkeypatch.setattr(loops, "monotonic", lambda: len(recorder.batch_sizes))
    runner.train()
    learning_rates = list(chain.from_iterable(recorder.learning_rates_by_epoch))
    assert 13 <= len(learning_rates) <= 18
    assert runner.epoch > 2
    assert learning_rates[0] < 1e-4
    assert max(learning_rates) > 1.9e-3
    assert learning_rates[-1] < 1.5e-4
    assert all(earlier > later for earlier, later in pairwise(learning_rates[2:]))
    assert len(runner.message_hub.get_info("history")) == 2


def test_minutes_budget_rejects_step_based_scheduler(synthetic_dataset):
    with pytest.raises(InputError, match=r"--minutes.*MultiStepLR"):
        make_runner(synthetic_dataset, "run", train_cfg__minutes=1, param_scheduler=[{"type": "MultiStepLR"}])


@pytest.mark.parametrize(
    ("model", "interrupted_epoch"),
    [
        ("fruitnet", 2),
        pytest.param("yolov5s-bqc", 2, marks=pytest.mark.slow),
        (JUJUBE_PAPER_MODEL, 3),
        pytest.param(TINY_MODEL, 2, marks=pytest.mark.slow),
        pytest.param(JUJUBE_PAPER_MODEL, 2, marks=pytest.mark.slow),
    ],
)
def test_moved_and_resumed_run_equals_uninterrupted_run(small_dataset, tmp_path, model, interrupted_epoch):
    options = {"train_cfg__max_epochs": 4, "train_dataloader__batch_size": 2}
    if model == JUJUBE_PAPER_MODEL:
        options["param_scheduler__0__patience"] = 0
    uninterrupted = train_and_record(make_runner(small_dataset, "uninterrupted", model, **options))
    runner = make_runner(small_dataset, "interrupted", model, **options)
    with pytest.raises(KeyboardInterrupt):
        train_and_record(runner, InterruptHook(interrupted_epoch))
    (tmp_path / "interrupted").rename("moved")
    resumed = train_and_record(make_runner(small_dataset, "moved", model, resume=True, train_dataloader__batch_size=2))
    assert resumed.learning_rates_by_epoch == uninterrupted.learning_rates_by_epoch[interrupted_epoch:]
    expected = read_checkpoint("uninterrupted/last.pth")["state_dict"]
    actual = read_checkpoint("moved/last.pth")["state_dict"]
    assert all(torch.equal(expected[name], actual[name]) for name in expected)
