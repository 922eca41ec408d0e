"""The HTML pages are self-contained, escape user text, and render in a browser if one is installed."""

import html
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge
from torch.utils.data import Dataset

import lightning_bounds as lb
from tests.bounds.test_slices import evaluate_classifier
from tests.callbacks.bounds.helpers import fit

MARKUP_TEXT = '</td><script>document.title = "ran"</script><img src=x> {{ 7 * 7 }} $\\nope$'
RNG = np.random.default_rng(0)
FRAME = pd.DataFrame({MARKUP_TEXT: RNG.choice([MARKUP_TEXT, "plain"], 600), "x": RNG.random(600)})
DATA = (FRAME, np.where(FRAME[MARKUP_TEXT] == MARKUP_TEXT, MARKUP_TEXT, "plain"))


def predict_constant(inputs):
    return ["plain"] * len(inputs)


PAGES = {
    "report": lambda: lb.evaluate(predict_constant, None, DATA, progress=False),
    "comparison": lambda: lb.compare(
        {MARKUP_TEXT: predict_constant, "other": lambda x: x[MARKUP_TEXT].tolist()},
        None,
        DATA,
        progress=False,
    ),
    "selection": lambda: lb.select_model(
        lb.Subsets(2), lb.LeastSquares(), FRAME.assign(**{MARKUP_TEXT: RNG.random(600)}), FRAME.x
    ),
}


class ParsedPage(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(page)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.sources += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.mark.slow
@pytest.mark.parametrize("name", PAGES)
def test_page_is_self_contained_and_escapes_user_text(name):
    result = PAGES[name]()
    assert result.to_html("out/page.html") == Path("out/page.html").read_text("utf-8")
    for page in (ParsedPage(result.to_html()), ParsedPage(result._repr_html_())):
        assert MARKUP_TEXT in page.text
        assert "script" not in page.tags
        assert all(source.startswith("data:image/png;base64,") for source in page.sources)
    assert "body" not in page.tags


def test_report_page_has_guarantee_curves_and_images():
    report = fit(lb.GeneralizationBounds(metrics=["balanced_accuracy"]))[0].best_report
    page = ParsedPage(report.to_html())
    assert (report.guarantee in page.text, len(page.sources)) == (True, 1)
    assert "x[5] = " in page.text
    assert len(ParsedPage(evaluate_classifier().to_html()).sources) == 1


def test_page_handles_surrogates_and_deleted_sample_files():
    class FileDataset(Dataset):
        def __len__(self):
            return 40

        def __getitem__(self, row):
            return f"{Path('sample').read_text()} \udc80 {row}", "ab"[row % 2]

    Path("sample").write_text("some words")
    report = lb.evaluate(lambda texts: ["a"] * len(texts), None, FileDataset(), progress=False)
    assert r"some words \udc80 1" in report.to_html("page.html")
    Path("sample").unlink()
    assert "could not be read again" in report._repr_html_()


def test_example_heading_matches_ranking():
    probabilities = np.r_[0.1, RNG.uniform(0.6, 1, 50)][:, None]
    report = lb.evaluate(
        lambda x: x[:, 0], None, (probabilities, np.ones(51, int)), loss="brier", from_logits=False
    )
    assert "The highest losses" in report.to_html()
    assert "Some mistakes" in PAGES["report"]().to_html()
    assert (
        "The most confident mistakes"
        in lb.evaluate(np.negative, None, (probabilities, np.ones(51, int))).to_html()
    )


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_page_fits_mobile_viewport(tmp_path):
    script = """
        const page = this.contentDocument, images = [...page.images].map(image => image.naturalWidth > 0);
        document.body.textContent = `RESULT ${page.documentElement.scrollWidth} ${images} ${page.title}`"""
    frame = f'<iframe style="width: 375px" onload="{script}" srcdoc="{html.escape(PAGES["comparison"]().to_html())}">'
    (tmp_path / "frame.html").write_text(f'<meta charset="utf-8">{frame}</iframe>', "utf-8")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync dump-dom" + " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [
        "chromium",
        *(f"--{flag}" for flag in flags.split()),
        f"--user-data-dir={tmp_path / 'profile'}",
    ]
    process = subprocess.run(
        [*command, (tmp_path / "frame.html").as_uri()], capture_output=True, text=True, timeout=120
    )
    width, images, title = re.search(r"<body>RESULT (\d+) (\S+) ([^<\n]*)", process.stdout).groups()
    assert (int(width) <= 375, images, title) == (True, "true", "Which model is better?")


def test_selection_page_separates_finalists_from_pruned_candidates():
    x = RNG.normal(size=(200, 3))
    result = lb.select_model(
        lb.Grid(alpha=list(np.logspace(-2, 4, 18))), Ridge(), x, x[:, 0], search="halving"
    )
    page = result.to_html()
    assert f"Another {len(result.stopped)} candidates were stopped early" in page
    assert page.count("<tr>") == 1 + 18 - len(result.stopped)
