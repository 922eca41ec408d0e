"""Named and custom per-sample losses, and their ranges."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_bounds._errors import LightningBoundsError
from lightning_bounds.data._arrays import Array, as_tensor
from lightning_bounds.data._batches import Batch
from lightning_bounds.scoring._ranges import Range, parse_loss_range

LossFunction = Callable[[Batch, Array], Array]

PASS_STEP_HINT = (
    "Pass score= with a key that the step logs, or step=(module, batch) -> one loss per sample, and their "
    "loss_range=(low, high)."
)
PASS_LOSS_HINT = (
    "For regression name a loss, such as loss='squared_error'; for anything else pass "
    "loss=(preds, target) -> one loss per sample."
)


class _Prediction:
    """A batch of outputs and targets, with one method for each named loss.

    Reading values synchronizes a GPU, so without ``check_values`` an invalid sample is cleared in ``valid_mask`` and
    does not raise.
    """

    def __init__(
        self, outputs: Batch, target: Array, from_logits: bool, check_values: bool, logits_assumed: bool
    ) -> None:
        self.outputs, self.target = to_output_and_target_tensors(outputs, target)
        self.from_logits, self.check_values, self.logits_assumed = from_logits, check_values, logits_assumed
        self.valid_mask: Tensor | None = None
        if self.outputs.ndim == 0 or self.outputs.shape[:1] != self.target.shape[:1]:
            raise self._build_shape_error("both need one row per sample.")
        # One value per sample may come as (N,) or as (N, 1).
        self.outputs, self.target = (
            tensor.flatten() if tensor.numel() == len(tensor) else tensor
            for tensor in self._get_outputs_and_target()
        )

    def zero_one(self) -> Tensor:
        """Return 1 for each misclassified sample or NaN score, and 0 for the others."""
        if self.outputs.ndim == 1 and not self.outputs.is_floating_point():
            if self.target.ndim > 1:
                raise self._build_shape_error("predicted labels need one label per sample.")
            self._check_samples(
                self.target == self.target.long(), f"The targets are not labels. {PASS_LOSS_HINT}"
            )
            return (self.outputs != self.target).float()
        max_scores, predicted = self._get_class_scores(ranks_only=True).max(1)
        return ((predicted != self._get_hard_labels()) | max_scores.isnan()).float()

    def top5(self) -> Tensor:
        """Return 1 for each sample whose label is not among its five highest scores, and 0 for the others."""
        scores = self._get_class_scores(ranks_only=True)
        if scores.shape[1] <= 5:
            raise self._build_shape_error("loss='top5' needs more than five classes.")
        is_in_top5 = (scores.topk(5).indices == self._get_hard_labels()[:, None]).any(1)
        return (~is_in_top5 | scores.isnan().any(1)).float()

    def brier(self) -> Tensor:
        """Return half the squared distance between the predicted and the target class probabilities, in [0, 1]."""
        scores = self._get_class_scores()
        probabilities = scores.softmax(1) if self.from_logits else scores
        return ((probabilities - self._get_target_distribution(scores)).square().sum(1) / 2).clamp(max=1)

    def cross_entropy(self) -> Tensor:
        scores = self._get_class_scores()
        log_probabilities = scores.log_softmax(1) if self.from_logits else scores.log()
        if self._get_soft_labels() is None:
            return -log_probabilities.gather(1, self._get_hard_labels()[:, None])[:, 0]
        target_distribution = self._get_target_distribution(scores)
        return torch.where(target_distribution > 0, -target_distribution * log_probabilities, 0).sum(1)

    def absolute_error(self) -> Tensor:
        return self._compute_residuals().abs().mean(1)

    def squared_error(self) -> Tensor:
        return self._compute_residuals().square().mean(1)

    def _compute_residuals(self) -> Tensor:
        """Return the outputs minus the targets, as a matrix with one row for each sample."""
        outputs, target = self._get_outputs_and_target()
        check_same_shape(outputs, target)
        return promote_to_float(outputs).reshape(len(outputs), -1) - promote_to_float(target).reshape(
            len(target), -1
        )

    def _get_class_scores(self, ranks_only: bool = False) -> Tensor:
        """Return the outputs with one column for each class. A single output is expanded to two columns.

        ``ranks_only`` means that the loss depends only on the order of each sample's scores.
        """
        if self.outputs.ndim > 2:
            raise self._build_shape_error(
                f"a classification loss needs outputs of shape (N, classes). {PASS_LOSS_HINT}"
            )
        scores = promote_to_float(self.outputs)
        if not self.from_logits:
            is_out_of_range = ((scores < 0) | (scores > 1)).reshape(len(scores), -1).any(1)
            self._check_samples(
                ~is_out_of_range, "from_logits=False needs outputs in [0, 1]; leave it out for logits."
            )
        elif (
            self.check_values
            and self.logits_assumed
            and (scores.ndim == 1 or not ranks_only)
            and _look_like_probabilities(scores)
        ):
            warnings.warn(
                "The outputs look like probabilities, but are read as logits. If they are, pass from_logits=False.",
                stacklevel=2,
            )
        if scores.ndim == 2:
            return scores
        return torch.stack([torch.zeros_like(scores) if self.from_logits else 1 - scores, scores], dim=1)

    def _get_soft_labels(self) -> Tensor | None:
        """Return the targets as class probabilities, or None if they are class indices for several outputs."""
        target = self.target
        if self.outputs.ndim == target.ndim == 1:
            self._check_samples(
                (target >= 0) & (target <= 1),
                "One output per sample is a binary classifier, whose targets lie in [0, 1]. Turn labels such as -1 "
                f"and +1 into 0 and 1, for example with y == y.max(). {PASS_LOSS_HINT}",
            )
            return torch.stack([1 - promote_to_float(target), promote_to_float(target)], dim=1)
        if target.ndim == 1:
            return None
        if target.shape != self.outputs.shape:
            raise self._build_shape_error(
                f"targets are one label per sample, or one probability per class. {PASS_LOSS_HINT}"
            )
        target = promote_to_float(target)
        self._check_samples(
            (target >= 0).all(1) & ((target.sum(1) - 1).abs() < 0.02),
            f"Targets with one column per class must be probabilities that sum to 1. {PASS_LOSS_HINT}",
        )
        return target

    def _get_hard_labels(self) -> Tensor:
        """Return the class index of each target. A soft label gives its most probable class."""
        soft_labels = self._get_soft_labels()
        if soft_labels is not None:
            return soft_labels.argmax(1)
        max_label = self.outputs.shape[1] - 1
        labels = self.target.long().clamp(0, max_label)
        self._check_samples(
            labels == self.target,
            f"Targets must be class labels from 0 to {max_label}, one for each output. Subtract 1 from labels that "
            f"start at 1, and turn -1 and +1 into 0 and 1. A label that marks what to leave out must be the "
            f"ignore_index of the step's loss or metric. {PASS_LOSS_HINT}",
        )
        return labels

    def _get_target_distribution(self, scores: Tensor) -> Tensor:
        soft_labels = self._get_soft_labels()
        return (
            F.one_hot(self._get_hard_labels(), scores.shape[1]).to(scores.dtype)
            if soft_labels is None
            else soft_labels
        )

    def _get_outputs_and_target(self) -> tuple[Tensor, Tensor]:
        return self.outputs, self.target

    def _check_samples(self, is_valid: Tensor, message: str) -> None:
        """Raise with ``message`` if a sample fails ``is_valid`` or, without ``check_values``, update ``valid_mask``."""
        if not self.check_values:
            self.valid_mask = is_valid if self.valid_mask is None else self.valid_mask & is_valid
        elif not is_valid.all():
            raise LightningBoundsError(message)

    def _build_shape_error(self, expectation: str) -> ValueError:
        return build_shape_error(self.outputs, self.target, expectation)


# name: (range, whether the loss takes only the two endpoints of its range)
_NAMED: dict[str, tuple[Range | None, bool]] = {
    "zero_one": ((0.0, 1.0), True),
    "top5": ((0.0, 1.0), True),
    "brier": ((0.0, 1.0), False),
    "cross_entropy": (None, False),
    "absolute_error": (None, False),
    "squared_error": (None, False),
}
_ALIASES = {
    **dict.fromkeys(["mae", "mean_absolute_error"], "absolute_error"),
    **dict.fromkeys(["mse", "mean_squared_error"], "squared_error"),
    "log_loss": "cross_entropy",
}


@dataclass(frozen=True)
class Loss:
    """A function ``(preds, target) -> one loss per sample``, created by :func:`resolve_loss`.

    ``function`` is None for a named loss. The field names are part of the journal's fingerprints.
    """

    name: str
    function: LossFunction | None
    range: Range | None
    binary: bool
    clip: bool
    from_logits: bool

    def __call__(
        self, preds: Batch, target: Array, *, check_values: bool = True, logits_assumed: bool = True
    ) -> Tensor:
        """Return one loss for each sample.

        Without ``check_values`` no value is read on the host, and an invalid target gives NaN instead of an error.
        ``logits_assumed`` means that the outputs are not known to be logits, and enables a warning if they look like
        probabilities.
        """
        if self.function is not None:
            losses = to_loss_vector(self.function(preds, target), _get_target_count(target), "loss")
            if check_values:
                _check_no_broadcasting(self.function, preds, target, losses)
            return self.clip_losses(losses)
        prediction = _Prediction(preds, target, self.from_logits, check_values, logits_assumed)
        losses = getattr(prediction, self.name)()
        return self.clip_losses(
            losses if prediction.valid_mask is None else losses.where(prediction.valid_mask, math.nan)
        )

    def is_named(self, *names: str) -> bool:
        """Return whether this is one of the built-in losses ``names``."""
        return self.function is None and self.name in names

    @property
    def is_regression(self) -> bool:
        return self.is_named("absolute_error", "squared_error")

    @property
    def is_classification(self) -> bool:
        return self.function is None and not self.is_regression

    @property
    def needs_probabilities(self) -> bool:
        return self.is_named("brier", "cross_entropy", "top5")

    def clip_losses(self, losses: Tensor) -> Tensor:
        """Return ``losses`` clamped to ``range`` if ``clip`` is set, and otherwise unchanged."""
        return promote_to_float(losses).clamp(*self.range) if self.clip and self.range else losses


def resolve_loss(
    loss: str | LossFunction,
    loss_range: Sequence[float] | None = None,
    clip: bool = False,
    from_logits: bool = True,
    binary: bool | None = None,
) -> Loss:
    """Validate the loss arguments that the public functions share, and combine them into a :class:`Loss`."""
    if callable(loss):
        name, function = getattr(loss, "__name__", type(loss).__name__), loss
        default_range, is_binary_by_default = None, False
    elif (name := _ALIASES.get(loss, loss)) in _NAMED:
        function = None
        default_range, is_binary_by_default = _NAMED[name]
    else:
        raise LightningBoundsError(
            f"loss must be one of {', '.join(_NAMED)} or a function (preds, target) -> one loss per sample, "
            f"but got {loss!r}."
        )
    resolved_range = default_range if loss_range is None else parse_loss_range(loss_range)
    if resolved_range is None and (clip or binary):
        raise LightningBoundsError(
            f"{'clip' if clip else 'binary'}=True needs a finite loss_range=(low, high)."
        )
    binary = is_binary_by_default and resolved_range == default_range if binary is None else binary
    return Loss(name, function, resolved_range, binary, clip, from_logits)


def to_loss_vector(losses: Array, sample_count: int | None, source: str) -> Tensor:
    """Return ``losses`` as a floating-point vector, or raise unless there is one for each of ``sample_count`` samples.

    ``source`` names the producer of ``losses`` in the error message.
    """
    if losses is None or isinstance(losses, Mapping):
        raise LightningBoundsError(
            f"{source} must give a tensor of one loss per sample, but gave {type(losses).__name__}."
        )
    losses = as_tensor(losses)
    # A last batch of one sample loses its dimension to an ordinary squeeze().
    if losses.ndim == 0 and sample_count != 1:
        raise LightningBoundsError(
            f"{source} gave a single number, but one loss per sample is needed. "
            "Use reduction='none' and do not average over the batch."
        )
    losses = torch.atleast_1d(losses)
    if losses.numel() != len(losses) or sample_count not in (None, len(losses)):
        raise LightningBoundsError(
            f"{source} gave shape {tuple(losses.shape)}, but one loss per sample is needed: shape "
            f"({sample_count or 'N'},). Average within each sample, and mind that (N, 1) against (N,) "
            "broadcasts to (N, N)."
        )
    return losses.flatten() if losses.is_floating_point() else losses.flatten().float()


def _check_no_broadcasting(function: LossFunction, preds: Batch, target: Array, losses: Tensor) -> None:
    """Raise if ``function`` mixes samples by broadcasting shape (N, 1) against (N,).

    A mean over one axis then has the expected shape, so the check compares with the losses of a shorter batch.
    """
    sample_count = len(losses)
    shapes = {tuple(getattr(operand, "shape", ())) for operand in (preds, target)}
    if sample_count < 3 or shapes != {(sample_count,), (sample_count, 1)}:
        return
    shorter_batch_losses = torch.as_tensor(function(preds[:-1], target[:-1])).flatten()
    if not torch.allclose(shorter_batch_losses.to(losses), losses[:-1], rtol=1e-4, atol=1e-6, equal_nan=True):
        raise LightningBoundsError(
            f"loss mixes the samples of a batch: outputs of shape {tuple(preds.shape)} broadcast against "
            f"targets of shape {tuple(target.shape)}. Flatten both in the loss."
        )


def _look_like_probabilities(scores: Tensor) -> bool:
    if len(scores) < 16 or not 0 <= scores.min() <= scores.max() <= 1:
        return False
    return bool(
        scores.min() < 0.5 < scores.max() if scores.ndim == 1 else (scores.sum(1) - 1).abs().max() < 0.01
    )


def get_main_output(outputs: Batch) -> Any:
    """Return the ``logits`` entry or attribute of ``outputs``, the first of several outputs, or ``outputs`` itself."""
    if isinstance(outputs, Mapping):
        if "logits" not in outputs:
            raise LightningBoundsError(
                f"The model returned a dict with the keys {list(outputs)} and no 'logits'. "
                "Pass loss=(outputs, target) -> one loss per sample."
            )
        return outputs["logits"]
    if hasattr(outputs, "logits"):
        return outputs.logits
    has_multiple_outputs = isinstance(outputs, tuple | list) and getattr(outputs[0], "ndim", 0) > 0
    return outputs[0] if has_multiple_outputs else outputs


def _get_target_count(target: Array) -> int | None:
    return len(target) if getattr(target, "ndim", 0) > 0 else None


def promote_to_float(values: Tensor) -> Tensor:
    """Convert ``values`` to float32, unless they are float64."""
    return values if values.dtype == torch.float64 else values.float()


def to_output_and_target_tensors(outputs: Batch, target: Array) -> tuple[Tensor, Tensor]:
    """Return the main output and ``target`` as tensors on the output's device."""
    scores = as_tensor(get_main_output(outputs))
    try:
        return scores, as_tensor(target).to(scores.device)
    except ValueError as error:
        raise LightningBoundsError(
            f"A named loss needs numeric targets, but got a {type(target).__name__} that is not numeric. "
            "Encode the labels as 0, 1, 2, ..., or pass loss=(preds, target) -> one loss per sample or step=(module, "
            "batch) -> one loss per sample, either with its loss_range=(low, high)."
        ) from error


def check_same_shape(outputs: Tensor, target: Tensor) -> None:
    """Raise unless ``outputs`` and ``target`` have the same shape, ignoring axes of size 1."""
    if [size for size in outputs.shape if size != 1] != [size for size in target.shape if size != 1]:
        raise build_shape_error(outputs, target, f"this loss needs them to be the same. {PASS_STEP_HINT}")


def build_shape_error(outputs: Tensor, target: Tensor, expectation: str) -> ValueError:
    return LightningBoundsError(
        f"The outputs have shape {tuple(outputs.shape)} and the targets {tuple(target.shape)}, but {expectation}"
    )


@dataclass(frozen=True)
class LossOptions:
    """The validated loss arguments of a public function. ``"auto"`` and None are resolved once the model is traced."""

    loss: str | LossFunction = "auto"
    loss_range: Sequence[float] | None = None
    clip: bool = False
    from_logits: bool | None = None
    binary: bool | None = None
    step: Callable[[Any, Batch], Array] | None = None
    #: The key of a value that the step logs. With ``mode`` "max", the loss is its reflection in ``loss_range``.
    score: str | None = None
    mode: str | None = None

    def __post_init__(self) -> None:
        if self.score is not None and (self.step is not None or not self.is_auto):
            raise LightningBoundsError(
                f"score={self.score!r} bounds what the step logs, so loss= and step= would be ignored. Pass only one."
            )
        if self.is_maximized and (self.loss_range is None or parse_loss_range(self.loss_range) is None):
            raise LightningBoundsError(
                f"score={self.score!r} is maximized, so it needs a finite loss_range, such as (0, 1), for its values."
            )
        if self.step is not None and callable(self.loss):
            raise LightningBoundsError(
                "step= gives the losses itself, so loss= would be ignored. Pass only one of them."
            )
        self.build_loss()

    @property
    def is_maximized(self) -> bool:
        """Whether a larger ``score`` is better."""
        return self.mode == "max"

    @property
    def is_auto(self) -> bool:
        return self.loss == "auto"

    def build_loss(
        self,
        auto_loss: str = "zero_one",
        from_logits: bool = True,
        is_averaged: bool = False,
        scale: float = 1.0,
    ) -> Loss:
        """Build the :class:`Loss` for these options and the properties inferred from the model.

        Args:
            auto_loss: The loss name to use for ``loss="auto"``.
            from_logits: Whether the outputs are logits.
            is_averaged: Whether a sample's loss is a mean over several targets.
            scale: The ``delta`` of the Huber loss, or the ``beta`` of the smooth L1 loss.
        """
        if self.score is not None:
            score_loss = resolve_loss(
                lambda values, _: values, self.loss_range, self.clip, binary=self.binary
            )
            offset = f"{sum(score_loss.range):g} - " if self.is_maximized and score_loss.range else ""
            return replace(score_loss, name=f"{offset}{self.score}")
        # An explicit loss_range indicates that step does not compute the named loss.
        differs_from_named_loss = is_averaged or (self.step is not None and self.loss_range is not None)
        binary = bool(self.binary) if differs_from_named_loss else self.binary
        loss = auto_loss if self.is_auto else self.loss
        if self.is_auto and auto_loss in _SMOOTH_LOSSES:
            function, scale_keyword = _SMOOTH_LOSSES[auto_loss]
            elementwise_loss = partial(function, reduction="none", **{scale_keyword: scale})
            return replace(
                resolve_loss(elementwise_loss, self.loss_range, self.clip, binary=binary), name=auto_loss
            )
        return resolve_loss(loss, self.loss_range, self.clip, from_logits, binary)


_SMOOTH_LOSSES: dict[str, tuple[Callable[..., Tensor], str]] = {
    "huber": (F.huber_loss, "delta"),
    "smooth_l1": (F.smooth_l1_loss, "beta"),
}
