import paper1_known_truth
import paper1_simulated
import pytest
from paper1_published import PUBLISHED


def test_only_local_average_converges_to_bayes_error():
    (small, large), spikes = paper1_known_truth.main(["--sizes", "1000", "200000"])
    # The overlap has mass 0.2, and a quarter of it is misclassified.
    limits = {"Rob": 1.05, "LocalRob": 0.25, "LocalSen": 0.05 + 0.2 * 2 * 0.25 * 0.75, "LocalAvg": 0.05}
    assert {name: large[name] for name in limits} == pytest.approx(limits, abs=0.003)
    assert large["truth"] < large["bound/local_avg"] < min(small["bound/local_avg"], 0.053)

    low, middle, _ = spikes
    assert low["valid"] == pytest.approx(low["truth"], rel=0.05)
    assert middle["Rob"] > 15.9
    assert middle["LocalRob"] < low["LocalRob"] < 1 / 4
    assert all(row["truth"] < row["risk_bound"] for row in spikes)


def test_simulated_imagenet_losses_match_published_estimates():
    (row,) = paper1_simulated.main(["--models", "resnet50.V1", "--skew", "2"])[2]
    for name in ("LocalRob", "LocalSen", "LocalAvg"):
        assert row[name] == pytest.approx(PUBLISHED["resnet50.V1"][name], abs=0.015)
