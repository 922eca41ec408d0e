"""Bounds on the risk under perturbed inputs, and on the sensitivity of the loss to them."""
