"""Learners, which fit and score the candidates for `select_model`."""
