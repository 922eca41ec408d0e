"""Retention of the trained weights of the few candidates that are most likely to win."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

import lightning.pytorch as pl
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_bounds.integration._compat import get_user_attributes
from lightning_bounds.tuning.executors._executor import JobResult, Weights
from lightning_bounds.tuning.introspection._descriptions import (
    compute_digest,
    describe_value,
    get_named_tensors,
)
from lightning_bounds.tuning.introspection._object_graph import SHARED_DATA_TYPES

_MAX_BYTES = 2**32
# Candidates that lack a fold are kept besides the best complete one, since they may still win.
_MAX_INCOMPLETE_CANDIDATES = 3


def copy_weights(module: pl.LightningModule, fold_count: int) -> Weights | None:
    """Return the weights of a trained ``module``, or None if ``fold_count`` copies would not fit in the cache."""
    tensors = get_named_tensors(module)
    if any(map(nn.parameter.is_lazy, tensors.values())) or _count_bytes(tensors) * fold_count > _MAX_BYTES:
        return None
    copies = {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}
    return Weights(copies, digest_attributes(module), module.current_epoch, module.global_step)


def digest_attributes(module: nn.Module) -> str:
    """Return a digest of what training may have stored on the layers of ``module``, other than weights and metrics."""

    def describe_object(value: object) -> object:
        attributes = (
            {} if isinstance(value, SHARED_DATA_TYPES) or callable(value) else getattr(value, "__dict__", {})
        )
        return describe_value(dict(attributes), lambda item: type(item).__name__)

    attributes = [
        {name: value for name, value in get_user_attributes(layer).items() if not callable(value)}
        for layer in module.modules()
        if not isinstance(layer, Metric)
    ]
    return compute_digest(describe_value(attributes, describe_object))


class WeightCache:
    """The weights of at most four candidates. A miss costs only time, because the job can be run again.

    Args:
        fold_count: The number of folds.
        to_risk: Converts a score so that lower is better.
    """

    def __init__(self, fold_count: int, to_risk: Callable[[float | None], float]) -> None:
        self._fold_count, self._to_risk = fold_count, to_risk
        self._risks: dict[str, dict[int, float]] = defaultdict(dict)
        self._weights: dict[str, dict[int, Weights]] = defaultdict(dict)

    def add_results(self, results: Iterable[JobResult]) -> None:
        """Store the weights in ``results``, and evict the candidates that are no longer among the best."""
        for result in results:
            if result.risk is not None:
                self._risks[result.key][result.fold] = self._to_risk(result.risk)
            if result.weights is not None:
                self._weights[result.key][result.fold] = result.weights
            elif result.error is not None:
                self._weights.pop(result.key, None)
        free_bytes, kept_weights = _MAX_BYTES, defaultdict[str, dict[int, Weights]](dict)
        for key in select_leading_keys({key: self._risks[key] for key in self._weights}, self._fold_count):
            free_bytes -= sum(_count_bytes(weights.tensors) for weights in self._weights[key].values())
            if free_bytes >= 0:
                kept_weights[key] = self._weights[key]
        self._weights = kept_weights

    def get_weights(self, key: str) -> dict[int, Weights]:
        """Return the cached weights of the candidate ``key``, by fold."""
        return self._weights.get(key, {})


def select_leading_keys(risks: Mapping[str, Mapping[int, float]], fold_count: int) -> list[str]:
    """Return the keys of the best candidate with ``risks`` on all folds, and of the most advanced incomplete ones."""
    keys = sorted(risks, key=lambda key: (-len(risks[key]), statistics.fmean(risks[key].values())))
    complete_count = sum(len(risks[key]) == fold_count for key in keys)
    return keys[: min(complete_count, 1)] + keys[complete_count:][:_MAX_INCOMPLETE_CANDIDATES]


def _count_bytes(tensors: Mapping[str, Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors.values())
