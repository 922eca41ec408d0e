"""Theorem 3 and Example 3 of "Gentle Local Robustness implies Generalization", where the true risk is known."""

import argparse

import numpy as np
from paper1_quantities import ESTIMATES, compute_quantities, print_table

OVERLAP = 0.2
BAYES_ERROR = OVERLAP / 4


def draw_bayes_sample(size, rng):
    """Return the Bayes classifier's losses and cells, for x uniform on [-1/2, 1/2].

    P(y = 1 | x) rises from 0 to 1 across the overlap, which is cell 1. All other inputs are in cell 0.
    """
    x = rng.uniform(-0.5, 0.5, size)
    y = rng.random(size) < 0.5 + x / OVERLAP
    return (x > 0) != y, (np.abs(x) < OVERLAP / 2).astype(int)


def compute_bayes_row(size, rng):
    """Return the row of Theorem 3 for `size` training samples and `size` validation samples."""
    losses, cells = zip(draw_bayes_sample(size, rng), draw_bayes_sample(size, rng), strict=True)
    return {"n = m": size, "truth": BAYES_ERROR, **compute_quantities(losses, cells, 2)}


def compute_spike_row(height, size, rng):
    """Return the row of Example 3, with the absolute error as the loss.

    The model is sin x on [-1, 1]. So is the target, except that it equals `height` on [0, nu]. As in the paper, nu is
    much smaller than 1 / height^2, and the cells are 2 nu wide.
    """
    num_cells = 2 * round(height**2.5 / 2)
    nu, x = 1 / num_cells, rng.uniform(-1, 1, (2, size))
    losses = np.abs(np.where((x >= 0) & (x <= nu), height, np.sin(x)) - np.sin(x))
    cells = np.floor(x / (2 * nu)).astype(int) + num_cells // 2
    row = compute_quantities(losses, cells, num_cells, loss_range=(0, height), binary=False)
    return {"mu": height, "K": num_cells, "truth": (height * nu + np.cos(nu) - 1) / 2, **row}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[100, 10_000, 1_000_000])
    sizes, rng = parser.parse_args(argv).sizes, np.random.default_rng(0)
    columns = ["truth", *ESTIMATES, "(8)", "bound/local_avg", "risk_bound"]
    bayes_rows = [compute_bayes_row(size, rng) for size in sizes]
    print_table("Theorem 3: the Bayes classifier", bayes_rows, ["n = m", *columns])
    spike_rows = [compute_spike_row(height, max(sizes), rng) for height in (4, 16, 64)]
    print_table(f"Example 3: a spike of height mu, n = m = {max(sizes):,}", spike_rows, ["mu", "K", *columns])
    return bayes_rows, spike_rows


if __name__ == "__main__":
    main()
