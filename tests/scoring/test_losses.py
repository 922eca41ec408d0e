from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn import metrics

from lightning_bounds.scoring._losses import LossOptions, resolve_loss
from lightning_bounds.scoring._scorer import Scorer

generator = torch.Generator().manual_seed(0)
LOGITS = torch.randn(60, 8, generator=generator)
LABELS = torch.arange(60) % 8
BINARY_LOGITS, BINARY_LABELS = LOGITS[:, 0], LABELS % 2


def compute_mean_loss(name, preds, target, **options):
    return resolve_loss(name, **options)(preds, target).mean().item()


@pytest.mark.parametrize(
    ("alias", "name"), [("mae", "absolute_error"), ("mse", "squared_error"), ("log_loss", "cross_entropy")]
)
def test_alias_resolves_to_named_loss(alias, name):
    assert resolve_loss(alias) == resolve_loss(name)


@pytest.mark.parametrize("from_logits", [True, False])
def test_named_losses_match_scikit_learn(from_logits):
    probabilities, positive_probability = LOGITS.softmax(1), BINARY_LOGITS.sigmoid()
    multiclass_preds, binary_preds = (
        (LOGITS, BINARY_LOGITS) if from_logits else (probabilities, positive_probability)
    )
    for name, preds, target, expected in [
        ("zero_one", multiclass_preds, LABELS, metrics.zero_one_loss(LABELS, probabilities.argmax(1))),
        (
            "zero_one",
            binary_preds,
            BINARY_LABELS,
            metrics.zero_one_loss(BINARY_LABELS, positive_probability > 0.5),
        ),
        ("top5", multiclass_preds, LABELS, 1 - metrics.top_k_accuracy_score(LABELS, probabilities, k=5)),
        (
            "brier",
            multiclass_preds,
            LABELS,
            float((probabilities - F.one_hot(LABELS)).square().sum(1).mean() / 2),
        ),
        ("brier", binary_preds, BINARY_LABELS, metrics.brier_score_loss(BINARY_LABELS, positive_probability)),
        ("cross_entropy", multiclass_preds, LABELS, metrics.log_loss(LABELS, probabilities)),
        ("cross_entropy", binary_preds, BINARY_LABELS, metrics.log_loss(BINARY_LABELS, positive_probability)),
        ("squared_error", LOGITS, probabilities, metrics.mean_squared_error(probabilities, LOGITS)),
        (
            "absolute_error",
            BINARY_LOGITS[:, None],
            positive_probability,
            metrics.mean_absolute_error(positive_probability, BINARY_LOGITS),
        ),
    ]:
        assert compute_mean_loss(name, preds, target, from_logits=from_logits) == pytest.approx(
            expected, rel=1e-5
        ), name


def test_input_formats_give_equal_errors():
    loss = resolve_loss("zero_one")
    soft_labels = F.one_hot(LABELS) * 0.6 + 0.05
    for preds in (
        LOGITS,
        LOGITS.double().numpy(),
        (LOGITS, None),
        {"logits": LOGITS},
        SimpleNamespace(logits=LOGITS),
    ):
        for target in (LABELS, LABELS[:, None], LABELS.float(), LABELS.byte(), LABELS.tolist(), soft_labels):
            assert torch.equal(loss(preds, target), (LOGITS.argmax(1) != LABELS).float())
    for preds in (BINARY_LOGITS, BINARY_LOGITS[:, None], BINARY_LOGITS > 0):
        for target in (BINARY_LABELS, BINARY_LABELS[:, None].float(), BINARY_LABELS.bool()):
            assert torch.equal(loss(preds, target), ((BINARY_LOGITS > 0) != BINARY_LABELS).float())
    assert loss(LOGITS[:1], LABELS[:1]).shape == (1,)


def test_nan_output_counts_as_error():
    assert compute_mean_loss("zero_one", torch.full((4, 6), torch.nan), torch.zeros(4)) == 1
    assert compute_mean_loss("top5", torch.full((4, 6), torch.nan), torch.zeros(4)) == 1


@pytest.mark.parametrize(
    ("name", "preds", "target", "message"),
    [
        ("zero_one", BINARY_LOGITS[:, None], BINARY_LOGITS * 10, "name a loss"),
        ("zero_one", LOGITS, BINARY_LOGITS, "name a loss"),
        ("zero_one", LOGITS, LABELS + 1, "from 0 to 7"),
        ("zero_one", LOGITS, (LOGITS > 0).float(), "sum to 1"),
        ("zero_one", LOGITS.view(60, 2, 2, 2), LOGITS[:, :4].view(60, 2, 2), r"\(N, classes\)"),
        ("zero_one", LOGITS, LABELS[:5], "one row per sample"),
        ("zero_one", LOGITS, ["cat"] * 60, "numeric targets"),
        ("top5", LOGITS[:, :4], LABELS % 4, "more than five"),
        ("squared_error", LOGITS, BINARY_LOGITS, "the same"),
        (F.cross_entropy, LOGITS, LABELS, "reduction='none'"),
        (lambda p, t: (p - t).abs(), BINARY_LOGITS[:, None], BINARY_LOGITS, "broadcasts"),
        (lambda p, t: (p - t).abs().mean(1), BINARY_LOGITS[:, None], BINARY_LOGITS, "mixes the samples"),
    ],
)
def test_invalid_inputs_raise(name, preds, target, message):
    with pytest.raises(ValueError, match=message):
        resolve_loss(name)(preds, target)


def test_from_logits_mismatch_is_detected():
    with pytest.raises(ValueError, match="from_logits=False needs"):
        compute_mean_loss("brier", LOGITS, LABELS, from_logits=False)
    for name, preds, target in (
        ("zero_one", BINARY_LOGITS.sigmoid(), BINARY_LABELS),
        ("brier", LOGITS.softmax(1), LABELS),
    ):
        with pytest.warns(UserWarning, match="look like probabilities"):
            compute_mean_loss(name, preds, target)


@pytest.mark.parametrize("name", ["zero_one", "top5", "brier", "cross_entropy"])
def test_uninspected_losses_read_no_values_and_mark_invalid_targets(name):
    loss = resolve_loss(name)
    assert loss(LOGITS.to("meta"), LABELS.to("meta"), check_values=False).shape == (60,)
    assert torch.equal(loss(LOGITS, LABELS - 1, check_values=False).isnan(), LABELS == 0)


def test_clipping():
    clipped = resolve_loss("cross_entropy", (0, 2), clip=True)(LOGITS, LABELS)
    np.testing.assert_allclose(
        clipped, F.cross_entropy(LOGITS, LABELS, reduction="none").clamp(max=2), rtol=1e-6
    )
    with pytest.raises(ValueError, match="finite loss_range"):
        resolve_loss("cross_entropy", clip=True)


def test_per_token_losses_are_rejected():
    scorer = Scorer(LossOptions(step=lambda model, batch: batch["ids"].flatten()))
    with pytest.raises(ValueError, match="one loss per sample"):
        scorer(None, {"ids": torch.zeros(4, 7)}, 4)
