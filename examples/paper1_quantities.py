"""The table columns of "Gentle Local Robustness implies Generalization", computed from losses and cells."""

import numpy as np
import pandas as pd

import lightning_bounds as lb

DELTA = 0.01
G3_DELTAS = (0.01, 0.05, 0.1)
EQUATION_BY_ESTIMATE = {"Rob": "(2)", "LocalRob": "(6)", "LocalSen": "(7)", "LocalAvg": "(8)"}
KEYS = {"Rob": "rob", "LocalRob": "local_rob", "LocalSen": "local_sen", "LocalAvg": "local_avg"}
ESTIMATES = list(KEYS)
UNCERTAINTIES = [f"g3({delta})" for delta in G3_DELTAS] + [f"kl({DELTA})"]


def compute_quantities(losses, cells, num_cells, loss_range=(0, 1), binary=True, num_models=1):
    """Return one table row. `losses` and `cells` are (training, validation) pairs.

    Only `risk_bound` and `bound/local_avg` are guaranteed. The paper's bounds (2) to (8) add g3 to an estimate, and
    ignore the error of that estimate.
    """
    metric = lb.LocalBounds(num_cells, loss_range, binary=binary, delta=DELTA, num_models=num_models)
    metric.update(losses[0], cells[0], train=True)
    metric.update(losses[1], cells[1], train=False)
    values, stats = {key: value.item() for key, value in metric.compute().items()}, metric.statistics()
    counts, means, terms = stats.train_count, stats.cell_means(), lb.theory.uncertainty

    row = {"train": values["estimate/train_loss"], "valid": values["estimate/val_loss"]}
    row |= {key: values[key] for key in ("risk_bound", "bound/local_avg")}
    row |= {name: values[f"estimate/{key}"] for name, key in KEYS.items()}
    row |= {f"g3({delta})": stats.width * terms.g3(counts, means, delta) for delta in G3_DELTAS}
    row[f"kl({DELTA})"] = stats.width * terms.kl(counts, means, DELTA)
    row |= {bound: row[name] + row[f"g3({DELTA})"] for name, bound in EQUATION_BY_ESTIMATE.items()}

    # Tables 4 and 7 appear to pool training losses into a_i, which gives a false bound for a model that overfits.
    sizes = counts + stats.val.count
    pooled = np.where(sizes > 0, (stats.train_total + stats.val.total) / np.maximum(sizes, 1), 1)
    row["pooled"] = stats.low + stats.width * (counts @ pooled) / counts.sum()
    row["pooled+g3"] = row["pooled"] + stats.width * terms.g3(counts, pooled, DELTA)
    return row


def average_quantities(losses, cell_draws, num_cells, **options):
    """Return the mean row over `cell_draws`, with the standard deviation of bound (8) and the lowest pooled bound."""
    rows = [compute_quantities(losses, cells, num_cells, **options) for cells in cell_draws]
    means = {key: np.mean([row[key] for row in rows]) for key in rows[0]}
    bound_std, min_pooled_bound = np.std([row["(8)"] for row in rows]), min(row["pooled+g3"] for row in rows)
    return {"K": num_cells, **means, "sd(8)": bound_std, "least pooled+g3": min_pooled_bound}


def print_table(title, rows, columns):
    table = pd.DataFrame(rows, columns=list(columns))
    print(f"\n{title}\n{table.to_string(index=False, na_rep='', float_format='{:.4g}'.format)}")
