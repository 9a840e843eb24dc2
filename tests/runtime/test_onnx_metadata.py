"""An export is untrusted input."""

import json
import random
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import mmfruit
from mmfruit.runtime.backends import list_installed_backends
from mmfruit.runtime.onnx_metadata import read_export

STORED_EXPORT = Path(__file__).parents[1] / "stored/format-1/fruitnet.onnx"
IMAGE_PATH = STORED_EXPORT.with_name("scene.jpg")


def save_edited_export(edit_model):
    model = onnx.load_model(STORED_EXPORT)
    edit_model(model)
    Path("edited.onnx").write_bytes(model.SerializeToString())
    return "edited.onnx"


def save_export_with_metadata(**changes):
    def edit_metadata(model):
        (entry,) = model.metadata_props
        entry.value = json.dumps(json.loads(entry.value) | changes)

    return save_edited_export(edit_metadata)


def make_external_tensor(data_type=TensorProto.FLOAT):
    Path("marker.bin").write_bytes(bytes(8))
    tensor = TensorProto(name="external", data_type=data_type, dims=[1], data_location=TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value="marker.bin")
    return tensor


def make_sparse_tensor(external_part="values"):
    values = numpy_helper.from_array(np.zeros(1, np.float32), "sparse")
    indices = numpy_helper.from_array(np.zeros(1, np.int64))
    if external_part == "values":
        return helper.make_sparse_tensor(make_external_tensor(), indices, [2])
    return helper.make_sparse_tensor(values, make_external_tensor(TensorProto.INT64), [2])


def make_node(**attributes):
    return helper.make_node("Constant", [], ["constant"], **attributes)


def make_subgraph():
    return helper.make_graph([], "subgraph", [], [], sparse_initializer=[make_sparse_tensor()])


EXTERNAL_DATA_EDITS = {
    "initializer": lambda model: model.graph.initializer.append(make_external_tensor()),
    "sparse values": lambda model: model.graph.sparse_initializer.append(make_sparse_tensor()),
    "sparse indices": lambda model: model.graph.sparse_initializer.append(make_sparse_tensor("indices")),
    "attribute": lambda model: model.graph.node.append(make_node(value=make_external_tensor())),
    "attribute list": lambda model: model.graph.node.append(make_node(value=[make_external_tensor()])),
    "sparse attribute": lambda model: model.graph.node.append(make_node(sparse_value=make_sparse_tensor())),
    "subgraph": lambda model: model.graph.node.append(make_node(body=make_subgraph())),
    "subgraph list": lambda model: model.graph.node.append(make_node(bodies=[make_subgraph()])),
    "function": lambda model: model.functions.add(node=[make_node(sparse_value=make_sparse_tensor())]),
    "function default": lambda model: model.functions.add(
        attribute_proto=[helper.make_attribute("value", make_external_tensor())]
    ),
    "training graph": lambda model: model.training_info.add(initialization=make_subgraph()),
}


@pytest.mark.parametrize("edit_model", EXTERNAL_DATA_EDITS.values(), ids=EXTERNAL_DATA_EDITS)
def test_read_export_rejects_external_data(edit_model):
    with pytest.raises(mmfruit.InputError, match=r"edited\.onnx: .* refers to other files"):
        read_export(save_edited_export(edit_model))


def test_read_export_rejects_vendor_operator():
    node = helper.make_node("EPContext", [], ["context"], domain="com.microsoft", ep_cache_context="marker.bin")
    with pytest.raises(mmfruit.InputError, match=r"com\.microsoft"):
        read_export(save_edited_export(lambda model: model.graph.node.append(node)))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("classes", []),
        ("classes", "ripe"),
        ("classes", ["ripe", 1]),
        ("classes", ["ripe", "ripe"]),
        ("input_size", "640"),
        ("input_size", 0),
        ("input_size", 10**9),
        ("input_size", True),
        ("keep_ratio", "False"),
        ("mean", [0, 0]),
        ("mean", [0, 0, float("nan")]),
        ("std", [1, 0, 1]),
        ("nms_measure", "giou"),
        ("nms_threshold", None),
        ("most_boxes", -1),
        ("score_threshold", 50),
        ("precision", []),
        ("macs", "many"),
        ("photo_splits", {"hash": "holdout"}),
        ("config", None),
    ],
)
def test_read_export_names_invalid_metadata_key(key, value):
    with pytest.raises(mmfruit.InputError, match=rf"edited\.onnx: has invalid metadata: .*{key}"):
        read_export(save_export_with_metadata(**{key: value}))


@pytest.mark.parametrize("image_size", [[0, 0], [640], "640x480"])
def test_read_export_rejects_invalid_training_image_size(image_size):
    with pytest.raises(mmfruit.InputError, match="photo_size"):
        read_export(save_export_with_metadata(config={"photo_size": image_size}))


@pytest.mark.parametrize("text", ["", "[]", "{}", "[" * 100_000], ids=["empty", "list", "no keys", "deep"])
def test_read_export_rejects_invalid_metadata_document(text):
    with pytest.raises(mmfruit.InputError, match=r"edited\.onnx"):
        read_export(save_edited_export(lambda model: helper.set_model_props(model, {"mmfruit": text})))


@pytest.mark.parametrize("backend_name", list_installed_backends())
@pytest.mark.parametrize("changes", [{"classes": ["ripe"]}, {"input_size": 7, "keep_ratio": False}], ids=str)
def test_detector_rejects_metadata_that_contradicts_graph(changes, backend_name):
    with pytest.raises(mmfruit.InputError, match=r"edited\.onnx"):
        mmfruit.load(save_export_with_metadata(**changes), engine=backend_name)(IMAGE_PATH, 0)


def test_mutated_metadata_gives_result_or_input_error():
    rng = random.Random(0)
    keys = [*vars(read_export(STORED_EXPORT)[1]), "format"]
    values = [None, True, 0, -1, 1, 33, 0.5, 10**30, float("inf"), "", "iou", [], [1, 2, 3], ["a"], {}, {"a": []}]
    error_count = 0
    for _ in range(120):
        try:
            detector = mmfruit.load(save_export_with_metadata(**{rng.choice(keys): rng.choice(values)}))
            assert set(detector(IMAGE_PATH).labels) <= set(detector.classes)
        except mmfruit.InputError as error:
            assert error.source == "edited.onnx"
            error_count += 1
    assert 0 < error_count < 120


@pytest.mark.parametrize(
    ("edit_model", "cause"),
    [
        (lambda model: helper.set_model_props(model, {"mmfruit": '{"format": 2}'}), "upgrade mmfruit"),
        (lambda model: model.ClearField("metadata_props"), "not written by"),
        (lambda model: model.graph.ClearField("initializer"), "cannot run it"),
    ],
)
def test_predict_reports_unusable_export_in_one_line(run_cli, edit_model, cause):
    status, _, (message,) = run_cli("predict", save_edited_export(edit_model), IMAGE_PATH)
    assert status == 2
    assert "edited.onnx" in message
    assert cause in message


def test_read_export_rejects_truncated_file():
    Path("half.onnx").write_bytes(STORED_EXPORT.read_bytes()[:100_000])
    with pytest.raises(mmfruit.InputError, match=r"half\.onnx: .*truncated"):
        read_export("half.onnx")
