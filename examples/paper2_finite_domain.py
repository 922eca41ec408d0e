"""Section 7.3 of "Distribution-free Deviation Bounds and The Role of Domain Knowledge in Learning via
Model Selection with Cross-validation Risk Estimation".

X is uniform on eight points. The best classifier predicts 1 on the odd ones, and is right with probability
1/2 + 4 * gap. Prints mean excess risks next to those of the paper's Appendix B.

    python examples/paper2_finite_domain.py --gaps 0.05 0.1 --sizes 16 64 256 --runs 1000
"""

import argparse
from itertools import product

import numpy as np
import pandas as pd

import lightning_bounds as lb
from lightning_bounds.theory.deviation import measure_errors

POINTS = np.arange(1, 9)
HYPOTHESES = np.array(list(product([0, 1], repeat=len(POINTS))))
SPACES = {"all": lb.Partitions(POINTS), "two blocks": lb.Partitions(POINTS, min_blocks=2, max_blocks=2)}
FINAL_FITS = {"independent": 0.5, "reuse": None}

# From the paper's Appendix B. (gap, size): the error of ERM, then the errors (III, IV) with all
# partitions and with two blocks, each on an independent sample and by reuse.
PUBLISHED_ERRORS = {
    (0.05, 16): (0.1169, (0.0950, 0.1414), (0.0836, 0.1005), (0.0522, 0.1113), (0.0626, 0.0752)),
    (0.05, 64): (0.0475, (0.0616, 0.0937), (0.0562, 0.0630), (0.0570, 0.0910), (0.0341, 0.0354)),
    (0.05, 256): (0.0054, (0.0158, 0.0181), (0.0155, 0.0159), (0.0156, 0.0179), (0.0041, 0.0041)),
    (0.1, 16): (0.1014, (0.0864, 0.1247), (0.0530, 0.0658), (0.0384, 0.0828), (0.0334, 0.0344)),
    (0.1, 64): (0.0056, (0.0144, 0.0160), (0.0137, 0.0150), (0.0138, 0.0154), (0.0028, 0.0028)),
    (0.1, 256): (0.0000, (0.0001, 0.0001), (0.0001, 0.0001), (0.0000, 0.0000), (0.0000, 0.0000)),
}


def compute_true_risk(labels, gap):
    """Return the true risk of the classifiers that assign `labels` to `POINTS`."""
    return 0.5 - 4 * gap + gap * (labels != POINTS % 2).sum(axis=-1)


def list_hypotheses(partitions):
    """Return the classifiers that are constant on the blocks of at least one of `partitions`."""
    representatives = np.empty((len(partitions), len(POINTS)), dtype=int)
    for row, partition in zip(representatives, partitions, strict=True):
        for block in partition:
            row[np.array(block) - 1] = block[0] - 1
    return HYPOTHESES[(HYPOTHESES[:, representatives] == HYPOTHESES[:, None]).all(axis=2).any(axis=1)]


def find_empirical_minimizers(hypotheses, x, y):
    """Return the `hypotheses` with the fewest errors on `(x, y)`."""
    error_counts = (hypotheses[:, x - 1] != y).sum(axis=1)
    return hypotheses[error_counts == error_counts.min()]


def compute_selection_errors(space, independent, x, y, gap):
    """Return the errors of types III and IV, and type IV if ties between final fits were broken by true risk."""
    result = lb.select_model(space, lb.MajorityVote(union=True), x, y, cv=4, independent=independent)
    model = list_hypotheses(result.ties)
    final_rows = lb.selection.make_folds(len(x), 4, independent=independent).final_rows
    reference_risks = {
        "model_risk": compute_true_risk(model, gap).min(),
        "best_risk": compute_true_risk(POINTS % 2, gap),
    }
    errors = measure_errors(fit_risk=compute_true_risk(result.predict(POINTS), gap), **reference_risks)
    oracle_risk = compute_true_risk(find_empirical_minimizers(model, x[final_rows], y[final_rows]), gap).min()
    return errors.type_iii, errors.type_iv, measure_errors(fit_risk=oracle_risk, **reference_risks).type_iv


def simulate(gap, size, runs):
    """Yield a row of the table for each space and final fit, all on the same samples."""
    rng = np.random.default_rng([size, round(gap * 10_000)])
    inputs = rng.choice(POINTS, (runs, size))
    samples = list(zip(inputs, (inputs % 2) ^ (rng.random((runs, size)) < 0.5 - 4 * gap), strict=True))
    erm = np.mean(
        [compute_true_risk(find_empirical_minimizers(HYPOTHESES, x, y), gap).mean() for x, y in samples]
    )
    paper_erm, *paper = PUBLISHED_ERRORS.get((gap, size), (None, *[(None, None)] * 4))
    for (space, fit), (paper_iii, paper_iv) in zip(product(SPACES, FINAL_FITS), paper, strict=True):
        errors = np.array(
            [compute_selection_errors(SPACES[space], FINAL_FITS[fit], x, y, gap) for x, y in samples]
        )
        type_iii, type_iv, oracle_type_iv = errors.mean(axis=0)
        yield {
            "gap": gap,
            "N": size,
            "partitions": space,
            "final fit": fit,
            "ERM": erm - compute_true_risk(POINTS % 2, gap),
            "ERM paper": paper_erm,
            "III": type_iii,
            "III paper": paper_iii,
            "IV": type_iv,
            "IV truth": oracle_type_iv,
            "IV paper": paper_iv,
            "largest s.e.": errors.std(axis=0).max() / np.sqrt(runs),
        }


def format_value(value):
    return f"{value:.4f}" if isinstance(value, float) else value


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--gaps", type=float, nargs="+", default=[0.05, 0.1], help="up to 0.125")
    parser.add_argument("--sizes", type=int, nargs="+", default=[16, 64, 256])
    parser.add_argument("--runs", type=int, default=1000)
    options = parser.parse_args(arguments)
    rows = [
        row for setting in product(options.gaps, options.sizes) for row in simulate(*setting, options.runs)
    ]
    print(pd.DataFrame(rows, dtype=object).map(format_value).to_string(index=False))
    return rows


if __name__ == "__main__":
    main()
