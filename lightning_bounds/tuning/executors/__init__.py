"""Executors, which train and score jobs. ``TrainerExecutor`` is the reference that the others must match."""
