"""A lower bound on the population's certified L2 accuracy under randomized smoothing."""

import math
from collections.abc import Callable, Iterable, Sequence
from numbers import Real

import numpy as np
from tqdm.auto import tqdm

from lightning_bounds import _argument_checks as checks
from lightning_bounds._errors import LightningBoundsError
from lightning_bounds._randomness import derive_seed
from lightning_bounds.bounds._evaluation import prepare_models, score_models
from lightning_bounds.bounds._input_certifier import InputCertifier
from lightning_bounds.bounds._noisy_batches import GaussianNoise
from lightning_bounds.bounds._settings import BoundSettings
from lightning_bounds.data._arrays import Array
from lightning_bounds.data._batches import Batch, BatchKey, Data
from lightning_bounds.reporting._table import Table
from lightning_bounds.scoring._steps import Model
from lightning_bounds.theory import sequential

_MAX_DRAWS = 10**7


def certify_robustness(
    model: Model,
    test_data: Data,
    *,
    sigma: float,
    radii: float | Sequence[float],
    max_draws: int = 5000,
    delta: float = 0.05,
    num_models: int = 1,
    seed: int = 0,
    train_data: Data = None,
    inputs: Callable[[Batch], Array] | None = None,
    groups: BatchKey | Array = None,
    natural_repeats: bool = False,
    from_logits: bool | None = None,
    batch_size: int | None = None,
    progress: bool = True,
) -> Table:
    """Bound from below the fraction of the population on which the smoothed classifier is certifiably correct.

    The smoothed classifier predicts the class that ``model`` predicts most often on x + N(0, sigma^2 I). It is correct
    everywhere within the L2 distance r of x if the error probability of ``model`` under that noise is below
    1 - Phi(r / sigma). Each held-out sample gets a sequential test of that condition. The bounds are about the smoothed
    classifier, and not about ``model`` on clean inputs.

    Args:
        model: A deterministic single-label classifier that was chosen without ``test_data``, in any form that
            :func:`evaluate` takes. It should have been trained with this noise.
        test_data: The i.i.d. held-out samples, as a dataset, a loader or arrays ``(X, y)``.
        sigma: The standard deviation of the noise, in the units of the inputs that the model or its step receives:
            after the dataset's normalization and the module's transfer hooks.
        radii: The L2 radii, in the same units.
        max_draws: The number of noise draws after which an undecided sample counts as not certified.
        delta: The probability that any of the bounds is false.
        num_models: The number of models, or values of ``sigma``, that are compared on ``test_data``.
        seed: The seed of the noise. Choose it before seeing a result.
        train_data: The training data, to check the held-out samples for duplicates of it.
        inputs: ``batch -> tensor``, the item of the batch that gets the noise. By default it is the first item, or the
            only array of a dict that is not its labels and has several values per sample.
        groups, natural_repeats, from_logits, batch_size, progress: As in :func:`evaluate`.

    Returns:
        A table with a row for each radius. ``lower`` is the bound, and ``draw_count`` is the total number of noisy
        inputs that its tests read. The radii share their draws.

    Raises:
        ValueError: If ``max_draws`` cannot certify a radius, the inputs are not floating-point, the model is not a
            deterministic single-label classifier, or in the cases in which :func:`evaluate` raises.

    Example:
        >>> import torch
        >>> X = torch.linspace(-2, 2, 1000)[:, None]
        >>> table = certify_robustness(torch.clone, (X, X > 0), sigma=0.25, radii=[0.25, 0.5], progress=False)
        >>> (table["lower"] < [0.875, 0.75]).tolist(), (table["lower"] > [0.8, 0.65]).tolist()
        ([True, True], [True, True])

    Reference: Cohen, Rosenfeld and Kolter, "Certified Adversarial Robustness via Randomized Smoothing".
    """
    radius_array = _validate_radii(sigma, radii, checks.validate_count("max_draws", max_draws))
    noise = GaussianNoise(float(sigma), derive_seed("smoothing", checks.validate_seed(seed)), inputs)
    settings = BoundSettings.from_arguments(
        delta=delta, inputs=inputs, groups=groups, natural_repeats=natural_repeats, from_logits=from_logits,
        cells=1, train_samples=1, columns=[],
    )  # fmt: skip
    allocated_delta = settings.delta / checks.validate_count("num_models", num_models) / len(radius_array)

    # A pass without noise makes every check of `evaluate` before the expensive one.
    evaluator = score_models([model], train_data, test_data, settings, batch_size, progress=False)
    accumulator = evaluator.accumulators[0]
    if accumulator.outcomes.predictions is None or not accumulator.loss.is_named("zero_one"):
        raise LightningBoundsError(
            "certify_robustness needs a classifier with one label for each sample, but the model is scored by "
            f"{accumulator.scorer.loss_description}. Use evaluate for regression, segmentation and several labels."
        )

    tests = sequential.SequentialTests.from_limits(
        sequential.compute_error_limit(radius_array, sigma), max_draws
    )
    certifier = InputCertifier(evaluator, tests, noise)
    with (
        tqdm(
            total=evaluator.held_out.size, desc="Certifying", unit="sample", disable=not progress, leave=False
        ) as bar,
        prepare_models(evaluator),
    ):
        evaluator.reset(use_external_loop=False)
        evaluator.training, evaluator.on_progress, evaluator.on_held_out_batch = (
            None,
            bar.update,
            certifier.add_batch,
        )
        evaluator.score_remaining_samples(is_observed=True)

    rows = evaluator.accumulators[0].outcomes.rows
    lower_bounds = sequential.bound_passing_fraction(
        [
            rows.compute_overall_evidence(has_failed * 1.0).upper(allocated_delta, binary=rows.groups is None)
            for has_failed in certifier.get_failures(rows.ids).T
        ]
    )
    # The bounds hold together, so the bound of a larger radius also holds for a smaller one.
    lower_bounds = np.array([lower_bounds[radius_array >= radius].max() for radius in radius_array])
    return Table({"radius": radius_array, "lower": lower_bounds, "draw_count": certifier.draw_counts})


def _validate_radii(sigma: float, radii: float | Sequence[float], max_draws: int) -> np.ndarray:
    """Return `radii` as an array, or raise unless `max_draws` draws of noise `sigma` can certify each of them."""
    if not _is_finite_and_not_negative(sigma) or not sigma:
        raise LightningBoundsError(f"sigma must be a positive number, such as 0.25, but got {sigma!r}.")
    radii = radii.tolist() if hasattr(radii, "tolist") else radii
    values = list(radii) if isinstance(radii, Iterable) else [radii]
    if not values or not all(map(_is_finite_and_not_negative, values)):
        raise LightningBoundsError(
            f"radii must be one or more numbers of at least 0, such as [0.25, 0.5], but got {radii!r}."
        )
    if max_draws > _MAX_DRAWS:
        raise LightningBoundsError(f"max_draws must be at most {_MAX_DRAWS:,}, but got {max_draws:,}.")
    required_draws = sequential.count_required_draws(
        float(sequential.compute_error_limit(max(values), sigma))
    )
    if required_draws > max_draws:
        fix = f"Pass max_draws={required_draws} or more, or use" if required_draws <= _MAX_DRAWS else "Use"
        raise LightningBoundsError(
            f"max_draws={max_draws} cannot certify the radius {max(values):g} at sigma={sigma:g}, even without an "
            f"error. {fix} a smaller radius or a larger sigma, which must have the same units."
        )
    return np.array(values, float)


def _is_finite_and_not_negative(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and 0 <= float(value) < math.inf
