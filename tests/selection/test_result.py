import io
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from lightning_bounds import _storage as storage
from lightning_bounds.scoring._losses import resolve_loss
from lightning_bounds.selection import (
    Candidates,
    Descent,
    Grid,
    LeastSquares,
    Partitions,
    SelectionResult,
    Subsets,
    make_folds,
    run_selection,
    select_model,
)
from lightning_bounds.theory.cross_validation import cross_validation_margin
from tests.selection.test_least_squares import make_regression_data


def make_random_result(space, search="exhaustive", **options):
    """Return a result with random fold risks, in which the second candidate of each batch fails on one fold."""
    rng = np.random.default_rng(0)

    def scorer(candidates):
        risks = 0.4 + 0.2 * rng.random((len(candidates), 3))
        risks[1:2, 1] = np.nan
        return risks

    options = {"folds": make_folds(3001, 3), "loss": resolve_loss("zero_one"), **options}
    return run_selection(space, search, scorer, **options)


@pytest.mark.parametrize(
    "space",
    [Subsets(["a", "é"]), Partitions(3), Grid(shape=[(1, 2), [1, 2]], limit=[None, np.inf])],
    ids=repr,
)
def test_json_round_trip_keeps_everything_except_model(space, tmp_path):
    result = make_random_result(space)
    text = result.to_json(tmp_path / "result.json")
    json.loads(text, parse_constant=pytest.fail)
    for loaded in map(SelectionResult.from_json, [text, tmp_path / "result.json"]):
        assert (loaded.nodes, loaded.errors, loaded.interval) == (
            result.nodes,
            result.errors,
            result.interval,
        )
        assert (str(loaded), loaded.to_json()) == (str(result), text)
        with pytest.raises(ValueError, match="no fitted model"):
            loaded.predict([[0]])


def test_version_1_result_loads():
    result = SelectionResult.from_json(Path(__file__).parent / "fixtures" / "selection_v1.json")
    assert (result.best, result.best_names, result.exact) == ((0, 2), ("age", "dose"), True)
    assert result.interval[0] < result.risk < result.interval[1]
    assert pd.DataFrame(result.table).shape == (8, 7)
    with pytest.raises(ValueError, match="Upgrade"):
        SelectionResult.from_dict({**result.to_dict(), "version": 4})


def test_version_1_defaults_to_min_mode_and_its_reader_rejects_version_2():
    version_1_result = SelectionResult.from_json(Path(__file__).parent / "fixtures" / "selection_v1.json")
    assert (version_1_result.mode, version_1_result.score) == ("min", version_1_result.risk)
    document = replace(version_1_result, mode="max").to_dict()
    assert SelectionResult.from_dict(document).score == -version_1_result.risk
    with pytest.raises(ValueError, match="Upgrade"):
        storage.strip_header("selection", 1, document)
    del document["mode"]
    with pytest.raises(ValueError, match="lacks 'mode'"):
        SelectionResult.from_dict(document)


def test_table_lists_best_first_then_ascending_risk():
    result = select_model(Subsets(4), LeastSquares(), *make_regression_data(), cv=3, rule="one_se")
    table = pd.DataFrame(result.table)
    assert (table["node"][0], table["risk"][0]) == (result.best, result.risk)
    assert table["risk"][1:].is_monotonic_increasing
    np.testing.assert_allclose(table["std_error"], table.filter(like="fold_").sem(axis=1))


def test_margin_uses_space_size_and_smallest_fold():
    result = make_random_result(
        Subsets(40), Descent(max_nodes=20), delta=0.01, loss=resolve_loss("squared_error", (-1, 2))
    )
    margin = 3 * np.sqrt(np.log(2 * 2**40 / 0.01) / (2 * 1000))
    assert result.interval == pytest.approx((result.risk - margin, result.risk + margin))
    assert make_random_result(Subsets(2000), Descent(max_nodes=3)).interval == (0, 1)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"no_interval": "a fit saw its validation part"}, "saw its validation"),
        ({"loss": resolve_loss("cross_entropy")}, "no finite range"),
        ({"folds": make_folds(30, 3, groups=range(30))}, "group"),
        ({"folds": None}, "not known"),
    ],
)
def test_missing_interval_has_reason(options, reason):
    result = make_random_result(Subsets(2), **options)
    assert result.interval is None
    assert reason in str(result)


def test_margin_holds_for_dependent_folds_only_with_union_bound():
    # Identical folds are the worst case for Jensen's inequality, and fair coins for Hoeffding's.
    deviations = np.abs(np.random.default_rng(0).binomial(100, 0.5, size=(2000, 200)) / 100 - 0.5).max(axis=1)
    assert np.mean(deviations > cross_validation_margin(200, 100, delta=0.1)) <= 0.1
    assert np.mean(deviations > cross_validation_margin(1, 100, delta=0.1)) > 0.5


def test_risk_plot_shows_minimum_risks_and_best_candidate():
    result = make_random_result(Subsets(4))
    table = pd.DataFrame(result.table)
    dots, minimum_line, best_marker = result.plot().axes[0].lines[:3]
    assert len(dots.get_xdata()) == 15
    np.testing.assert_array_equal(minimum_line.get_ydata(), table.groupby("complexity")["risk"].min())
    assert best_marker.get_xydata().tolist() == [[len(result.best), result.risk]]


def test_hasse_diagram_has_every_candidate_and_edge():
    result = make_random_result(Subsets(4), Descent(max_nodes=10))
    loaded = SelectionResult.from_json(result.to_json())
    axes = loaded.plot_hasse(Subsets(4)).axes[0]
    assert (len(axes.texts), len(axes.lines)) == (16, 32)
    assert sum("not scored" in text.get_text() for text in axes.texts) == 6
    with pytest.raises(ValueError, match="no space"):
        loaded.plot_hasse()
    with pytest.raises(ValueError, match="128 nodes"):
        make_random_result(Subsets(8)).plot_hasse()


@pytest.mark.parametrize("space_class", [Partitions, Candidates])
def test_plots_escape_mathtext_in_names(space_class):
    result = make_random_result(space_class([r"$\nonsense{$", "$a^^$", "$_$"]))
    for figure in (result.plot(), result.plot_hasse()):
        buffer = io.BytesIO()
        figure.savefig(buffer, format="png", dpi=30)  # Mathtext would raise here.
        assert buffer.tell() > 0


@pytest.mark.parametrize("search", ["exhaustive", "forward", "ucurve", "descent"])
def test_score_is_maximised_and_shown_with_original_sign(search):
    def accuracy(candidates):
        return [[score - 0.01, score + 0.01] for score in (0.9 - 0.1 * len({1} ^ set(n)) for n in candidates)]

    original = run_selection(Subsets(3), search, accuracy, score="accuracy", mode="max")
    for result in (original, SelectionResult.from_json(original.to_json())):
        assert (result.best, result.interval) == ((1,), None)
        assert (result.score, result.risk, result.std_error) == pytest.approx((0.9, -0.9, 0.01))
        table = pd.DataFrame(result.table)
        assert table.loc[0, ["score", "fold_0", "fold_1"]].tolist() == pytest.approx([0.9, 0.89, 0.91])
        assert table["score"].is_monotonic_decreasing
        assert "Estimated score 0.9000 (accuracy)" in str(result)
        assert "-0." not in str(result) + repr(result)
        best_line = result.plot().axes[0].lines[1]
        np.testing.assert_allclose(best_line.get_ydata(), table.groupby("complexity")["score"].max())
        assert "{1}\n0.9" in [text.get_text() for text in result.plot_hasse(Subsets(3)).axes[0].texts]


def test_one_se_rule_in_max_mode():
    scores = {"small": [0.6, 0.6], "medium": [0.75, 0.75], "large": [0.7, 0.9]}
    space, options = Candidates(list(scores), nested=True), {"rule": "one_se", "mode": "max"}
    assert (
        run_selection(space, "auto", lambda n: [*map(scores.get, n)], score="f1", **options).best == "medium"
    )
    with pytest.raises(ValueError, match="always minimised"):
        run_selection(space, "auto", len, **options)
