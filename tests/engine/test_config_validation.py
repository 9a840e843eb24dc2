"""A checkpoint's configs are untrusted input. Every payload here only creates a marker in the test's directory."""

import random
import sys
from copy import deepcopy
from functools import cache
from pathlib import Path

import pytest
import torch
from mmdet.models import KnowledgeDistillationSingleStageDetector
from mmdet.registry import MODELS
from mmengine import Config
from mmfruit.configs import find_config, list_builtin_configs
from mmpretrain.models import TIMMBackbone

import mmfruit
from mmfruit.apis.config import read_config
from mmfruit.engine.checkpoint import CheckpointMetadata, read_checkpoint, to_builtin_types
from mmfruit.engine.config.propagation import build_detector_config
from mmfruit.engine.config.validation import load_detector_config, load_run_config
from mmfruit.errors import InputError
from mmfruit.stack.stock_configs import stock_model
from mmfruit.utils.user_modules import import_user_modules

STORED_DIRECTORY = Path(__file__).parents[1] / "stored/format-1"
MARKER_CODE = "open('executed', 'w').close()"
TIMM_BACKBONE = {"type": "mmpretrain.TIMMBackbone", "model_name": "resnet10t"}


@cache
def read_stored_checkpoint():
    return read_checkpoint(STORED_DIRECTORY / "unfinished-fruitnet.pth")


def edit_checkpoint(key, value):
    """Return the stored checkpoint with `value` at the dotted `key` below `meta.mmfruit`."""
    checkpoint = read_stored_checkpoint() | {"meta": deepcopy(read_stored_checkpoint()["meta"])}
    *parent_keys, last_key = (int(part) if part.isdigit() else part for part in key.split("."))
    node = checkpoint["meta"]["mmfruit"]
    for parent_key in parent_keys:
        node = node[parent_key]
    node[last_key] = value
    return checkpoint


def make_checkpoint(cfg):
    cfg.classes = ["ripe"]
    cfg.input_size = cfg.input_size or 320
    metadata = CheckpointMetadata(0.5, {}, cfg.to_dict(), build_detector_config(cfg).to_dict())
    return to_builtin_types({"meta": {"mmfruit": metadata.to_dict()}})


def make_upstream_config(config_path):
    cfg = read_config(find_config("fruitnet"))
    cfg.model = stock_model(config_path)
    heads = cfg.model.get("roi_head", cfg.model).bbox_head
    for head in heads if isinstance(heads, list) else [heads]:
        head.num_classes = None
    return cfg


@pytest.fixture
def register_class(monkeypatch):
    return lambda cls: monkeypatch.setitem(MODELS.module_dict, cls.__name__, cls)


def test_predict_does_not_execute_teacher_config(run_cli):
    Path("config.py").write_text(MARKER_CODE)
    checkpoint = edit_checkpoint("detector.model.type", "KnowledgeDistillationSingleStageDetector")
    checkpoint["meta"]["mmfruit"]["detector"]["model"]["teacher_config"] = "./config.py"
    torch.save(checkpoint, "model.pth")
    status, _, (message,) = run_cli("predict", "model.pth", STORED_DIRECTORY / "scene.jpg")
    assert not Path("executed").exists()
    assert status == 2
    assert "model.pth: its model.type" in message
    assert "your own config" in message


@pytest.mark.parametrize("section", ["detector", "config"])
@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("model.type", "LAD"),
        ("model.neck.type", ["FruitNetNeck"]),
        ("model.teacher_config", "config"),
        ("model.neck.unknown_argument", 1),
        ("model.neck._scope_", "this"),
        ("model.neck.type", "os.mkdir"),
        ("model.test_cfg.nms.type", MARKER_CODE),
        ("model.test_cfg.nms.type", "FPN"),
        ("model.test_cfg.note", "marker"),
        ("model.test_cfg.mode", "./marker"),
        ("model.test_cfg.x': 1, 'y", 1),
        ("model.neck", {"type": "ConvModule", "padding_mode": "marker"}),
        ("model.backbone.checkpoint_path", "marker"),
        ("model.backbone.pretrained_cfg_overlay", {"file": "marker"}),
        ("model.backbone", TIMM_BACKBONE | {"model_name": "hf-hub:marker"}),
        ("model.backbone", TIMM_BACKBONE | {"model_name": "local-dir:marker"}),
        ("model.backbone", TIMM_BACKBONE | {"model_name": "resnet10t./marker"}),
        ("model.backbone", TIMM_BACKBONE | {"norm_layer": "marker"}),
        ("model.backbone", {"type": "BertModel", "name": "marker"}),
        ("model.train_cfg", {"assigner": {"type": "CameraMotionCompensation", "warp_mode": "marker"}}),
        ("test_pipeline.0", {"type": "LoadImageFromFile", "backend_args": {"backend": "local"}}),
        ("test_pipeline.0", {"type": "RandomResize", "resize_type": "marker"}),
        ("test_pipeline.0", {"type": "RandomApply", "transforms": [{"type": "LoadTextAnnotations"}]}),
        ("_base_", "marker"),
    ],
    ids=str,
)
def test_stored_config_rejects_entry_outside_allow_list(section, key, value):
    load_config = load_detector_config if section == "detector" else load_run_config
    with pytest.raises(InputError, match=r"^model\.pth: its "):
        load_config(edit_checkpoint(f"{section}.{key}", value), "model.pth")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("model.backbone.init_cfg", {"type": "Pretrained", "checkpoint": "marker"}),
        ("model.backbone.pretrained", "marker"),
        ("model.backbone.pretrained", 1),
        ("model.neck", TIMM_BACKBONE | {"pretrained": True}),
        ("runner_type", "marker"),
        ("experiment_name", "marker"),
        ("default_hooks.logger.out_dir", "marker"),
        ("default_hooks.checkpoint", {"type": "CheckpointHook"}),
        ("custom_hooks", [{"type": "EMAHook", "ema_type": "marker"}]),
        ("visualizer", {"type": "DetLocalVisualizer", "vis_backends": [{"type": "WandbVisBackend"}]}),
        ("optim_wrapper.constructor", "marker"),
        ("train_dataloader.dataset.data_root", "marker"),
        ("train_dataloader.dataset.metainfo", {"classes": "marker"}),
        ("train_dataloader.dataset", {"type": "CocoDataset", "ann_file": "marker"}),
        ("train_dataloader.collate_fn", {"type": "os.mkdir"}),
    ],
    ids=str,
)
def test_run_config_rejects_file_or_service(key, value):
    with pytest.raises(InputError, match=rf"^last\.pth: its {key}"):
        load_run_config(edit_checkpoint(f"config.{key}", value), "last.pth")


def test_detector_config_has_no_source_of_initial_weights():
    backbone = {"type": "ResNet", "depth": 18, "init_cfg": {"type": "Pretrained", "checkpoint": "a"}, "pretrained": "b"}
    cfg = load_detector_config(edit_checkpoint("detector.model.backbone", backbone), "model.pth")
    assert cfg.model.backbone == {"type": "ResNet", "depth": 18, "pretrained": None}
    cfg = load_detector_config(
        edit_checkpoint("detector.model.neck", TIMM_BACKBONE | {"pretrained": True}), "model.pth"
    )
    assert cfg.model.neck.pretrained is False


def test_type_of_other_registry_does_not_import_module_of_same_name(monkeypatch):
    Path("RandomShift.py").write_text(MARKER_CODE)
    monkeypatch.syspath_prepend(Path.cwd())
    torch.save(edit_checkpoint("detector.model.neck", {"type": "RandomShift"}), "model.pth")
    with pytest.raises(InputError, match=r"could import .*RandomShift\.py"):
        mmfruit.load("model.pth")
    assert not Path("executed").exists()


def test_user_type_opens_once_its_module_is_imported(monkeypatch):
    Path("gate_module.py").write_text(
        "from mmdet.registry import MODELS\n"
        "@MODELS.register_module()\n"
        "class ModeGate:\n"
        "    def __init__(self, channels, pooling='max', weights_file=None, table=None): ...\n"
    )
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(MODELS, "_module_dict", dict(MODELS.module_dict))
    gate = {"type": "ModeGate", "pooling": "mean"}
    with pytest.raises(InputError, match="--import MODULE"):
        load_detector_config(edit_checkpoint("detector.model.neck", gate), "model.pth")
    import_user_modules(["gate_module.py"])
    assert load_detector_config(edit_checkpoint("detector.model.neck", gate), "model.pth").model.neck == gate

    Path("marker").touch()
    for arguments in ({"weights_file": "missing"}, {"table": "marker"}, {"table": "a.csv"}, {"table": ["file:///a"]}):
        with pytest.raises(InputError, match="a checkpoint may not"):
            load_detector_config(edit_checkpoint("detector.model.neck", gate | arguments), "model.pth")


@pytest.mark.parametrize(
    ("name", "cause"), [("missing.py", "no such file"), ("json.py", "rename"), ("missing", "No mod")]
)
def test_import_reports_module_that_it_cannot_import(name, cause, monkeypatch):
    Path("json.py").touch()
    monkeypatch.setattr(sys, "path", list(sys.path))
    with pytest.raises(InputError, match=f"--import {name}: .*{cause}"):
        import_user_modules([name])


def test_user_subclass_rejects_inherited_file_arguments(register_class):
    class Student(KnowledgeDistillationSingleStageDetector):
        def __init__(self, teacher_ckpt, **kwargs): ...

    class Backbone(TIMMBackbone):
        def __init__(self, model_name, **kwargs): ...

    register_class(Student)
    register_class(Backbone)
    for entry in (
        {"type": "Student", "teacher_config": "marker"},
        {"type": "Student", "teacher_ckpt": "marker"},
        {"type": "Backbone", "checkpoint_path": "marker"},
        {"type": "Backbone", "model_name": "marker"},
        {"type": "Backbone", "pretrained_cfg_overlay": {"file": "marker"}},
    ):
        with pytest.raises(InputError, match="a checkpoint may not"):
            load_detector_config(edit_checkpoint("detector.model.neck", entry), "model.pth")
    entry = {"type": "Backbone", "model_name": "resnet10t.c3_in1k", "features_only": True}
    assert load_detector_config(edit_checkpoint("detector.model.neck", entry), "model.pth").model.neck == entry


def test_user_config_makes_its_own_entries_trusted():
    user_cfg = make_upstream_config("ld/ld_r18-gflv1-r101_fpn_1x_coco.py")
    checkpoint = make_checkpoint(user_cfg)
    for load_config in (load_detector_config, load_run_config):
        with pytest.raises(InputError, match=r"not an audited type; .*your own config"):
            load_config(checkpoint, "model.pth")
        assert load_config(checkpoint, "model.pth", user_cfg).model.teacher_config == user_cfg.model.teacher_config
        other_cfg = Config(user_cfg.to_dict())
        other_cfg.model.teacher_config = "other.py"
        with pytest.raises(InputError, match=r"model\.teacher_config"):
            load_config(checkpoint, "model.pth", other_cfg)


@pytest.mark.parametrize("name", list_builtin_configs())
def test_builtin_config_passes_validation_unchanged(name):
    cfg = read_config(find_config(name))
    checkpoint = make_checkpoint(cfg)
    assert load_detector_config(checkpoint, name).model.type == cfg.model.type
    assert load_run_config(checkpoint, name).model == cfg.model


def test_upstream_resnet_with_plugins_and_ciou_nms_passes_validation():
    cfg = read_config(find_config("retinanet-r50"))
    plugins = [{"cfg": {"type": "CBAM"}, "position": "after_conv3"}]
    cfg.model.backbone = {"type": "ResNet", "depth": 50, "norm_eval": False, "plugins": plugins}
    cfg.model.test_cfg.nms.type = "ciou_nms"
    for load_config in (load_detector_config, load_run_config):
        assert load_config(make_checkpoint(cfg), "model.pth").model.backbone.plugins == plugins


@pytest.mark.parametrize("path", sorted(STORED_DIRECTORY.glob("*.pth")), ids=lambda path: path.name)
def test_format_1_checkpoint_passes_validation(path):
    checkpoint = read_checkpoint(path)
    assert load_detector_config(checkpoint, path).classes == load_run_config(checkpoint, path).classes


@pytest.mark.parametrize(
    "config_path",
    [
        "atss/atss_r50_fpn_1x_coco.py",
        "cascade_rcnn/cascade-rcnn_r50_fpn_1x_coco.py",
        "empirical_attention/faster-rcnn_r50-attn1111_fpn_1x_coco.py",
        "fcos/fcos_r50-caffe_fpn_gn-head_1x_coco.py",
        "gfl/gfl_r50_fpn_1x_coco.py",
        "rtmdet/rtmdet_tiny_8xb32-300e_coco.py",
        "ssd/ssdlite_mobilenetv2-scratch_8xb24-600e_coco.py",
        "swin/retinanet_swin-t-p4-w7_fpn_1x_coco.py",
        "timm_example/retinanet_timm-efficientnet-b1_fpn_1x_coco.py",
        "yolof/yolof_r50-c5_8xb8-1x_coco.py",
    ],
)
def test_upstream_model_passes_validation_and_builds(config_path, mmdet_scope):
    cfg = make_upstream_config(config_path)
    detector_cfg = load_detector_config(make_checkpoint(cfg), "model.pth")
    assert "://" not in str(detector_cfg.model)
    assert detector_cfg.model.type == cfg.model.type
    if "r50" not in config_path and "swin" not in config_path:
        assert type(MODELS.build(detector_cfg.model)).__name__ == cfg.model.type


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("detector", {}),
        ("detector.classes", []),
        ("detector.classes", "ripe"),
        ("detector.classes", ["ripe"]),
        ("detector.classes", ["ripe", "ripe"]),
        ("detector.classes", ["ripe", None]),
        ("detector.input_size", "640"),
        ("detector.input_size", -1),
        ("detector.model", None),
        ("detector.model", {}),
        ("detector.model.neck.out_channels", b"marker"),
        ("detector.model.test_cfg.nms.iou_threshold", None),
        ("detector.model.data_preprocessor.pad_size_divisor", 0),
        ("detector.test_pipeline.1.size", {}),
        ("detector.test_pipeline", []),
        ("detector.test_pipeline", ["LoadPhoto"]),
        ("config.photo_size", [0]),
        ("config.seed", torch.zeros(2)),
        ("photo_splits", {"hash": "holdout"}),
    ],
    ids=str,
)
def test_load_rejects_malformed_metadata(key, value):
    torch.save(edit_checkpoint(key, value), "model.pth")
    with pytest.raises(InputError, match=r"^model\.pth: "):
        mmfruit.load("model.pth")


def test_validation_rejects_cyclic_config():
    cycle = []
    cycle.append(cycle)
    with pytest.raises(InputError, match="invalid metadata"):
        load_run_config(edit_checkpoint("config.custom_hooks", cycle), "last.pth")


def list_keys(node, prefix):
    children = node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ()
    return [prefix, *(key for name, child in children for key in list_keys(child, f"{prefix}.{name}"))]


@pytest.mark.parametrize(("section", "load_config"), [("detector", load_detector_config), ("config", load_run_config)])
def test_mutated_config_gives_result_or_input_error(section, load_config):
    rng = random.Random(0)
    keys = list_keys(read_stored_checkpoint()["meta"]["mmfruit"][section], section)[1:]
    values = [None, True, -1, 0.5, "", ".", "a.", "\0", "FPN", [], [[]], ["a"], {}, {1: 2}, {"type": ""}, {"type": {}}]
    error_count = 0
    for _ in range(200):
        try:
            assert load_config(edit_checkpoint(rng.choice(keys), rng.choice(values)), "a.pth").default_scope == "mmdet"
        except InputError as error:
            assert error.source == "a.pth"
            error_count += 1
    assert 0 < error_count < 200
