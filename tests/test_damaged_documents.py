"""A damaged document is rejected with its file, the cause and the fix. A valid one opens unchanged."""

import json
import re
from functools import reduce
from operator import getitem
from pathlib import Path

import pytest
import torch

import lightning_bounds as lb
from tests.callbacks.bounds.helpers import fit
from tests.tuning.helpers.models import fit_with_selection

TESTS = Path(__file__).parent
REPORT_V1, RESULT_V1 = TESTS / "fixtures/report_v1.json", TESTS / "selection/fixtures/selection_v1.json"
READERS = [(lb.BoundReport, REPORT_V1), (lb.SelectionResult, RESULT_V1)]
FIX = "Restore it from a backup, or write it again"


def set_value(document, keys, value):
    reduce(getitem, keys[:-1], document)[keys[-1]] = value
    return document


def assert_rejected(reader, text, cause, fix=FIX):
    Path("stored.json").write_text(text)
    with pytest.raises(ValueError, match=rf"Cannot read \S+/stored.json: .*{re.escape(cause)}.* {fix}"):
        reader.from_json("stored.json")


@pytest.mark.parametrize(("reader", "fixture"), READERS)
def test_truncated_file_is_rejected(reader, fixture):
    text = fixture.read_text().strip()
    for length in range(0, len(text), 37):
        assert_rejected(reader, text[:length], "truncated or is not JSON")
    with pytest.raises(ValueError, match="Cannot read the JSON text: .*truncated"):
        reader.from_json(text[:-1])


@pytest.mark.parametrize("version", [1, 3])
@pytest.mark.parametrize(
    ("keys", "value", "cause"),
    [
        (("values", "risk_bound"), -3, "values['risk_bound'] must be a number from 0 to 1, but is -3"),
        (("values", "risk_bound"), -0.001, "but is -0.001"),
        (("values", "risk_bound"), 1.5, "but is 1.5"),
        (("values", "risk_bound"), "nan", "but is nan"),
        (("values", "risk_bound"), None, "but is None"),
        (("values", "risk_bound"), "low", "'low'"),
        (("values", "recall_bound"), 7, "values['recall_bound'] must be a number from 0 to 1"),
        (("delta",), 0, "delta must be a number strictly between 0 and 1"),
        (("share",), 0.9, "share must be a number from 0 to"),
        (("loss_range",), [1, 0], "loss_range must be a finite [low, high]"),
        (("loss_range",), None, "loss_range must be finite in a report with a risk_bound"),
        (("intervals_hold",), "false", "intervals_hold must be True or False"),
        (("cells", "val_count", 1), -5, "cells['val_count'][1] must be an integer from 0"),
        (("cells", "upper", 0), -1, "cells['upper'][0] must be a number from 0 to 1"),
        (("cells", "upper"), [1.0], "The length of cells['upper'] must be 5, but is 1"),
        (("cells",), 3, "malformed"),
        (("version",), "2", "'version' must be a positive integer"),
    ],
)
def test_impossible_report_is_rejected(version, keys, value, cause):
    text = REPORT_V1.read_text() if version == 1 else lb.BoundReport.from_json(REPORT_V1).to_json()
    assert_rejected(lb.BoundReport, json.dumps(set_value(json.loads(text), keys, value)), cause)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("keys", "value", "cause"),
    [
        (("chosen_rows",), [8], "chosen_rows[0] must be an integer from 0 to 7, but is 8"),
        (("chosen_rows",), [-1], "but is -1"),
        (("chosen_rows",), [], "at least one index"),
        (("fold_risks", 5, 0), None, "fold_risks[5][0] must be a number from 0 to 4, but is None"),
        (("fold_risks", 2, 1), -3.0, "fold_risks[2][1] must be a number from 0 to 4, but is -3.0"),
        (("fold_risks", 2, 1), "0.1", "fold_risks[2][1] must be a number, but is '0.1'"),
        (("fold_risks", 2), [1.0], "The length of fold_risks[2] must be 2"),
        (("labels",), ["one"], "The length of labels must be 8"),
        (("margin",), -0.5, "margin must be a number from 0"),
        (("mode",), "best", "mode must be 'min' or 'max'"),
        (("space_size",), "eight", "'eight'"),
    ],
)
def test_impossible_result_is_rejected(version, keys, value, cause):
    text = RESULT_V1.read_text() if version == 1 else lb.SelectionResult.from_json(RESULT_V1).to_json()
    assert_rejected(lb.SelectionResult, json.dumps(set_value(json.loads(text), keys, value)), cause)


def test_other_format_and_later_version_have_their_own_fixes():
    assert_rejected(lb.BoundReport, RESULT_V1.read_text(), "'lightning_bounds.selection'", "Check that")
    later = json.dumps({**json.loads(REPORT_V1.read_text()), "version": 4})
    assert_rejected(lb.BoundReport, later, "format version 4", "Upgrade lightning_bounds")


@pytest.mark.parametrize(("reader", "fixture"), READERS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_reformatted_file_opens_with_every_value(reader, fixture, encoding):
    document = json.loads(fixture.read_text())
    Path("saved.json").write_text(json.dumps(document, indent=2), encoding=encoding, newline="\r\n")
    loaded = reader.from_json("saved.json").to_dict()
    assert {key: loaded[key] for key in document} == {
        **document,
        "version": 3,
    }


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("loss_range", [(0, 0.1), (-0.3, 0.7), (1e6, 1e6 + 0.1)])
def test_losses_at_the_ends_of_the_range_round_trip(dtype, loss_range):
    for end in loss_range:
        metric = lb.LocalBounds(num_cells=2, loss_range=loss_range)
        losses = torch.full((50,), end, dtype=dtype if end < 1e4 else torch.float64)
        for train in (True, False):
            metric.update(losses, [0] * 50, train=train)
        assert lb.BoundReport.from_json(metric.report().to_json()) == metric.report()


@pytest.mark.parametrize(
    ("keys", "value", "cause"),
    [
        (("planned",), 0, "planned must be a number from 1"),
        (("plateau", "unseen"), -4, "plateau['unseen'] must be an integer from 0"),
        (("fractions", "edited"), 5.0, "fractions['edited'] must be a number from 0 to 1"),
        (
            ("run_shares", "edited"),
            [2.0, 1, 1],
            "run_shares['edited']['factor'] must be a number from 0 to 1",
        ),
        (("argument_splits", "edited"), {"role": 3}, "lacks 'checksums'"),
        (("budgets", 0, "run_count"), -1, "budgets[0]['run_count'] must be an integer from 0"),
        (("budgets", 0, "reserve"), 0.5, "budgets[0]['reserve'] must be a number from 0 to 0.25"),
        (("budgets", 0, "fingerprints", "content", "hashes", 1), "AAAA", "malformed"),
        (("tracks", 0, "latest", "values", "risk_bound"), -3, "but is -3"),
        (("tracks", 0, "latest", "cells", "upper", 1), "AAAA", "malformed"),
    ],
)
def test_impossible_checkpoint_state_is_rejected(keys, value, cause):
    state = set_value(fit()[0].state_dict(), keys, value)
    with pytest.raises(ValueError, match=f"{re.escape(cause)}.* {FIX}"):
        lb.GeneralizationBounds().load_state_dict(state)


@pytest.mark.parametrize(
    ("pattern", "fix"), [("jobs-*", "Delete that file"), ("search.json", "another path")]
)
def test_truncated_journal_file_is_rejected(pattern, fix):
    options = {"space": lb.Grid(lr=[0.01, 0.1]), "journal": "journal", "stacked": False}
    fit_with_selection(**options)
    path = next(Path("journal").glob(pattern))
    path.write_text(path.read_text()[:-9])
    with pytest.raises(ValueError, match=f"{path.name}.*truncated.*{fix}"):
        fit_with_selection(**options)
