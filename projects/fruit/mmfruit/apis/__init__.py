"""Building a runner or a detector from a config or a checkpoint."""
