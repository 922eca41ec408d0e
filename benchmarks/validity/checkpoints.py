"""A Trainer run that validates a fixed sequence of classifiers, one per epoch."""

import logging
import warnings

import lightning as L
from torch.utils.data import DataLoader


def fit_checkpoints(module, bounds, rows, epochs):
    """Fit `module` with one training step per epoch on `rows[0]`, and validate on the other rows as one batch."""
    quiet_options = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trainer = L.Trainer(max_epochs=epochs, accelerator="cpu", callbacks=[bounds], **quiet_options)
        trainer.fit(module, DataLoader(rows[:1]), DataLoader(rows[1:], len(rows)))
