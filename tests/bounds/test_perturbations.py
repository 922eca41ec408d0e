"""Tests of `perturbations=` in `evaluate` and `compare`."""

import random
from collections import namedtuple
from functools import partial
from queue import SimpleQueue

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from scipy import stats
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.utils.data import DataLoader, StackDataset, TensorDataset
from torchvision.transforms import v2

import lightning_bounds as lb
from tests import reference
from tests.callbacks.bounds.helpers import Net, StreamDataset, count_network_rows, make_blobs

X, Y = make_blobs(300, 5).tensors
GLOBAL_GENERATOR = np.random.default_rng(0)
DISTRIBUTION = stats.uniform()
DISTRIBUTION.random_state = GLOBAL_GENERATOR


def make_model():
    model = nn.Linear(6, 3)
    model.load_state_dict({"weight": torch.eye(3, 6), "bias": torch.zeros(3)})
    return model


def evaluate(perturbations, model=None, data=(X, Y), **settings):
    model = make_model() if model is None else model
    return lb.evaluate(model, None, data, perturbations=perturbations, progress=False, **settings)


def compute_errors(x, y=Y):
    return (x[:, :3].argmax(1) != y).double().numpy()


def shift_feature(x):
    return x + torch.tensor([1.5, 0, 0, 0, 0, 0])


def attack_fgsm(module, batch, epsilon=0.3):
    x, y = batch
    x.requires_grad_()
    module.zero_grad()
    F.cross_entropy(module(x), y).backward()
    return x + epsilon * x.grad.sign()


def compute_fgsm_inputs(epsilon=0.3):
    """Return the FGSM inputs of `make_model`, whose gradient is the softmax minus the one-hot label."""
    return X + epsilon * F.pad(1 - 2 * F.one_hot(Y), (0, 3))


def test_bounds_equal_clopper_pearson():
    report = evaluate({"shift": shift_feature, "negate": torch.neg, "fgsm": attack_fgsm}, delta=0.1)
    clean, bounds = compute_errors(X), [report.risk_bound]
    for name, inputs in {"shift": shift_feature(X), "negate": -X, "fgsm": compute_fgsm_inputs()}.items():
        errors = compute_errors(inputs)
        for quantity, values in [("risk", errors), ("sensitivity", abs(errors - clean))]:
            expected = reference.clopper_pearson(values.sum(), len(values), 0.1)
            assert report[f"perturbed/{name}/{quantity}_bound"] == pytest.approx(expected)
            assert report[f"estimate/perturbed/{name}/{quantity}"] == pytest.approx(values.mean())
        bounds.append(report[f"perturbed/{name}/risk_bound"])
    assert report["robust_risk_bound"] == max(bounds)
    assert report.perturbations["perturbation"] == ["shift", "negate", "fgsm"]
    assert report.perturbations["risk_bound"].tolist() == bounds[1:]
    assert report.metrics == report.cautions == []


def test_cell_bounds_share_delta():
    report = evaluate({"shift": shift_feature}, cells=lb.Labels(3))
    errors = compute_errors(shift_feature(X))
    for quantity, values in [("risk", errors), ("sensitivity", abs(errors - compute_errors(X)))]:
        by_class = [values[label == Y] for label in range(3)]
        expected = [reference.clopper_pearson(part.sum(), len(part), 0.05 / 6) for part in by_class]
        assert report.cells[f"perturbed/shift/{quantity}_bound"] == pytest.approx(expected)
        assert report.cells[f"estimate/perturbed/shift/{quantity}"] == pytest.approx(
            list(map(np.mean, by_class))
        )
    assert report.worst(1, by="estimate/perturbed/shift/risk")["cell"][0] != 0


def test_real_loss_with_groups_equals_gaffke():
    x, y, groups = X[:12, :1].double(), X[:12, 1:2].double(), np.arange(12) // 2
    settings = {"loss": lambda outputs, target: 1 + (outputs - target).abs().sum(1), "loss_range": (1, 3)}
    report = evaluate({"double": lambda x: 2 * x}, torch.clone, (x, y), groups=groups, clip=True, **settings)
    clean, perturbed = ((1 + (scale * x - y).abs()).clamp(1, 3).view(6, 2).numpy() for scale in (1, 2))
    assert report["perturbed/double/risk_bound"] == reference.approx_gaffke(perturbed.mean(1), 0.05, 1, 3)
    expected = reference.approx_gaffke(abs(perturbed - clean).mean(1), 0.05, 0, 2)
    assert report["perturbed/double/sensitivity_bound"] == expected


def test_loss_without_range_gets_estimates():
    report = evaluate({"double": lambda x: 2 * x}, torch.clone, (X[:, :1], X[:, 1:2]), loss="squared_error")
    clean, perturbed = ((scale * X[:, 0] - X[:, 1]) ** 2 for scale in (1, 2))
    assert report.perturbations["risk"] == pytest.approx([perturbed.mean().item()])
    assert report.perturbations["sensitivity"] == pytest.approx([(perturbed - clean).abs().mean().item()])
    assert "robust_risk_bound" not in report.values
    assert "Under perturbations" in report.to_html()


def test_duplicates_count_as_worst_loss():
    data = (torch.cat([X, X[:6]]), torch.cat([Y, Y[:6]]))
    report = evaluate({"scale": lambda x: 2 * x}, data=data)
    assert report.copies >= 6
    assert (
        report["perturbed/scale/sensitivity_bound"]
        > report.copies / 306
        > report["estimate/perturbed/scale/sensitivity"]
    )


class OwnGenerator:
    def __init__(self, generator):
        self.generator = generator

    def __call__(self, x):
        return x if self.generator.random() < 0.5 else -x


def flip_with_global_generator(x):
    return x.neg_() if GLOBAL_GENERATOR.random() < 0.5 else x


RANDOM_FLIPS = {
    "torch": lambda x: x if torch.rand(()) < 0.5 else -x,
    "numpy": lambda x: x if np.random.rand() < 0.5 else -x,
    "python": lambda x: x if random.random() < 0.5 else -x,
    "attribute": OwnGenerator(random.Random(0)),
    "global": flip_with_global_generator,
    "scipy": lambda x: x if DISTRIBUTION.rvs() < 0.5 else -x,
    "attack_scipy": lambda module, batch: batch[0] * (1 if DISTRIBUTION.rvs() < 0.5 else -1),
    "v2": v2.RandomApply([v2.Lambda(torch.neg)]),
    "attack_torch": lambda module, batch: batch[0] * (1 if torch.rand(()) < 0.5 else -1),
    "attack_python": lambda module, batch: batch[0] * random.choice([1, -1]),
    "attack_global": lambda module, batch: flip_with_global_generator(batch[0]),
}


@pytest.mark.parametrize("name", RANDOM_FLIPS)
def test_draws_are_independent_and_repeatable(name):
    """Each flip draws once per call, and causes an error. One draw per batch would give an estimate of 0 or 1."""
    x = 1 + torch.arange(200.0)[:, None]
    states = torch.get_rng_state(), repr(GLOBAL_GENERATOR.bit_generator.state), random.getstate()
    reports = [
        evaluate({name: RANDOM_FLIPS[name]}, torch.clone, (x, x > 0), batch_size=size, cells=1)
        for size in (200, 3)
    ]
    assert 0.38 < reports[0][f"estimate/perturbed/{name}/risk"] < 0.62
    assert reports[0].values == reports[1].values
    assert torch.equal(states[0], torch.get_rng_state())
    assert states[1:] == (repr(GLOBAL_GENERATOR.bit_generator.state), random.getstate())


def record_attack_sizes(attack):
    sizes = SimpleQueue()

    def run_attack(module, batch):
        sizes.put(len(batch[0]))
        return attack(module, *batch)

    evaluate({"attack": run_attack}, batch_size=100)
    return [sizes.get() for _ in range(sizes.qsize())][-1]


@pytest.mark.parametrize(
    ("attack", "expected_size"),
    [
        (lambda module, x, y: attack_fgsm(module, (x, y)), 100),
        (lambda module, x, y: attack_fgsm(module, (x + torch.empty_like(x).uniform_(-0.1, 0.1), y)), 100),
        (lambda module, x, y: x + torch.randn(6), 1),
        (lambda module, x, y: x + torch.randn_like(x)[0], 1),
        (lambda module, x, y: x + torch.tensor(np.random.default_rng().normal(size=6)), 1),
        (lambda module, x, y: x + (torch.randn(7)[:6] if len(x) > 7 else torch.randn_like(x)), 1),
        (lambda module, x, y: x + 1 + 0.1 * x.mean(0), 1),
    ],
    ids=["fgsm", "random start", "shared noise", "first row", "unseeded", "late draw", "batch statistic"],
)
def test_attack_gets_whole_batches_only_if_samples_stay_independent(attack, expected_size):
    assert record_attack_sizes(attack) == expected_size


def test_attack_leaves_model_unchanged():
    def attack(module, batch):
        module.train().requires_grad_()
        module.zero_grad(set_to_none=False)
        inputs = attack_fgsm(module, batch)
        module.requires_grad_(False)
        return inputs

    model = nn.Sequential(make_model(), nn.Dropout()).eval()
    model[0].weight.grad = torch.ones(3, 6)
    with torch.inference_mode():
        report = evaluate({"attack": attack}, model)
    assert report["estimate/val_loss"] == pytest.approx(compute_errors(X).mean())
    assert not any(layer.training for layer in model.modules())
    assert all(weight.requires_grad for weight in model.parameters())
    assert model[0].weight.grad.eq(1).all()
    assert model[0].bias.grad is None


def test_attack_may_return_batch_with_new_targets():
    def flip_both(module, batch):
        return batch[0].flip(1), batch[1].flip(1)

    report = evaluate({"flip": flip_both}, torch.clone, (X, X.abs()), loss="squared_error")
    assert report["estimate/perturbed/flip/sensitivity"] == pytest.approx(0, abs=1e-6)


class DictNet(Net):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.cross_entropy(self(batch["image"].mul_(2)), batch["label"]))


Sample = namedtuple("Sample", ["label", "image"])


class NamedTupleNet(Net):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.cross_entropy(self(batch.image), batch.label))


class ScoreNet(Net):
    def validation_step(self, batch, batch_idx):
        self.log("val_acc", float(np.mean(self(batch[0]).numpy().argmax(1) == batch[1].numpy())))


FORMS = {
    "dict batch modified in place": (
        DictNet(make_model()),
        StackDataset(image=X, label=Y, box=torch.zeros(300, 4)),
        {},
    ),
    "inputs function": (
        make_model(),
        TensorDataset(torch.arange(300), X, Y),
        {
            "inputs": lambda batch: batch[1],
            "step": lambda model, batch: model(batch[1]).argmax(1) != batch[2],
            "loss_range": (0, 1),
        },
    ),
    "named tuple": (NamedTupleNet(make_model()), list(map(Sample, Y, X)), {}),
    "view": (make_model(), (X, Y), {"inputs": lambda batch: batch[0][:, :]}),
    "stream": (make_model(), DataLoader(StreamDataset(TensorDataset(X, Y)), 32), {}),
    "float64": (make_model(), (X.double().numpy(), Y.numpy()), {}),
    "score": (ScoreNet(make_model()), (X, Y), {"score": "val_acc", "loss_range": (0, 1)}),
}


@pytest.mark.parametrize(("model", "data", "settings"), FORMS.values(), ids=FORMS)
def test_input_forms_give_same_losses(model, data, settings):
    perturbations = {"tensor": shift_feature, "array": lambda x: x.numpy() + np.eye(6)[0] * 1.5}
    report = evaluate(perturbations, model, data, **settings)
    assert report.perturbations["risk"] == pytest.approx([compute_errors(shift_feature(X)).mean()] * 2)


@pytest.mark.parametrize("convert", [np.array, partial(pd.DataFrame, columns=list("abcdef"))])
def test_estimator_gets_its_own_container(convert):
    inputs = convert(X.numpy())
    model = LogisticRegression().fit(inputs, Y.numpy())

    def negate_batch(model, batch):
        batch[0] *= -1
        return batch[0]

    perturbations = {
        "function": np.negative,
        "module": v2.Lambda(torch.neg),
        "attack": lambda model, batch: negate_batch(model, list(batch)),
    }
    report = evaluate(perturbations, model, (inputs, Y.numpy()))
    assert report.perturbations["risk"] == pytest.approx([1 - model.score(-inputs, Y.numpy())] * 3)
    assert np.array_equal(inputs, X.numpy())


def test_texts_are_perturbed_one_by_one():
    data = DataLoader([(f"{'good' if index % 2 else 'bad'} {index}", index % 2) for index in range(40)], 8)
    report = evaluate(
        {"upper": str.upper}, lambda texts: torch.tensor(["good" in text for text in texts]).long(), data
    )
    assert (report["estimate/val_loss"], report["estimate/perturbed/upper/risk"]) == (0, 0.5)


def test_torchvision_transforms_match_direct_calls():
    torch.manual_seed(0)
    images, model = torch.rand(64, 3, 8, 8), nn.Sequential(nn.Conv2d(3, 4, 8), nn.Flatten())
    labels = model(images).argmax(1)
    transforms = {"blur": v2.GaussianBlur(5, 2), "flip": v2.RandomHorizontalFlip(1), "gray": v2.Grayscale(3)}
    report = evaluate(transforms, model, (images, labels))
    expected = [
        (model(transform(images)).argmax(1) != labels).double().mean().item()
        for transform in transforms.values()
    ]
    assert report.perturbations["risk"] == pytest.approx(expected)
    assert min(expected) > 0


def test_each_transform_costs_one_pass():
    get_row_count = count_network_rows(model := make_model())
    evaluate({}, model)
    clean_count = get_row_count()
    evaluate({"shift": shift_feature, "negate": torch.neg}, model)
    assert get_row_count() - clean_count == 2 * len(X)


def test_clean_values_of_random_model_are_unchanged():
    def predict(x):
        return x[:, :3] + torch.randn(len(x), 3)

    clean, perturbed = (evaluate(item, predict, batch_size=32).values for item in ({}, RANDOM_FLIPS))
    assert clean.items() <= perturbed.items()


def test_compare_attacks_each_model():
    models = {"good": make_model(), "bad": nn.Linear(6, 3)}
    perturbations = {"fgsm": attack_fgsm, "noise": v2.GaussianNoise(sigma=1, clip=False)}
    comparison = lb.compare(models, None, (X, Y), perturbations=perturbations, progress=False)
    for name, model in models.items():
        assert comparison[name].perturbations == evaluate(perturbations, model, num_models=2).perturbations
    assert "robust_risk_bound" in comparison.table()
    assert comparison.to_html().count("<h2>Under perturbations") == 2


def test_report_is_stored_and_shown():
    report = evaluate({"shift": shift_feature})
    for loaded in (
        lb.BoundReport.from_json(report.to_json()),
        lb.BoundReport.from_dict(report.to_state(False)),
    ):
        assert (loaded.perturbations, loaded.cells) == (report.perturbations, report.cells)
    assert "on clean inputs and under shift" in report.guarantee
    assert "perturbed" not in repr(report.cells)
    assert "perturbations" in report.plot_all()
    with pytest.raises(AssertionError, match="robust_risk_bound is"):
        report.assert_bounds(robust_risk_bound=report.risk_bound)


def test_cautions_name_ineffective_and_nan_perturbations():
    perturbations = {
        "unread": lambda x: x + torch.eye(6)[5],
        "nan": lambda x: x * torch.nan,
        "small": lambda x: x + 1e-4,
    }
    report = evaluate(perturbations, loss="cross_entropy", loss_range=(0, 5), clip=True, from_logits=True)
    assert [caution.split(" no ")[0] for caution in report.cautions if "changed" in caution] == [
        "unread changed"
    ]
    assert report["perturbed/nan/risk_bound"] == 5


class Autoencoder(Net):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.mse_loss(self(batch[0]), batch[self.target_index]))


def test_autoencoder_needs_separate_target():
    model = Autoencoder(nn.Sequential(nn.Linear(6, 6)))
    model.target_index = 0
    with pytest.raises(ValueError, match="It changed the targets"):
        evaluate({"shift": shift_feature}, model, (X, X))
    model.target_index = 1
    expected = F.mse_loss(model(shift_feature(X)), X).item()
    assert evaluate({"shift": shift_feature}, model, (X, X)).perturbations["risk"] == pytest.approx(
        [expected]
    )


def test_backward_in_transform_or_through_function_leaves_gradients_unchanged():
    model = make_model()

    def transform(x):
        with torch.enable_grad():
            model(x.requires_grad_()).sum().backward()
        return x + x.grad

    def attack(function, batch):
        function(batch[0].requires_grad_()).sum().backward()
        return batch[0] + batch[0].grad

    evaluate({"transform": transform, "attack": attack}, lambda x: model(x))
    assert model.weight.grad is None


def test_frame_keeps_dtypes_of_unchanged_columns():
    frame = pd.DataFrame(
        {"size": X[:, 0].double(), "kind": pd.Categorical(Y.numpy())}, index=range(300, 0, -1)
    )

    def predict(inputs):
        return inputs["kind"].cat.codes.to_numpy() * (inputs["size"] < 50).to_numpy()

    report = evaluate({"grow": lambda row: row + np.array([100, 0])}, predict, (frame, Y.numpy()))
    assert report.perturbations["risk"] == pytest.approx([(Y != 0).double().mean().item()])


@pytest.mark.parametrize(
    ("perturbations", "settings", "message"),
    [
        ([torch.neg], {}, "must be a dict"),
        ({"a b": torch.neg}, {}, "part of logged keys"),
        ({"blur": v2.GaussianBlur}, {}, "instance of a transform"),
        ({"a": lambda model, x, y: x}, {}, "functools.partial"),
        ({"a": lambda x: None}, {}, r"(?s)returned NoneType.*perturbations\['a'\]"),
        ({"a": lambda x: x[: random.randint(1, 6)]}, {}, "cannot form a batch"),
        ({"a": lambda x: x.long()}, {}, "conversion to the dtype"),
        ({"a": lambda module, batch: batch[0][:, :3]}, {}, r"of shape \(7, 6\)"),
        ({"a": lambda module, batch: (batch[0], 2 - batch[1])}, {}, "other labels"),
        (
            {"a": lambda module, batch: 0.6 * batch[0] + 0.4 * batch[0].roll(1, 0)},
            {},
            "by 0 one at a time|e-0. one at",
        ),
        ({"a": lambda module, batch: batch[0] + batch[0].std(0) * torch.randn(6)}, {}, "one at a time"),
        ({"a": lambda module, batch: batch[0] + 1 / len(batch[0])}, {}, "reduction='sum'"),
        (
            {"a": torch.neg},
            {"data": TensorDataset(Y, X), "step": lambda model, batch: batch[0] > 0},
            "may be an index",
        ),
        ({"a": lambda module, batch: None}, {}, "must return the perturbed inputs"),
        ({"a": torch.neg}, {"inputs": lambda batch: batch[0] + 0}, "would not reach the model"),
        ({"a": lambda x: 100 * x}, {"loss": "cross_entropy", "loss_range": (0, 20)}, r"perturbations\['a'\]"),
    ],
)
def test_invalid_perturbation_names_cause(perturbations, settings, message):
    with pytest.raises(ValueError, match=message):
        evaluate(perturbations, **settings)
