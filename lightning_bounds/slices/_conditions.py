"""The candidate conditions on one column, such as ``age > 66.5``. They do not depend on the losses."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

_QUANTILES = np.array([2, 5, *range(10, 100, 10), 95, 98]) / 100
_FINE_QUANTILES, _FINE_DELTA_FRACTION = np.arange(1, 400) / 400, 0.125
_MIN_CATEGORY_COUNT = 5
# Above this number of cuts, a binary search is faster than a comparison with each cut.
_MAX_LINEAR_SEARCH_CUTS = 64


@dataclass(frozen=True, eq=False)
class BinnedColumn:
    """A column whose rows are assigned to bins, and whose conditions are sets of bins.

    Attributes:
        codes: The bin index of each row.
        bin_masks: A boolean matrix of shape (conditions, bins), true where the condition holds in the bin.
        texts: The text of each condition.
        uses_reserved_rows: Whether the conditions depend on the rows that were reserved for choosing cuts.
        is_true_class: Whether this is the column of true classes, which must be the last column.
        refine: A function that returns this column with many more cuts, to which a rule's threshold may be moved.
        delta_fraction: The fraction of the column's delta for these conditions. The refined ones get the remainder.
    """

    name: str
    codes: np.ndarray
    bin_masks: np.ndarray
    texts: list[str]
    uses_reserved_rows: bool
    is_true_class: bool = False
    refine: Callable[[], "BinnedColumn"] | None = None
    delta_fraction: float = 1

    @property
    def weight(self) -> float:
        """The fraction of the column's failure probability (delta) that each condition gets."""
        return self.delta_fraction / max(len(self.texts), 1)

    def compute_row_mask(self, condition_index: int) -> np.ndarray:
        """Return a mask of the rows that satisfy the condition at ``condition_index``."""
        return self.bin_masks[condition_index].take(self.codes)

    def is_relabeling_of(self, classes: np.ndarray) -> bool:
        """Return whether the bins correspond one to one to the rows' ``classes``."""
        bin_by_class = np.zeros(classes.max() + 1, self.codes.dtype)
        bin_by_class[classes] = self.codes
        return bool((bin_by_class[classes] == self.codes).all()) and len(np.unique(self.codes)) == len(
            np.unique(classes)
        )

    def drop_conditions(self) -> "BinnedColumn":
        """Return a copy of this column with the same bins and no conditions, so that no rule can use it."""
        return replace(self, bin_masks=self.bin_masks[:0], texts=[])


def bin_column(
    name: str, values: np.ndarray, reserved_rows: np.ndarray, is_counted: np.ndarray, max_categories: int
) -> BinnedColumn:
    """Bin the column ``values``: numbers and times at the quantiles of ``reserved_rows``, and others by category.

    A numeric column with at most two distinct values in ``reserved_rows`` is binned by category too. Only the
    ``max_categories`` most frequent categories in the rows of the mask ``is_counted`` get a condition.
    """
    if values.dtype.kind in "Mm":
        # Cuts are integer seconds, so rounding a time up keeps it on the same side of every cut.
        truncated_times = values.astype(f"{values.dtype.kind}8[s]")
        seconds = np.where(
            np.isnat(values), np.nan, truncated_times.astype(float) + (values > truncated_times)
        )
        format_cut = _format_time if values.dtype.kind == "M" else _format_duration
        return _bin_by_thresholds(name, seconds, seconds[reserved_rows], _choose_time_cut, format_cut)
    if values.dtype.kind not in "iuf":
        return bin_by_category(name, values, is_counted, max_categories)
    sample = values[reserved_rows].astype(float)
    if len(np.unique(sample[np.isfinite(sample)])) <= 2:
        return bin_by_category(name, values, is_counted, max_categories, uses_reserved_rows=True)
    return _bin_by_thresholds(name, values, sample, _choose_numeric_cut, _format_value)


def bin_by_category(
    name: str,
    values: np.ndarray,
    is_counted: np.ndarray,
    max_categories: int,
    uses_reserved_rows: bool = False,
    class_names: Sequence[object] | None = None,
) -> BinnedColumn:
    """Bin ``values`` with one condition for each of the ``max_categories`` most frequent in the ``is_counted`` rows.

    Rare values get no condition. ``class_names``, which ``values`` then index, is given only for the column of true
    classes. ``uses_reserved_rows`` records whether the rows reserved for choosing cuts led to this binning.
    """
    if values.dtype == object:
        entries = values.tolist()
        index_by_value = {value: index for index, value in enumerate(dict.fromkeys(entries))}
        categories, category_indices = (
            list(index_by_value),
            np.fromiter(map(index_by_value.__getitem__, entries), int, len(entries)),
        )
    else:
        unique_values = np.unique(values)
        categories, category_indices = list(unique_values), np.searchsorted(unique_values, values)
    counts = np.bincount(category_indices[is_counted], minlength=len(categories))
    frequent_indices = [
        index
        for index in np.argsort(-counts, kind="stable")[:max_categories]
        if counts[index] >= _MIN_CATEGORY_COUNT
    ]
    frequent_indices = frequent_indices if np.count_nonzero(counts) > 1 else []
    codes = np.full(len(categories), len(frequent_indices), np.int16)
    codes[frequent_indices] = np.arange(len(frequent_indices))
    frequent_categories = [
        categories[index] if class_names is None else class_names[categories[index]]
        for index in frequent_indices
    ]
    texts = [
        f"{name} is missing"
        if category is None or category != category
        else f"{name} == {_format_value(category)}"
        for category in frequent_categories
    ]
    bin_masks = np.eye(len(frequent_indices), len(frequent_indices) + 1, dtype=bool)
    return BinnedColumn(
        name,
        codes[category_indices],
        bin_masks,
        texts,
        uses_reserved_rows,
        is_true_class=class_names is not None,
    )


def _bin_by_thresholds(
    name: str,
    values: np.ndarray,
    sample: np.ndarray,
    choose_cut: Callable[[float, float], float],
    format_cut: Callable[[float], str],
) -> BinnedColumn:
    """Bin numeric ``values`` at the quantiles of ``sample``.

    The conditions are ``<=`` each cut, then ``>`` each cut, then "is missing". ``choose_cut`` returns a cut between two
    adjacent values, and ``format_cut`` its text.
    """
    sample = np.sort(sample[np.isfinite(sample)])
    unique_values, counts = np.unique(sample, return_counts=True)

    def find_cut_indices(quantiles: np.ndarray) -> np.ndarray:
        """Return the indices of the unique values directly below which a cut at one of ``quantiles`` lies."""
        quantile_indices = np.searchsorted(
            unique_values, sample[(quantiles * len(sample)).astype(int)] if len(sample) else []
        )
        # A frequent value may span several quantiles, so it gets a cut on each side.
        upper_indices = np.union1d(quantile_indices, quantile_indices[counts[quantile_indices] > 1] + 1)
        return upper_indices[(upper_indices > 0) & (upper_indices < len(unique_values))]

    def build_column(upper_indices: np.ndarray, delta_fraction: float) -> BinnedColumn:
        """Return the column with a cut below each of the unique values at ``upper_indices``.

        ``delta_fraction`` is the fraction of the column's failure probability that its conditions get.
        """
        cuts = np.array(
            [choose_cut(unique_values[index - 1], unique_values[index]) for index in upper_indices]
        )
        # 27.3 in float32 may exceed 27.3 in float64, so the cuts are rounded to the column's dtype.
        codes = _assign_bins(values, cuts.astype(values.dtype if values.dtype.kind == "f" else float))
        bins, cut_indices = np.arange(len(cuts) + 2), np.arange(len(cuts))[:, None]
        bin_masks = np.vstack(
            [bins <= cut_indices, (bins > cut_indices) & (bins <= len(cuts)), bins > len(cuts)]
        )
        cut_texts = list(map(format_cut, cuts))
        texts = [f"{name} {operator} {cut_text}" for operator in ("<=", ">") for cut_text in cut_texts]
        return BinnedColumn(
            name, codes, bin_masks, [*texts, f"{name} is missing"], True, delta_fraction=delta_fraction
        )

    coarse_indices, fine_indices = find_cut_indices(_QUANTILES), find_cut_indices(_FINE_QUANTILES)
    if len(fine_indices) <= len(coarse_indices):
        return build_column(coarse_indices, 1)
    return replace(
        build_column(coarse_indices, 1 - _FINE_DELTA_FRACTION),
        refine=cache(partial(build_column, fine_indices, _FINE_DELTA_FRACTION)),
    )


def _assign_bins(values: np.ndarray, cuts: np.ndarray) -> np.ndarray:
    """Return each value's bin index, the number of ``cuts`` below it. Missing values get an additional last bin."""
    if len(cuts) > _MAX_LINEAR_SEARCH_CUTS:
        codes = np.searchsorted(cuts, values).astype(np.int16)
    else:
        codes = np.zeros(len(values), np.int16)
        for cut in cuts:
            codes += values > cut
    codes[values != values] = len(cuts) + 1
    return codes


def _choose_numeric_cut(low: float, high: float) -> float:
    """Return the number with the fewest digits between ``low`` and ``high``, with a margin for float32 rounding."""
    middle, margin = low / 2 + high / 2, high / 100 - low / 100
    for digits in range(-math.ceil(math.log10(min(max(abs(low), abs(high)), 1e300))), 17):
        if low + margin < (rounded := round(float(middle), digits)) < high - margin:
            return rounded + 0.0
    return float(middle)


def _choose_time_cut(low: float, high: float) -> float:
    """Return the first midnight in ``[low, high)``, in seconds, or ``low`` if there is none."""
    midnight = math.ceil(low / 86_400) * 86_400
    return float(midnight if midnight < high else low)


def _format_time(seconds: float) -> str:
    """Format ``seconds`` since the Unix epoch as a quoted ISO 8601 time, or as a date if it is midnight."""
    return json.dumps(str(np.datetime64(int(seconds), "s")).removesuffix("T00:00:00"))


def _format_duration(seconds: float) -> str:
    """Format ``seconds`` as a quoted number of days if that is whole, and of seconds otherwise."""
    days, remaining_seconds = divmod(int(seconds), 86_400)
    return f'"{int(seconds)} seconds"' if remaining_seconds else f'"{days} days"'


def _format_value(value: object) -> str:
    """Format ``value`` for a rule: a number without a trailing ``.0``, and anything else as a quoted string."""
    if isinstance(value, float | np.floating):
        return str(value).removesuffix(".0")
    if isinstance(value, int | np.integer | np.bool_):
        return str(value)
    return json.dumps(text := str(value), ensure_ascii=not text.isprintable())
