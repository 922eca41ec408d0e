"""Brute-force reference implementations for the selection tests."""

from itertools import combinations

import numpy as np
from sklearn.linear_model import LinearRegression


def list_subsets(items):
    return [subset for size in range(len(items) + 1) for subset in combinations(items, size)]


def list_partitions(items):
    if not items:
        return [()]
    *leading_items, last = items
    partitions = []
    for partition in list_partitions(leading_items):
        partitions.append((*partition, (last,)))
        for index, block in enumerate(partition):
            partitions.append((*partition[:index], (*block, last), *partition[index + 1 :]))
    return partitions


def build_design_matrix(candidate, X):
    """Return one column for each variable of a subset, or the sum of the columns in each block of a partition."""
    blocks = [list(block) if isinstance(block, tuple) else [block] for block in candidate]
    return np.column_stack([X[:, block].sum(axis=1) for block in blocks] or [np.zeros(len(X))])


def compute_regression_risks(candidate, X, y, pairs, loss=np.square, **options):
    """Return the validation risk of `LinearRegression` on `candidate` for each (train, validation) pair."""
    inputs = build_design_matrix(candidate, X)
    fits = [LinearRegression(**options).fit(inputs[train], y[train]) for train, _ in pairs]
    return [
        loss(fit.predict(inputs[rows]) - y[rows]).mean() for fit, (_, rows) in zip(fits, pairs, strict=True)
    ]
