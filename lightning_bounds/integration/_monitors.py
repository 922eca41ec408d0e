"""Detection of the ways in which validation influences training: plateau schedulers and monitored keys."""

import re
from collections.abc import Iterable

from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lightning_bounds._metric_names import METRIC_PATTERN


def find_plateau_scheduler(config: LRSchedulerConfig) -> ReduceLROnPlateau | None:
    """Return the ``ReduceLROnPlateau`` that the scheduler of ``config`` is or wraps, as timm's does, or None."""
    parts = (config.scheduler, *vars(config.scheduler).values())
    return next((part for part in parts if isinstance(part, ReduceLROnPlateau)), None)


def is_plateau_config(config: LRSchedulerConfig) -> bool:
    """Return whether the scheduler of ``config`` steps on a metric.

    Under manual optimization, Lightning does not set ``reduce_on_plateau``, so the type is checked too.
    """
    return config.reduce_on_plateau or find_plateau_scheduler(config) is not None


def get_monitored_keys(owners: Iterable[object]) -> set[str]:
    """Return the keys that ``owners``, which are callbacks and scheduler configurations, monitor."""
    return {key for owner in owners if (key := getattr(owner, "monitor", None))}


def is_bounds_key(key: str | None, prefixes: Iterable[str] | None = None) -> bool:
    """Return whether ``key`` is logged by a ``GeneralizationBounds`` with one of ``prefixes``, or any if None."""
    prefix_pattern = r"[\w.-]+_" if prefixes is None else "|".join(map(re.escape, prefixes))
    key_pattern = rf"(risk|robust_risk|{METRIC_PATTERN})_bound(_loader\d+)?|(bound|estimate|perturbed)/.*"
    return bool(re.fullmatch(rf"(test_)?({prefix_pattern})?({key_pattern})", key or ""))
