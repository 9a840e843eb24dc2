import os
import shutil
from pathlib import Path

import huggingface_hub.constants
import pytest
import timm
import torch
from safetensors.torch import save_file

import mmfruit
from helpers import make_runner, truncate_file
from mmfruit.engine.checkpoint import CheckpointMetadata, read_checkpoint
from mmfruit.engine.config.propagation import build_detector_config
from mmfruit.engine.hooks.checkpoint_hook import select_best_validation
from mmfruit.errors import InputError
from mmfruit.models import ImageNetMobileNetV4

STORED_DIRECTORY = Path(__file__).parents[1] / "stored" / "format-1"
# Evaluating this creates the directory `executed`.
MARKER_CODE = "__import__('os').mkdir('executed')"


class MarkerPayload:
    def __reduce__(self):
        return os.mkdir, ("executed",)


def write_edited_checkpoint(source_path, edit, section="detector"):
    """`edit` takes that `section` of `meta.mmfruit`, and the whole checkpoint."""
    checkpoint = torch.load(source_path)
    edit(checkpoint["meta"]["mmfruit"][section], checkpoint)
    Path("run").mkdir()
    torch.save(checkpoint, "run/last.pth")
    return Path("run/last.pth")


def test_checkpoint_has_builtin_types_under_mmengine_keys(trained_work_dir):
    last = torch.load(trained_work_dir / "last.pth", weights_only=True)
    best = torch.load(trained_work_dir / "best.pth", weights_only=True)
    assert last.keys() >= {"meta", "state_dict", "optimizer", "param_schedulers", "message_hub"}
    assert best.keys() == {"meta", "state_dict"}
    dataset_meta = best["meta"]["dataset_meta"]
    assert dataset_meta["classes"] == ("ripe", "unripe") and len(set(dataset_meta["palette"])) == 2
    assert str(trained_work_dir) not in repr(best["meta"])
    assert (trained_work_dir / "last_checkpoint").read_text() == "last.pth"


def test_checkpoint_metadata_round_trips_format_1():
    checkpoint = read_checkpoint(STORED_DIRECTORY / "fruitnet.pth")
    metadata = CheckpointMetadata.from_checkpoint(checkpoint)
    assert (metadata.classes, metadata.keep_ratio, metadata.train_image_size) == (["ripe", "unripe"], True, [320, 240])
    assert metadata.to_dict() == checkpoint["meta"]["mmfruit"]


def test_checkpoint_loads_without_other_files(trained_work_dir, monkeypatch):
    checkpoint_path = trained_work_dir / "best.pth"
    runner = make_runner(trained_work_dir / "scenes", "run", pretrained=True, load_from=str(checkpoint_path))
    assert not build_detector_config(runner.cfg).model.backbone.pretrained
    monkeypatch.setenv("MMFRUIT_IMAGENET", "missing")
    detector = mmfruit.load(shutil.copy(checkpoint_path, "copy.pth"))
    assert detector.classes == ("ripe", "unripe") and 0 < detector.score < 1


def append_transform(**transform):
    return lambda config, _: config["test_pipeline"].append(transform)


def update_metadata(**values):
    return lambda _, checkpoint: checkpoint["meta"]["mmfruit"].update(values)


# By name: an edit of a checkpoint, and a part of the error message.
INVALID_EDITS = {
    "pickled object": (lambda _, checkpoint: checkpoint.update(extra=MarkerPayload()), "holds Python objects"),
    "nms type": (lambda config, _: config["model"]["test_cfg"]["nms"].update(type=MARKER_CODE), "nms"),
    "dotted type": (append_transform(type="os.mkdir", path="executed"), "os.mkdir"),
    "dotted argument": (append_transform(type="RandomResize", resize_type="os.mkdir"), "last.pth"),
    "evaluated argument": (
        lambda config, _: config["model"].update(
            train_cfg={"type": "CameraMotionCompensation", "warp_mode": MARKER_CODE}
        ),
        "last.pth",
    ),
    "scope": (lambda config, _: config["model"]["neck"].update(_scope_="this"), "_scope_"),
    "wrong argument": (lambda config, _: config["model"]["neck"].update(out_channels=None), "last.pth: model.neck"),
    "newer format": (update_metadata(format=2), "upgrade mmfruit"),
    "text threshold": (update_metadata(score_threshold="0.5"), "score_threshold"),
    "no detector": (update_metadata(detector=None), "detector"),
    "no weights": (lambda _, checkpoint: checkpoint.pop("state_dict"), "state_dict"),
    "another project's": (lambda _, checkpoint: checkpoint["meta"].pop("mmfruit"), "not an mmfruit checkpoint"),
}


@pytest.mark.parametrize(("edit", "message"), INVALID_EDITS.values(), ids=INVALID_EDITS)
def test_load_rejects_invalid_checkpoint(edit, message):
    with pytest.raises(InputError, match=message):
        mmfruit.load(write_edited_checkpoint(STORED_DIRECTORY / "fruitnet.pth", edit))
    assert not Path("executed").exists()


def test_resume_ignores_config_text_and_custom_imports(synthetic_dataset):
    def edit(config, checkpoint):
        checkpoint["meta"].update(cfg=MARKER_CODE, config=MARKER_CODE)
        checkpoint["message_hub"]["runtime_info"]["cfg"] = MARKER_CODE
        checkpoint["message_hub"]["resumed_keys"]["cfg"] = True
        config["custom_imports"] = {"imports": ["no_such_module"]}

    mmfruit.load(write_edited_checkpoint(STORED_DIRECTORY / "unfinished-fruitnet.pth", edit, "config"))
    runner = make_runner(synthetic_dataset, "run", "fruitnet", resume=True, input_size=128, pretrained=True)
    runner.train()
    assert runner.epoch == 40 and not Path("executed").exists()


def test_load_rejects_truncated_checkpoint():
    truncate_file(Path(shutil.copy(STORED_DIRECTORY / "fruitnet.pth", "half.pth")))
    with pytest.raises(InputError, match=r"half\.pth: not a checkpoint, or truncated"):
        mmfruit.load("half.pth")


def test_train_rejects_checkpoint_of_another_model(synthetic_dataset):
    runner = make_runner(synthetic_dataset, "run", "fruitnet", load_from=str(STORED_DIRECTORY / "fruitnet.pth"))
    with pytest.raises(InputError, match="another model's checkpoint"):
        runner.train()


def test_imagenet_weights_load_from_directory_without_network(monkeypatch):
    def load_backbone():
        backbone = ImageNetMobileNetV4(last_blocks=3, pretrained=True)
        backbone.init_weights()
        return backbone

    name = "mobilenetv4_conv_small.e2400_r224_in1k"
    monkeypatch.delenv("MMFRUIT_IMAGENET", raising=False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", "empty")
    with pytest.raises(InputError, match=f"{name}.safetensors.*MMFRUIT_IMAGENET"):
        load_backbone()
    monkeypatch.setenv("MMFRUIT_IMAGENET", ".")
    with pytest.raises(InputError, match=f"^{name}.safetensors: "):
        load_backbone()
    source = timm.create_model(name)
    save_file(source.state_dict(), f"{name}.safetensors")
    assert load_backbone().timm_model.conv_stem.weight.equal(source.conv_stem.weight)


def test_run_without_detections_saves_best_checkpoint(synthetic_dataset, tmp_path):
    runner = make_runner(synthetic_dataset, tmp_path, "fruitnet", train_cfg__max_epochs=1, model__test_cfg__score_thr=1)
    runner.train()
    assert runner.message_hub.get_info("history")[0]["ap50"] == 0 and (tmp_path / "best.pth").exists()


@pytest.mark.parametrize(
    ("ap50_by_epoch", "val_image_count", "expected_epoch"),
    [
        pytest.param([0.6, 0.6, 0.5], 9, 3, id="too few images to select"),
        pytest.param([0.6, 0.6, 0.5], 10, 2, id="clear decline"),
        pytest.param([0.5, 0.6, 0.585], 100, 3, id="decline within noise"),
        pytest.param([0.5, 0.6, 0.585], 400, 2, id="less noise on more images"),
        pytest.param([0.6, 0.585, 0.57, 0.555], 100, 2, id="gradual decline"),
    ],
)
def test_best_validation_is_latest_within_noise_of_highest(ap50_by_epoch, val_image_count, expected_epoch):
    history = [{"epoch": epoch, "ap50": ap50, "ap": 0.2} for epoch, ap50 in enumerate(ap50_by_epoch, 1)]
    assert select_best_validation(history, val_image_count)["epoch"] == expected_epoch
