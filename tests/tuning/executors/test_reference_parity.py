"""Every executor gives the fold scores, and the refit the weights, of real Trainers that are run by hand."""

import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import lightning_bounds as lb
from tests.tuning.helpers import programs
from tests.tuning.helpers.models import build_seeded, fit_with_selection, get_job_group

pytestmark = pytest.mark.slow

SPACE = lb.Grid(lr=[0.02, 0.06])
# These replace the weights in ways that conflict with one another.
AVERAGING_FEATURES = [
    programs.add_module_ema,
    programs.add_weight_averaging,
    programs.add_stochastic_weight_averaging,
]


def assert_matches_trainers(features, **options):
    program = programs.create_program(features)
    selection = fit_with_selection(
        SPACE,
        build_seeded(program.module_class),
        DataLoader(program.dataset, 16),
        callbacks=program.callbacks,
        trainer={"max_epochs": programs.EPOCH_COUNT},
        cv=2,
        **options,
    )
    expected = [programs.cross_validate_by_hand(features, candidate, 2) for candidate in SPACE]
    np.testing.assert_allclose(selection.result.fold_risks, expected, rtol=2e-4)
    _, trainer = programs.fit_by_hand(features, selection.result.best)
    torch.testing.assert_close(selection.module.state_dict(), trainer.lightning_module.state_dict())
    return selection


@pytest.mark.parametrize("feature", programs.FEATURES)
def test_each_feature_matches_trainers(feature):
    assert_matches_trainers([feature])


@pytest.mark.parametrize("seed", range(12))
def test_random_combinations_match_trainers(seed):
    rng = random.Random(seed)
    features = rng.sample([feature for feature in programs.FEATURES if feature not in AVERAGING_FEATURES], 3)
    features += rng.sample(AVERAGING_FEATURES, rng.randrange(2))
    options = [{"stacked": False}, {"score": "val_loss"}, {}, {"n_jobs": 2}][
        seed % 4 if seed < 8 else seed % 3
    ]
    assert_matches_trainers(features, **options)


@pytest.mark.parametrize("score", ["loss", "val_loss"])
@pytest.mark.parametrize(
    "feature", [programs.add_nothing, programs.add_logging_hook, programs.add_validation_start_hook]
)
def test_stacks_match_trainers(feature, score):
    assert get_job_group(assert_matches_trainers([feature], score=score, stacked=True)).executor == "stacked"


@pytest.mark.parametrize("feature", [programs.add_validation_start_hook, programs.add_weight_averaging])
def test_pruning_scores_inside_validation_hooks(feature):
    program = programs.create_program([feature])
    space = lb.Grid(lr=[0.2, 0.1, 0.05, 0.01, 0.003, 0.001])
    result = fit_with_selection(
        space,
        build_seeded(program.module_class),
        DataLoader(program.dataset, 16),
        callbacks=program.callbacks,
        trainer={"max_epochs": 3 * programs.EPOCH_COUNT},
        cv=2,
        search=lb.selection.Halving(checks=1),
    ).result
    pruned = {row: stop for row, stop in result.stopped.items() if stop.trained < 1}
    assert pruned
    for row, stop in pruned.items():
        expected = programs.cross_validate_by_hand([feature], result.nodes[row], 2)[0]
        assert stop.risk == pytest.approx(expected, rel=2e-4)
