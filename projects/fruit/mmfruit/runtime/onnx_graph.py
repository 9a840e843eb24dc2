"""Adapting an export's graph to this runtime: an image and a score threshold as inputs, and by default no NMS."""

from collections.abc import Sequence

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from mmfruit.runtime.onnx_metadata import INPUT, SCORE_THRESHOLD, ExportMetadata

# The adapted graph's (1, H, W, 3) uint8 BGR input.
IMAGE = "image"
# The (N, K) scores of every class at each of the candidates.
CLASS_SCORES = "candidates.class_scores"


def adapt_graph(model: onnx.ModelProto, metadata: ExportMetadata, output_names: Sequence[str]) -> None:
    """Make `model` take `IMAGE` and `SCORE_THRESHOLD` as inputs, in place.

    Args:
        model: An export's model.
        metadata: Its metadata, for the normalization and the input size.
        output_names: The tensors to output. Nodes that they do not depend on are removed.
    """
    graph = model.graph
    normalization_nodes, constants = _build_normalization(metadata)
    graph.initializer.extend(constants)

    required_names = set(output_names)
    required_nodes = []
    for node in reversed([*normalization_nodes, *graph.node]):
        if required_names.intersection(node.output) and SCORE_THRESHOLD not in node.output:
            required_names.update(node.input)
            required_nodes.append(node)
    required_names.discard(SCORE_THRESHOLD)

    image_shape = ("height", "width") if metadata.keep_ratio else (metadata.input_size, metadata.input_size)
    inputs = [
        helper.make_tensor_value_info(IMAGE, TensorProto.UINT8, [1, *image_shape, 3]),
        helper.make_tensor_value_info(SCORE_THRESHOLD, TensorProto.FLOAT, [1]),
    ]
    declared_outputs = {output.name: output for output in graph.output}
    outputs = [
        declared_outputs.get(name) or helper.make_tensor_value_info(name, TensorProto.FLOAT, None)
        for name in output_names
    ]
    fields = {"node": required_nodes[::-1], "input": inputs, "output": outputs, "value_info": []}
    for field_name, items in fields.items():
        graph.ClearField(field_name)
        getattr(graph, field_name).extend(items)
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in required_names:
            del graph.initializer[index]


def add_class_scores(graph: onnx.GraphProto, num_classes: int) -> bool:
    """Add the tensor `CLASS_SCORES` to an export's graph, in place.

    An export selects its candidates as `TopK(Gather(flat_scores, passing_indices))`, where `flat_scores` is a
    `ReduceMax` or a `Reshape` of the (P, K) scores of all priors. The same indices select the rows of those scores.

    Args:
        graph: An export's graph.
        num_classes: The number of classes, K.

    Returns:
        False if `graph` lacks those nodes, as it may after another tool has rewritten it.
    """
    producers = {name: node for node in graph.node for name in node.output}

    def get_producer(consumer: onnx.NodeProto | None, *op_types: str) -> onnx.NodeProto | None:
        producer = producers.get(consumer.input[0]) if consumer and consumer.input else None
        return producer if producer and producer.op_type in op_types else None

    # From the end, since a two-stage detector first selects its proposals.
    for top_k in (node for node in reversed(graph.node) if node.op_type == "TopK" and len(node.output) == 2):
        gather = get_producer(top_k, "Gather")
        flatten = get_producer(gather, "ReduceMax", "Reshape")
        if gather and flatten and flatten.input and len(gather.input) == 2:
            break
    else:
        return False

    scores_per_prior = np.array(num_classes if flatten.op_type == "Reshape" else 1, np.int64)
    graph.initializer.append(numpy_helper.from_array(scores_per_prior, "candidates.scores_per_prior"))
    nodes = [
        helper.make_node("Gather", [gather.input[1], top_k.output[1]], ["candidates.flat_indices"]),
        helper.make_node("Div", ["candidates.flat_indices", "candidates.scores_per_prior"], ["candidates.priors"]),
        helper.make_node("Gather", [flatten.input[0], "candidates.priors"], [CLASS_SCORES]),
    ]
    graph.node.extend(nodes)
    return True


def _build_normalization(metadata: ExportMetadata) -> tuple[list[onnx.NodeProto], list[TensorProto]]:
    """Return the nodes that compute `INPUT` from `IMAGE`, and their constants."""
    constants: dict[str, np.ndarray] = {
        "image.channel_order": np.array([2, 1, 0] if metadata.bgr_to_rgb else [0, 1, 2]),
        "image.mean": np.array(metadata.mean, np.float32).reshape(1, 3, 1, 1),
        "image.scale": 1 / np.array(metadata.std, np.float32).reshape(1, 3, 1, 1),
    }
    nodes = [
        helper.make_node("Transpose", [IMAGE], ["image.nchw"], perm=[0, 3, 1, 2]),
        helper.make_node("Gather", ["image.nchw", "image.channel_order"], ["image.reordered"], axis=1),
        helper.make_node("Cast", ["image.reordered"], ["image.float"], to=TensorProto.FLOAT),
        helper.make_node("Sub", ["image.float", "image.mean"], ["image.centered"]),
        helper.make_node("Mul", ["image.centered", "image.scale"], [INPUT]),
    ]
    return nodes, [numpy_helper.from_array(value, name) for name, value in constants.items()]
