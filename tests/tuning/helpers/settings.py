"""A user's configuration module, which a hook may mutate."""

penalty = 0.0
