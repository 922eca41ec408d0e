"""Bounds inside a Trainer. The evaluation itself is in ``lightning_bounds.bounds``."""
