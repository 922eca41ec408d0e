"""Bound a pretrained language model's perplexity per token on paragraphs of real text.

The text is a file with blank lines between paragraphs, or by default the language reference that ships with Python.
Paragraphs of one document are not independent of each other, so they are drawn at random, with replacement. The bound
is therefore on the perplexity over all paragraphs of this text, each cut to --max-tokens tokens and read without the
preceding ones. It says nothing about other texts, and the model may have seen this one in pretraining.

Needs the `examples` extra. The weights come from huggingface.co.
"""

import argparse
import re
from pathlib import Path
from pydoc_data.topics import topics

import lightning as L
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import lightning_bounds as lb

# A paragraph's mean token loss is clipped here. A uniform guess among GPT-2's tokens has a loss of 10.8.
MAX_LOSS = 11
MIN_WORDS = 5


class LanguageModel(L.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.model(**batch).loss, batch_size=len(batch["labels"]))


def split_paragraphs(text):
    """Return the distinct paragraphs of `text` that have at least `MIN_WORDS` words, with normalized whitespace."""
    paragraphs = (paragraph.split() for paragraph in re.split(r"\n\s*\n", text))
    return sorted({" ".join(words) for words in paragraphs if len(words) >= MIN_WORDS})


def collate_sequences(sequences):
    """Pad on the right, where a causal model needs no attention mask. The loss ignores the label -100."""
    labels = pad_sequence(
        [torch.tensor(tokens) for tokens in sequences], batch_first=True, padding_value=-100
    )
    return {"input_ids": labels.clamp(min=0), "labels": labels}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a model's name or directory")
    parser.add_argument("--text", type=Path, help="a UTF-8 file; default: Python's language reference")
    parser.add_argument("--samples", type=int, default=500, help="paragraphs to draw")
    parser.add_argument("--max-tokens", type=int, default=64)
    arguments = parser.parse_args(argv)

    text = arguments.text.read_text(encoding="utf-8") if arguments.text else "\n\n".join(topics.values())
    if not (paragraphs := split_paragraphs(text)):
        parser.error(f"The text has no paragraph of {MIN_WORDS} words or more.")
    print(f"Drawing {arguments.samples:,} of {len(paragraphs):,} paragraphs")
    indices = torch.randint(len(paragraphs), (arguments.samples,), generator=torch.Generator().manual_seed(0))
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    sequences = tokenizer(
        [paragraphs[index] for index in indices], truncation=True, max_length=arguments.max_tokens
    )

    report = lb.evaluate(
        LanguageModel(AutoModelForCausalLM.from_pretrained(arguments.model)),
        None,
        DataLoader(sequences["input_ids"], 8, collate_fn=collate_sequences),
        metrics=["perplexity"],
        loss="cross_entropy",
        loss_range=(0, MAX_LOSS),
        clip=True,
        max_targets=arguments.max_tokens,
        natural_repeats=True,  # Independent draws repeat by chance.
        cells=1,
    )
    print(report)
    return report


if __name__ == "__main__":
    main()
