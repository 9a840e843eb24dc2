"""Heatmaps of what a network responds to: Grad-CAM, feature maps and spatial attention."""
