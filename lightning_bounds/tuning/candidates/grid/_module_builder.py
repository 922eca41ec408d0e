"""Construction of a grid candidate's module, equal to the one that the user would have built manually.

The constructor is called with the original arguments and with the candidate's, and the two modules are compared. If
they differ only in settings, the candidate is the user's module with those settings. Otherwise it is the newly built
module, with the user's weights wherever the candidate changes nothing. That case raises if the user edited the layers.
"""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import lightning.pytorch as pl
import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.overrides import TorchFunctionMode

from lightning_bounds._randomness import seed_generators
from lightning_bounds.integration import _compat as compat
from lightning_bounds.integration._namespaces import get_namespace
from lightning_bounds.tuning.candidates._cloning import clone_module, deep_copy
from lightning_bounds.tuning.candidates.grid._constructors import ConstructorCall
from lightning_bounds.tuning.executors._executor import InvalidSearchError
from lightning_bounds.tuning.introspection._descriptions import (
    describe_value,
    format_error,
    get_named_tensors,
)
from lightning_bounds.tuning.introspection._object_graph import (
    REQUIRES_GRAD_KEY,
    SHARED_DATA_TYPES,
    VALUES_KEY,
    FlatState,
    ObjectPath,
    SettingEntry,
    find_differing_paths,
    flatten_state,
    format_path,
    get_value_at,
    is_assignable,
    is_setting,
    set_value_at,
    walk_object_graph,
)

ValuesByPath = Mapping[ObjectPath, object]


class CannotRebuildError(InvalidSearchError):
    """Raised if a candidate's module cannot be built reliably without ``build=``."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause if cause.endswith("module.") else f"{cause} Pass build=(candidate) -> module.")


class ModuleBuilder:
    """Builder of variants of ``template`` with other constructor arguments, which are addressed by path."""

    def __init__(self, template: pl.LightningModule, constructor: ConstructorCall, seed: int) -> None:
        self._template, self._constructor, self._seed = template, constructor, seed
        self._class_name = constructor.instance_class.__name__
        # Lightning has given these methods to the callbacks that the module holds. That is no edit by the user.
        for _, value, _ in list(walk_object_graph(template, SHARED_DATA_TYPES)):
            for name in ("log", "log_dict") if isinstance(value, get_namespace(template).Callback) else ():
                value.__dict__.pop(name, None)

    def __getstate__(self) -> dict[str, Any]:
        """Return the state to pickle, without the cached properties."""
        return {key: value for key, value in vars(self).items() if not hasattr(type(self), key)}

    def build_module(
        self, values: ValuesByPath, user_module: pl.LightningModule | None = None
    ) -> pl.LightningModule:
        """Return the module for ``values``. If setting attributes suffices, modify ``user_module`` in place."""
        settings, built_module = self._plan_changes(values)
        if settings is None:
            assert built_module is not None
            module = self._transfer_user_state(built_module, values)
        else:
            # Any other container, such as a configuration, may be shared with the user's other modules.
            containers = [
                get_value_at(self._template, path[:-1]) for path in settings if path[:-1] != ("hparams",)
            ]
            in_place = user_module is not None and all(
                isinstance(container, nn.Module) for container in containers
            )
            module = user_module if user_module is not None and in_place else clone_module(self._template)
            for path, value in settings.items():
                set_value_at(module, path, deep_copy(value))
        compat.save_arguments(
            module, built_module, {str(path[0]): value for path, value in values.items() if not path[1:]}
        )
        return module

    def _plan_changes(self, values: ValuesByPath) -> tuple[ValuesByPath | None, pl.LightningModule | None]:
        """Return the attribute values by path that the arguments ``values`` change, and the module built with them.

        The first is None if more than settings (numbers, strings and the like) change. The second is None if ``values``
        is empty or the constructor cannot be called. Raise if the changes conflict with the user's edits.
        """
        if not values:
            return {}, None
        if isinstance(self._reference, str):
            return self._get_stored_settings(values, self._reference), None
        if lost_paths := self._constructor.find_lost_attributes(values):
            raise CannotRebuildError(
                f"The constructor of {self._class_name} has overwritten {lost_paths[0]} in a layer passed as an "
                f"argument, and another {' or '.join(map(format_path, values))} needs the original layer."
            )
        # These call the constructor too. The candidate's call comes last, since it may assign global variables.
        nondeterministic_paths, edited_paths = self._nondeterministic_paths, self._edited_paths
        built_module = self._construct(values)
        reference_state, built_state = self._reference_state, self._flatten_state(built_module)
        changed_paths = [
            path
            for path in find_differing_paths(reference_state, built_state)
            if path not in nondeterministic_paths
        ]
        if not all(
            _is_setting_at(reference_state, path)
            and _is_setting_at(built_state, path)
            and is_assignable(built_module, path, SHARED_DATA_TYPES)
            for path in changed_paths
        ):
            return None, built_module
        if conflicting_paths := [path for path in changed_paths if path in edited_paths]:
            raise self._create_edit_error(conflicting_paths[0], "the grid changes it too")
        return {path: get_value_at(built_module, path) for path in changed_paths}, built_module

    def _get_stored_settings(self, values: ValuesByPath, failure_reason: str) -> ValuesByPath:
        """Return the attributes to set for ``values`` when the constructor cannot be called, for ``failure_reason``.

        Raise unless each value is a setting that the constructor only stores.
        """
        settings: dict[ObjectPath, object] = {}
        for (name, *nested_path), value in values.items():
            if nested_path or not is_setting(value) or not self._constructor.is_only_stored(str(name)):
                raise CannotRebuildError(
                    f"Cannot build {self._class_name} with another {name}: {failure_reason}"
                )
            settings.update({(key,): value for key in self._constructor.find_storing_attributes(str(name))})
        return settings

    @cached_property
    def _reference(self) -> pl.LightningModule | str:
        """The module that the constructor builds from the original arguments, or the reason why it cannot."""
        if missing := self._constructor.missing_names:
            return (
                f"it does not keep its arguments {missing}. Call self.save_hyperparameters() in its "
                "__init__, or pass build=(candidate) -> module."
            )
        try:
            return self._construct({})
        except Exception as error:
            return (
                f"with the recovered arguments, its constructor raised {format_error(error)}. "
                "It may have modified a layer passed as an argument."
            )

    @cached_property
    def _reference_state(self) -> FlatState:
        """The flattened state of the module that the constructor builds from the original arguments."""
        return self._flatten_state(self._reference)

    @cached_property
    def _nondeterministic_paths(self) -> set[ObjectPath]:
        """The paths at which two constructor calls with the same seed differ, such as a timestamp or a file handle."""
        return set(find_differing_paths(self._reference_state, self._flatten_state(self._construct({}))))

    @cached_property
    def _edited_paths(self) -> set[ObjectPath]:
        """The paths at which the user's module differs from a new one, apart from weight values and randomness."""
        tensor_ids = {id(tensor) for tensor in get_named_tensors(self._template).values()}
        # Compare with a copy of the reference, because the template is a copy too.
        user_state, reference_state = (
            self._flatten_state(self._template),
            self._flatten_state(deep_copy(self._reference)),
        )
        edited_paths = set(find_differing_paths(user_state, reference_state))
        edited_paths -= {
            (*path, VALUES_KEY)
            for path, value, _ in walk_object_graph(self._template, SHARED_DATA_TYPES)
            if id(value) in tensor_ids
        }
        # A lazy layer changes at its first call.
        ignored_paths = [
            path
            for path, value, _ in walk_object_graph(self._reference, SHARED_DATA_TYPES)
            if isinstance(value, LazyModuleMixin)
        ]
        # A mapping that is passed to the constructor again keeps its entries, and may change its internal caches.
        mapping_ids = {
            id(value)
            for value in self._constructor.arguments.values()
            if isinstance(value, Mapping) and not isinstance(value, dict)
        }
        ignored_paths += [
            path
            for path, value, _ in walk_object_graph(self._template, SHARED_DATA_TYPES)
            if id(value) in mapping_ids
        ]
        edited_paths = {
            path
            for path in edited_paths
            if not any(path[: len(prefix)] == prefix for prefix in ignored_paths)
        }
        if edited_paths:
            edited_paths -= set(
                find_differing_paths(
                    reference_state, self._flatten_state(deep_copy(self._construct({}, self._seed ^ 1)))
                )
            )
        return edited_paths

    def _transfer_user_state(
        self, built_module: pl.LightningModule, values: ValuesByPath
    ) -> pl.LightningModule:
        """Return ``built_module`` with the user's edits and weights. Raise if an edit cannot be transferred."""
        user_state, reference_state, built_state = (
            self._flatten_state(self._template),
            self._reference_state,
            self._flatten_state(built_module),
        )
        changed_paths = set(find_differing_paths(reference_state, built_state))
        restructured_attributes = {
            path[0] for path in reference_state.keys() ^ built_state.keys() if path[-1] == VALUES_KEY
        }
        for path in sorted(self._edited_paths, key=lambda path: (-len(path), str(path))):
            is_flag = (
                path[-1] in (REQUIRES_GRAD_KEY, "training") and path in user_state and path in reference_state
            )
            is_attribute = path[:-1] in ((), ("hparams",)) and _is_setting_at(user_state, path)
            # A differing attribute may instead mean that an unsaved argument was recovered incorrectly.
            is_attribute &= path not in reference_state or (
                _is_setting_at(reference_state, path) and not self._constructor.assumed_names
            )
            if path in changed_paths or not (
                is_attribute or (is_flag and path[0] not in restructured_attributes)
            ):
                raise self._create_edit_error(path, "the grid makes new layers")
            if path[-1] == REQUIRES_GRAD_KEY:
                get_value_at(built_module, path[:-1]).requires_grad_(user_state[path])
            else:
                set_value_at(built_module, path, deep_copy(get_value_at(self._template, path)))
        self._transfer_weights(built_module, values)
        compat.copy_external_settings(built_module, self._template)
        return built_module

    @torch.no_grad()
    def _transfer_weights(self, built_module: pl.LightningModule, values: ValuesByPath) -> None:
        """Copy the user's tensors into ``built_module``, unless ``values`` change their shape or initialization."""
        assert not isinstance(self._reference, str)
        user_tensors, reference_tensors, built_tensors = (
            _get_materialized_tensors(module) for module in (self._template, self._reference, built_module)
        )
        modified_descriptions = {
            name: describe_value(tensor)
            for name, tensor in reference_tensors.items()
            if not torch.equal(tensor, user_tensors[name].to(tensor.device))
        }
        # A candidate may rename a tensor or duplicate it, as for a moving average.
        names_by_description = {
            description: name
            for name, description in modified_descriptions.items()
            if reference_tensors[name].unique().numel() > 1
        }
        undecided_names = []
        for name, tensor in built_tensors.items():
            description = describe_value(tensor)
            source_name = (
                name
                if name in reference_tensors and describe_value(reference_tensors[name]) == description
                else names_by_description.get(description)
            )
            if source_name is not None:
                tensor.copy_(user_tensors[source_name])
            elif name in modified_descriptions and tensor.shape == reference_tensors[name].shape:
                undecided_names.append(name)
        if undecided_names:
            # A layer after a wider one draws other random numbers, so compare the initialization schemes instead.
            with _ReseedingMode():
                reference_tensors, probe_tensors = (
                    _get_materialized_tensors(self._construct({})),
                    _get_materialized_tensors(self._construct(values)),
                )
            for name in undecided_names:
                if torch.equal(reference_tensors[name], probe_tensors[name]):
                    built_tensors[name].copy_(user_tensors[name])

    def _construct(self, values: ValuesByPath, seed: int | None = None) -> pl.LightningModule:
        """Call the constructor with ``values`` under a fixed seed, and match the template's dtype and training mode."""
        seed_generators(self._seed if seed is None else seed)
        module = self._constructor(values)
        if module.dtype != self._template.dtype:
            module.to(self._template.dtype)
        return module if self._template.training else module.eval()

    def _flatten_state(self, module: object) -> FlatState:
        """Return ``flatten_state(module)``, with the types of data passed to the constructor compared by identity."""
        # Data passed to the constructor is shared and may be large, so it is compared by identity.
        shared_types = {
            type(value)
            for _, value, _ in walk_object_graph(self._constructor.arguments, SHARED_DATA_TYPES)
            if isinstance(value, SHARED_DATA_TYPES)
        }
        return flatten_state(module, tuple(shared_types))

    def _create_edit_error(self, path: ObjectPath, conflict: str) -> CannotRebuildError:
        """Return the error for a user's edit at ``path`` that cannot be transferred because of ``conflict``."""
        assumed = self._constructor.assumed_names
        cause = f", or one of the unsaved arguments {assumed} made it so" if assumed else ""
        return CannotRebuildError(
            f"In this {self._class_name}, {format_path(path) or 'the list of layers'} "
            "is not as the constructor makes it: "
            f"it was changed afterwards{cause}. That cannot be carried over, since {conflict}."
        )


class _ReseedingMode(TorchFunctionMode):
    """Mode that reseeds before every torch call, so that no tensor depends on earlier random draws."""

    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        """Seed torch's CPU generator with 0, and return the result of calling ``function``."""
        torch.default_generator.manual_seed(0)
        return function(*args, **(kwargs or {}))


def _is_setting_at(state: FlatState, path: ObjectPath) -> bool:
    """Return whether ``state`` has a setting, such as a number or a string, at ``path``."""
    return isinstance(state.get(path), SettingEntry)


def _get_materialized_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return the parameters and buffers of ``module`` by name, except uninitialized lazy ones."""
    return {
        name: tensor for name, tensor in get_named_tensors(module).items() if not nn.parameter.is_lazy(tensor)
    }
