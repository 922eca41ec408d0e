"""An excessive number of cells is rejected before memory is allocated for them."""

import tracemalloc

import pytest
import torch

import lightning_bounds as lb


@pytest.mark.parametrize(
    "factory",
    [
        lambda: lb.Product(4000, 4000),
        lambda: lb.Product(lb.Labels(4000), lb.FeatureCells("layer", 4000)),
        lambda: lb.Product(lb.Product(400, "auto"), lb.Product(200, 200)),
        lambda: lb.GeneralizationBounds(cells=16_000_000),
        lambda: lb.GeneralizationBounds(cells=lb.Groups(16_000_000, key="site")),
    ],
)
def test_cell_limit_is_checked_at_construction(factory):
    with pytest.raises(ValueError, match="16,000,000 cells, and the limit is 1,000,000"):
        factory()


def test_product_with_too_few_samples_is_rejected_before_allocating_names():
    test, model = (torch.zeros(1000, 2), torch.arange(1000) % 2), torch.nn.Linear(2, 2)
    lb.evaluate(model, None, test, natural_repeats=True, progress=False)  # Imports take memory too.
    cells = lb.Product(lb.Labels(1000), lb.Labels(1000))
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="1,000,000 cells but only 1,000"):
            lb.evaluate(model, None, test, cells=cells, natural_repeats=True, progress=False)
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()
