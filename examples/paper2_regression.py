"""Section 7.4 of "Distribution-free Deviation Bounds and The Role of Domain Knowledge in Learning via
Model Selection with Cross-validation Risk Estimation".

Linear regression on eight uniform inputs with Gaussian noise. A sparse target suits Subsets, and a
target with equal effects suits Partitions. The coefficients and the noise are our own choice.

    python examples/paper2_regression.py --sizes 32 128 --runs 200
"""

import argparse
from itertools import product

import numpy as np
import pandas as pd

import lightning_bounds as lb
from lightning_bounds.theory.deviation import measure_errors

TARGETS = {"sparse": np.array([0, 1, 0, 2, 0, 3, 0, 4.0]), "grouped": np.array([1, 3.0] * 4)}
SPACES = {"Subsets": lb.Subsets(8), "Partitions": lb.Partitions(8)}
FULL_MODEL_SPACE = lb.Subsets(8, always=range(8))


def compute_true_risk(coefficients, intercept, target):
    """Return the true squared error of a linear model. The inputs have variance 1/3, and the noise has variance 1."""
    return 1 + np.sum((coefficients - target) ** 2) / 3 + intercept**2


def compute_best_coefficients(candidate, target):
    """Return the coefficients with the lowest true risk that `candidate` allows."""
    coefficients = np.zeros_like(target)
    for block in map(np.atleast_1d, candidate):
        coefficients[block] = target[block].mean()
    return coefficients


def compute_selection_errors(space, X, y, target, independent=None):
    """Select a model from `space` on `(X, y)`, and return its errors against the true coefficients `target`."""
    result = lb.select_model(space, lb.LeastSquares(), X, y, cv=4, independent=independent)
    return measure_errors(
        fit_risk=compute_true_risk(result.model.coef_, result.model.intercept_, target),
        model_risk=compute_true_risk(compute_best_coefficients(result.best, target), 0, target),
        best_risk=1,
    )


def simulate(name, size, runs):
    """Yield a row of the table for each space, all on the same samples."""
    rng, target = np.random.default_rng(size), TARGETS[name]
    samples = [(X, X @ target + rng.normal(size=size)) for X in rng.uniform(-1, 1, (runs, size, 8))]
    erm = np.array([compute_selection_errors(FULL_MODEL_SPACE, X, y, target).type_iv for X, y in samples])
    for space_name, space in SPACES.items():
        type_ii, type_iii, type_iv = np.array(
            [compute_selection_errors(space, X, y, target)[1:] for X, y in samples]
        ).T
        yield {
            "target": name,
            "N": size,
            "space": space_name,
            "ERM": erm.mean(),
            "II": type_ii.mean(),
            "III": type_iii.mean(),
            "IV": type_iv.mean(),
            "s.e. of IV": type_iv.std() / np.sqrt(runs),
            "beats ERM": np.mean(type_iv < erm - 1e-9),
            "loses": np.mean(type_iv > erm + 1e-9),
            "IV independent": np.mean(
                [compute_selection_errors(space, X, y, target, 0.5).type_iv for X, y in samples]
            ),
        }


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--sizes", type=int, nargs="+", default=[32, 128])
    parser.add_argument("--runs", type=int, default=200)
    options = parser.parse_args(arguments)
    rows = [row for setting in product(TARGETS, options.sizes) for row in simulate(*setting, options.runs)]
    print(pd.DataFrame(rows).to_string(index=False, float_format="{:.4g}".format))
    return rows


if __name__ == "__main__":
    main()
