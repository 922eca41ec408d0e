from pathlib import Path

import numpy as np
import pandas as pd
import where_it_is_wrong


def test_example_finds_slice_with_random_labels(capsys):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"dose": rng.normal(size=1000), "town": rng.choice(["a", "b", "c"], 1000)})
    table["cured"] = np.where(np.where(table.town == "b", rng.normal(size=1000), table.dose) > 0, "yes", "no")
    table.to_csv("table.csv", index_label="id")
    report = where_it_is_wrong.main(["table.csv", "--target", "cured", "--drop", "id", "--html", "page.html"])
    assert report.slices["rule"] == ['town == "b"']
    assert report.slices["lower"][0] < 0.5 < report.slices["upper"][0]
    assert '  town == "b": 0.' in capsys.readouterr().out
    assert "Where it is wrong" in Path("page.html").read_text("utf-8")
