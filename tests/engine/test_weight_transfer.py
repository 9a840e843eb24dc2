"""`train --from`, with other classes than the checkpoint's."""

from pathlib import Path

import pytest
import torch
from mmdet.registry import MODELS
from mmengine import Config
from mmengine.hooks import Hook
from mmfruit.configs import find_config

from helpers import make_runner
from mmfruit.apis.config import read_config
from mmfruit.engine.checkpoint import read_checkpoint
from mmfruit.engine.config.propagation import build_detector_config
from mmfruit.engine.weight_transfer import transfer_weights

pytestmark = pytest.mark.usefixtures("mmdet_scope")

SOURCE_CLASSES = ["ripe", "unripe", "rotten"]
# By model: the number of outputs per prior before the classes, and after them. One model for each head.
DENSE_HEAD_LAYOUTS = {
    "fruitnet": (4, 0),
    "mobilenetv3-ssd": (0, 1),
    "yolov5s": (5, 0),
    "yolov3": (5, 0),
    "yolox-s": (0, 0),
    "retinanet-r50": (0, 0),
    "efficientdet-d0": (0, 0),
}


def build_random_head(model_name, classes):
    """Return the model's last head with random weights, and a config whose `model` is that head alone."""
    cfg = read_config(find_config(model_name))
    cfg.merge_from_dict({"classes": classes, "input_size": 64})
    model_cfg = build_detector_config(cfg).model
    head_cfg = model_cfg.get("roi_head", model_cfg).bbox_head
    head = MODELS.build(head_cfg)
    for parameter in head.parameters():
        torch.nn.init.normal_(parameter)
    return head, Config({"model": head_cfg, "classes": classes})


def transfer_head(model_name, classes):
    source, _ = build_random_head(model_name, SOURCE_CLASSES)
    head, cfg = build_random_head(model_name, classes)
    return source.state_dict(), head, transfer_weights(head, cfg, source.state_dict(), SOURCE_CLASSES)


@pytest.mark.parametrize("model_name", DENSE_HEAD_LAYOUTS)
def test_transfer_weights_matches_dense_head_classes_by_name(model_name):
    num_before, num_after = DENSE_HEAD_LAYOUTS[model_name]
    source, head, transferred = transfer_head(model_name, ["green", "ripe"])
    initial = head.state_dict()
    class_tensor_names = [name for name in source if source[name].shape != initial[name].shape]
    assert class_tensor_names and all(
        transferred[name].equal(source[name]) for name in source.keys() - {*class_tensor_names}
    )
    for name in class_tensor_names:
        source_rows = source[name].unflatten(0, (-1, num_before + 3 + num_after))
        expected = initial[name].unflatten(0, (-1, num_before + 2 + num_after)).clone()
        expected[:, :num_before] = source_rows[:, :num_before]
        expected[:, num_before + 1] = source_rows[:, num_before]
        expected[:, num_before + 2 :] = source_rows[:, num_before + 3 :]
        assert transferred[name].equal(expected.flatten(0, 1))


def test_transfer_weights_matches_roi_head_classes_by_name():
    source, head, transferred = transfer_head("faster-rcnn-r50", ["rotten", "green", "ripe"])
    logits, boxes = source["fc_cls.bias"], source["fc_reg.bias"]
    assert transferred["fc_cls.bias"].equal(torch.stack([logits[2], head.fc_cls.bias[1], logits[0], logits[3]]))
    assert transferred["fc_reg.bias"].equal(torch.cat([boxes[8:], head.fc_reg.bias[4:8], boxes[:4]]))


class StopBeforeFirstEpoch(Hook):
    def before_train_epoch(self, runner):
        raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("classes", "source_indices"), [(["green", "red"], [None, None]), (["unripe", "ripe"], [1, 0])]
)
def test_train_from_pretrained_model_matches_classes_by_name(mutable_dataset, classes, source_indices):
    (mutable_dataset / "classes.txt").write_text("\n".join(classes))
    runner = make_runner(mutable_dataset, "run", "fruitnet", load_from="strawberry", classes=classes)
    runner.register_hook(StopBeforeFirstEpoch())
    with pytest.raises(KeyboardInterrupt):
        runner.train()
    name = "bbox_head.predictors.0.weight"
    source, initial = (read_checkpoint(path)["state_dict"][name] for path in ("strawberry", Path("run/start.ckpt")))
    assert initial[:4].equal(source[:4])
    for row, expected_index in zip(initial[4:], source_indices, strict=True):
        assert next((index for index in (0, 1) if row.equal(source[4 + index])), None) == expected_index
