import re
from copy import deepcopy
from functools import cache
from pathlib import Path

import pytest
import torch
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from mmfruit.configs import PAPERS, find_config, list_builtin_configs

from helpers import SUBSET_NETWORKS, build_model, get_min_input_size, make_runner
from mmfruit.apis.config import read_config
from mmfruit.engine.config.dump import format_run_config
from mmfruit.engine.config.overrides import apply_options, parse_options
from mmfruit.engine.config.propagation import build_detector_config
from mmfruit.engine.config.validation import load_detector_config, load_run_config

pytestmark = pytest.mark.usefixtures("mmdet_scope")
# One config per distinct network: `NAME-paper` differs from `NAME` only in its recipe.
NETWORK_NAMES = [name for name in list_builtin_configs() if not name.endswith("-paper")]
DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
DOCS_CODE_BLOCKS = re.findall(r"```python\n(.*?)```", (DOCS_DIRECTORY / "configs.md").read_text("utf-8"), re.DOTALL)
DOCS_CONFIGS = [block for block in DOCS_CODE_BLOCKS if re.search(r"^_base_ =", block, re.MULTILINE)]
DOCS_USER_MODULE = "\n".join(block for block in DOCS_CODE_BLOCKS if "register_module" in block)


@cache
def read_shared_config(name):
    """The result is cached, so a test must not modify it."""
    return read_config(find_config(name))


def make_batch(input_size, batch_gt_bboxes):
    shape = (input_size, input_size)
    metainfo = {"img_shape": shape, "ori_shape": shape, "scale_factor": (1, 1)}
    data_samples = []
    for gt_bboxes in batch_gt_bboxes:
        gt_labels = torch.zeros(len(gt_bboxes), dtype=torch.long)
        gt_instances = InstanceData(bboxes=torch.tensor(gt_bboxes).view(-1, 4), labels=gt_labels)
        data_samples.append(DetDataSample(gt_instances=gt_instances, metainfo=metainfo))
    images = torch.randint(0, 255, (len(data_samples), 3, *shape), dtype=torch.uint8)
    return {"inputs": list(images), "data_samples": data_samples}


def compute_loss(model, batch):
    losses = model.train()(**model.data_preprocessor(batch, True), mode="loss")
    return model.parse_losses(losses)[0]


@torch.no_grad()
def predict_without_threshold(model, batch):
    head = model.roi_head if hasattr(model, "roi_head") else model.bbox_head
    head.test_cfg.update(score_thr=0, conf_thr=0, nms_pre=100)
    return [data_sample.pred_instances for data_sample in model.eval().test_step(batch)]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] if name in SUBSET_NETWORKS else []) for name in NETWORK_NAMES]
)
def test_network_trains_and_predicts_with_and_without_objects(name):
    torch.manual_seed(0)
    input_size = max(160, get_min_input_size(name))
    options = {"input_size": input_size}
    if name == "faster-rcnn-r50":
        # The RoI head's cost is proportional to these counts.
        options |= {"model.train_cfg.rcnn.sampler.num": 32, "model.test_cfg.rpn.max_per_img": 32}
    model, _ = build_model(name, **options)
    model.init_weights()
    batch = make_batch(input_size, [[[40.0, 50, 120, 140]], []])

    loss = compute_loss(model, batch)
    loss.backward()
    assert 0 < loss < torch.inf
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters() if parameter.requires_grad)

    for pred_instances in predict_without_threshold(model, batch):
        assert len(pred_instances) > 0
        assert pred_instances.bboxes.isfinite().all()
        # MMDetection's own YOLO heads leave the clipping to `to_detections`.
        if not name.startswith(("yolov3", "yolox")):
            assert 0 <= pred_instances.bboxes.min() <= pred_instances.bboxes.max() <= input_size


@pytest.mark.parametrize("name", [name for name in NETWORK_NAMES if find_config(name).parent.name in PAPERS])
def test_paper_config_changes_recipe_but_not_network(name):
    default_cfg = read_shared_config(name)
    paper_cfg = read_shared_config(f"{name}-paper")
    assert paper_cfg.model == default_cfg.model
    assert paper_cfg.input_size and "crop_size" not in paper_cfg
    assert default_cfg.input_size == (None if "crop_size" in default_cfg else paper_cfg.input_size)
    assert (default_cfg.pretrained, default_cfg.fit_priors, default_cfg.joint_score) == (True, True, False)
    assert paper_cfg.fit_priors == paper_cfg.joint_score == (find_config(name).parent.name == "nectarine")


def test_jujube_paper_configs_train_at_300_px():
    paper_paths = find_config("vgg16-ssd").parent.glob("*-paper.py")
    assert {read_shared_config(path.stem).input_size for path in paper_paths} == {300}


def test_recipe_sets_input_size_that_its_paper_states():
    assert [read_config(find_config("vgg16-ssd"), paper).input_size for paper in PAPERS] == [320, 300, 300]


def test_rc_ssd_paper_recipe_matches_paper():
    cfg = read_shared_config("rc-ssd-paper")
    optimizer = cfg.optim_wrapper.optimizer
    assert (optimizer.type, optimizer.lr) == ("Adam", 2e-3)
    assert (cfg.train_cfg.max_epochs, cfg.input_size, cfg.pretrained) == (300, 320, False)
    assert cfg.param_scheduler == [{"type": "BudgetCosineLR"}]


def test_yolov5s_bqc_paper_recipe_matches_paper():
    cfg = read_shared_config("yolov5s-bqc-paper")
    optimizer = cfg.optim_wrapper.optimizer
    assert (optimizer.type, optimizer.lr, optimizer.momentum, optimizer.weight_decay) == ("SGD", 0.01, 0.937, 5e-4)
    assert (cfg.train_cfg.max_epochs, cfg.train_dataloader.batch_size, cfg.input_size) == (400, 32, 640)


@pytest.mark.parametrize(
    ("name", "recipe"),
    [
        ("yolov5s-bqc", "nectarine"),
        ("retinanet-r50", "jujube"),
        ("mobilenetv3-rfb-sam-ssd", "jujube"),
        ("yolov3", "strawberry"),
        ("rc-ssd", "strawberry"),
    ],
)
def test_read_config_with_recipe_equals_paper_config(name, recipe):
    expected_cfg = read_shared_config(f"{name}-paper").to_dict()
    expected_cfg.pop("paper_input", None)
    cfg = read_config(find_config(name), recipe).to_dict()
    assert {key: value for key, value in cfg.items() if value is not None or key in expected_cfg} == expected_cfg


def test_recipe_restores_square_input_in_config_of_crop_run(synthetic_dataset):
    runner = make_runner(synthetic_dataset, "run", "mobilenetv3-ssd")
    Path("config.py").write_text(format_run_config(runner.cfg, runner.dataset, torch.device("cpu"), False))
    assert read_config(Path("config.py")).keep_ratio
    cfg = read_config(Path("config.py"), "jujube")
    assert (cfg.input_size, cfg.keep_ratio, "crop_size" in cfg) == (300, False, False)


@pytest.mark.parametrize("name", NETWORK_NAMES)
def test_model_config_contains_no_weights_url(name):
    assert "://" not in str(read_shared_config(name).model)


@pytest.mark.parametrize("name", list_builtin_configs())
def test_stored_config_passes_validation_and_keeps_nms_settings(name):
    cfg = deepcopy(read_shared_config(name))
    cfg.classes = ["ripe"]
    cfg.input_size = cfg.input_size or 320
    metadata = {
        "config": cfg.to_dict(),
        "detector": build_detector_config(cfg).to_dict(),
        "score_threshold": 0.5,
        "photo_splits": {},
    }
    checkpoint = {"meta": {"mmfruit": metadata}}
    detector_cfg = load_detector_config(checkpoint, name)
    assert detector_cfg.classes == load_run_config(checkpoint, name).classes == ["ripe"]

    test_cfg = detector_cfg.model.test_cfg.get("rcnn", detector_cfg.model.test_cfg)
    assert test_cfg.get("max_per_img") in {None, -1}
    assert test_cfg.nms.class_agnostic == (name in NETWORK_NAMES)


def test_docs_contain_configs_and_user_module():
    assert DOCS_USER_MODULE
    assert any("my_attention" in config_text for config_text in DOCS_CONFIGS)


@pytest.mark.parametrize("config_text", DOCS_CONFIGS, ids=range(len(DOCS_CONFIGS)))
@torch.no_grad()
def test_docs_config_computes_loss_and_predicts(config_text, monkeypatch):
    torch.manual_seed(0)
    Path("my_attention.py").write_text(DOCS_USER_MODULE)
    monkeypatch.syspath_prepend(Path.cwd())
    Path("user_config.py").write_text(config_text.replace("/path/to", DOCS_DIRECTORY.parent.as_posix()))
    model, _ = build_model("user_config.py", input_size=96)
    batch = make_batch(96, [[[9.0, 9, 60, 70]]] * 2)
    assert 0 < compute_loss(model, batch) < torch.inf
    assert len(predict_without_threshold(model, batch)[0]) > 0


@pytest.mark.parametrize(("change", "changed_key"), [("B", "neck"), ("Q", "bbox_head"), ("C", "test_cfg")])
def test_documented_bqc_option_applies_only_its_own_change(change, changed_key):
    page_text = (DOCS_DIRECTORY / "papers" / "nectarine.md").read_text("utf-8")
    (options_text,) = re.findall(rf"^\| {change} \| `(.*)` \|$", page_text, re.MULTILINE)
    cfg = read_config(find_config("yolov5s"))
    apply_options(cfg, parse_options(options_text.split()))

    baseline_model = read_shared_config("yolov5s").model.to_dict()
    bqc_model = read_shared_config("yolov5s-bqc").model.to_dict()
    assert cfg.model.to_dict() == baseline_model | {changed_key: bqc_model[changed_key]} != baseline_model
    # The three changes are all that separates the two configs.
    assert {key for key in bqc_model if bqc_model[key] != baseline_model[key]} == {"neck", "bbox_head", "test_cfg"}
