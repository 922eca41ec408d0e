"""Fine-tune a Hugging Face classifier, bound its error, and list the clusters of sentences that it gets wrong.

The task is to predict which installed package a docstring's first sentence comes from.
Needs the `examples` extra. The weights come from huggingface.co.
"""

import argparse
import ast
import re
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, random_split
from transformers import AutoModelForSequenceClassification, AutoTokenizer, DataCollatorWithPadding

import lightning_bounds as lb

PACKAGES = ["numpy", "scipy", "sklearn", "lightning"]


def extract_first_sentences(package):
    """Yield the normalized first sentence of each function and class docstring in `package`, excluding its tests."""
    directory = Path(find_spec(package).origin).parent
    for file in directory.rglob("*.py"):
        if "tests" not in file.relative_to(directory).parts:
            for ast_node in ast.walk(ast.parse(file.read_bytes())):
                if isinstance(ast_node, ast.FunctionDef | ast.ClassDef):
                    first_sentence = re.split(r"\.\s|\n\n", ast.get_docstring(ast_node) or "")[0]
                    yield " ".join(first_sentence.rstrip(".").lower().split())


def load_labelled_sentences(packages):
    """Return distinct `(sentence, label)` pairs, because a duplicate in the validation set would count as an error."""
    labels = defaultdict(set)
    for label, package in enumerate(packages):
        for sentence in extract_first_sentences(package):
            labels[sentence].add(label)
    return sorted(
        (text, *text_labels)
        for text, text_labels in labels.items()
        if len(text_labels) == 1 and text.count(" ") > 2
    )


class TextClassifier(L.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model.train()

    def training_step(self, batch, batch_idx):
        return self.model(**batch).loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.model(**batch).loss, batch_size=len(batch["labels"]))

    def test_step(self, batch, batch_idx):
        self.log("test_loss", self.model(**batch).loss, batch_size=len(batch["labels"]))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-4)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--packages", nargs="+", default=PACKAGES, help="the classes")
    parser.add_argument("--train", type=int, default=1000, help="training sentences")
    parser.add_argument(
        "--held-out", type=int, default=500, help="validation sentences, and also test sentences"
    )
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--out", help="a directory for logs and checkpoints")
    arguments = parser.parse_args(argv)
    L.seed_everything(0)

    sentences = load_labelled_sentences(arguments.packages)
    sizes = [arguments.train, arguments.held_out, arguments.held_out]
    if sum(sizes) > len(sentences):
        parser.error(f"There are {len(sentences):,} sentences. Lower --train or --held-out.")
    print(f"Using {sum(sizes):,} of {len(sentences):,} distinct sentences")
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    rows = [{**tokenizer(text, truncation=True, max_length=32), "labels": label} for text, label in sentences]
    train, validation, test, _ = random_split(rows, [*sizes, len(rows) - sum(sizes)])

    def build_loader(split, **options):
        return DataLoader(split, 32, collate_fn=DataCollatorWithPadding(tokenizer), **options)

    model = AutoModelForSequenceClassification.from_pretrained(
        arguments.model, num_labels=len(arguments.packages)
    )
    bounds = lb.GeneralizationBounds(cells=lb.FeatureCells(f"model.{model.base_model_prefix}", 12))
    trainer = L.Trainer(
        max_epochs=arguments.epochs,
        callbacks=[bounds, ModelCheckpoint(monitor="risk_bound")],
        default_root_dir=arguments.out,
    )
    trainer.fit(TextClassifier(model), build_loader(train, shuffle=True), build_loader(validation))
    trainer.test(dataloaders=build_loader(test), ckpt_path="best", verbose=False)

    worst_cells = bounds.best_report.worst(3)
    print(bounds.best_report, worst_cells, sep="\n\n")
    for cell, examples in zip(worst_cells["cell"], worst_cells["examples"], strict=True):
        for index in examples[:2]:
            text, label = sentences[validation.indices[index]]
            print(f"cell {cell}, {arguments.packages[label]}: {text}")
    print(f"\nError on the test sentences: {bounds.test_report['estimate/val_loss']:.4f}")
    return bounds


if __name__ == "__main__":
    main()
