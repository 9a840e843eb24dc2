# For ONNX Runtime and OpenVINO, which reads the same file. The input shape, thresholds and NMS come from the model.
onnx_config = dict(
    type="onnx",
    opset_version=17,
    save_file="end2end.onnx",
    input_names=["input"],
    output_names=["dets", "labels"],
    input_shape=None,
)
codebase_config = dict(
    type="mmdet", task="ObjectDetection", model_type="end2end", module=["mmfruit.export"], post_processing=dict()
)
backend_config = dict(type="onnxruntime")
