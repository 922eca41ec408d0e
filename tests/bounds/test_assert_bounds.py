"""`BoundReport.assert_bounds`, on reports whose values are known from Clopper and Pearson's formula."""

import inspect
import math
import textwrap
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import lightning_bounds as lb
from lightning_bounds.bounds import _report, _report_limits
from tests import reference
from tests.callbacks.bounds.helpers import VAL, Net, fit

ROOT = Path(__file__).parents[2]
# There are 100 positives, of which 10 are predicted wrongly, and 100 negatives.
DATA = np.linspace(-1, 1, 200)[:, None] - 0.1, np.arange(200) >= 100
RISK_BOUND, RECALL_BOUND = (
    reference.clopper_pearson(10, 200, 0.05),
    1 - reference.clopper_pearson(10, 100, 0.05),
)


@pytest.fixture(params=["computed", "loaded"])
def report(request):
    report = lb.evaluate(lambda x: x[:, 0] > 0, None, DATA, metrics=["recall"], progress=False)
    return report if request.param == "computed" else lb.BoundReport.from_json(report.to_json())


def get_violations(report, *limits, **named_limits):
    with pytest.raises(AssertionError) as error:
        report.assert_bounds(*limits, **named_limits)
    return [line.strip() for line in str(error.value).splitlines()[1:]]


def test_each_limit_has_direction_of_its_key(report):
    report.assert_bounds(risk_bound=RISK_BOUND + 1e-6, recall_bound=RECALL_BOUND - 1e-6)
    report.assert_bounds({"estimate/val_loss": 0.05, "estimate/recall": 0.9}, risk_bound=report.risk_bound)
    assert get_violations(report, {"estimate/recall": 0.95}, risk_bound=0.08, recall_bound=0.84) == [
        "estimate/recall is 0.9, but must be at least 0.95.",
        f"risk_bound is {math.ceil(RISK_BOUND * 1e5) / 1e5}, but must be at most 0.08.",
        f"recall_bound is {math.floor(RECALL_BOUND * 1e4) / 1e4}, but must be at least 0.84.",
    ]


@pytest.mark.parametrize("key", ["risk_bound", "recall_bound"])
def test_nan_value_or_limit_fails(report, key):
    assert "is nan" in get_violations(replace(report, values={key: math.nan}), {key: 0.5})[0]
    assert get_violations(report, {key: math.nan})[0].endswith(" nan.")


def test_unknown_key_and_lower_bound_on_risk_fail(report):
    lower_bound_line, unknown_key_line = get_violations(report, {"bound/lower": 1}, risk=1, risk_bound=1)
    assert lower_bound_line.startswith("bound/lower bounds the risk from below")
    assert unknown_key_line.startswith("risk is not in this report, which has")
    assert "risk_bound" in unknown_key_line


def test_void_guarantee_fails_even_with_trivial_limit():
    report = fit(fast_dev_run=True)[0].report
    assert get_violations(report, risk_bound=1) == ["There is no guarantee, because fast_dev_run is on."]


def test_clipped_loss_fails_unless_allowed():
    report = lb.evaluate(Net(), None, VAL, loss="cross_entropy", loss_range=(0, 5), clip=True, progress=False)
    report.assert_bounds(risk_bound=5, allow_clipped=True)
    (violation,) = get_violations(lb.BoundReport.from_json(report.to_json()), risk_bound=5)
    assert violation.startswith("The loss is clipped to [0, 5]")


@pytest.mark.parametrize(("mode", "met_limit"), [("max", 0.1), ("min", 0.9)])
def test_score_has_direction_of_its_mode(mode, met_limit):
    class ScoredNet(Net):
        def validation_step(self, batch, batch_idx):
            self.log("val/gap", self(batch[0]).sigmoid().mean())

    report = lb.evaluate(
        ScoredNet(), None, VAL, score="val/gap", mode=mode, loss_range=(0, 1), progress=False
    )
    keys = ["val/gap_bound", "estimate/val/gap"]
    report.assert_bounds(dict.fromkeys(keys, met_limit))
    assert len(get_violations(report, dict.fromkeys(keys, 1 - met_limit))) == 2


@pytest.mark.parametrize(
    ("limits", "message"),
    [(None, "at least one limit"), (0.1, "Pass limits by key"), ({"risk_bound": "0.1"}, "must be a number")],
)
def test_invalid_limits_are_rejected(report, limits, message):
    with pytest.raises(lb.LightningBoundsError, match=message):
        report.assert_bounds(limits)


def test_released_report_fails_in_optimized_code():
    """Compile the checks as `python -O` does. A subprocess with that flag would recompile all of torch."""
    namespace = dict(vars(_report))
    for source in (
        inspect.getsource(_report_limits),
        textwrap.dedent(inspect.getsource(lb.BoundReport.assert_bounds)),
    ):
        exec(compile(source, "<optimized>", "exec", optimize=2), namespace)
    with pytest.raises(AssertionError, match="risk_bound is .*, but must be at most 0"):
        namespace["assert_bounds"](
            lb.BoundReport.from_json(ROOT / "tests/released/0.2.0/report.json"), risk_bound=0
        )
