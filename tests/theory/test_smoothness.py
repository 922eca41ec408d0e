import math

import numpy as np
import pytest

from lightning_bounds.theory.smoothness import lipschitz_bound, pca_bound

SMALL_PROBLEM = {
    "losses": [-1.0, -0.8, 0.5, 1.0],
    "cells": [0, 0, 2, 2],
    "num_cells": 3,
    "lipschitz": [2, 7, math.inf],
    "diameters": 0.25,
    "loss_range": (-1, 2),
}


def test_bound_matches_formula_on_shifted_loss():
    complexity_term = 2 * math.log(2 * 3 / 0.1) / 4
    expected = (
        -0.075 + (0.5 + 3) / 2 + 3 * ((math.sqrt(2) + 1) * math.sqrt(complexity_term) + 2 * complexity_term)
    )
    assert lipschitz_bound(**SMALL_PROBLEM, delta=0.1) == pytest.approx(expected)


def test_constant_loss_in_unbounded_cell_adds_no_penalty():
    flat = {"losses": [0.5] * 4, "cells": [0] * 4, "num_cells": 1, "loss_range": (0, 1)}
    assert lipschitz_bound(**flat, lipschitz=0, diameters=math.inf) == lipschitz_bound(
        **flat, lipschitz=0, diameters=1
    )


def test_bound_holds_for_memorising_model():
    # The loss is 0 on every sample, and rises to 1 within `radius` of it.
    z, radius = np.sort(np.random.default_rng(0).random(2000)), 1e-6
    risk = np.maximum(np.diff(z) - 2 * radius, 0).sum()
    bound = lipschitz_bound(
        0 * z, (4 * z).astype(int), num_cells=4, lipschitz=1 / radius, diameters=0.25, loss_range=(0, 1)
    )
    assert bound >= risk > 0.99


def test_bound_holds_for_worst_case_model():
    # One-point cells leave only g2. The worst model errs wherever the sample has too few points.
    rng, probabilities = np.random.default_rng(1), np.r_[np.full(5, 0.18), np.full(100, 0.001)]
    violation_count = hoeffding_violation_count = 0
    for _ in range(200):
        cells = rng.choice(len(probabilities), 5000, p=probabilities)
        loss = (np.bincount(cells, minlength=len(probabilities)) / 5000 < probabilities).astype(float)
        bound = lipschitz_bound(
            loss[cells],
            cells,
            num_cells=len(probabilities),
            lipschitz=math.inf,
            diameters=0,
            loss_range=(0, 1),
        )
        violation_count += bound < probabilities @ loss
        hoeffding_violation_count += (
            loss[cells].mean() + math.sqrt(math.log(20) / 10_000) < probabilities @ loss
        )
    assert violation_count <= 10 < hoeffding_violation_count


@pytest.mark.parametrize("scale", [1, 3])
def test_pca_bounds_the_true_loss_and_is_not_vacuous(scale):
    rng, side = np.random.default_rng(2), 10
    unit = rng.random((400_000, 2))
    points, cells = 1 + unit, (side * unit).astype(int) @ [side, 1]
    far_corners = 1 + (np.indices((side, side)).reshape(2, -1).T + 1) / side
    component = scale * np.linalg.svd(points[:1000], full_matrices=False)[2][:1]
    second_moments = np.full((2, 2), 1.5**2) + np.eye(2) / 12
    risk = -(component @ second_moments @ component.T).item()
    bound = pca_bound(
        component,
        points,
        cells,
        num_cells=side**2,
        norms=np.linalg.norm(far_corners, axis=1),
        diameters=math.sqrt(2) / side,
    )
    assert risk < bound < risk / 2


def test_pca_constant_is_tight_and_independent_of_component_count():
    # With every component kept, two points on a ray differ by almost 2 B gamma.
    points = np.outer([1, 0.999], np.full(4, 0.5))
    options = {"num_cells": 1, "diameters": 0.001}
    expected = lipschitz_bound([-1, -(0.999**2)], [0, 0], lipschitz=2, loss_range=(-1, 0), **options)
    assert pca_bound(np.eye(4), points, [0, 0], norms=1, **options) == pytest.approx(expected)
    with pytest.raises(ValueError, match="differ by"):
        pca_bound(np.eye(4), points, [0, 0], num_cells=1, norms=1, diameters=0.00099)


def test_pca_range_covers_empty_cells():
    def bound(norms):
        return pca_bound([[1.0]], [[1.0]], [0], num_cells=2, norms=norms, diameters=0)

    assert bound([1, 3]) + 1 == pytest.approx(9 * (bound([1, 1]) + 1))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"lipschitz": [0.5, 7, 9]}, "cell 0 differ by 0.2"),
        ({"lipschitz": [2, 7]}, "each of the 3 cells"),
        ({"diameters": math.nan}, "diameters must be"),
        ({"diameters": -1}, "diameters must be"),
        ({"loss_range": (0, 2)}, "outside loss_range"),
        ({"loss_range": (-1, math.inf)}, "finite"),
        ({"losses": [0, 0, 0, math.nan]}, "NaN"),
        ({"losses": []}, "one number per"),
        ({"cells": [0, 0, 2, 3]}, "outside 0 to 2"),
        ({"cells": [0.0, 0, 2, 2]}, "one integer"),
        ({"delta": 1}, "delta"),
    ],
)
def test_invalid_input_is_rejected(overrides, message):
    with pytest.raises(ValueError, match=message):
        lipschitz_bound(**SMALL_PROBLEM | overrides)


@pytest.mark.parametrize(
    ("components", "norms", "message"),
    [([[1, 0]], 4.9, "longer than"), ([[1, 0]], math.inf, "finite"), ([1, 0], 5, "same columns")],
)
def test_invalid_pca_input_is_rejected(components, norms, message):
    with pytest.raises(ValueError, match=message):
        pca_bound(components, [[3, 4]], [0], num_cells=1, norms=norms, diameters=1)
