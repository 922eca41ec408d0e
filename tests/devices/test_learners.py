"""Tests that every learner accepts CUDA or MPS tensors, and selects the same model as on the CPU."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge
from sklearn.model_selection import ShuffleSplit

import lightning_bounds as lb
from lightning_bounds.data._arrays import to_numpy

GENERATOR = torch.Generator().manual_seed(0)
X = torch.randn(60, 3, generator=GENERATOR)
Y = X[:, 0] + X[:, 1] + 0.1 * torch.randn(60, generator=GENERATOR)
WEIGHTS = torch.rand(60, generator=GENERATOR)
POINTS = torch.arange(60) % 4


def compute_absolute_error(preds, target):
    return (preds - target).abs()


def fit_target_mean(candidate, X, y):
    return lambda inputs: y.mean().expand(len(inputs)) * len(candidate) / 3


CASES = {
    "subsets": (lb.Subsets(3), lb.LeastSquares(), X, Y, {}),
    "partitions": (lb.Partitions(3), lb.LeastSquares(fit_intercept=False), X, Y, {}),
    "collinear": (lb.Subsets(4), lb.LeastSquares(), X[:, [0, 1, 2, 0]], X[:, :2] + Y[:, None], {}),
    "named loss": (lb.Subsets(3), lb.LeastSquares(), X, Y, {"loss": "absolute_error"}),
    "own loss": (lb.Subsets(3), lb.LeastSquares(), X, Y, {"loss": compute_absolute_error}),
    "splitter": (lb.Subsets(3), lb.LeastSquares(), X, Y, {"cv": ShuffleSplit(2, random_state=0)}),
    "groups": (lb.Subsets(3), lb.LeastSquares(), X, Y, {"groups": torch.arange(60) // 3}),
    "weights": (
        lb.Subsets(3),
        lb.LeastSquares(),
        X,
        Y,
        {"sample_weight": WEIGHTS, "loss": compute_absolute_error},
    ),
    "vote": (lb.Partitions(4), lb.MajorityVote(), POINTS, POINTS % 2, {"sample_weight": WEIGHTS}),
    "estimator": (lb.Subsets(3), Ridge(), X, Y, {}),
    "grid": (lb.Grid(alpha=[0.1, 100.0]), Ridge(), X, Y, {"sample_weight": WEIGHTS}),
    "function": (lb.Subsets(3), fit_target_mean, X, Y, {"loss": "squared_error"}),
}


@pytest.fixture
def deterministic():
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(before)


@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize("name", CASES)
def test_learner_matches_cpu(device, name):
    def select_and_predict(target_device):
        space, learner, inputs, targets, options = CASES[name]
        options = {
            key: value.to(target_device) if torch.is_tensor(value) else value
            for key, value in options.items()
        }
        result = lb.select_model(
            space, learner, inputs.to(target_device), targets.to(target_device), **options
        )
        return result, result.predict(inputs.to(target_device))

    (actual, predictions), (expected, cpu_predictions) = (
        select_and_predict(device.device),
        select_and_predict("cpu"),
    )
    assert (actual.best, actual.risk) == (expected.best, pytest.approx(expected.risk))
    np.testing.assert_allclose(to_numpy(predictions), to_numpy(cpu_predictions), rtol=1e-5, atol=1e-6)
    if torch.is_tensor(cpu_predictions):
        assert predictions.device == device.device


def test_estimator_precision_is_independent_of_device(device):
    def compute_risks(inputs, targets):
        return lb.select_model(lb.Subsets(3), Ridge(), inputs, targets).fold_risks.tolist()

    assert compute_risks(X.to(device.device), Y.to(device.device)) == compute_risks(X, Y)


@pytest.mark.parametrize("inputs", [X, X.double().numpy()])
def test_least_squares_uses_requested_device_if_it_supports_float64(device, inputs):
    result = lb.select_model(lb.Subsets(3), lb.LeastSquares(device=device.device_type), inputs, Y)
    assert result.risk == pytest.approx(lb.select_model(lb.Subsets(3), lb.LeastSquares(), inputs, Y).risk)
    assert (device.calls["linalg_qr"] > 0) == (device.device_type == "cuda")
