"""Tests for tokenizing a corpus in chunks."""

import json
import random
import tracemalloc

import numpy as np
import pytest
from tokenizers import Regex, normalizers, pre_tokenizers

from counterpoint.text.tokenizer import Tokenizer
from counterpoint.training.corpus import Corpus
from tests.text.samples import GPT2, SMOL, create_llama_tokenizer, get_hf_tokenizer

SEQUENCE_LENGTH = 16
TEXT_FRAGMENTS = [
    *("the", " the", " and", "a", "don't", "'ll", ".", "?!\n", " ", "   ", "\n", "\n\n", "\t"),
    *("1234567", "麻雀の誕生日。", "🎉", "e\u0301", "\u2028", "<s>", "</s>", "<|endoftext|>"),
]
LONG_REPETITIONS = ["a" * 701, " " * 702, "7" * 703, "-\n" * 300, "誕" * 400]
# Llama 3 groups digits in threes, and groups punctuation with the newlines that follow it.
LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def create_tokenizer(family):
    if family == "llama3":
        tokenizer = Tokenizer.load(GPT2, {})
        tokenizer.backend.normalizer = normalizers.NFC()
        tokenizer.backend.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Split(Regex(LLAMA3_PATTERN), "isolated"),
                pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        )
        return tokenizer
    if family == "appends-eos":
        return Tokenizer(create_llama_tokenizer(add_eos_token=True))
    return Tokenizer(get_hf_tokenizer(family))


@pytest.mark.parametrize("family", [GPT2, SMOL, "sentencepiece", "appends-eos", "llama3"])
def test_chunked_token_ids_equal_whole_document_token_ids(tmp_path, monkeypatch, family):
    monkeypatch.setattr("counterpoint.training.chunked_encoder.CHUNK_CHARACTERS", 20)
    rng = random.Random(0)
    fragments = rng.choices(TEXT_FRAGMENTS, k=2000) + LONG_REPETITIONS
    rng.shuffle(fragments)
    text = "\n" + "".join(fragments) + "."
    (tmp_path / "a.txt").write_text(text + "\n", encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "empty.txt").touch()
    (tmp_path / "b.jsonl.txt").write_text(json.dumps({"text": text}))
    (tmp_path / "c.txt").write_text(json.dumps([{"text": "the"}, {"text": "end"}], indent=1))
    paths = [tmp_path / name for name in ("a.txt", "empty.txt", "b.jsonl.txt", "c.txt")]
    tokenizer = create_tokenizer(family)

    corpus = Corpus.from_files(paths, tokenizer, 1, seed=0)

    documents = [text, "", text, "the", "end"]
    token_ids = [id for text in documents for id in (*tokenizer.encode(text), tokenizer.eos_id)]
    expected = np.array(token_ids).reshape(-1, 1)
    np.random.default_rng(0).shuffle(expected)
    np.testing.assert_array_equal(np.concatenate([corpus.validation, corpus.training]), expected)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("lines.txt", "the cat sat.\n" * 20_000),
        ("one-line.txt", "the cat sat. " * 20_000),
        ("no-spaces.txt", "麻雀の誕生日。" * 20_000),
        ("one-record.jsonl", json.dumps({"text": "the cat sat. " * 20_000})),
    ],
    ids=lambda value: value[:10],
)
def test_the_tokenizer_receives_bounded_chunks(tmp_path, monkeypatch, name, content):
    """Input length bounds the Rust tokenizer's memory, which tracemalloc cannot measure.

    The tokenizer allocates over 100 bytes per input character.
    """
    (tmp_path / name).write_text(content, encoding="utf-8")
    input_lengths, encode = [], Tokenizer.encode

    def record_length(self, text, **kwargs):
        input_lengths.append(len(text))
        return encode(self, text, **kwargs)

    monkeypatch.setattr(Tokenizer, "encode", record_length)
    Corpus.from_files(
        [tmp_path / name], Tokenizer(create_llama_tokenizer()), SEQUENCE_LENGTH, seed=0
    )
    assert max(input_lengths) < 20_000


def test_peak_python_memory_is_near_the_size_of_the_token_ids(tmp_path):
    (tmp_path / "a.txt").write_text("one bird sang, one dog ran.\n" * 30_000)
    tokenizer = Tokenizer(create_llama_tokenizer())
    tracemalloc.start()
    try:
        corpus = Corpus.from_files([tmp_path / "a.txt"], tokenizer, SEQUENCE_LENGTH, seed=0)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 1.5 * corpus.training.nbytes
