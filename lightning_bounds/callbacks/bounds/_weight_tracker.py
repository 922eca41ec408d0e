"""Registration of the weights that a Trainer call produces, with the data that they were trained on."""

from collections.abc import Iterable

import lightning.pytorch as pl

from lightning_bounds.data._batches import Loader
from lightning_bounds.data._ranks import RankGroup
from lightning_bounds.data._training_registry import (
    TrainingRecord,
    find_training_record,
    iter_weight_fingerprints,
)


class WeightTracker:
    """The records of one Trainer call: `earlier` for the initial weights, and `current` for those that it produces."""

    def __init__(self, trainer: pl.Trainer, ranks: RankGroup) -> None:
        module = trainer.lightning_module
        self.earlier, self.current = find_training_record(module.parameters()), TrainingRecord()
        self._is_fit = trainer.state.fn == "fit"
        if (
            self._is_fit
        ):  # otherwise `current` applies to all tensors, including those that were never trained
            self.current.add_record(self.earlier)
        # A rank has other records if it has run a single-device fit, or holds another shard of the weights.
        for content, argument_splits in ranks.gather((self.earlier.content, self.earlier.argument_splits)):
            self.earlier.add_content(content)
            self.earlier.argument_splits = {**self.earlier.argument_splits, **argument_splits}
        # Tensors that training leaves unchanged, such as a frozen backbone, do not depend on the training data.
        self._initial_fingerprints = set(
            iter_weight_fingerprints(module.parameters() if self._is_fit else ())
        )

        self._checkpoint_paths: list[object] = []

    def add_loaders(self, train_loaders: Iterable[Loader]) -> None:
        for loader in train_loaders if self._is_fit else ():
            self.current.add_loader(loader)

    def register_saved_weights(self, trainer: pl.Trainer) -> None:
        """Before a step, register the weights if a ModelCheckpoint has saved them since the previous step.

        With `save_weights_only` no callback hook reports that, and registering at every step would synchronize.
        """
        paths: list[object] = [
            getattr(checkpoint, name, None)
            for checkpoint in trainer.checkpoint_callbacks
            for name in ("best_model_path", "last_model_path", "kth_best_model_path")
        ]
        if paths != self._checkpoint_paths:
            self._checkpoint_paths = paths
            self.register_weights(trainer)

    def register_weights(self, trainer: pl.Trainer) -> None:
        """Apply `current` to the module's parameters, unless there is nothing to record."""
        if trainer.global_step if self._is_fit else self.current.argument_splits:
            self.current.add_weights(trainer.lightning_module.parameters(), self._initial_fingerprints)
