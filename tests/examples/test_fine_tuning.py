"""The fine-tuning examples: ResNet with a tiny local network, and text with its pretrained default model."""

import importlib
import sys
from types import SimpleNamespace

import pytest
from torch import nn


def test_resnet_example_bounds_test_error(tiny_fashion, monkeypatch):
    network = nn.Sequential(nn.Flatten(), nn.Linear(3 * 14 * 14, 10))
    network.pretrained_cfg = {"mean": [0.2] * 3, "std": [0.2] * 3}
    monkeypatch.setitem(sys.modules, "timm", SimpleNamespace(create_model=lambda *args, **kwargs: network))
    options = ["--data", tiny_fashion, "--train", "200", "--held-out", "100", "--side", "14"]
    bounds = importlib.import_module("finetune_resnet").main(options)
    assert bounds.test_report["estimate/val_loss"] < bounds.best_report.risk_bound < 0.9
    assert bounds.best_report.cells["val_count"][3:].sum() == 0


@pytest.mark.slow
def test_text_example_deduplicates_sentences(tmp_path, monkeypatch, capsys):
    for package in ("cats", "dogs"):
        docstrings = [f"Feed {'the ' * (i % 5 + 1)}{package} {i}. Then rest." for i in range(40)]
        docstrings += [docstrings[0].upper(), "Found in both packages.", "Too short."]
        (tmp_path / package).mkdir()
        (tmp_path / package / "__init__.py").write_text(
            "".join(f"def f():\n {text!r}\n" for text in docstrings)
        )
    monkeypatch.syspath_prepend(tmp_path)

    options = ["--packages", "cats", "dogs", "--train", "20", "--held-out", "30"]
    report = importlib.import_module("text_classifier").main(options).best_report
    assert "Using 80 of 80 distinct sentences" in capsys.readouterr().out
    assert (report.train_samples, report.val_samples, report.num_cells) == (20, 30, 12)
    assert (report.cells["val_count"] > 0).sum() > 1
    assert report.copies == 0
