"""Tracking of how each tensor in a step was computed, to determine whether two calls use the same predictions.

Comparing values is not enough: an untrained model and its moving average agree on every batch, and diverge later.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Literal

import torch
from scipy import special
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from lightning_bounds.data._batches import iter_arrays

# Operations that change neither the predicted class nor, for a regression, the predicted value.
_PREDICTION_PRESERVING_OPERATIONS = {
    *("view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "ravel", "squeeze", "unsqueeze"),
    *(
        "squeeze_",
        "permute",
        "transpose",
        "movedim",
        "t",
        "contiguous",
        "clone",
        "detach",
        "__get__",
        "__getitem__",
    ),
    *("to", "cpu", "cuda", "type", "type_as", "float", "double", "half", "bfloat16", "long", "int", "bool"),
    *("masked_select", "unbind", "split", "chunk", "select", "narrow", "argmax", "max", "topk"),
}
_REORDERING_OPERATIONS = {"permute", "transpose", "movedim", "t", "__get__"}
# Operations whose result has its channels on the last axis.
_CHANNELS_LAST_OPERATIONS = {"linear", "matmul", "einsum"}
_PROBABILITY_OPERATIONS = {"sigmoid", "sigmoid_", "special_expit", "softmax", "special_softmax"}
_THRESHOLD_OPERATIONS = {"gt", "ge", "__gt__", "__ge__"}
_BOOLEAN_OPERATIONS = {"eq", "ne", "__eq__", "__ne__", "__invert__", "logical_not", "__rsub__"}


@dataclass(frozen=True)
class Provenance:
    """A summary of how a tensor was computed.

    Attributes:
        graph_hash: A hash of all the operations that produced it. Repeating the computation gives the same hash.
        origin_hash: The same hash without any final operations that preserve the prediction, such as a reshape.
        scale: ``linear`` for the direct output of a layer with parameters, or the scale that an activation gave it.
        parameter_ids: The ids of all parameters that it depends on.
        is_step_input: Whether its origin was computed outside the step, as an item of the batch is.
        threshold: The probability with which its origin's scores were compared, if it is the result of that comparison.
        is_selection: Whether a boolean mask selected it from its origin.
        image_shape: The shape of its origin, if that is a channels-first image batch and its values keep their order.
    """

    graph_hash: int
    origin_hash: int
    scale: Literal["linear", "probability", "log"] | None = None
    parameter_ids: frozenset[int] = frozenset()
    is_step_input: bool = False
    threshold: float | None = None
    is_selection: bool = False
    image_shape: tuple[int, ...] | None = None


class ProvenanceTracker:
    """A mapping from each tensor to its :class:`Provenance`, updated after each operation.

    Attributes:
        thresholds: For each origin hash, the thresholds whose decisions were combined with a tensor that depends on no
            parameter, such as the targets.
    """

    def __init__(self) -> None:
        self._provenance_by_tensor = WeakIdKeyDictionary()
        self._leaf_ids = count()
        self.thresholds: dict[int, set[float]] = defaultdict(set)

    def __getitem__(self, tensor: Tensor) -> Provenance:
        """Return the provenance of ``tensor``. An unknown tensor is first recorded as a new input of the step."""
        if tensor not in self._provenance_by_tensor:
            leaf_id, parameter_ids = (
                next(self._leaf_ids),
                [id(tensor)] if isinstance(tensor, nn.Parameter) else [],
            )
            self._provenance_by_tensor[tensor] = Provenance(
                leaf_id, leaf_id, None, frozenset(parameter_ids), is_step_input=True
            )
        return self._provenance_by_tensor[tensor]

    def record_operation(
        self, name: str, args: Sequence[object], kwargs: Mapping[str, object], result: object
    ) -> None:
        """Record the provenance of each tensor that the operation ``name`` returned, or ``__setitem__`` changed.

        ``args``, ``kwargs`` and ``result`` are those of the torch call. If it combines thresholded predictions with a
        tensor that depends on no parameter, such as the targets, the threshold is added to ``thresholds``.
        """
        results = [
            array
            for array in iter_arrays(args[0] if name == "__setitem__" else result)
            if isinstance(array, Tensor)
        ]
        arguments = [*args, *kwargs.values()]
        tensors = [array for array in iter_arrays(arguments) if isinstance(array, Tensor)] if results else []
        input_provenances = [self[tensor] for tensor in tensors]
        if any(tensor.ndim and not self[tensor].parameter_ids for tensor in tensors):
            for provenance in input_provenances:
                if provenance.threshold is not None and provenance.parameter_ids:
                    self.thresholds[provenance.origin_hash].add(provenance.threshold)
        for index, tensor in enumerate(results):
            graph_hash = hash(
                (
                    name,
                    index,
                    *(provenance.graph_hash for provenance in input_provenances),
                    *map(_to_hashable, arguments),
                )
            )
            propagated = (
                _propagate_provenance(name, input_provenances[0], arguments[1:])
                if input_provenances
                else None
            )
            is_image = tensor.ndim >= 4 and not tensor.is_nested and name not in _CHANNELS_LAST_OPERATIONS
            scale: Literal["linear"] | None = "linear" if applies_parameters(tensors) else None
            self._provenance_by_tensor[tensor] = (
                Provenance(
                    graph_hash,
                    graph_hash,
                    scale,
                    frozenset().union(*(provenance.parameter_ids for provenance in input_provenances)),
                    image_shape=tuple(tensor.shape) if is_image else None,
                )
                if propagated is None
                else replace(propagated, graph_hash=graph_hash)
            )


def applies_parameters(tensors: Sequence[Tensor]) -> bool:
    """Return whether ``tensors``, the operands of one operation, include both a parameter and another tensor."""
    return 0 < sum(isinstance(tensor, nn.Parameter) for tensor in tensors) < len(tensors)


def list_selection_masks(name: str, other_arguments: Sequence[object]) -> list[Tensor]:
    """Return the boolean masks with which the operation ``name`` selects elements of its first argument."""
    indices = iter_arrays(other_arguments) if name in ("__getitem__", "masked_select") else ()
    return [index for index in indices if isinstance(index, Tensor) and index.dtype == torch.bool]


def _propagate_provenance(
    name: str, provenance: Provenance, other_arguments: Sequence[object]
) -> Provenance | None:
    """Return the result's provenance if the operation ``name`` preserves its first argument's prediction, or None.

    ``provenance`` is that of the first argument. An activation updates its ``scale``, and a comparison with a number in
    ``other_arguments`` sets its ``threshold``.
    """
    is_probability = provenance.scale == "probability"
    if name in _PROBABILITY_OPERATIONS or (name == "exp" and provenance.scale == "log"):
        # A second sigmoid maps every value above 0.5, which changes the prediction.
        return None if is_probability else replace(provenance, scale="probability")
    if name == "log_softmax" or (name == "log" and is_probability):
        return replace(provenance, scale="log")
    if (
        name in _THRESHOLD_OPERATIONS
        and isinstance(threshold := other_arguments[0], int | float)
        and provenance.threshold is None
    ):
        if provenance.scale == "log" or not (provenance.parameter_ids or is_probability):
            return None
        return replace(provenance, threshold=float(threshold if is_probability else special.expit(threshold)))
    if (
        name in _BOOLEAN_OPERATIONS
        and provenance.threshold is not None
        and not any(isinstance(argument, Tensor) for argument in other_arguments)
    ):
        return provenance
    if name in _REORDERING_OPERATIONS:
        return replace(provenance, image_shape=None)
    if list_selection_masks(name, other_arguments):
        return replace(provenance, is_selection=True)
    if name == "max" and other_arguments and isinstance(other_arguments[0], Tensor):
        return None
    return (
        provenance
        if name in _PREDICTION_PRESERVING_OPERATIONS or (name == "round" and is_probability)
        else None
    )


def _to_hashable(argument: object) -> Hashable:
    """Return a hashable form of a number, string, slice or sequence, and None for anything else, such as a tensor."""
    if isinstance(argument, tuple | list):
        return tuple(map(_to_hashable, argument))
    if isinstance(argument, slice):
        return _to_hashable([argument.start, argument.stop, argument.step])
    return argument if isinstance(argument, int | float | str) else None
