"""The perplexity example, with a tiny GPT-2 that the test saves to a directory."""

import importlib
import math

import pytest
import torch


@pytest.mark.slow
def test_example_bounds_perplexity_of_whole_text(tmp_path, capsys):
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    vocabulary = {word: index for index, word in enumerate("abcdefgh")}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "a"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1, initializer_range=0.5)
    model = transformers.GPT2LMHeadModel(config).eval()
    model.save_pretrained(tmp_path)
    paragraphs = [torch.randint(8, (5 + index % 12,)) for index in range(40)]
    lines = [" ".join("abcdefgh"[token] for token in tokens) for tokens in paragraphs]
    (tmp_path / "text.txt").write_text("\n\n".join([*lines, lines[0], "a b"]))

    options = [
        "--model",
        str(tmp_path),
        "--text",
        str(tmp_path / "text.txt"),
        "--samples",
        "400",
        "--max-tokens",
        "12",
    ]
    report = importlib.import_module("language_model_perplexity").main(options)

    sequences = [tokens[None, :12] for tokens in paragraphs]
    total_loss = sum(model(tokens, labels=tokens).loss.item() * (tokens.numel() - 1) for tokens in sequences)
    perplexity = math.exp(total_loss / sum(tokens.numel() - 1 for tokens in sequences))
    assert report["estimate/perplexity"] == pytest.approx(perplexity, rel=0.05)
    assert perplexity < report["perplexity_bound"] < 1.25 * perplexity
    assert "Drawing 400 of 40 paragraphs" in capsys.readouterr().out
