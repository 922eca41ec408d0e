"""A simulation setting, and the test of its failure counts."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from joblib import Parallel, delayed
from scipy import stats

DELTA = 0.05


@dataclass(frozen=True)
class Setting:
    """One row of a validity table.

    `simulate` returns which bounds failed in one run. A control violates an assumption, and is expected to fail
    significantly more often than `DELTA`.
    """

    name: str
    simulate: Callable[[np.random.Generator], dict[str, bool]]
    runs: int = 2000

    @property
    def is_control(self) -> bool:
        return self.name.startswith("Control")

    def count_failures(self, runs: int, workers: int = 1) -> dict[str, int]:
        """Return the number of runs in which each bound failed, over the seeds `range(runs)`."""
        results = Parallel(workers)(
            delayed(self.simulate)(np.random.default_rng(seed)) for seed in range(runs)
        )
        return {column: sum(bool(run[column]) for run in results) for column in results[0]}

    def is_as_expected(self, failures: dict[str, int], runs: int) -> bool:
        """Return whether the highest failure count is significantly above `DELTA` if and only if this is a control.

        A binomial test is needed because an exact bound fails at a rate near `DELTA`, and so can exceed it by chance.
        """
        return (stats.binom.sf(max(failures.values()) - 1, runs, DELTA) < 0.001) == self.is_control
