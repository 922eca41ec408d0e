"""From a model and a batch to one loss per sample."""
