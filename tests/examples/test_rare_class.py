import numpy as np
import pandas as pd
import pytest
import rare_class
import torch
from sklearn.metrics import recall_score, roc_auc_score


@pytest.mark.slow
def test_guarantees_describe_best_checkpoint():
    rng = np.random.default_rng(0)
    is_ill = rng.random(2400) < 0.08
    table = pd.DataFrame(
        {"age": rng.normal(50 + 20 * is_ill, 10), "town": rng.choice(["a", "b"], len(is_ill))}
    )
    table = table.assign(
        weight=np.where(rng.random(len(is_ill)) < 0.1, np.nan, rng.random(len(is_ill))), ill=is_ill * 1
    )
    table.to_csv("table.csv", index_label="id")
    model, bounds, chosen = rare_class.main(["table.csv", "--target", "ill", "--drop", "id", "--epochs", "4"])

    (x, y), (threshold_x, threshold_y) = (part.tensors for part in rare_class.split_table(table, "ill")[1:])
    with torch.no_grad():
        auroc, predictions = roc_auc_score(y, model(x)), model(threshold_x).sigmoid() >= chosen.threshold
    assert bounds.best_report["estimate/auroc"] == pytest.approx(auroc)
    # The optimal AUROC is that of age alone: two normal distributions, two standard deviations apart.
    assert (
        0.6 < bounds.best_report["auroc_bound"] == max(row["auroc_bound"] for row in bounds.history) < 0.921
    )
    assert chosen.recall == pytest.approx(recall_score(threshold_y, predictions))
    assert chosen.recall > chosen.recall_bound == 0.8
    assert 0.5 < chosen.specificity_bound < recall_score(threshold_y, predictions, pos_label=0)
