"""Training of many jobs with the same architecture as one model, a *stack*, with ``torch.vmap``."""
