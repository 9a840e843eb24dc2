"""Config overrides, propagation, validation and dumping."""
