import shutil
from pathlib import Path

import pytest
from mmdet.registry import DATASETS, MODELS, RUNNERS, TASK_UTILS, TRANSFORMS
from mmengine import Config
from mmfruit.configs import find_config

import mmfruit
from helpers import TINY_ARGV, TINY_MODEL, make_runner
from mmfruit.apis.config import read_config
from mmfruit.datasets import FruitDataset, LoadPhoto, RandomCrops, ResizePhoto
from mmfruit.engine.checkpoint import CheckpointMetadata, read_checkpoint
from mmfruit.engine.config.derived_values import remove_derived_values
from mmfruit.engine.config.overrides import apply_options, parse_options
from mmfruit.engine.config.validation import LOCAL_KEYS
from mmfruit.errors import InputError
from mmfruit.models import FruitSSDHead, SSDPriorGenerator

pytestmark = pytest.mark.usefixtures("mmdet_scope")


def read_config_with_options(*pairs):
    cfg = read_config(find_config("mobilenetv3-ssd"))
    apply_options(cfg, parse_options(pairs))
    return cfg


@pytest.mark.parametrize(
    ("pair", "message"),
    [
        ("train_dataloader.batchsize=4", "did you mean train_dataloader.batch_size"),
        ("optim_wraper.optimizer.lr=1", "did you mean optim_wrapper.optimizer.lr"),
        ("model.neck.rbf.type=LightRFB", "no such key"),
        ("num_classes=3", "no such key"),
        ("train_pipeline.9.gain=1", "no such key"),
        ("input_size.width=1", "no such key"),
        ("model.neck.attention.type=CBAN", "not a registered name"),
        ("optim_wrapper.optimizer.lr=fast", "expected a number"),
        ("pretrained=no", "expected True or False"),
        ("pretrained", "expected KEY=VALUE"),
    ],
)
def test_apply_options_rejects_invalid_option(pair, message):
    with pytest.raises(InputError, match=message):
        read_config_with_options(pair)


def test_apply_options_accepts_arguments_that_the_config_omits():
    cfg = read_config_with_options(
        "optim_wrapper.optimizer.amsgrad=True",
        "optim_wrapper.clip_grad.max_norm=10",
        "train_dataloader.pin_memory=True",
        "train_pipeline.0.cache_mb=5",
        "model.neck.attention.reduction=4",
        "model.neck.attention.type=CBAM",
    )
    assert cfg.model.neck.attention == {"type": "CBAM", "reduction": 4} and cfg.train_pipeline[0].cache_mb == 5


def test_runner_rejects_misspelled_class(synthetic_dataset, tmp_path):
    with pytest.raises(InputError, match="'ripe'"):
        make_runner(synthetic_dataset, tmp_path, classes=["rpie", "unripe"])


def test_dumped_config_is_resolved_and_reverts_to_the_stored_one(trained_work_dir):
    cfg = Config.fromfile(trained_work_dir / "config.py")
    unresolved = {key: value for key, value in remove_derived_values(cfg).to_dict().items() if key not in LOCAL_KEYS}
    assert unresolved == CheckpointMetadata.from_checkpoint(read_checkpoint(trained_work_dir / "best.pth")).run_config
    assert MODELS.build(cfg.model).bbox_head.num_classes == 2
    assert DATASETS.build(cfg.val_dataloader.dataset)[0]["inputs"].shape == (3, 128, 128)


def test_dumped_config_propagates_changed_top_level_settings(trained_work_dir, synthetic_dataset, tmp_path):
    cfg = Config.fromfile(trained_work_dir / "config.py")
    cfg.work_dir = str(tmp_path)
    assert len(RUNNERS.build(cfg).train_dataloader.dataset) == 96
    classes = ["unripe", "ripe", "rotten"]
    cfg.merge_from_dict({"data_root": str(synthetic_dataset), "input_size": 80, "classes": classes})
    cfg.merge_from_dict({"one_box_per_fruit": False, "train_pipeline.2.gain": 1.1})
    runner = RUNNERS.build(cfg)
    dataset = runner.train_dataloader.dataset
    assert (len(dataset), dataset.classes, dataset[0]["inputs"].shape) == (17, tuple(classes), (3, 80, 80))
    assert dataset.pipeline.transforms[2].gain == 1.1
    assert runner.model.bbox_head.num_classes == 3
    assert runner.model.test_cfg.nms == {"type": "nms", "iou_threshold": 0.45, "class_agnostic": False}


def test_dumped_config_keeps_edited_values_beside_changed_settings(trained_work_dir, synthetic_dataset):
    # In a child config, which also inserts a transform before the others.
    shutil.copy(trained_work_dir / "config.py", "parent.py")
    Path("child.py").write_text(
        '_base_ = "parent.py"\n'
        "_base_.train_dataloader.dataset.pipeline.insert(3, dict(type='RandomBrightness', gain=1.2))\n"
        "model = dict(train_cfg=dict(assigner=dict(pos_iou_thr=0.6)))\n"
    )
    runner = make_runner(synthetic_dataset, "run", "child.py", input_size=80, prior_match_iou=0.3)
    assigner = runner.model.bbox_head.assigner
    assert (assigner.pos_iou_thr, assigner.neg_iou_thr) == (0.6, 0.3)
    dataset = runner.train_dataloader.dataset
    assert dataset.pipeline.transforms[1].gain == 1.2 and dataset[0]["inputs"].shape == (3, 80, 80)


def test_propagation_matches_subclasses(synthetic_dataset, monkeypatch):
    subclassed = [
        (MODELS, FruitSSDHead),
        (TASK_UTILS, SSDPriorGenerator),
        (DATASETS, FruitDataset),
        *((TRANSFORMS, base) for base in (LoadPhoto, ResizePhoto, RandomCrops)),
    ]
    for registry, base in subclassed:
        name = f"My{base.__name__}"
        monkeypatch.setitem(registry.module_dict, name, type(name, (base,), {"__module__": "__main__"}))
    options = {
        "model__bbox_head__type": "MyFruitSSDHead",
        "model__bbox_head__anchor_generator__type": "mmdet.MySSDPriorGenerator",
        "train_dataloader__dataset__type": "MyFruitDataset",
        "train_pipeline__0__type": "MyLoadPhoto",
        "train_pipeline__1__type": "MyRandomCrops",
        "test_pipeline__1__type": "MyResizePhoto",
    }
    runner = make_runner(synthetic_dataset, "run", keep_ratio=True, train_cfg__max_epochs=1, **options)
    head = runner.model.bbox_head
    assert (head.num_classes, head.assigner.pos_iou_thr, head.prior_generator.input_size) == (2, 0.35, 64)
    assert "shapes" in runner.cfg.model.bbox_head.anchor_generator
    runner.train()
    assert mmfruit.load("run/best.pth").keep_ratio


@pytest.mark.parametrize(
    ("source", "key"),
    [
        ("model = dict(neck=dict(attention=dict(type='CBAN')))", "model.neck.attention"),
        ("model = dict(neck=dict(attention=dict(type='SE', ratio=4)))", "model.neck.attention"),
        ("model = dict(bbox_head=dict(loss_bbox=dict(weight=4)))", "model.bbox_head.loss_bbox"),
        ("model = dict(neck=dict(in_channels=[8, 8, 8]))", "model.neck.laterals"),
        ("optim_wrapper = dict(optimizer=dict(momentum=0.9))", "optim_wrapper.optimizer"),
        ("param_scheduler = [dict(type='CosineLR')]", "param_scheduler.0"),
        ("custom_hooks = [dict(type='UnfreezeHook')]", "custom_hooks.0"),
        ("test_pipeline = [dict(type='LoadPhoto'), dict(type='Resise')]", "pipeline.1"),
        ("model = dict(test_cfg=dict(nms=dict(type='nmz')))", "model.test_cfg.nms.type"),
        ("crop_size = (64, 64)", "crop_size"),
    ],
)
def test_config_that_cannot_be_built_gives_one_line_with_the_key(run_cli, synthetic_dataset, source, key):
    Path("mine.py").write_text(f"_base_ = {str(find_config('fruitnet'))!r}\n{source}\n")
    status, output, lines = run_cli("train", "mine.py", "--data", synthetic_dataset, *TINY_ARGV)
    assert (status, output) == (2, "") and key in lines[-1] and "Traceback" not in "".join(lines)


def test_read_config_rejects_another_runner():
    Path("mine.py").write_text(f"_base_ = {str(find_config(TINY_MODEL))!r}\nrunner_type = 'Runner'\n")
    with pytest.raises(InputError, match="not an mmfruit config"):
        read_config(Path("mine.py"))
