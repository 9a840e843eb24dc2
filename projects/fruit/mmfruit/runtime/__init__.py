"""Inference without torch: the detector interface, ONNX backends, tiling, timing and result writers."""
