"""Drawing boxes, tracks and plots."""
