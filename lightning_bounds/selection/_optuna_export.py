"""Conversion of a `SelectionResult` to an Optuna study. Importing this module imports Optuna."""

import logging
import math
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.storages import BaseStorage
from optuna.trial import TrialState

from lightning_bounds._process_state import suppress_logging
from lightning_bounds.reporting._candidate_format import format_label
from lightning_bounds.reporting._parameter_plots import is_log_scaled
from lightning_bounds.selection._parameters import is_parameter_dict
from lightning_bounds.selection._selection_rules import MODE_SIGNS
from lightning_bounds.selection.spaces._domains import Range, is_number
from lightning_bounds.selection.spaces._search_space import SampledCandidate, SearchSpace

if TYPE_CHECKING:
    from lightning_bounds.selection._result import SelectionResult


def export_study(
    result: "SelectionResult",
    storage: str | BaseStorage | None,
    study_name: str | None,
    completes_stopped: bool,
) -> optuna.Study:
    """Create the study `study_name` in `storage`, with a trial for each candidate of `result`.

    With `completes_stopped`, a stopped candidate that has a score is a complete trial instead of a pruned one.
    """
    candidates: Sequence[Mapping[str, Any]] = (
        result.nodes
        if all(map(is_parameter_dict, result.nodes))
        else [{"candidate": result.label(row)} for row in range(len(result.nodes))]
    )
    parameters: list[dict[str, Any]] = [{} for _ in candidates]
    distributions = {}
    for name in dict.fromkeys(name for candidate in candidates for name in candidate):
        rows = [row for row, candidate in enumerate(candidates) if name in candidate]
        distributions[name], values = _infer_distribution([candidates[row][name] for row in rows])
        distributions[name] = _find_sampled_range(result, name, rows) or distributions[name]
        for row, value in zip(rows, values, strict=True):
            parameters[row][name] = value
    with suppress_logging("optuna", below=logging.WARNING):
        study = optuna.create_study(
            storage=storage,
            study_name=study_name,
            direction="maximize" if result.mode == "max" else "minimize",
        )
    sign = MODE_SIGNS[result.mode]
    for row, scores in enumerate(sign * result.fold_risks):
        attributes = {"label": result.label(row), "selected": row == result.chosen_rows[0]}
        attributes |= {f"fold_{fold}": float(scores[fold]) for fold in np.flatnonzero(np.isfinite(scores))}
        state, value = TrialState.FAIL, None
        if np.isfinite(scores).all():
            state, value = TrialState.COMPLETE, float(scores.mean())
        elif stop := result.stopped.get(row):
            value = sign * stop.risk if math.isfinite(stop.risk) else None
            state = TrialState.COMPLETE if completes_stopped and value is not None else TrialState.PRUNED
            attributes["folds_trained"] = stop.trained
        study.add_trial(
            optuna.trial.create_trial(
                state=state,
                value=value,
                params=parameters[row],
                distributions={name: distributions[name] for name in parameters[row]},
                user_attrs=attributes,
            )
        )
    return study


def _infer_distribution(values: list[Any]) -> tuple[BaseDistribution, list[Any]]:
    """Return a distribution that spans `values`, and the values as Optuna stores them."""
    if all(is_number(value) and math.isfinite(value) for value in values):
        is_log = is_log_scaled(values)
        if all(isinstance(value, Integral) for value in values):
            values = list(map(int, values))
            return IntDistribution(min(values), max(values), log=is_log), values
        values = list(map(float, values))
        return FloatDistribution(min(values), max(values), log=is_log), values
    if not all(value is None or isinstance(value, bool | str) for value in values):
        values = list(map(format_label, values))
    return CategoricalDistribution(list(dict.fromkeys(values))), values


def _find_sampled_range(result: "SelectionResult", name: str, rows: list[int]) -> BaseDistribution | None:
    """Return the range of a `SearchSpace` from which the candidates at `rows` all drew their value of `name`."""
    candidates = [result.nodes[row] for row in rows]
    if not isinstance(space := result.space, SearchSpace) or not all(
        isinstance(node, SampledCandidate)
        and is_number(node[name])
        and node.coordinates.get(name) == node[name]
        for node in candidates
    ):
        return None
    domain, *other_domains = (space.get_domains(node)[name] for node in candidates)
    if not isinstance(domain, Range) or any(other_domain != domain for other_domain in other_domains):
        return None
    if isinstance(domain.step, int):
        return IntDistribution(int(domain.low), int(domain.high), domain.is_log, domain.step)
    return FloatDistribution(domain.low, domain.high, domain.is_log, domain.step)
