"""Tests of fold scoring: logged scores, traced losses, and removal of the training augmentation."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch.utils import data

import lightning_bounds as lb
from tests.tuning.helpers.models import (
    Regressor,
    build_seeded,
    create_dataset,
    create_loader,
    cross_validate_manually,
    fit_with_selection,
    pl,
)

RATES = lb.Grid(lr=[0.1, 0.001])


class MetricLoggingRegressor(Regressor):
    def __init__(self, lr=0.1):
        super().__init__(lr=lr)
        self.error, self.best = torchmetrics.MeanSquaredError(), torchmetrics.MaxMetric()

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.error(self(batch[0]), batch[1])

    def on_validation_epoch_end(self):
        self.best(1 - self.error.compute())
        self.error.reset()
        self.log("best_fit", self.best.compute())


@pytest.mark.parametrize("stacked", [True, False])
@pytest.mark.slow
def test_logged_score_in_min_and_max_mode(stacked):
    expected = np.array(
        [cross_validate_manually(build_seeded(**candidate), create_dataset()) for candidate in RATES]
    )
    minimized = fit_with_selection(
        RATES, build_seeded(MetricLoggingRegressor), score="val_loss", stacked=stacked
    ).result
    maximized = fit_with_selection(
        RATES, build_seeded(MetricLoggingRegressor), score="best_fit", mode="max", stacked=stacked
    ).result
    np.testing.assert_allclose(minimized.fold_risks, expected, rtol=1e-4)
    np.testing.assert_allclose(maximized.fold_risks, expected - 1, atol=1e-4)
    assert maximized.score == pytest.approx(1 - expected[0].mean(), abs=1e-4)
    assert minimized.best == maximized.best == {"lr": 0.1}
    assert (minimized.loss, maximized.loss, minimized.interval) == ("val_loss", "best_fit", None)


def test_mode_is_inferred_from_monitor_and_never_defaults_to_max():
    early_stopping = pl.callbacks.EarlyStopping("best_fit", mode="max")
    assert fit_with_selection(
        RATES,
        build_seeded(MetricLoggingRegressor),
        create_loader(),
        create_loader(seed=1),
        score="best_fit",
        callbacks=[early_stopping],
    ).result.best == {"lr": 0.1}
    with pytest.raises(ValueError, match="whether a larger best_fit is better"):
        fit_with_selection(RATES, build_seeded(MetricLoggingRegressor), score="best_fit")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"score": "valid_loss"}, r"not logged in validation, where the module logs \['val_loss'\]"),
        ({"score": "val_loss", "mode": "up"}, "mode must be one of min, max"),
        ({"mode": "max"}, "score='loss' is always minimized"),
    ],
)
def test_invalid_score_options_are_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        fit_with_selection(RATES, **options)


class Autoencoder(pl.LightningModule):
    def __init__(self, width=2):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(3, width), torch.nn.Linear(width, 3))

    def training_step(self, x):
        return (self.net(x) - x).norm(dim=1).mean()

    def validation_step(self, x):
        self.log("reconstruction_error", self.training_step(x))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05)


@pytest.mark.parametrize(
    ("space", "best"), [(lb.Grid(width=[1, 4]), {"width": 4}), (lb.Subsets(3, always=[0]), (0, 1, 2))]
)
@pytest.mark.slow
def test_autoencoder_is_scored_by_logged_loss(space, best):
    train = data.DataLoader(create_dataset().tensors[0], 8)
    selection = fit_with_selection(
        space, build_seeded(Autoencoder), train, score="reconstruction_error", trainer={"max_epochs": 8}
    )
    assert selection.result.best == best
    with pytest.raises(
        ValueError, match="Cannot see what validation_step scores.*\n.* pass it as score="
    ) as error_info:
        fit_with_selection(space, build_seeded(Autoencoder), train, loss="auto")
    assert str(error_info.value).count("step=") == 1


def test_density_model_that_saves_samples_is_scored_by_logged_key(tmp_path):
    class DensityModel(Autoencoder):
        def forward(self, x):
            return self.training_step([x])

        def training_step(self, batch):
            return super().training_step(batch[0])

        def validation_step(self, batch):
            self.log("val_bpd", self(batch[0]))

        def on_validation_end(self):
            torch.save(self.state_dict(), Path(self.logger.log_dir) / "samples.pt")

    options = {"trainer": {"logger": pl.loggers.CSVLogger(tmp_path)}}
    assert fit_with_selection(RATES, build_seeded(DensityModel), score="val_bpd", **options).result.best == {
        "lr": 0.1
    }
    with pytest.raises(ValueError, match="pass it as score="):
        fit_with_selection(RATES, build_seeded(DensityModel), loss="auto")


def add_noise(x):
    return x + 5 * torch.randn(3)


class AugmentedDataset(data.Dataset):
    """Dataset whose `train` flag enables augmentation. If `by_switch` is set, the rows are `by_switch[train]`."""

    def __init__(self, rows, transform=None, train=False, by_switch=None):
        self.rows, self.transform, self.train, self.by_switch = rows, transform, train, by_switch

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, row):
        x, y = (self.by_switch[self.train] if self.by_switch else self.rows)[row]
        x = x if self.transform is None else self.transform(x)
        return add_noise(x) if self.train else x, y


TRAIN_ROWS, VALIDATION_ROWS = create_dataset(), create_dataset(seed=1)


def run_search(train, validation, **options):
    loaders = data.DataLoader(train, 16), data.DataLoader(validation, 16)
    return fit_with_selection(lb.Grid(lr=[0.1]), None, *loaders, **options).result


@pytest.mark.parametrize(
    ("train", "validation"),
    [
        (AugmentedDataset(TRAIN_ROWS, add_noise), AugmentedDataset(VALIDATION_ROWS)),
        (AugmentedDataset(TRAIN_ROWS, add_noise), AugmentedDataset(VALIDATION_ROWS, torch.clone)),
        (AugmentedDataset(TRAIN_ROWS, train=True), AugmentedDataset(VALIDATION_ROWS)),
        (
            data.Subset(AugmentedDataset(TRAIN_ROWS, add_noise), range(61)),
            data.Subset(AugmentedDataset(VALIDATION_ROWS), range(20)),
        ),
        (
            AugmentedDataset(data.Subset(TRAIN_ROWS, range(61)), add_noise),
            AugmentedDataset(data.Subset(VALIDATION_ROWS, range(20))),
        ),
        (
            data.ConcatDataset(
                [
                    AugmentedDataset(data.Subset(TRAIN_ROWS, part), add_noise)
                    for part in (range(30), range(30, 61))
                ]
            ),
            AugmentedDataset(VALIDATION_ROWS),
        ),
    ],
)
@pytest.mark.slow
def test_augmentation_is_removed_using_validation_dataset(train, validation):
    result = run_search(train, validation)
    assert (
        result.fold_risks.tolist() == run_search(train, validation, train_data=TRAIN_ROWS).fold_risks.tolist()
    )
    assert any("without the training augmentation" in note for note in result.notes)


@pytest.mark.parametrize(
    ("train", "validation"),
    [
        (AugmentedDataset(TRAIN_ROWS, add_noise), VALIDATION_ROWS),
        (AugmentedDataset(TRAIN_ROWS, add_noise), AugmentedDataset(VALIDATION_ROWS, add_noise)),
        (
            AugmentedDataset(TRAIN_ROWS, train=True, by_switch=[VALIDATION_ROWS, TRAIN_ROWS]),
            AugmentedDataset(VALIDATION_ROWS, by_switch=[VALIDATION_ROWS, TRAIN_ROWS]),
        ),
    ],
)
@pytest.mark.slow
def test_unremovable_augmentation_adds_note_and_scores_no_validation_row(train, validation):
    result = run_search(train, validation)
    assert result.fold_risks.tolist() == run_search(train, validation, train_data=train).fold_risks.tolist()
    assert any("Pass train_data=" in note for note in result.notes)


class Classifier(pl.LightningModule):
    def __init__(self, lr=0.1, width=8):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(3, width), nn.ReLU(), nn.Linear(width, 1), nn.Flatten(0))

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        return F.binary_cross_entropy_with_logits(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.lr)


class NormalizingClassifier(Classifier):
    def training_step(self, batch, batch_idx):
        return super().training_step(((batch[0] - 100) / 10, batch[1]), batch_idx)


class ValidatingNormalizingClassifier(NormalizingClassifier):
    validation_step = NormalizingClassifier.training_step


class ProbabilityClassifier(Classifier):
    def forward(self, x):
        return self.net(x).sigmoid()

    def training_step(self, batch, batch_idx):
        return F.binary_cross_entropy(self(batch[0]), batch[1])


def create_binary_loader(transform=lambda x: x):
    x, y = create_dataset(150).tensors
    return data.DataLoader(data.TensorDataset(transform(x), (y > 0).float()), 25)


@pytest.mark.parametrize("stacked", [True, False])
@pytest.mark.parametrize(("space", "best"), [(lb.Subsets(3, max_size=2), (0, 2)), (RATES, {"lr": 0.1})])
@pytest.mark.parametrize(
    "module_class", [NormalizingClassifier, ValidatingNormalizingClassifier, ProbabilityClassifier]
)
@pytest.mark.slow
def test_scoring_follows_preprocessing_in_steps(module_class, space, best, stacked):
    train = (
        create_binary_loader()
        if module_class is ProbabilityClassifier
        else create_binary_loader(lambda x: 10 * x + 100)
    )
    result = fit_with_selection(space, build_seeded(module_class), train, loss="auto", stacked=stacked).result
    reference = fit_with_selection(
        space, build_seeded(Classifier), create_binary_loader(), loss="zero_one"
    ).result
    np.testing.assert_allclose(result.fold_risks, reference.fold_risks, atol=0.021)
    assert (result.best, result.loss) == (best, "zero_one")
    assert result.interval[0] <= result.risk < 0.2


def test_mask_check_follows_preprocessing_in_step():
    class RowNormalizingClassifier(Classifier):
        def training_step(self, batch, batch_idx):
            return super().training_step((F.normalize(batch[0]), batch[1]), batch_idx)

    with pytest.raises(ValueError, match="still reach the output by another path"):
        fit_with_selection(lb.Subsets(3), RowNormalizingClassifier(), create_binary_loader(), loss="auto")


def test_auto_loss_requires_same_criterion_for_all_candidates():
    class CriterionRegressor(Regressor):
        def __init__(self, criterion=F.mse_loss):
            super().__init__()
            self.criterion = criterion

        def validation_step(self, batch, batch_idx):
            return self.criterion(self(batch[0]), batch[1])

        training_step = validation_step

    result = fit_with_selection(RATES, loss="auto").result
    assert result.loss == "squared_error"
    assert result.fold_risks[0] == pytest.approx(
        cross_validate_manually(build_seeded(), create_dataset()), rel=1e-4
    )
    space = lb.Grid(criterion=[F.mse_loss, F.l1_loss])
    with pytest.raises(ValueError, match="squared_error and another's absolute_error.*loss="):
        fit_with_selection(space, CriterionRegressor(), loss="auto")
    assert fit_with_selection(space, build_seeded(CriterionRegressor)).result.fold_risks[0] == pytest.approx(
        result.fold_risks[0], rel=1e-4
    )


def test_boolean_step_has_unit_loss_range():
    def is_wrong(module, batch):
        return (module(batch[0]) > 0) != batch[1]

    named = fit_with_selection(
        RATES, build_seeded(Classifier), create_binary_loader(), loss="zero_one"
    ).result
    assert (
        fit_with_selection(
            RATES, build_seeded(Classifier), create_binary_loader(), loss="auto", step=is_wrong
        ).result.interval
        == named.interval
    )


@pytest.mark.slow
def test_no_interval_for_batch_dependent_loss():
    class BatchCenteringClassifier(Classifier):
        def forward(self, x):
            return self.net(x - x.mean(0))

    result = fit_with_selection(
        RATES, build_seeded(BatchCenteringClassifier), create_binary_loader(), loss="auto"
    ).result
    assert result.interval is None
    assert "depends on the other rows of its batch" in result.notes[0]


def test_warns_if_all_candidates_tie(recwarn):
    tiny_rates = lb.Grid(lr=[1e-5, 1e-4])
    with pytest.warns(UserWarning, match="All 2 nodes have the same risk"):
        fit_with_selection(
            tiny_rates,
            build_seeded(Classifier),
            create_binary_loader(),
            loss="auto",
            trainer={"max_epochs": 1},
        )
    finer = fit_with_selection(
        tiny_rates,
        build_seeded(Classifier),
        create_binary_loader(),
        loss="cross_entropy",
        trainer={"max_epochs": 1},
    )
    assert finer.result.best == {"lr": 1e-4}
    assert not [warning for warning in recwarn if "the same risk" in str(warning.message)]
