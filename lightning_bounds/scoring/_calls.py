"""Tracing of the outputs and targets that a step passes to a loss, a torchmetrics metric or a comparison."""

import sys
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, takewhile
from traceback import walk_stack
from types import FrameType
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_bounds.data._arrays import Array
from lightning_bounds.data._batches import Batch, is_pair, iter_arrays, map_tensors
from lightning_bounds.scoring._function_mode import ExactFunctionMode
from lightning_bounds.scoring._provenance import (
    Provenance,
    ProvenanceTracker,
    applies_parameters,
    list_selection_masks,
)
from lightning_bounds.scoring._steps import LoggedValues, Model, override_attributes, wrap_forward
from lightning_bounds.scoring._untraced_layers import iter_running_layers, suspend_mode_in_layers
from lightning_bounds.scoring._weight_backup import WeightBackup, get_storage, list_written_tensors

METRIC_CALL, FORWARD_CALL = "a torchmetrics metric", "forward"
#: The two operand orders in which a step may compare its predictions with the targets.
COMPARISON_CALLS = ("predictions == targets", "targets == predictions")


@dataclass(frozen=True)
class OutputSpec:
    """The interpretation of a call's outputs and targets.

    Attributes:
        output_type: What the outputs represent, or None if unknown. Log-probabilities count as logits.
        loss_name: The name of the loss that the model applies to them.
        scale: That loss's ``beta`` or ``delta``.
        class_axis: 1 if that axis holds the classes, 0 if each output is a separate prediction, or None if unknown.
        ignore_index: The target value that is excluded from the loss.
        threshold: The probability above which a single output predicts the positive class.
        class_count: The ``num_classes`` argument of a metric.
        uses_weight: Whether the zeros of the call's ``weight`` exclude targets.
    """

    output_type: Literal["logits", "probabilities", "values", "labels"] | None = None
    loss_name: str | None = None
    scale: float = 1.0
    class_axis: int | None = None
    ignore_index: int | None = None
    threshold: float = 0.5
    class_count: int | None = None
    uses_weight: bool = True


class CallKey(NamedTuple):
    """The identity of a call across the batches of a step, which may make other calls on only some of them.

    Attributes:
        name: The name of the called function.
        call_index: The index among all calls of that function. It identifies the call only if ``site`` is empty.
        site: The function names and line numbers of the user's frames on the call stack.
        site_index: The index among the calls of that function from ``site``.
    """

    name: str
    call_index: int = 0
    site: tuple[tuple[str, int], ...] = ()
    site_index: int = 0

    def matches_call(self, other: "CallKey") -> bool:
        """Return whether ``other``, the key of a call on any batch, is the call that this key identifies."""
        if not self.site:
            return (self.name, self.call_index) == (other.name, other.call_index)
        return (self.name, self.site, self.site_index) == (other.name, other.site, other.site_index)


FORWARD_KEY = CallKey(FORWARD_CALL)


@dataclass
class TracedCall:
    """One call of a function in a step.

    Attributes:
        weight: The call's ``weight`` argument. Only its zeros are used: they mark the elements to exclude.
        output_provenance, target_provenance: The origins of the outputs and the targets, if the full step was traced.
        is_masked: Whether the step later masked some of the call's unreduced losses.
        masks_padding: Whether that mask excluded exactly the targets of one value.
        is_unreduced: Whether the call returns one loss for each element.
        is_swapped: Whether the step passed the targets first. ``outputs`` and ``target`` are then in the right order.
        valid_mask: A mask of the elements on which the step's results depend, if it was measured.
    """

    key: CallKey
    outputs: Batch
    target: Array
    output_spec: OutputSpec = OutputSpec()
    weight: Tensor | None = None
    output_provenance: Provenance | None = None
    target_provenance: Provenance | None = None
    is_masked: bool = False
    masks_padding: bool = False
    is_unreduced: bool = False
    is_swapped: bool = False
    valid_mask: Tensor | None = None

    def swap_operands(self) -> "TracedCall":
        """Return a copy of this call with its outputs and its target exchanged."""
        return replace(self, outputs=self.target, target=self.outputs, is_swapped=True)

    def clone_operands(self, needs_copy: Callable[[Tensor], bool] = lambda tensor: True) -> None:
        """Replace each tensor of the outputs and the target that satisfies ``needs_copy`` with a clone."""
        self.outputs, self.target = map_tensors(
            (self.outputs, self.target), lambda tensor: tensor.clone() if needs_copy(tensor) else tensor
        )

    @property
    def name(self) -> str:
        return self.key.name

    @property
    def is_selection(self) -> bool:
        """Whether the step is known to have selected the outputs with a boolean mask."""
        return self.output_provenance is not None and self.output_provenance.is_selection

    @property
    def is_loss(self) -> bool:
        return self.name not in (METRIC_CALL, FORWARD_CALL, *COMPARISON_CALLS)

    @property
    def has_scores(self) -> bool:
        """Whether the outputs are real numbers, and not predicted labels."""
        return self.outputs.is_floating_point() and self.output_spec.output_type != "labels"

    @property
    def output_scale(self) -> str | None:
        return self.output_provenance.scale if self.output_provenance else None


_LOSSES: dict[Callable[..., Tensor], OutputSpec] = {
    F.cross_entropy: OutputSpec("logits", "cross_entropy", class_axis=1),
    F.nll_loss: OutputSpec("logits", "cross_entropy", class_axis=1),
    F.binary_cross_entropy_with_logits: OutputSpec("logits", "cross_entropy", class_axis=0),
    F.binary_cross_entropy: OutputSpec("probabilities", "cross_entropy", class_axis=0),
    F.mse_loss: OutputSpec("values", "squared_error"),
    F.l1_loss: OutputSpec("values", "absolute_error"),
    F.smooth_l1_loss: OutputSpec("values", "smooth_l1"),
    F.huber_loss: OutputSpec("values", "huber"),
}
# The loss that is fused with the output layer. Older releases of torch lack it.
_LINEAR_CROSS_ENTROPY = "linear_cross_entropy"
_EQUALITY_OPERATIONS = ("eq", "ne", "__eq__", "__ne__")
_MASKING_OPERATIONS = (
    *("mul", "mul_", "__getitem__", "masked_select", "masked_fill", "masked_fill_", "where"),
    *("__and__", "__or__", "logical_and", "logical_or"),
)
_LIBRARY_MODULE_PREFIXES = ("torchmetrics.", "lightning_bounds.")


class StopStep(BaseException):
    """A signal that exits a step at the requested call. The user's ``except Exception`` cannot catch it."""


class LossCallTracer(ExactFunctionMode):
    """A recorder of the loss, metric and comparison calls that a model makes between :meth:`start` and :meth:`close`.

    The results of the calls are unchanged.

    Args:
        call_filter: The key of the only call to record, or None to record all calls with their provenance.
        is_dry_run: Whether the package, and not the Trainer, runs the step. If so, the step ends at the call that
            matches ``call_filter``, and its writes to the weights are reverted.

    Attributes:
        last_layer_output: The result of the last operation that applied a parameter to another tensor.
        last_layer_provenance: The provenance of that result.
        logged_values: What the step logged or returned. For the Trainer's step, only after :meth:`record_logs`.
        selection_masks: For each origin hash, the boolean masks with which the step selected its elements.
        error: The exception that the step raised, if the package ran it.
        calling_layer_ids: The ids of the modules that were running at any counted call, after :meth:`record_logs`.
        untraced_layers: Layers that made no counted call in an earlier step. If they are set before :meth:`start`,
            their operations are not traced until a call has been recorded.
    """

    def __init__(self, call_filter: CallKey | None = None, is_dry_run: bool = False) -> None:
        self.call_filter, self.is_dry_run = call_filter, is_dry_run
        self.calls: list[TracedCall] = []
        self.call_counts: Counter[str] = Counter()
        self.last_layer_output: Tensor | None = None
        self.last_layer_provenance: Provenance | None = None
        self.error: Exception | None = None
        self.logged_values = LoggedValues()
        self.selection_masks: dict[int, list[Tensor]] = {}
        self.calling_layer_ids: set[int] = set()
        self.untraced_layers: list[nn.Module] = []
        self._records_logs = False
        self.provenance = ProvenanceTracker()
        self._weight_backup: WeightBackup | None = None
        self._unreduced_calls: dict[int, TracedCall] = {}
        self._metric_frame: FrameType | None = None
        self._caller_frame: FrameType | None = None
        self._site_counts: Counter[object] = Counter()
        self._traces_metrics = call_filter is None or call_filter[0] == METRIC_CALL
        self._traces_comparisons = call_filter is None or call_filter[0] in COMPARISON_CALLS
        self._exit_stack = ExitStack()

    def record_logs(self) -> "LossCallTracer":
        """Also record what the Trainer's step logs, and return this tracer."""
        self._records_logs = True
        return self

    def start(self, model: Model, batch: Batch) -> "LossCallTracer":
        """Start tracing a step of ``model`` on ``batch``, and return this tracer."""
        is_module, self._caller_frame = isinstance(model, nn.Module), sys._getframe(1)
        if self._records_logs:
            self._exit_stack.enter_context(
                override_attributes(model, log=partial(self._record_log, model.log))
            )
        if is_module and self.is_dry_run:
            self._weight_backup = WeightBackup(chain(model.parameters(), model.buffers()))
            self._exit_stack.callback(self._weight_backup.restore_weights)
        if is_module and is_pair(batch) and (self.call_filter is None or self.call_filter[0] == FORWARD_CALL):
            self._exit_stack.enter_context(wrap_forward(model, partial(self._record_forward, batch[0])))
        if self.call_filter is None or self.call_filter[0] != FORWARD_CALL:
            self._exit_stack.enter_context(self.activate(model))
            self._exit_stack.enter_context(suspend_mode_in_layers(self, self.untraced_layers))
        return self

    def may_suspend_in(self, layer: nn.Module) -> bool:
        # A layer may overwrite the operands of a recorded call.
        return not self.calls and any(layer is untraced for untraced in self.untraced_layers)

    def close(self) -> None:
        """Stop tracing, remove the ``forward`` wrappers, and restore the weights that a dry run changed."""
        self._exit_stack.close()
        self._metric_frame = self._caller_frame = None

    def attach_provenance(self, call: TracedCall) -> TracedCall:
        """Set the provenance of the outputs and the targets of ``call``, and return it."""
        call.output_provenance, call.target_provenance = (
            self.provenance[first_array]
            if isinstance(first_array := next(iter_arrays(operand), None), Tensor)
            else None
            for operand in (call.outputs, call.target)
        )
        return call

    def call_function(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name, call = getattr(function, "__name__", ""), None
        if self._weight_backup is not None:
            self._weight_backup.save_before_write(name, args, kwargs)
        if self.calls or self.last_layer_output is not None:
            self._copy_before_write(name, args, kwargs)
        if function in _LOSSES:
            call = self._record_loss(name, _LOSSES[function], args[0], args[1], kwargs)
        elif name == _LINEAR_CROSS_ENTROPY and self._passes_filter(self._build_key(name)):
            call = self._record_loss(
                name, _LOSSES[F.cross_entropy], self._compute_logits(args, kwargs), args[2], kwargs
            )
        elif name == _LINEAR_CROSS_ENTROPY:
            self._count_call(name)
        elif self._traces_metrics:
            self._record_metric(sys._getframe(1))
        if name in _EQUALITY_OPERATIONS and self._traces_comparisons:
            call = self._record_comparison(sys._getframe(1), *args)
        result = function(*args, **kwargs)
        if self.call_filter is None:
            self.provenance.record_operation(name, args, kwargs, result)
            self._record_operation(name, [*args, *kwargs.values()], result, call)
        return result

    def _record_loss(
        self, name: str, output_spec: OutputSpec, outputs: Tensor, target: Tensor, kwargs: dict[str, Any]
    ) -> TracedCall | None:
        """Record a call of the loss function ``name``, with the keyword arguments that say which targets count."""
        scale = kwargs.get("beta", kwargs.get("delta", 1.0))
        output_spec = replace(output_spec, scale=scale, ignore_index=kwargs.get("ignore_index"))
        if name == _LINEAR_CROSS_ENTROPY and output_spec.ignore_index is None:
            output_spec = replace(output_spec, ignore_index=-100)
        is_unreduced = kwargs.get("reduction") == "none"
        return self._record_call(
            name,
            outputs,
            target,
            output_spec=output_spec,
            weight=kwargs.get("weight"),
            is_unreduced=is_unreduced,
        )

    def _compute_logits(self, args: Sequence[Tensor], kwargs: dict[str, Any]) -> Tensor:
        """Return the logits that ``linear_cross_entropy(*args, **kwargs)`` does not materialize."""
        features, weight, bias = args[0], args[1], kwargs.get("linear_bias")
        logits = F.linear(features, weight.flatten(0, -2), None if bias is None else bias.flatten())
        logits = logits.unflatten(-1, weight.shape[:-1])
        if self.call_filter is None:
            self.provenance.record_operation("linear", [features, weight], {}, logits)
        return logits

    def _build_key(self, name: str) -> CallKey:
        """Return the key of the running call of ``name``, which must not have been counted yet."""
        frames = takewhile(lambda entry: entry[0] is not self._caller_frame, walk_stack(sys._getframe()))
        site = tuple(
            (frame.f_code.co_name, line_number)
            for frame, line_number in (() if name == FORWARD_CALL else frames)
            if not frame.f_globals.get("__name__", "").startswith(("torch.", *_LIBRARY_MODULE_PREFIXES))
        )
        return CallKey(name, self.call_counts[name], site, self._site_counts[name, site])

    def _passes_filter(self, key: CallKey) -> bool:
        return self.call_filter is None or self.call_filter.matches_call(key)

    def _count_call(self, name: str) -> CallKey:
        """Count a call of ``name``, and return its key."""
        if self._records_logs:
            self.calling_layer_ids.update(map(id, iter_running_layers(sys._getframe(1))))
        key = self._build_key(name)
        self.call_counts[name] += 1
        self._site_counts[name, key.site] += 1
        return key

    def _record_call(self, name: str, outputs: Batch, target: Array, **call_fields: Any) -> TracedCall | None:
        """Count a call, and record it if it passes ``call_filter``. In a dry run, a match may raise ``StopStep``."""
        if not self._passes_filter(key := self._count_call(name)):
            return None
        call = TracedCall(key, outputs, target, **call_fields)
        if not self.call_filter and self._are_operands_swapped(self.attach_provenance(call)):
            call = self.attach_provenance(call.swap_operands())
        self.calls.append(call)
        # A step that has swapped in other weights must continue, so that it swaps them out again.
        if self.call_filter and self.is_dry_run and not self._weight_backup:
            raise StopStep
        # Writes are not observed while the mode is disabled, nor if they are made through a NumPy array.
        call.clone_operands(lambda tensor: not self._is_enabled or _may_share_memory_with_array(tensor))
        return call

    @staticmethod
    def _are_operands_swapped(call: TracedCall) -> bool:
        """Return whether the second operand of ``call`` depends on the parameters, and the first does not."""
        first, second = call.output_provenance, call.target_provenance
        return bool(
            first
            and second
            and second.parameter_ids
            and not first.parameter_ids
            and call.outputs.shape == call.target.shape
        )

    def _copy_before_write(self, name: str, args: Sequence[object], kwargs: dict[str, Any]) -> None:
        """Clone each recorded tensor whose memory the operation ``name`` is about to change or to expose to NumPy."""
        written_tensors = (
            args[:1] if name in ("numpy", "__array__") else list_written_tensors(name, args, kwargs)
        )
        if not (storages := set(map(get_storage, written_tensors))):
            return

        def is_written(tensor: Tensor) -> bool:
            return (storage := get_storage(tensor)) is None or storage in storages

        for call in self.calls:
            call.clone_operands(is_written)
        if self.last_layer_output is not None and is_written(self.last_layer_output):
            self.last_layer_output = self.last_layer_output.clone()

    def _record_comparison(self, frame: FrameType | None, *operands: object) -> TracedCall | None:
        """Record an equality test in the user's code if exactly one operand depends on the model's parameters."""
        while frame is not None and frame.f_code.co_name in ("__torch_function__", "call_function"):
            frame = frame.f_back
        pair = [
            operand
            for operand in operands
            if isinstance(operand, Tensor) and operand.ndim and 0 not in operand.stride()
        ]
        module_name = frame.f_globals.get("__name__", "") if frame else ""
        if (
            len(pair) != 2
            or pair[0].shape != pair[1].shape
            or module_name.startswith(_LIBRARY_MODULE_PREFIXES)
        ):
            return None
        call = None
        for name, (outputs, target) in zip(COMPARISON_CALLS, (pair, pair[::-1]), strict=True):
            if self.call_filter or (
                self.provenance[outputs].parameter_ids and not self.provenance[target].parameter_ids
            ):
                call = self._record_call(name, outputs, target, output_spec=OutputSpec("labels"))
            else:
                self._count_call(name)
        return call

    def _record_metric(self, frame: FrameType | None) -> None:
        """Record the outermost running torchmetrics function, once for each call.

        It is recognized by its parameters ``preds`` and ``target``, which metric classes and functions share.
        """
        metric_frame = None
        while frame is not None and frame.f_globals.get("__name__", "").startswith(
            ("torchmetrics.", __package__)
        ):
            if {"preds", "target"} <= set(frame.f_code.co_varnames[:3]):
                metric_frame = frame
            frame = frame.f_back
        if metric_frame is None or metric_frame is self._metric_frame:
            return
        self._metric_frame, frame_locals, module_name = (
            metric_frame,
            metric_frame.f_locals,
            metric_frame.f_globals["__name__"],
        )
        ignore_index, threshold, class_count = (
            frame_locals.get(name, getattr(frame_locals.get("self"), name, None))
            for name in ("ignore_index", "threshold", "num_classes")
        )
        threshold = threshold if isinstance(threshold, float) else 0.5
        output_spec = OutputSpec(ignore_index=ignore_index, threshold=threshold, class_count=class_count)
        if ".regression" in module_name or ".image" in module_name:
            output_spec = OutputSpec(
                "values", "absolute_error" if module_name.endswith(".mae") else "squared_error"
            )
        elif ".classification" not in module_name and "perplexity" not in module_name:
            return
        elif frame_locals["preds"].shape == frame_locals["target"].shape:
            output_spec = replace(output_spec, loss_name="cross_entropy", class_axis=0)
        self._record_call(METRIC_CALL, frame_locals["preds"], frame_locals["target"], output_spec=output_spec)

    def _record_operation(
        self, name: str, arguments: list[Any], result: object, call: TracedCall | None
    ) -> None:
        """Update ``last_layer_output``, and set ``is_masked`` on a call whose unreduced result is masked."""
        tensors = [value for value in arguments if isinstance(value, Tensor)]
        if not isinstance(result, Tensor):
            return
        if masks := list_selection_masks(name, arguments[1:]):
            self.selection_masks.setdefault(self.provenance[result].origin_hash, []).extend(masks)
        if applies_parameters(tensors):
            self.last_layer_output, self.last_layer_provenance = result, self.provenance[result]
        if call is not None and result.ndim:
            self._unreduced_calls[self.provenance[result].origin_hash] = call
        if name == "all" and (
            comparison_call := self._unreduced_calls.get(self.provenance[tensors[0]].origin_hash)
        ):
            comparison_call.is_masked = True  # An exact-match metric, which forces padded positions to agree.
        for tensor in tensors if name in _MASKING_OPERATIONS else ():
            if unreduced_call := self._unreduced_calls.get(self.provenance[tensor].origin_hash):
                for mask in tensors:
                    if mask is not tensor and mask.ndim and ((mask == 0) | (mask == 1)).all():
                        unreduced_call.is_masked = True
                        unreduced_call.masks_padding |= _selects_one_value(mask == 0, unreduced_call.target)

    def _record_forward(
        self, inputs: Batch, forward: Callable[..., Batch], *args: Any, **kwargs: Any
    ) -> Batch:
        """Call ``forward``, and record its outputs if its only argument is the batch's ``inputs``."""
        outputs = forward(*args, **kwargs)
        if len(args) == 1 and args[0] is inputs and not kwargs:
            self._record_call(FORWARD_CALL, outputs, None)
        return outputs

    def _record_log(
        self, log: Callable[..., None], name: str, value: object, *args: Any, **kwargs: Any
    ) -> None:
        self.logged_values.log(name, value)
        self._call_untraced(log, name, value, *args, **kwargs)


def _may_share_memory_with_array(tensor: Tensor) -> bool:
    """Return whether the storage of ``tensor`` is not resizable, as after ``numpy()`` or ``from_numpy``."""
    with suppress(NotImplementedError):  # A tensor under vmap has no storage.
        storage = get_storage(tensor)
        return isinstance(storage, torch.UntypedStorage) and not storage.resizable()
    return False


def _selects_one_value(selection: Tensor, target: Tensor) -> bool:
    """Return whether ``selection`` marks exactly the elements of ``target`` that have some one value."""
    if selection.numel() != target.numel() or not selection.any():
        return False
    selection, target = selection.flatten(), target.flatten()
    return torch.equal(selection, target == target[selection][0])
