"""The definition of a `SearchSpace` by a function of an Optuna trial. Importing this module imports Optuna."""

import logging
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import optuna
from optuna.distributions import BaseDistribution
from optuna.samplers import RandomSampler
from optuna.trial import FrozenTrial

from lightning_bounds._errors import ArgumentTypeError, LightningBoundsError
from lightning_bounds._process_state import suppress_logging
from lightning_bounds._randomness import isolate_rng
from lightning_bounds.reporting._candidate_format import convert_numpy_scalars, format_candidate
from lightning_bounds.selection.spaces._definitions import Coordinates, Definition, Point
from lightning_bounds.selection.spaces._domains import Choices, Domain, create_domain

_EXAMPLE_COUNT = 256
_MAX_REJECTED_TRIALS = 1000


class _TrialChoices(Choices):
    """The choices of a trial's categorical parameter, which Optuna receives unchanged and which may repeat."""

    def __init__(self, values: tuple[Any, ...]) -> None:
        self.values = self._trial_values = list(values)


class _CoordinateSampler(RandomSampler):
    """A sampler that takes each parameter's coordinate from `get_coordinate(name, domain)`."""

    def __init__(self, get_coordinate: Callable[[str, Domain], float]) -> None:
        super().__init__(seed=0)
        self._get_coordinate = get_coordinate

    def sample_independent(
        self, study: optuna.Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        domain = _convert_distribution(param_name, param_distribution)
        return domain.to_trial_value(self._get_coordinate(param_name, domain))


class FunctionDefinition(Definition):
    """The values that `function` returns for an Optuna trial. It may reject a trial by raising `TrialPruned`."""

    def __init__(self, function: Callable[[optuna.Trial], Mapping[str, Any]]) -> None:
        self.function = function

    def __repr__(self) -> str:
        return format_candidate(self.function)

    def build_point(self, coordinates: Coordinates) -> Point:
        return self._run_trial(lambda name, _: coordinates[name])

    def sample_point(self, rng: random.Random) -> Point:
        for _ in range(_MAX_REJECTED_TRIALS):
            with suppress(optuna.TrialPruned):
                return self._run_trial(lambda _, domain: domain.sample_coordinate(rng))
        raise LightningBoundsError(
            f"{self!r} raised TrialPruned in {_MAX_REJECTED_TRIALS:,} consecutive random trials. Narrow its ranges."
        )

    def suggest_point(self, trial: optuna.Trial, prefix: str) -> Point:
        """Call the function with `trial`. It names the parameters itself, so `prefix` is not used."""
        # The values must depend on the trial alone, and must not advance the user's generators.
        with isolate_rng(0):
            values = self.function(trial)
        if not isinstance(values, Mapping) or not all(isinstance(name, str) for name in values):
            raise ArgumentTypeError(
                f"{self!r} must return a dict from parameter names to values, such as `trial.params`, but returned "
                f"{format_candidate(values)}. It only defines a candidate, and does not train it."
            )
        distributions = trial.distributions
        coordinates = {
            name: float(distributions[name].to_internal_repr(value)) for name, value in trial.params.items()
        }
        domains = {name: _convert_distribution(name, distributions[name]) for name in coordinates}
        return Point(convert_numpy_scalars(dict(values)), coordinates, domains)

    def iterate_examples(self, rng: random.Random) -> Iterator[Point]:
        """Yield the points of `_EXAMPLE_COUNT` random trials, which may miss a rare branch of the function."""
        return (self.sample_point(rng) for _ in range(_EXAMPLE_COUNT))

    def _run_trial(self, get_coordinate: Callable[[str, Domain], float]) -> Point:
        """Return the point of a new trial whose coordinates come from `get_coordinate(name, domain)`."""
        with suppress_logging("optuna", below=logging.WARNING):
            study = optuna.create_study(sampler=_CoordinateSampler(get_coordinate), study_name="examples")
        return self.suggest_point(study.ask(), "")


def _convert_distribution(name: str, distribution: BaseDistribution) -> Domain:
    """Return the domain of the trial's parameter `name`."""
    if isinstance(distribution, optuna.distributions.CategoricalDistribution):
        return _TrialChoices(distribution.choices)
    return create_domain(name, distribution)
