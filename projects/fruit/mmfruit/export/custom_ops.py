"""Operations that tracing cannot express. Each is traced as a custom operator, which `lower_custom_ops` replaces."""

from io import BytesIO
from typing import Any, override

import onnx
import torch
from onnx import TensorProto, helper
from torch import Tensor, nn
from torchvision import ops

from mmfruit.structures.box_ops import IoUType
from mmfruit.structures.nms import run_nms

_CUSTOM_DOMAIN = "mmfruit"


class _NamedTensor(torch.autograd.Function):
    @staticmethod
    @override
    def forward(ctx: Any, tensor: Tensor, name: str) -> Tensor:
        return tensor.clone()

    @staticmethod
    def symbolic(graph: Any, tensor: Any, name: str) -> Any:
        return graph.op(f"{_CUSTOM_DOMAIN}::NamedTensor", tensor, name_s=name).setType(tensor.type())


def name_tensor(tensor: Tensor, name: str) -> Tensor:
    """Return a copy of `tensor` that is called `name` in the exported graph."""
    return _NamedTensor.apply(tensor, name)


class _GreedyNMS(torch.autograd.Function):
    @staticmethod
    @override
    def forward(ctx: Any, boxes: Tensor, indices: Tensor, iou_type: IoUType, iou_threshold: float) -> Tensor:
        return torch.from_numpy(run_nms(boxes.numpy(), -indices.numpy(), iou_threshold, iou_type))

    @staticmethod
    def symbolic(graph: Any, boxes: Any, indices: Any, iou_type: str, iou_threshold: float) -> Any:
        attributes = {"iou_type_s": iou_type, "iou_threshold_f": iou_threshold}
        node = graph.op(f"{_CUSTOM_DOMAIN}::GreedyNMS", boxes, indices, **attributes)
        return node.setType(indices.type().with_sizes([None]))


def greedy_nms(boxes: Tensor, iou_type: IoUType, iou_threshold: float) -> Tensor:
    """NMS by CIoU or DIoU, which ONNX's `NonMaxSuppression` lacks.

    Args:
        boxes: (N, 4) xyxy boxes by descending score, with N at least 1.
        iou_type: "ciou" or "diou".
        iou_threshold: A box is suppressed above this value.

    Returns:
        The (K,) indices of the kept boxes.
    """
    return _GreedyNMS.apply(boxes, torch.arange(boxes.shape[0]), iou_type, float(iou_threshold))


class _NMSStep(nn.Module):
    """The body of an ONNX `Loop`: keep the first remaining box, and remove those that it suppresses."""

    def __init__(self, iou_type: str, iou_threshold: float) -> None:
        super().__init__()
        self.compute_iou = {"ciou": ops.complete_box_iou, "diou": ops.distance_box_iou}[iou_type]
        self.iou_threshold = iou_threshold

    def forward(self, boxes: Tensor, indices: Tensor) -> tuple[Tensor, ...]:
        suppressed = self.compute_iou(boxes[:1], boxes)[0] > self.iou_threshold
        keep_mask = ~suppressed & (indices != indices[0])
        remaining = keep_mask.nonzero()[:, 0]
        has_remaining = remaining.shape[0] > torch.tensor(0)
        return has_remaining, boxes[remaining], indices[remaining], indices[0]


def _build_nms_loop(node: onnx.NodeProto, iou_type: str, iou_threshold: float, opset: int) -> list[onnx.NodeProto]:
    """Return the standard nodes that replace the `GreedyNMS` operator `node`."""
    buffer = BytesIO()
    loop_variables = ("boxes", "indices", "remaining_boxes", "remaining_indices")
    torch.onnx.export(
        _NMSStep(iou_type, iou_threshold),
        (torch.tensor([[0.0, 0, 1, 1], [2, 2, 3, 3]]), torch.arange(2)),
        buffer,  # type: ignore[arg-type]
        input_names=["boxes", "indices"],
        output_names=["has_remaining", "remaining_boxes", "remaining_indices", "kept_index"],
        dynamic_axes={name: {0: f"{name}_count"} for name in loop_variables},
        opset_version=opset,
        dynamo=False,
    )
    body = onnx.load_model_from_string(buffer.getvalue()).graph
    body.input.insert(0, helper.make_tensor_value_info("condition", TensorProto.BOOL, []))
    body.input.insert(0, helper.make_tensor_value_info("iteration", TensorProto.INT64, []))
    prefix = f"{node.output[0]}/"
    body = onnx.compose.add_prefix_graph(body, prefix)
    initial_condition = helper.make_tensor("initial_condition", TensorProto.BOOL, [], [True])
    return [
        helper.make_node("Constant", [], [f"{prefix}initial_condition"], value=initial_condition),
        helper.make_node(
            "Loop",
            ["", f"{prefix}initial_condition", *node.input],
            [f"{prefix}final_boxes", f"{prefix}final_indices", *node.output],
            body=body,
        ),
    ]


def lower_custom_ops(model: onnx.ModelProto) -> None:
    """Replace the custom operators in `model` with standard ONNX operators, in place."""
    opset = next(entry.version for entry in model.opset_import if not entry.domain)
    nodes = []
    new_names: dict[str, str] = {}
    for node in model.graph.node:
        node.input[:] = [new_names.get(name, name) for name in node.input]
        attributes = {attribute.name: attribute for attribute in node.attribute}
        if node.domain != _CUSTOM_DOMAIN:
            nodes.append(node)
        elif node.op_type == "NamedTensor":
            name = attributes["name"].s.decode()
            new_names[node.output[0]] = name
            nodes.append(helper.make_node("Identity", node.input, [name]))
        else:
            nodes += _build_nms_loop(node, attributes["iou_type"].s.decode(), attributes["iou_threshold"].f, opset)
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    model.ClearField("opset_import")
    model.opset_import.append(helper.make_opsetid("", opset))
