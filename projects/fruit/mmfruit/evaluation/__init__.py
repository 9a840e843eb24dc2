"""Matching detections to ground truth, and the metrics computed from the matches. Needs no torch.

In shapes, D is the number of detections, G of ground-truth boxes, K of classes and T of IoU thresholds.
"""
