"""Removal of random augmentation from the training dataset, by using the validation dataset's transforms."""

import copy
from collections.abc import Callable, Sequence

from torch.utils.data import ConcatDataset, Dataset, Subset

from lightning_bounds._randomness import isolate_rng
from lightning_bounds.data._batches import Data, is_pair
from lightning_bounds.tuning.introspection._descriptions import compute_digest

_CHECKED_ROW_COUNT = 8


def is_nondeterministic(dataset: Data, rows: Sequence[int]) -> bool:
    """Return whether reading any of the first ``rows`` of ``dataset`` twice gives different samples."""
    with isolate_rng(0, dataset):
        return any(
            compute_digest(dataset[row]) != compute_digest(dataset[row])
            for row in [*rows, *rows][: 2 * _CHECKED_ROW_COUNT]
        )


def remove_augmentation(training: Data, validation: Data, rows: Sequence[int]) -> Data | None:
    """Return a view of ``training`` with the transforms of ``validation``, and if needed also its boolean flags.

    Return None unless the view reads ``rows`` deterministically and preserves their labels.
    """
    for should_copy in (_is_transform, lambda value: _is_transform(value) or isinstance(value, bool)):
        view = _copy_with_attributes_from(training, validation, should_copy)
        if view is not training and _is_valid_view(view, training, validation, rows):
            return view
    return None


def _is_transform(value: object) -> bool:
    """Return whether ``value`` could be a dataset's transform attribute: a callable or None."""
    return value is None or callable(value)


def _copy_with_attributes_from(dataset: Data, reference: Data, should_copy: Callable[[object], bool]) -> Data:
    """Return a shallow copy of ``dataset`` with the attributes of ``reference`` that ``should_copy`` accepts.

    Nested datasets are handled recursively, and attributes are copied only between related classes. If nothing changes,
    return ``dataset`` itself.
    """
    while isinstance(reference, Subset | ConcatDataset) and type(reference) in (Subset, ConcatDataset):
        reference = reference.dataset if isinstance(reference, Subset) else reference.datasets[0]
    attributes, reference_attributes, changes = (
        getattr(dataset, "__dict__", {}),
        getattr(reference, "__dict__", {}),
        {},
    )
    are_related = isinstance(dataset, type(reference)) or isinstance(reference, type(dataset))
    for name, value in attributes.items():
        if isinstance(value, Dataset):
            changes[name] = _copy_with_attributes_from(
                value, reference_attributes.get(name, reference) if are_related else reference, should_copy
            )
        elif isinstance(dataset, ConcatDataset) and name == "datasets":
            changes[name] = [
                _copy_with_attributes_from(child_dataset, reference, should_copy) for child_dataset in value
            ]
        elif (
            are_related
            and name in reference_attributes
            and value is not None
            and should_copy(value)
            and should_copy(reference_attributes[name])
        ):
            changes[name] = reference_attributes[name]
    if all(value is attributes[name] for name, value in changes.items()):
        return dataset
    view = copy.copy(dataset)
    vars(view).update(changes)
    return view


def _is_valid_view(view: Data, training: Data, validation: Data, rows: Sequence[int]) -> bool:
    """Return whether ``view`` is deterministic, and has the rows and labels of ``training``, not of ``validation``."""
    try:
        if len(view) != len(training) or is_nondeterministic(view, rows):
            return False
    except (TypeError, LookupError, AttributeError, OSError):  # The copied attribute was not a transform.
        return False
    with isolate_rng(0, training):
        for row in rows[:_CHECKED_ROW_COUNT]:
            clean_sample, first_read, second_read = view[row], training[row], training[row]
            label_is_fixed = is_pair(first_read) and compute_digest(first_read[1]) == compute_digest(
                second_read[1]
            )
            if (
                label_is_fixed
                and getattr(first_read[1], "ndim", 0) == 0
                and compute_digest(clean_sample[1]) != compute_digest(first_read[1])
            ):
                return False
        # A flag such as ``train`` may also select which files are read.
        source = _resolve_subset_row(view, rows[0])
        validation_source, _ = _resolve_subset_row(validation, 0)
        matches_validation = source[1] < len(validation_source) and compute_digest(
            validation_source[source[1]]
        ) == compute_digest(view[rows[0]])
        return not matches_validation or len(validation_source) > len(validation)


def _resolve_subset_row(dataset: Data, row: int) -> tuple[Data, int]:
    """Return the dataset under any ``Subset`` wrappers, and the index of ``row`` in it."""
    while isinstance(dataset, Subset):
        dataset, row = dataset.dataset, int(dataset.indices[row])
    return dataset, row
