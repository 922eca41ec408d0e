"""Making torchmetrics read one sample's scores as it reads those of a batch.

It takes scores for logits if any in the batch lies outside [0, 1], so a single logit of 0.3 would be a probability.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from types import ModuleType

from torch import Tensor

from lightning_bounds.scoring._external_effects import redirect_function

_FUNCTION_NAME = "normalize_logits_if_needed"


class LogitDetector:
    """A record of which of a step's metric calls have received logits, by their index within the step.

    Attributes:
        call_count: The number of calls in the current step. The runner of the step resets it.
        is_recording: Whether scores outside [0, 1] mark their call as one that receives logits.
    """

    def __init__(self) -> None:
        self.call_count, self.is_recording = 0, False
        self._logit_calls: set[int] = set()

    @contextmanager
    def intercept_metrics(self) -> Iterator[None]:
        """Apply the sigmoid or softmax in every call that has ever received logits, in a block."""
        with ExitStack() as stack:
            for module in _list_metric_modules():
                stack.enter_context(redirect_function(module, _FUNCTION_NAME, self._normalize_scores))
            yield

    def _normalize_scores(
        self, normalize: Callable[..., Tensor], tensor: Tensor, normalization: str | None
    ) -> Tensor:
        index, self.call_count = self.call_count, self.call_count + 1
        if normalization and self.is_recording and ((tensor < 0) | (tensor > 1)).any():
            self._logit_calls.add(index)
        if not normalization or index not in self._logit_calls:
            return normalize(tensor, normalization)
        return tensor.sigmoid() if normalization == "sigmoid" else tensor.softmax(1)


@cache
def _list_metric_modules() -> list[ModuleType]:
    return [
        module
        for name, module in sys.modules.copy().items()
        if name.startswith("torchmetrics.functional.classification.") and _FUNCTION_NAME in vars(module)
    ]
