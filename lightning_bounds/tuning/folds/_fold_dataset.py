"""The training rows of a fold, as a dataset through which hooks can still configure the user's dataset."""

from collections.abc import Sized
from typing import Any

from torch.utils.data import Dataset, Subset


class FoldDataset(Dataset):
    """The rows of ``subset``, with the attributes of the dataset that it wraps.

    A hook that sets ``trainer.train_dataloader.dataset.transform`` then has the same effect as in the user's fit.
    Attributes with a value for each row are not readable, because they include the held-out rows.
    """

    _subset: Subset

    def __init__(self, subset: Subset) -> None:
        vars(self)["_subset"] = subset

    def __len__(self) -> int:
        return len(self._subset)

    def __getitem__(self, index: int) -> Any:
        return self._subset[index]

    def __getitems__(self, indices: list[int]) -> list[Any]:
        return self._subset.__getitems__(indices)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_subset":
            raise AttributeError(name)
        dataset: Any = self._subset.dataset
        value = getattr(dataset, name)
        parts = value if isinstance(value, tuple) else [value]
        if name != "dataset" and any(_has_length(part, len(dataset)) for part in parts):
            raise AttributeError(
                f"A job cannot read {name} of the training dataset, which includes the held-out rows. "
                "Iterate over trainer.train_dataloader instead"
            )
        return value

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._subset.dataset, name, value)


def _has_length(value: object, length: int) -> bool:
    """Return whether ``value`` is a collection of ``length`` items."""
    return isinstance(value, Sized) and getattr(value, "ndim", 1) > 0 and len(value) == length
