"""Search spaces: partially ordered sets of candidate models."""

from lightning_bounds.selection.spaces._candidates import Candidates
from lightning_bounds.selection.spaces._grid import Grid
from lightning_bounds.selection.spaces._partitions import Partitions
from lightning_bounds.selection.spaces._search_space import SearchSpace
from lightning_bounds.selection.spaces._space import Space
from lightning_bounds.selection.spaces._subsets import Subsets

__all__ = ["Candidates", "Grid", "Partitions", "SearchSpace", "Space", "Subsets"]
