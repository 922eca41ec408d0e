"""Tables 2 and 6 of paper 1 at ImageNet's sizes, computed from simulated losses instead of images.

Each model makes random errors, at the training and validation rates that the paper's Table 2 implies.
"""

import argparse

import numpy as np
from paper1_published import CELLS, PUBLISHED, TRAIN_IMAGES, VALIDATION_IMAGES
from paper1_quantities import ESTIMATES, compute_quantities, print_table

COMPARED_COLUMNS = [*ESTIMATES, "g3(0.01)"]


def simulate_cells(skew, rng):
    """Return training and validation cells with log-normal frequencies. Each cell also contains its validation
    centroid.
    """
    weights = rng.lognormal(sigma=skew, size=CELLS)
    train_cells, val_cells = (
        rng.choice(CELLS, size, p=weights / weights.sum())
        for size in (TRAIN_IMAGES, VALIDATION_IMAGES - CELLS)
    )
    return train_cells, np.concatenate([np.arange(CELLS), val_cells])


def simulate_losses(published, rng):
    """Return random 0-1 training and validation losses at the `published` error rates."""
    # Rob is the training error plus 1.
    rates = [(published["Rob"] - 1, TRAIN_IMAGES), (1 - published["Acc@1"] / 100, VALIDATION_IMAGES)]
    return [rng.permutation(size) < round(rate * size) for rate, size in rates]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=PUBLISHED, default=list(PUBLISHED))
    parser.add_argument(
        "--skew",
        type=float,
        nargs="+",
        default=[0, 2, 3],
        help="standard deviation of the cells' log frequencies",
    )
    arguments = parser.parse_args(argv)
    rng, results = np.random.default_rng(0), {}
    losses = {name: simulate_losses(PUBLISHED[name], rng) for name in arguments.models}
    for skew in arguments.skew:
        cells = simulate_cells(skew, rng)
        rows = results[skew] = [
            {"model": name, **compute_quantities(losses[name], cells, CELLS, num_models=len(losses))}
            for name in losses
        ]
        title = f"Skew {skew:g}: {len(np.unique(cells[0])):,} of {CELLS:,} cells hold a training sample"
        print_table(
            title, rows, ["model", *COMPARED_COLUMNS, "kl(0.01)", "(8)", "bound/local_avg", "risk_bound"]
        )
        gaps = {
            key: max(abs(row[key] - PUBLISHED[row["model"]][key]) for row in rows) for key in COMPARED_COLUMNS
        }
        print_table("Largest difference from the paper", [gaps], gaps)
    return results


if __name__ == "__main__":
    main()
