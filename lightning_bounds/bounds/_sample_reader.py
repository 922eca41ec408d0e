"""On-demand access to held-out inputs, for the examples in a report."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lightning_bounds._randomness import isolate_rng
from lightning_bounds.bounds._sample_texts import find_raw_text, find_tokenizer, get_token_ids
from lightning_bounds.data._batches import Batch, Loader, get_first_item, map_tensors, take_samples
from lightning_bounds.data._loaders import clone_loader, get_dataset_and_rows
from lightning_bounds.data._row_alignment import unwrap_subsets
from lightning_bounds.data._sources import RowSource
from lightning_bounds.reporting._mask_plots import MaskExamples
from lightning_bounds.scoring._eval_mode import get_owning_module
from lightning_bounds.scoring._steps import Model


@dataclass
class SampleReader:
    """Reads held-out inputs by row index. Pickling it gives an empty reader, so a pickled report holds no data.

    Attributes:
        tokenizer: A Hugging Face tokenizer that decodes the inputs, or None.
        masks: The worst samples of a segmentation model, or None for other models.
    """

    source: RowSource | None = None
    get_inputs: Callable[[Batch], Batch] | None = None
    column_names: Sequence[str] | None = None
    tokenizer: Any = None
    masks: MaskExamples | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return SampleReader, ()

    def read_inputs(self, rows: Sequence[int]) -> list[Batch]:
        """Return the inputs of `rows`, each as a CPU batch of one sample, or an empty list if there is no source."""
        if self.source is None:
            return []
        with isolate_rng(0, self.source.loader):
            batches = [
                numbered_batch
                for row in rows
                for numbered_batch in self.source.read_batches(
                    np.array([row]), None if self.source.needs_full_batches else 1
                )
            ]
        samples = [
            take_samples(
                (self.get_inputs or get_first_item)(numbered_batch.batch), numbered_batch.size, np.arange(1)
            )
            for numbered_batch in batches
        ]
        return [map_tensors(sample, lambda tensor: tensor.cpu()) for sample in samples]

    def read_text(self, row: int, inputs: Batch) -> str:
        """Return the text of `row` if its `inputs` are token ids: decoded, or else from the dataset. Otherwise ""."""
        if self.source is None or (token_ids := get_token_ids(inputs)) is None:
            return ""
        if self.tokenizer is not None:
            return self.tokenizer.decode(token_ids, skip_special_tokens=True)
        loader = clone_loader(
            self.source.loader, [row], batch_size=1, collate_fn=list, num_workers=0, pin_memory=False
        )
        with isolate_rng(0, self.source.loader):
            return find_raw_text(next(iter(loader))[0])


def find_input_tokenizer(loader: Loader, model: Model) -> Any:
    """Return the tokenizer that the collate function, the dataset, the module or its data module holds, or None."""
    module = get_owning_module(model)
    datamodule = getattr(getattr(module, "_trainer", None), "datamodule", None)
    return find_tokenizer([getattr(loader, "collate_fn", None), get_base_dataset(loader), module, datamodule])


def get_base_dataset(loader: Loader) -> Any:
    """Return the dataset of `loader`, beneath any `Subset` wrappers."""
    return unwrap_subsets(get_dataset_and_rows(loader)[0], np.empty(0, int))[0]
