"""The library's errors share one base class and also subclass the built-in errors that programs catch."""

import pytest

import lightning_bounds as lb


def fail_to_fit(candidate, X, y):
    raise ZeroDivisionError


@pytest.mark.parametrize(
    ("call", "builtin_type"),
    [
        (lambda: lb.GeneralizationBounds(delta=2), ValueError),
        (lambda: lb.BoundReport.from_json("{"), ValueError),
        (lambda: lb.samples_needed(-1, -1), ValueError),
        (lambda: lb.ModelSelection(lb.Subsets(2), score=len), TypeError),
        (
            lambda: lb.select_model(lb.Subsets(1), fail_to_fit, [[0], [1]], [0, 1], cv=2, loss="zero_one"),
            RuntimeError,
        ),
    ],
)
def test_error_has_both_base_classes(call, builtin_type):
    with pytest.raises(lb.LightningBoundsError) as caught:
        call()
    assert isinstance(caught.value, builtin_type)
