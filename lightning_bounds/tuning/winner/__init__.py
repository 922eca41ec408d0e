"""The fold models of the selected candidate: their weights, predictions and ensemble."""
