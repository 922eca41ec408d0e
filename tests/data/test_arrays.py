import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse

from lightning_bounds.data._arrays import as_float64, as_indexable, as_tensor, take_rows

COLUMNS = {"a": [1.5, None, 3.0], "b": [True, False, True], "c": [7, 8, 9]}
VALUES = np.array([[1.5, 1, 7], [np.nan, 0, 8], [3, 1, 9]])


@pytest.mark.parametrize(
    "table",
    [
        pd.DataFrame(COLUMNS, index=[2, 0, 1]),
        pd.DataFrame(COLUMNS).convert_dtypes(),
        pl.DataFrame(COLUMNS),
        sparse.coo_matrix(VALUES),
        VALUES.tolist(),
    ],
)
def test_table_types_give_equal_rows(table):
    rows = take_rows(as_indexable(table), np.array([2, 1]))
    for tensor in (as_tensor(rows), as_float64("X", rows, "cpu")):
        np.testing.assert_array_equal(tensor, VALUES[[2, 1]])


@pytest.mark.parametrize("column", [pd.Series(COLUMNS["b"], dtype="boolean"), pl.Series(COLUMNS["b"])])
def test_series_stays_one_dimensional(column):
    assert as_tensor(take_rows(as_indexable(column), np.array([1, 2]))).tolist() == [0, 1]
