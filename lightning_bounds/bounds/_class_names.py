"""The display names of a classifier's classes: from `class_names=`, the cells, the dataset or the model's config."""

from collections.abc import Hashable, Iterable, Mapping, Sequence, Set

from torch import nn

from lightning_bounds._errors import ArgumentTypeError, LightningBoundsError
from lightning_bounds.bounds._sample_reader import get_base_dataset
from lightning_bounds.cells._cell_rules import CellsArgument, Labels
from lightning_bounds.data._batches import Loader
from lightning_bounds.scoring._eval_mode import get_owning_module
from lightning_bounds.scoring._steps import Model

#: The names of the labels 0, 1 and so on, or a mapping from label to name.
type ClassNamesArgument = Sequence[str] | Mapping[Hashable, str] | None


def parse_class_names(class_names: ClassNamesArgument) -> dict[Hashable, str] | None:
    """Validate the argument `class_names`, and return it as a mapping from label to name."""
    if class_names is None:
        return None
    if isinstance(class_names, str | Set) or not isinstance(class_names, Iterable):
        raise ArgumentTypeError(
            f"class_names must be a list of names in label order or a dict from label to name, but got {class_names!r}."
        )
    pairs = class_names.items() if isinstance(class_names, Mapping) else enumerate(class_names)
    return {label: str(name) for label, name in pairs}


def infer_class_names(cells: CellsArgument, loader: Loader, models: Iterable[Model]) -> Sequence[str] | None:
    """Return the names of the labels 0, 1 and so on from `cells`, the dataset or the models, or None."""
    if isinstance(cells, Labels) and cells.class_names:
        return cells.class_names
    if dataset_names := _get_dataset_names(loader):
        return dataset_names
    config_names = {
        names
        for module in map(get_owning_module, models)
        for layer in (() if module is None else module.modules())
        if (names := _get_config_names(layer))
    }
    return config_names.pop() if len(config_names) == 1 else None


def resolve_class_names(
    labels: Sequence[Hashable],
    given_names: Mapping[Hashable, str] | None,
    inferred_names: Sequence[str] | None,
) -> list[Hashable]:
    """Return the name of each of `labels`. Inferred names apply only if there is exactly one for each label.

    Raises:
        LightningBoundsError: If `given_names` lacks one of `labels`.
    """
    if given_names is None:
        return list(
            inferred_names if inferred_names and [*labels] == [*range(len(inferred_names))] else labels
        )
    if missing_labels := [label for label in labels if label not in given_names]:
        raise LightningBoundsError(
            f"class_names has no name for the labels {missing_labels[:10]}. Pass a name for each of the {len(labels)} "
            "classes, as a dict from label to name unless the labels are 0, 1 and so on."
        )
    return [given_names[label] for label in labels]


def _get_dataset_names(loader: Loader) -> list[str] | None:
    """Return the class names of a torchvision-style dataset in label order, or None if they are unknown."""
    dataset = get_base_dataset(loader)
    class_to_index = getattr(dataset, "class_to_idx", None)
    if not isinstance(class_to_index, dict) or getattr(dataset, "target_transform", None) is not None:
        return None
    is_ordered = list(class_to_index.values()) == list(range(len(class_to_index)))
    return list(map(str, class_to_index)) if is_ordered else None


def _get_config_names(layer: nn.Module) -> tuple[str, ...] | None:
    """Return the `id2label` of a Hugging Face model in label order, or None if it has none or only placeholders."""
    names = getattr(vars(layer).get("config"), "id2label", None)
    if not isinstance(names, Mapping) or set(names) != set(range(len(names))):
        return None
    # A backbone keeps the labels of the head that it was saved with, and its layers share its config.
    if getattr(layer, "base_model", layer) is layer or all(
        name == f"LABEL_{label}" for label, name in names.items()
    ):
        return None
    return tuple(str(names[label]) for label in range(len(names)))
