"""Fixtures for the text tests."""

from functools import cache

import pytest

from counterpoint.text.tokenizer import Tokenizer
from tests.text.samples import create_llama_tokenizer


@pytest.fixture(scope="session")
def load_tokenizer():
    """A function that returns the cached `Tokenizer` of `family`: a model id or "sentencepiece"."""

    @cache
    def load_cached_tokenizer(family):
        if family == "sentencepiece":
            return Tokenizer(create_llama_tokenizer())
        return Tokenizer.load(family, {})

    return load_cached_tokenizer
