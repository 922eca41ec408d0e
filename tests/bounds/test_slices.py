"""Slices, classes and confusions, compared with pandas and scikit-learn on data with known high-loss regions."""

import json
import pickle
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from scipy import stats
from sklearn.metrics import confusion_matrix
from torch import nn
from torch.utils.data import StackDataset, Subset, TensorDataset

import lightning_bounds as lb
from lightning_bounds.slices._conditions import bin_column
from tests import reference
from tests.callbacks.bounds.helpers import Net, StreamDataset, fit, make_loader

RNG = np.random.default_rng(0)
SIZE = 4000
FRAME = pd.DataFrame(
    {
        "age": RNG.integers(18, 90, SIZE),
        "bmi": np.where(RNG.random(SIZE) < 0.1, np.nan, RNG.normal(27, 5, SIZE)),
        "smoker": RNG.choice(["yes", "no", "former"], SIZE),
        "site": pd.Categorical(RNG.integers(7, size=SIZE)),
        "flag": RNG.random(SIZE) < 0.3,
        "seen": pd.Timestamp("2020-01-01") + pd.to_timedelta(RNG.integers(1000, size=SIZE), "D"),
        "note": [f"patient {row}" for row in range(SIZE)],
    }
)
NOISE = RNG.random(SIZE)


def evaluate_losses(losses, inputs=FRAME, **options):
    """Return the report for precomputed `losses`, which are passed as the targets."""
    options = {"step": lambda model, batch: np.asarray(batch[1]), "progress": False, **options}
    return lb.evaluate(None, None, (inputs, np.asarray(losses)), **options)


def compute_rule_mask(rule, frame=FRAME):
    return frame.eval(rule.replace(" is missing", ".isna()"), engine="python").to_numpy()


def make_slice_losses(rule, frame=FRAME):
    """Return binary losses with a mean of 0.6 where `rule` holds and 0.08 elsewhere."""
    return np.where(compute_rule_mask(rule, frame), 0.6, 0.08) > NOISE


def compute_jaccard(first, second):
    return (first & second).sum() / (first | second).sum()


@pytest.mark.parametrize(
    "rule",
    [
        'age > 66.5 and smoker == "yes"',
        "bmi is missing",
        "site == 3 and flag == True",
        "40 < age <= 55",
        'seen > "2022-03-01"',
        "bmi <= 22",
    ],
)
def test_planted_slice_is_found_once_with_queryable_rule(rule):
    losses = make_slice_losses(rule)
    slices = evaluate_losses(losses).slices
    (reported_rule,) = slices["rule"]
    slice_mask = compute_rule_mask(reported_rule)
    assert compute_jaccard(slice_mask, compute_rule_mask(rule)) > 0.75
    assert [slices[name][0] for name in ("count", "share", "loss")] == pytest.approx(
        [slice_mask.sum(), slice_mask.mean(), losses[slice_mask].mean()]
    )
    assert (
        losses.mean() < slices["lower"][0] < 0.6 * compute_jaccard(slice_mask, compute_rule_mask(rule)) + 0.1
    )
    assert slices["loss"][0] < slices["upper"][0]
    assert slices["examples"][0] == np.flatnonzero(slice_mask & losses)[:8].tolist()


def test_slice_interval_is_corrected_for_all_searched_rules():
    """With columns of 3 and 2 categories, one condition on the first gets 1/2 x 1/2 x 1/3 of `delta` / 4."""
    losses = make_slice_losses('smoker == "no"')
    slices, slice_losses = (
        evaluate_losses(losses, FRAME[["smoker", "flag"]]).slices,
        losses[FRAME.smoker == "no"],
    )
    assert slices["upper"][0] == pytest.approx(
        reference.clopper_pearson(slice_losses.sum(), len(slice_losses), 0.05 / 48)
    )
    assert slices["lower"][0] == pytest.approx(
        1 - reference.clopper_pearson((~slice_losses).sum(), len(slice_losses), 0.05 / 48)
    )


@pytest.mark.parametrize("rule", ["a > 0.745", "0.345 < a <= 0.455", "a <= 0.255 and b > 0.655"])
def test_large_sample_refines_threshold_between_deciles(rule):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.random((30_000, 2)), columns=["a", "b"])
    losses = np.where(compute_rule_mask(rule, frame), 0.6, 0.08) > rng.random(len(frame))
    slices = evaluate_losses(losses, frame, cells=1).slices
    slice_mask = compute_rule_mask(slices["rule"][0], frame)
    assert (len(slices), slices["count"][0]) == (1, slice_mask.sum())
    assert compute_jaccard(slice_mask, compute_rule_mask(rule, frame)) > 0.96


def test_coarse_and_fine_condition_weights_sum_to_one():
    column = bin_column("c", NOISE, np.arange(300), np.ones(SIZE, bool), 10)
    assert sum(
        conditions.weight * len(conditions.texts) for conditions in (column, column.refine())
    ) == pytest.approx(1)


def test_slices_are_sorted_by_explained_loss():
    large_slice, high_loss_slice = (
        compute_rule_mask('smoker == "no"'),
        compute_rule_mask("site == 1 and bmi is missing"),
    )
    slices = evaluate_losses(np.select([high_loss_slice, large_slice], [1, 0.2], 0.05) > NOISE).slices
    assert slices["rule"] == ['smoker == "no"', "bmi is missing and site == 1"]


@pytest.mark.slow
@pytest.mark.parametrize("is_continuous", [False, True])
def test_noise_has_no_slices(is_continuous):
    for seed in range(10):
        losses = np.random.default_rng(seed).beta(0.3, 1, SIZE)
        report = evaluate_losses(losses if is_continuous else losses > 0.6, loss_range=(0, 1))
        assert not report.slices
    assert "No slice by the 7 columns is surely worse" in str(report)


def test_slices_of_continuous_and_unbounded_losses():
    losses = 10 + RNG.exponential(np.where(FRAME.flag, 1.5, 1))
    slices = evaluate_losses(losses, loss_range=(10, 40)).slices
    assert slices["rule"] == ["flag == True"]
    assert 11.15 < slices["lower"][0] < 11.5 < slices["upper"][0] < 12.2
    report = evaluate_losses(losses, loss_range=(0, np.inf))
    loss_threshold = float(report.error_analysis.measure.rpartition(" ")[2])
    assert report.slices["rule"] == ["flag == True"]
    assert report.slices["loss"][0] == pytest.approx((losses[FRAME.flag] > loss_threshold).mean())


def test_groups_prevent_false_slices_from_repeated_rows():
    rows = np.repeat(np.arange(400), 10)
    losses, options = (NOISE < 0.3)[rows], {"inputs": RNG.random((SIZE, 1)), "columns": FRAME.iloc[rows]}
    assert evaluate_losses(losses, **options).slices
    assert not evaluate_losses(losses, groups=rows, **options).slices
    assert evaluate_losses(make_slice_losses("flag")[rows], groups=rows, **options).slices["rule"] == [
        "flag == True"
    ]


NUMERIC_FRAME = FRAME[["age", "bmi"]].fillna(30).assign(other=RNG.random(SIZE))
LOSSES = make_slice_losses("age > 66.5")


@pytest.mark.parametrize(
    ("inputs", "columns"),
    [
        (pl.DataFrame(NUMERIC_FRAME.to_dict("list")), None),
        (NUMERIC_FRAME.convert_dtypes(), None),
        (NUMERIC_FRAME.assign(more=1), ["age", "bmi", "other"]),
        (NUMERIC_FRAME.to_numpy(), ["age", "bmi", "other"]),
        (torch.tensor(NUMERIC_FRAME.to_numpy()).float(), NUMERIC_FRAME.columns),
        (FRAME.note.tolist(), NUMERIC_FRAME.set_axis(range(SIZE, 0, -1))),
        (torch.rand(SIZE, 1, 2, 2), pl.DataFrame(NUMERIC_FRAME.to_dict("list"))),
    ],
)
def test_column_formats_give_equal_slices(inputs, columns):
    assert (
        evaluate_losses(LOSSES, inputs, columns=columns, batch_size=300).slices
        == evaluate_losses(LOSSES, NUMERIC_FRAME).slices
    )


AGE = FRAME.age.to_numpy()
DAYS = pd.Timestamp("2020-01-01") + pd.to_timedelta(AGE, "D")


@pytest.mark.parametrize(
    ("values", "rule"),
    [
        (pd.Series(AGE, dtype=object).mask(NOISE > 0.99, pd.NA), "c > 66.5"),
        ([Decimal(int(age)) for age in AGE], "c > 66.5"),
        (pl.Series(AGE).cast(pl.Int128), "c > 66.5"),
        (DAYS.date, 'c > "2020-03-07"'),
        (DAYS.tz_localize("Asia/Tokyo"), 'c > "2020-03-07"'),
        (pd.to_timedelta(AGE, "D"), 'c > "66 days"'),
        (np.float32(0.1) * (AGE > 66), "c == 0.1"),
        (AGE.clip(65, 67) * 2.6e306, "c > 1.729e+308"),
        (pd.Series(np.where(AGE > 66, "\udc80", "a"), dtype=object), r'c == "\udc80"'),
        (pd.Series([pd.NaT if age > 66 else ["a"] for age in AGE], dtype=object), "c is missing"),
    ],
)
def test_rule_formats_threshold_for_each_dtype(values, rule):
    # Three ages, so that a cut falls between 66 and 67.
    rows = np.flatnonzero(np.isin(np.resize(AGE, 5 * SIZE), [65, 66, 67])) % SIZE
    frame = (
        pl.DataFrame({"c": values})[rows]
        if isinstance(values, pl.Series)
        else pd.DataFrame({"c": values}).iloc[rows]
    )
    report = evaluate_losses(AGE[rows] > 66, np.arange(len(rows))[:, None], columns=frame)
    assert report.slices["rule"][0] == rule


def test_object_arrays_and_unnamed_frames_use_column_indices():
    for inputs in (FRAME[["age", "smoker", "note"]].to_numpy(), pd.DataFrame(NUMERIC_FRAME.to_numpy())):
        assert evaluate_losses(LOSSES, inputs).slices["rule"][0].startswith("x[0] > 6")


@pytest.mark.parametrize("column_type", ["float32", "fractions of a second"])
def test_slice_count_matches_rule_at_boundary_values(column_type):
    for seed in range(10):
        values = np.random.default_rng(seed).normal(27, 9, SIZE).round(1)
        frame = pd.DataFrame(
            {"c": values if column_type == "float32" else pd.to_datetime(10 * values + NOISE, unit="s")}
        )
        columns = frame.astype("float32") if column_type == "float32" else frame
        slices = evaluate_losses(
            np.where(values > 36, 0.6, 0.08) > NOISE[::-1], NOISE[:, None], columns=columns
        ).slices
        assert slices["count"][0] == compute_rule_mask(slices["rule"][0], frame).sum()


def test_array_columns_are_numbered_unless_too_many():
    assert evaluate_losses(LOSSES, NUMERIC_FRAME.to_numpy()).slices["rule"][0].startswith("x[0] > 6")
    assert "Pass columns=" in str(evaluate_losses(LOSSES, RNG.random((SIZE, 101))))


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (["age", "height"], "neither keys or columns"),
        (FRAME[:50], "columns has 50 entries"),
        (pd.DataFrame(np.zeros((SIZE, 101))), "at most 100 columns"),
        (np.zeros((SIZE, 2)), "distinct names, or a data frame"),
    ],
)
def test_invalid_columns_raise(columns, message):
    with pytest.raises(ValueError, match=message):
        evaluate_losses(LOSSES, columns=columns)


TRUE_LABELS = RNG.integers(4, size=SIZE)
LOGITS = torch.tensor(
    2 * np.eye(4)[np.where((TRUE_LABELS == 2) & (NOISE < 0.5), 1, TRUE_LABELS)]
    + 0.6 * RNG.normal(size=(SIZE, 4))
)
CLASS_NAMES = ["ant", "bee", "<i>cat</i>", "dog"]


def evaluate_classifier(**options):
    """Return the report of a four-class classifier that predicts class 1 for half of class 2."""
    return lb.evaluate(
        nn.Flatten(),
        None,
        (LOGITS.view(-1, 1, 2, 2), TRUE_LABELS),
        cells=lb.Labels(CLASS_NAMES),
        progress=False,
        **options,
    )


def test_classes_and_confusions():
    report, counts = evaluate_classifier(), confusion_matrix(TRUE_LABELS, LOGITS.argmax(1))
    classes, confusions, total = report.classes, report.confusions, counts[2].sum()
    assert (classes["class"][0], classes["wrong"][0]) == (CLASS_NAMES[2], total - counts[2, 2])
    assert classes["surely_worse"] == [True, False, False, False]
    assert report.slices["rule"] == ['true class == "<i>cat</i>"']
    assert [confusions[name][0] for name in ("true", "predicted", "count")] == [
        CLASS_NAMES[2],
        "bee",
        counts[2, 1],
    ]
    interval = stats.binomtest(counts[2, 1], total).proportion_ci(1 - 0.05 / 3 / 16)
    assert (confusions["lower"][0], confusions["upper"][0]) == pytest.approx(interval)
    assert confusions["count"].sum() == counts.sum() - counts.trace()
    error_confidences = (
        LOGITS.softmax(1).max(1).values.numpy() * (TRUE_LABELS == 2) * (LOGITS.argmax(1).numpy() != 2)
    )
    assert (
        classes["examples"][0] == report.cells["examples"][2] == np.argsort(-error_confidences)[:8].tolist()
    )
    assert len(str(report).splitlines()) <= 10
    assert (
        max(
            len(line)
            for table in (classes, confusions, report.cells, report.slices)
            for line in str(table).splitlines()
        )
        <= 100
    )


def test_plots_label_only_significant_cells_and_caption_errors():
    report = evaluate_classifier()
    assert [text.get_text() for text in report.plot("cells").axes[0].texts] == [CLASS_NAMES[2]]
    grid = report.plot_examples(k=1).axes[0]
    example_index = report.classes["examples"][0][0]
    assert grid.texts[0].get_text() == f"{CLASS_NAMES[2]}\nas {CLASS_NAMES[LOGITS[example_index].argmax()]}"
    assert grid.images[0].get_array()[::48, ::48, 0].argmax() == LOGITS[example_index].argmax()


def test_class_with_metadata_is_slice_but_decision_boundary_is_not():
    is_error = np.where((TRUE_LABELS == 3) & FRAME.flag, 0.7, 0.1) > NOISE
    report = lb.evaluate(
        lambda x: x[:, 0, 0].astype(int),
        None,
        (np.c_[(TRUE_LABELS + is_error) % 4, NOISE][:, None], TRUE_LABELS),
        columns=FRAME,
        progress=False,
    )
    assert report.slices["rule"] == ["flag == True and true class == 3"]
    noisy_labels = (FRAME.age > 50) ^ (NOISE < 0.15)
    assert not lb.evaluate(
        lambda x: (x.age > 50).to_numpy(), None, (FRAME, noisy_labels), progress=False
    ).slices
    images = np.c_[FRAME.age, NOISE][:, None]
    assert not lb.evaluate(
        lambda x: x[:, 0, 0] > 50, None, (images, noisy_labels), columns=FRAME, progress=False
    ).slices


def test_label_column_does_not_make_decision_boundary_a_slice():
    labels = ((FRAME.age > 50) ^ (NOISE < 0.15)).to_numpy()
    columns = FRAME.assign(outcome=np.where(labels, "ill", "well"))
    assert not lb.evaluate(
        lambda x: (x.age > 50).to_numpy(), None, (FRAME, labels), columns=columns, progress=False
    ).slices


def test_confusion_intervals_account_for_unobserved_labels():
    """Each rare label has probability 1e-7, below the lower limit of an interval corrected only for observed labels."""
    labels, rare_predictions = (
        TRUE_LABELS[:200] % 2,
        np.where(NOISE[:200] < 0.1, RNG.integers(2, 10**6, 200), -1),
    )
    inputs = np.c_[np.where(rare_predictions < 0, labels, rare_predictions), NOISE[:200]]
    report = lb.evaluate(
        lambda x: [f"{label:.0f}" for label in x[:, 0]], None, (inputs, labels.astype(str)), progress=False
    )
    assert len(report.confusions) == (rare_predictions >= 0).sum()
    assert not report.confusions["lower"].any()
    in_first_class = labels == int(report.confusions["true"][0])
    assert report.confusions["upper"][0] == pytest.approx(
        reference.clopper_pearson(
            (rare_predictions[in_first_class] >= 0).sum(), in_first_class.sum(), 0.05 / 6 / 4
        )
    )


def test_findings_round_trip_and_are_absent_in_version_1():
    report = evaluate_classifier(columns=FRAME)
    for loaded in (lb.BoundReport.from_json(report.to_json()), pickle.loads(pickle.dumps(report))):
        assert (loaded.error_analysis, str(loaded)) == (report.error_analysis, str(report))
    version_1_report = lb.BoundReport.from_json(Path(__file__).parents[1] / "fixtures/report_v1.json")
    assert "holds no search for slices" in str(version_1_report)
    assert "at most 0.4266" in version_1_report.to_html()
    document = json.loads(report.to_json())
    del document["findings"]["slices"]["rule"]
    with pytest.raises(ValueError, match="lacks 'rule'"):
        lb.BoundReport.from_dict(document)


X = torch.randn(SIZE, 6, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0] > 0).long() ^ torch.tensor(make_slice_losses('smoker == "yes"') & (NOISE > 0.08))


class DictBatchNet(Net):
    def training_step(self, batch, batch_idx):
        return super().training_step([batch["x"], batch["y"]], batch_idx)

    validation_step = test_step = training_step


@pytest.mark.slow
@pytest.mark.parametrize("column_source", ["the whole frame", "its own frame", "keys", "a stream"])
def test_callback_searches_slices_lazily(column_source):
    dataset = StackDataset(x=X, y=Y, smoker=FRAME.smoker.tolist())
    rows = np.random.default_rng(1).permutation(SIZE)
    train, val, test = (Subset(dataset, part.tolist()) for part in np.split(rows, [1000, 3000]))
    columns = {"the whole frame": FRAME, "its own frame": FRAME.iloc[rows[1000:3000]]}.get(
        column_source, ["smoker"]
    )
    val = make_loader(
        StreamDataset(val) if column_source == "a stream" else val, 500, shuffle=column_source == "keys"
    )
    bounds, model, trainer = fit(
        lb.GeneralizationBounds(columns=columns), DictBatchNet(), make_loader(train), val
    )
    trainer.save_checkpoint("last.ckpt")
    assert not bounds.report.lazy_error_analysis.is_computed
    slice_indices = rows[1000:3000][FRAME.smoker.iloc[rows[1000:3000]] == "yes"]
    slices = bounds.report.slices
    assert (slices["rule"], slices["count"]) == (['smoker == "yes"'], [len(slice_indices)])
    assert slices["loss"][0] == pytest.approx(
        (model(X[slice_indices]).argmax(1) != Y[slice_indices]).double().mean().item()
    )
    trainer.test(model, make_loader(test, 500), verbose=False)
    assert bounds.test_report.slices["rule"] == (
        [] if column_source == "its own frame" else ['smoker == "yes"']
    )


@pytest.mark.slow
def test_checkpoint_with_100_000_cells_is_small():
    size = 100_000
    data = TensorDataset(torch.rand(size, 6), torch.randint(3, (size,)))
    cells = lb.Cells(lambda x: (x[:, 0] * size).long().clamp(0, size - 1), size)
    bounds, _, trainer = fit(
        lb.GeneralizationBounds(cells=cells), val=make_loader(data, 20_000), max_epochs=3
    )
    trainer.save_checkpoint("last.ckpt")
    assert Path("last.ckpt").stat().st_size < 3e6
    resumed = fit(
        lb.GeneralizationBounds(cells=cells),
        val=make_loader(data, 20_000),
        max_epochs=3,
        ckpt_path="last.ckpt",
    )[0]
    assert resumed.best_report == bounds.best_report
