"""Construction of the data module of a grid's candidate."""

from collections.abc import Mapping

import lightning.pytorch as pl

from lightning_bounds._errors import LightningBoundsError
from lightning_bounds._randomness import isolate_rng
from lightning_bounds.integration import _compat as compat
from lightning_bounds.tuning.candidates.grid._constructors import ConstructorCall
from lightning_bounds.tuning.folds._fold_data import get_training_rows
from lightning_bounds.tuning.introspection._object_graph import (
    ObjectPath,
    SettingEntry,
    find_differing_paths,
    flatten_state,
    format_path,
    get_value_at,
    set_value_at,
)


def rebuild_datamodule(
    datamodule: pl.LightningDataModule,
    values: Mapping[ObjectPath, object],
    trainer: pl.Trainer,
    stage: str | None,
) -> pl.LightningDataModule:
    """Return ``datamodule`` as if built with the arguments in ``values``, set up for ``stage``.

    Every rank must call this. If ``values`` change only settings, such as the batch size, the result shares the dataset
    objects of ``datamodule``.
    """
    constructor, class_name = ConstructorCall(datamodule), type(datamodule).__name__
    axis_names = " and ".join(map(format_path, values))
    if constructor.missing_names:
        raise LightningBoundsError(
            f"Cannot build {class_name} with another {axis_names}: it does not keep its arguments "
            f"{constructor.missing_names}. Call self.save_hyperparameters() in its __init__."
        )
    reference, rebuilt = (
        _set_up_datamodule(constructor(overrides), trainer, stage) for overrides in ({}, values)
    )
    reference_state, rebuilt_state = flatten_state(reference), flatten_state(rebuilt)
    changed_paths = find_differing_paths(reference_state, rebuilt_state)
    setting_paths = [
        path
        for path in reference_state
        if path[:-1] in ((), ("hparams",)) and isinstance(reference_state[path], SettingEntry)
    ]
    current_values: dict[ObjectPath, object] = {
        (key,): value for key, value in compat.get_module_contents(datamodule).items()
    }
    current_values.update({("hparams", key): value for key, value in datamodule.hparams.items()})
    edited_paths = [
        path
        for path in setting_paths
        if SettingEntry(repr(current_values.get(path))) != reference_state[path]
    ]
    if all(
        path in setting_paths
        and path not in edited_paths
        and isinstance(rebuilt_state.get(path), SettingEntry)
        for path in changed_paths
    ):
        result = compat.copy_datamodule(datamodule)
        for path in changed_paths:
            set_value_at(result, path, get_value_at(rebuilt, path))
    elif edited_paths or (
        stage == "fit"
        and get_training_rows(reference).compute_fingerprint()
        != get_training_rows(datamodule).compute_fingerprint()
    ):
        raise LightningBoundsError(
            f"The grid's {axis_names} needs a new {class_name}, but one made with the old arguments has another "
            f"{format_path(edited_paths[0]) if edited_paths else 'training set'} than yours. Give its random "
            "split a seeded generator, save its arguments, and do not modify it after construction."
        )
    else:
        result = rebuilt
    compat.save_arguments(
        result, rebuilt, {str(path[0]): value for path, value in values.items() if not path[1:]}
    )
    return result


def _set_up_datamodule(
    datamodule: pl.LightningDataModule, trainer: pl.Trainer, stage: str | None
) -> pl.LightningDataModule:
    """Attach ``datamodule`` to ``trainer``, and return it.

    Unless ``stage`` is None, also run its ``prepare_data`` and ``setup`` with a fixed seed. All ranks must call this.
    """
    datamodule.trainer = trainer
    if stage is not None:
        with isolate_rng(0):
            if (trainer.local_rank if datamodule.prepare_data_per_node else trainer.global_rank) == 0:
                datamodule.prepare_data()
        trainer.strategy.barrier()
        with isolate_rng(0):
            datamodule.setup(stage=stage)
    return datamodule
