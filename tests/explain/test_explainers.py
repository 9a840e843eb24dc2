from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from mmfruit.configs import list_builtin_configs

from explanations import compute_box_masks, measure_hit_rates, shuffle_weights
from helpers import CLASSES, build_model, get_min_input_size
from mmfruit import InputError
from mmfruit.apis.inference import TorchDetector, load_detector
from mmfruit.data.loader import load_dataset
from mmfruit.engine.checkpoint import CheckpointMetadata
from mmfruit.engine.config.propagation import build_detector_config
from mmfruit.explain.activations import AttentionExplainer, FeatureExplainer
from mmfruit.explain.class_scores import compute_scores_and_logits
from mmfruit.explain.grad_cam import GradCamExplainer, LayerCamExplainer
from mmfruit.explain.layers import list_layers, prepare_batch, record_feature_maps
from mmfruit.media.image_io import read_image
from mmfruit.models import SAM
from mmfruit.structures.annotations import Box, ImageRecord

STORED_DIRECTORY = Path(__file__).parents[1] / "stored" / "format-1"
IMAGE = read_image(STORED_DIRECTORY / "scene.jpg").image
# With the stored checkpoints, these cover each way of reading a head's scores. The others are slow tests.
DEFAULT_MODELS = {"efficientdet-d0", "faster-rcnn-r50"}

pytestmark = pytest.mark.usefixtures("mmdet_scope")


@cache
def load_stored_detector(name):
    """The result is cached, so a test must not modify it."""
    return load_detector(STORED_DIRECTORY / f"{name}.pth", "cpu")


def build_random_detector(name, **settings):
    torch.manual_seed(0)
    settings = {"input_size": get_min_input_size(name)} | settings
    if "rcnn" in name:
        settings["model.test_cfg.rpn.max_per_img"] = 8
    model, cfg = build_model(name, **settings)
    return TorchDetector(model, build_detector_config(cfg), CheckpointMetadata(score_threshold=0.5))


def has_peak_in_detection(heatmap, detections):
    """Of any class, since the stored checkpoints hardly tell the classes apart."""
    boxes = tuple(Box(heatmap.name, *box) for box in detections.boxes)
    record = ImageRecord(Path(), detections.width, detections.height, boxes)
    return compute_box_masks(record, heatmap.values.shape)[heatmap.name].flat[heatmap.values.argmax()]


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in DEFAULT_MODELS else [pytest.mark.slow])
        for name in list_builtin_configs()
        if not name.endswith("-paper")
    ],
)
def test_grad_cam_explains_predicted_scores_of_builtin_model(name):
    detector = build_random_detector(name)
    scores, _ = compute_scores_and_logits(detector, prepare_batch(detector, IMAGE))
    explanation = GradCamExplainer(detector).explain(IMAGE, score=0.99 * scores.max().item(), tile=False)
    assert scores.shape[1] == len(CLASSES)
    assert explanation.detections.scores[0] == pytest.approx(scores.max().item(), rel=1e-3)
    ripe_values, unripe_values = (heatmap.values for heatmap in explanation.heatmaps)
    assert max(ripe_values.max(), unripe_values.max()) == 1
    assert min(ripe_values.min(), unripe_values.min()) >= 0
    assert not np.allclose(ripe_values, unripe_values)


@pytest.mark.parametrize("name", ["fruitnet", "mobilenetv3-rfb-sam-ssd", "yolov5s-bqc"])
@pytest.mark.parametrize("explainer_type", [GradCamExplainer, LayerCamExplainer])
def test_cam_peaks_in_detection(name, explainer_type):
    _, detections, heatmaps = explainer_type(load_stored_detector(name)).explain(IMAGE)
    heatmap = heatmaps[CLASSES.index(detections.labels[0])]
    assert heatmap.name == detections.labels[0]
    assert heatmap.caption == f"{detections.labels.count(heatmap.name)} detected"
    assert has_peak_in_detection(heatmap, detections)


def test_grad_cam_peaks_in_labeled_box_only_with_trained_weights(trained_work_dir):
    records = load_dataset(trained_work_dir / "scenes").filter_split("val")
    explainer = GradCamExplainer(load_detector(trained_work_dir / "best.pth", "cpu"))

    def measure_mean_hit_rate():
        return np.mean([rate for record in records for rate in measure_hit_rates(explainer, record).values()])

    # Chance is 7%. This 128-pixel SSD points less precisely than FruitNet.
    assert measure_mean_hit_rate() >= 0.3
    shuffle_weights(explainer.detector.model, seed=0)
    assert measure_mean_hit_rate() <= 0.2


def test_grad_cam_is_faint_for_undetected_class():
    explainer = GradCamExplainer(load_stored_detector("fruitnet"))
    detections = explainer.explain(IMAGE).detections
    for heatmap in explainer.explain(IMAGE, score=1).heatmaps:
        assert heatmap.caption == "0 detected"
        if heatmap.name in detections.labels:
            top_score = detections.scores[detections.labels.index(heatmap.name)]
            assert heatmap.values.max() == pytest.approx(top_score, rel=0.05)


def test_grad_cam_has_gradient_at_saturated_scores():
    detector = load_detector(STORED_DIRECTORY / "fruitnet.pth", "cpu")
    for predictor in detector.model.bbox_head.predictors:
        predictor.bias.data[4 + CLASSES.index("unripe")] += 30
    _, detections, heatmaps = GradCamExplainer(detector, class_names=["unripe"]).explain(IMAGE, score=1)
    assert "unripe" in detections.labels
    assert heatmaps[0].values.max() == 1


def test_grad_cam_joins_tiles_at_their_positions():
    height, width, _ = IMAGE.shape
    mosaic = np.full((2 * height, 3 * width, 3), IMAGE.mean((0, 1)), np.uint8)
    mosaic[height:, 2 * width :] = IMAGE
    _, detections, heatmaps = GradCamExplainer(load_stored_detector("fruitnet")).explain(mosaic, tile=True)
    heatmap = next(heatmap for heatmap in heatmaps if heatmap.name == detections.labels[0])
    assert detections.boxes[0, 0] > 1.9 * width
    assert has_peak_in_detection(heatmap, detections)
    assert heatmap.values.min() >= 0


def test_grad_cam_of_many_classes_explains_seven_detected_ones():
    detector = build_random_detector(
        "fruitnet", classes=[f"class {index}" for index in range(40)], one_box_per_fruit=False
    )
    _, detections, heatmaps = GradCamExplainer(detector).explain(IMAGE, score=0.01, tile=False)
    assert len(heatmaps) == 7
    assert detections.labels[0] in [heatmap.name for heatmap in heatmaps]


def test_grad_cam_rejects_layer_that_only_predicts_boxes():
    explainer = GradCamExplainer(load_stored_detector("mobilenetv3-rfb-sam-ssd"), "bbox_head.reg_convs.0")
    with pytest.raises(InputError, match=r"do not depend on layer 'bbox_head\.reg_convs\.0'"):
        explainer.explain(IMAGE)


def test_attention_map_is_ratio_of_sam_output_to_input():
    detector = build_random_detector("fruitnet", **{"model.neck.attention": {"type": "CBAM"}})
    sam = detector.model.neck.attention[1][1]
    assert isinstance(sam, SAM)
    untrained_heatmaps = AttentionExplainer(detector).explain(IMAGE, tile=False).heatmaps
    assert [(heatmap.caption, heatmap.values.max()) for heatmap in untrained_heatmaps] == [("0.5 to 0.5", 0)] * 3
    with pytest.raises(InputError, match=r"no spatial attention in layer 'backbone', only in neck\.attention\.0\.1"):
        AttentionExplainer(detector, "backbone")

    torch.nn.init.normal_(sam.conv.weight)
    gates = []
    sam.register_forward_hook(lambda _, inputs, output: gates.append(output.abs().sum(1) / inputs[0].abs().sum(1)))
    (heatmap,) = AttentionExplainer(detector, "neck.attention.1").explain(IMAGE, tile=False).heatmaps
    (gate,) = gates[-1].numpy()
    cell_rows, cell_columns = (
        ((np.arange(cell_count) + 0.5) * size / cell_count).astype(int)
        for cell_count, size in zip(gate.shape, heatmap.values.shape, strict=True)
    )
    assert heatmap.name == "neck.attention.1.1"
    assert heatmap.values[np.ix_(cell_rows, cell_columns)] == pytest.approx(
        (gate - gate.min()) / np.ptp(gate), abs=0.03
    )


def test_feature_map_leaves_out_padding():
    detector = build_random_detector("yolov5s", input_size=48, keep_ratio=False)
    detector.model.backbone.stem.register_forward_hook(
        lambda _layer, _inputs, output: torch.arange(32.0).expand_as(output).clone()
    )
    (heatmap,) = FeatureExplainer(detector, "backbone.stem", [0]).explain(IMAGE, tile=False).heatmaps
    # The input is padded from 48 to 64 pixels, so the image ends after the 24th of the stem's 32 columns.
    assert heatmap.caption == "0 to 23.2"


def test_feature_maps_have_one_panel_per_level_with_several_cells():
    detector = load_stored_detector("mobilenetv3-rfb-sam-ssd")
    assert [tuple(shape[1:]) for shape in list_layers(detector)["neck"]] == [(n, n) for n in (16, 8, 4, 2, 1, 1)]
    heatmaps = FeatureExplainer(detector).explain(IMAGE).heatmaps
    assert [heatmap.name for heatmap in heatmaps] == [f"neck, level {index}" for index in range(4)]
    assert {(heatmap.values.min(), heatmap.values.max()) for heatmap in heatmaps} == {(0, 1)}


def test_record_feature_maps_keeps_each_call_before_in_place_activation():
    shared_layer = torch.nn.Identity()
    model = torch.nn.Sequential(shared_layer, torch.nn.ReLU(inplace=True), shared_layer)
    with record_feature_maps(model, ["0"]) as feats_by_layer:
        model(torch.tensor([[[[-1.0, 2.0]]]]))
    model(torch.zeros(1, 1, 1, 2))
    assert [feat.flatten().tolist() for feat in feats_by_layer["0"]] == [[-1, 2], [0, 2]]
