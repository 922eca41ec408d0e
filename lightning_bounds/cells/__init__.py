"""Partitions, which assign each sample to a *cell*: a region of the inputs for which the loss is reported."""

from lightning_bounds.cells._cell_rules import Cells, FeatureCells, Groups, Labels, Partition, Product
from lightning_bounds.cells._voronoi import Voronoi

__all__ = ["Cells", "FeatureCells", "Groups", "Labels", "Partition", "Product", "Voronoi"]
