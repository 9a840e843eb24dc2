"""Image and video I/O, and resizing."""
