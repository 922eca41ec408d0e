"""The shared graph traversal, compared with scipy's shortest paths."""

import numpy as np
import pytest
from scipy.sparse.csgraph import shortest_path

from lightning_bounds._traversal import traverse


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("max_depth", [1, 3, np.inf])
def test_traverse_yields_reachable_objects_once_by_distance(seed, max_depth):
    adjacency = np.random.default_rng(seed).random((30, 30)) < 0.08
    distances = shortest_path(adjacency, unweighted=True, indices=0)
    # All vertices are equal, so only their identity distinguishes them.
    vertices = [[] for _ in adjacency]
    indices = {id(vertex): index for index, vertex in enumerate(vertices)}

    def get_children(vertex):
        return [vertices[index] for index in np.flatnonzero(adjacency[indices[id(vertex)]])]

    visited = [indices[id(vertex)] for vertex in traverse(vertices[:1], get_children, max_depth)]
    assert sorted(visited) == np.flatnonzero(distances < max_depth).tolist()
    assert (np.diff(distances[visited]) >= 0).all()
