import pytest

from examples import paper2_finite_domain, paper2_regression


@pytest.mark.slow
def test_finite_domain_example():
    rows = paper2_finite_domain.main(["--gaps", "0.05", "--sizes", "16", "--runs", "60"])
    assert len(rows) == 4
    for row in rows:
        assert row["ERM"] == pytest.approx(0.1177, abs=0.02)  # The exact excess risk.
        assert row["III"] <= row["IV truth"] <= row["IV"]
        assert row["III"] == pytest.approx(row["III paper"], abs=0.035)


@pytest.mark.slow
def test_regression_example_favours_matching_space():
    rows = paper2_regression.main(["--sizes", "48", "--runs", "8"])
    excess = {(row["target"], row["space"]): row["IV"] for row in rows}
    assert excess["sparse", "Subsets"] < excess["sparse", "Partitions"]
    assert excess["grouped", "Partitions"] < excess["grouped", "Subsets"]
