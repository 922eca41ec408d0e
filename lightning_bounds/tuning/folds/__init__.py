"""The loaders, the Trainer and the scoring of a cross-validation fold."""
