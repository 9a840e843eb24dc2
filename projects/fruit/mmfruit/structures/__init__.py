"""Detections, annotation records, box operations and NMS, in NumPy."""
