"""Model comparison on one dataset, with confidence intervals."""
