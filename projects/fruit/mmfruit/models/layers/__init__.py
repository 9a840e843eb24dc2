"""Layers that backbones, necks and heads share, and NMS operators."""
