"""What a report says about its samples: class names, loader names, texts and masks."""

import json
import pickle

import lightning as L
import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, default_collate

import lightning_bounds as lb
from lightning_bounds.reporting._mask_plots import IGNORED_CLASS
from tests.callbacks.bounds.helpers import TEST, VAL, Net, fit, make_loader, make_trainer
from tests.test_pages import MARKUP_TEXT, ParsedPage

NAMES = ["cat", MARKUP_TEXT, "eel"]


def evaluate(model, data, **options):
    return lb.evaluate(model, None, data, progress=False, **options)


@pytest.mark.parametrize("class_names", [NAMES, np.array(NAMES), {2: "eel", 0: "cat", 1: MARKUP_TEXT}])
def test_class_names_replace_labels_in_tables(class_names):
    report, unnamed_report = (evaluate(Net(), VAL, class_names=names) for names in (class_names, None))
    assert report.confusions["predicted"] == [
        NAMES[int(label)] for label in unnamed_report.confusions["predicted"]
    ]
    assert report.values == unnamed_report.values
    assert MARKUP_TEXT in ParsedPage(lb.BoundReport.from_json(report.to_json()).to_html()).text


def test_class_names_take_precedence_in_callback():
    bounds = fit(lb.GeneralizationBounds(class_names=NAMES, cells=lb.Labels(["a", "b", "c"])), Net(lr=0))[0]
    assert set(bounds.report.confusions["true"]) | set(bounds.report.confusions["predicted"]) == set(NAMES)


def test_class_names_map_arbitrary_labels():
    data = np.arange(30.0)[:, None], np.repeat([3, 7, 9], 10)
    report = evaluate(
        lambda x: np.full(len(x), 9), data, class_names={9: "nine", 7: "seven", 3: "three", 1: "one"}
    )
    assert report.classes["class"] == ["three", "seven"]


@pytest.mark.parametrize(
    ("class_names", "message"),
    [(NAMES[:2], r"no name for the labels \[2\]"), ("cat", "must be a list"), (set(NAMES), "must be a list")],
)
def test_invalid_class_names_are_rejected_before_training(class_names, message):
    model = Net()
    with pytest.raises(lb.LightningBoundsError, match=message):
        fit(lb.GeneralizationBounds(class_names=class_names), model)
    assert torch.equal(model.net[0].weight, Net().net[0].weight)


def test_reports_keep_loader_names():
    loaders = {"site b": make_loader(VAL), MARKUP_TEXT: make_loader(TEST)}
    bounds, model, trainer = fit(val=loaders, extra_callbacks=[ModelCheckpoint()])
    assert [(report.loader_name, report.val_samples) for report in bounds.best_reports.values()] == [
        ("site b", len(VAL)),
        (MARKUP_TEXT, len(TEST)),
    ]
    assert '101 held-out samples of "site b"' in str(bounds.report)
    page = ParsedPage(lb.BoundReport.from_json(bounds.reports[1].to_json()).to_html())
    assert (f'be on "{MARKUP_TEXT}"?' in page.text, "script" in page.tags) == (True, False)

    restored = lb.GeneralizationBounds()
    restored.load_state_dict(
        torch.load(trainer.checkpoint_callback.best_model_path)["callbacks"][bounds.state_key]
    )
    assert restored.report.loader_name == "site b"
    trainer.test(model, make_loader(TEST), verbose=False)
    assert bounds.test_report.loader_name is None


@pytest.mark.parametrize(
    ("nest_loaders", "expected"),
    [
        (lambda first, second: [first, second], None),
        (lambda first, second: {"a": [first, second]}, "a/1"),
        (lambda first, second: CombinedLoader({"z": first, 5: second}, "sequential"), "5"),
    ],
)
def test_name_of_selected_loader(nest_loaders, expected):
    bounds = fit(lb.GeneralizationBounds(loaders=[1]), val=nest_loaders(make_loader(VAL), make_loader(TEST)))[
        0
    ]
    assert (bounds.report.loader_name, bounds.report.val_samples) == (expected, len(TEST))


def test_name_of_only_scored_loader_in_parallel_combined_loader():
    class SecondLoaderNet(Net):
        def validation_step(self, batch, batch_idx):
            super().validation_step(batch["scored"], batch_idx)

    loaders = CombinedLoader({"other": make_loader(VAL), "scored": make_loader(TEST)}, "max_size_cycle")
    report = fit(model=SecondLoaderNet(), val=loaders)[0].report
    assert (report.loader_name, report.val_samples) == ("scored", len(TEST))


def test_stored_loader_name_is_optional_and_validated():
    report = evaluate(Net(), VAL)
    document = json.loads(report.to_json())
    with pytest.raises(lb.LightningBoundsError, match="loader_name"):
        lb.BoundReport.from_dict({**document, "loader_name": 3})
    assert "loader_name" not in document
    assert lb.BoundReport.from_dict(document) == report


WORDS = ["[PAD]", "[UNK]", "<b>", *(f"word{index}" for index in range(40))]
TEXTS = [f"<b> word{index}" + " word0" * (index % 3) for index in range(40)]


def encode_text(text):
    return F.pad(torch.tensor([WORDS.index(word) for word in text.split()]), (0, 4 - len(text.split())))


def assert_page_shows_texts(report):
    page = report.to_html()
    rows = report.error_analysis.examples["row"][:8]
    assert len(rows) == 8
    assert [row for row in rows if f">{TEXTS[row].replace('<b>', '&lt;b&gt;')}</td>" not in page] == []


@pytest.mark.parametrize(
    "create_item",
    [
        lambda text, label: (text, label),
        lambda text, label: (label, text),
        lambda text, label: {"id": "x", "sentence": text, "label": "a label that is longer than the text"},
    ],
)
def test_page_shows_text_that_collate_function_tokenizes(create_item):
    def collate(items):
        parts = [item.values() if isinstance(item, dict) else item for item in items]
        texts = [next(part for part in item if part in TEXTS) for item in parts]
        return default_collate([(encode_text(text), len(text) % 2) for text in texts])

    torch.manual_seed(0)
    loader = DataLoader([create_item(text, 0) for text in TEXTS], 16, collate_fn=collate)
    assert_page_shows_texts(evaluate(nn.EmbeddingBag(len(WORDS), 5), loader))


def create_tokenizer():
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: WORDS.index(word) for word in WORDS}, "[UNK]")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="[PAD]")


def create_bert(class_name, **options):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    torch.manual_seed(0)
    return getattr(transformers, class_name)(
        transformers.BertConfig(vocab_size=len(WORDS), **sizes, **options)
    )


@pytest.mark.slow
def test_hugging_face_model_gives_class_names_and_its_collator_gives_texts():
    tokenizer = create_tokenizer()
    rows = [{**tokenizer(text), "labels": index % 3} for index, text in enumerate(TEXTS)]
    loader = DataLoader(
        rows, 16, collate_fn=pytest.importorskip("transformers").DataCollatorWithPadding(tokenizer)
    )
    report = evaluate(create_bert("BertForSequenceClassification", id2label=dict(enumerate(NAMES))), loader)
    examples = report.error_analysis.examples
    assert examples["true"] == [NAMES[row % 3] for row in examples["row"]]
    assert_page_shows_texts(report)
    unnamed_report = evaluate(create_bert("BertForSequenceClassification", num_labels=3), loader)
    assert set(unnamed_report.classes["class"]) <= {"0", "1", "2"}


@pytest.mark.slow
@pytest.mark.parametrize("owner", ["module", "datamodule"])
def test_tokenizer_attribute_gives_texts_and_backbone_gives_no_class_names(owner):
    class Classifier(Net):
        def forward(self, token_ids):
            return self.net(token_ids).pooler_output[:, :3]

    dataset = TensorDataset(torch.stack(list(map(encode_text, TEXTS))), torch.arange(40) % 3)
    model, bounds = (
        Classifier(create_bert("BertModel", id2label=dict(enumerate(NAMES)))),
        lb.GeneralizationBounds(),
    )
    datamodule = L.LightningDataModule.from_datasets(val_dataset=dataset, batch_size=16)
    (model if owner == "module" else datamodule).tokenizer = create_tokenizer()
    make_trainer(bounds).validate(model, datamodule=datamodule, verbose=False)
    assert_page_shows_texts(bounds.report)
    assert set(bounds.report.classes["class"]) <= {"0", "1", "2"}


class Segmenter(Net):
    """Predicts the brightest channel of each pixel."""

    def __init__(self):
        super().__init__(nn.Conv2d(3, 3, 1), lr=0)
        self.net.weight.data, self.net.bias.data = torch.eye(3).view(3, 3, 1, 1), torch.zeros(3)


class BinarySegmenter(Segmenter):
    def validation_step(self, batch, batch_idx):
        F.binary_cross_entropy_with_logits(self(batch[0])[:, :1], batch[1])


def make_segmentation_data(height=12, width=24, sample_count=30, seed=0):
    """Return images and masks in which the number of mislabelled pixels is a permutation of the row indices."""
    generator = torch.Generator().manual_seed(seed)
    images = torch.randn(sample_count, 3, height, width, generator=generator)
    masks, error_counts = images.argmax(1), torch.randperm(sample_count, generator=generator)
    is_wrong = torch.arange(height * width).view(height, width) < error_counts[:, None, None]
    return images, masks.where(~is_wrong, (masks + 1) % 3), error_counts


def resize_masks(masks):
    return F.interpolate(masks[:, None].double(), (96, 96))[:, 0].numpy()


@pytest.mark.parametrize("size", [(12, 24), (192, 96)])
def test_masks_are_those_of_worst_samples(size):
    images, masks, error_counts = make_segmentation_data(*size)
    masks[:, -4:] = -100
    examples = evaluate(Segmenter(), DataLoader(TensorDataset(images, masks), 4, shuffle=True)).reader.masks
    rows, is_ignored = error_counts.argsort(descending=True)[:8], masks == -100
    assert examples.rows.tolist() == rows.tolist()
    for actual, expected in zip(examples.masks.swapaxes(0, 1), (masks, images.argmax(1)), strict=True):
        np.testing.assert_array_equal(
            actual, resize_masks(expected.masked_fill(is_ignored, IGNORED_CLASS)[rows])
        )


def test_binary_masks_use_decision_threshold():
    images = make_segmentation_data()[0]
    examples = evaluate(BinarySegmenter(), (images, (images[:, :1] > 1).float())).reader.masks
    for actual, threshold in zip(examples.masks.swapaxes(0, 1), (1, 0), strict=True):
        np.testing.assert_array_equal(actual, resize_masks(images[examples.rows, 0] > threshold))


def test_report_draws_masks_of_validated_weights():
    images, masks, error_counts = make_segmentation_data()
    train = make_loader(TensorDataset(*make_segmentation_data(seed=1)[:2]))
    bounds = lb.GeneralizationBounds(class_names=NAMES)
    model = fit(bounds, Segmenter(), train, make_loader(TensorDataset(images, masks), 7))[1]
    model.net.weight.data.neg_()
    figure = bounds.report.plot_examples(k=2)
    panels = [np.asarray(image.get_array()) for image in figure.axes[0].images]
    assert len(panels) == 2 * 4
    # Each pixel of the 12 x 24 mask covers 8 x 4 pixels of its thumbnail.
    assert (panels[1] != panels[2]).any(2).sum() == 32 * error_counts.max()
    assert [text.get_text()[:3] for text in figure.legends[0].get_texts()] == [name[:3] for name in NAMES]
    assert len(ParsedPage(bounds.report.to_html()).sources) == 2
    assert pickle.loads(pickle.dumps(bounds.report)).reader.masks is None
    assert "Examples" in lb.BoundReport.from_json(bounds.report.to_json()).to_html()


def test_perfect_segmenter_has_no_examples():
    images = make_segmentation_data()[0]
    assert "Examples" not in evaluate(Segmenter(), (images, images.argmax(1))).to_html()


def test_missing_mask_class_name_is_rejected_before_training():
    train, val = (make_loader(TensorDataset(*make_segmentation_data(seed=seed)[:2])) for seed in (0, 1))
    trainer = make_trainer(lb.GeneralizationBounds(class_names=NAMES[:2]))
    with pytest.raises(lb.LightningBoundsError, match="no name for the labels"):
        trainer.fit(Segmenter(), train, val)
    assert trainer.global_step == 0


def test_integer_table_with_indexed_labels_has_no_text():
    data = np.arange(80).reshape(40, 2), pd.Series(["yes", "no"] * 20, index=range(100, 140))
    page = evaluate(lambda x: ["yes"] * len(x), data).to_html()
    assert ("Some mistakes" in page, ">input<" in page, "could not be read" in page) == (True, False, False)
