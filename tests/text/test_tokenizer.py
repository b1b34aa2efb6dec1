"""Tokenizer loading, encoding and compatibility checks."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from tokenizers import Tokenizer as BackendTokenizer
from tokenizers import models
from transformers import GPT2Config, PreTrainedTokenizerFast

from counterpoint.errors import StartupError
from counterpoint.text.chat_template import ChatTemplate
from counterpoint.text.tokenizer import Tokenizer
from tests.text.samples import EDGE_CASE_TEXT, GPT2, SMOL, create_llama_tokenizer, get_hf_tokenizer

FAMILIES = [GPT2, SMOL, "sentencepiece"]


def create_character_tokenizer(vocab):
    backend = BackendTokenizer(models.BPE(vocab, []))
    return Tokenizer(PreTrainedTokenizerFast(tokenizer_object=backend))


@pytest.mark.parametrize("family", FAMILIES)
def test_raw_text_encodes_as_in_transformers(load_tokenizer, family):
    text = EDGE_CASE_TEXT + get_hf_tokenizer(family).eos_token
    assert load_tokenizer(family).encode(text) == get_hf_tokenizer(family)(text).input_ids


@pytest.mark.parametrize("family", FAMILIES)
def test_token_bytes_concatenate_to_the_text(load_tokenizer, family):
    token_ids = get_hf_tokenizer(family).encode(" " + EDGE_CASE_TEXT, add_special_tokens=False)
    vocabulary = load_tokenizer(family).vocabulary
    assert b"".join(vocabulary[token_id] for token_id in token_ids) == f" {EDGE_CASE_TEXT}".encode()


def test_partial_character_tokens_have_distinct_texts(load_tokenizer):
    vocabulary = load_tokenizer(GPT2).vocabulary
    texts = {vocabulary.get_token_text(token_id) for token_id in range(len(vocabulary))}
    assert len(texts) == 50257
    assert vocabulary.get_token_text(447) == "bytes:\\xe2\\x80"


def test_truncation_saved_with_a_tokenizer_is_ignored(tmp_path):
    hf_tokenizer = create_llama_tokenizer()
    hf_tokenizer.backend_tokenizer.enable_truncation(4)
    hf_tokenizer.save_pretrained(tmp_path)
    assert len(Tokenizer.load(str(tmp_path), {"device_map": "auto"}).encode("a " * 50)) > 50


def test_unused_token_ids_are_listed():
    vocabulary = create_character_tokenizer({"a": 0, "b": 1, "c": 4}).vocabulary
    assert (len(vocabulary), vocabulary.unused_ids) == (5, {2, 3})


def test_the_tokenizer_is_thread_safe(load_tokenizer):
    tokenizer = load_tokenizer(SMOL)
    template = ChatTemplate.from_tokenizer(tokenizer)

    def encode_and_decode(index):
        text = f"{EDGE_CASE_TEXT} <|im_end|> {index % 4} " * 50
        chat_ids = template.encode(template.render([{"role": "user", "content": text}]))
        return chat_ids, tokenizer.decode(tokenizer.encode(text))

    with ThreadPoolExecutor(8) as executor:
        results = list(executor.map(encode_and_decode, range(64)))
    assert results == [encode_and_decode(index) for index in range(4)] * 16


def test_a_directory_without_tokenizer_files_is_rejected(tmp_path):
    GPT2Config().save_pretrained(tmp_path)
    with pytest.raises(StartupError, match="tokenizer"):
        Tokenizer.load(str(tmp_path), {})


def test_a_vocabulary_mismatch_is_reported_at_the_first_differing_id():
    expert = create_character_tokenizer({"a": 0, "b": 1, "c": 2})
    amateur = create_character_tokenizer({"a": 0, "c": 1, "b": 2})
    with pytest.raises(StartupError, match=r"id 1 is 'b' in .* and 'c' in"):
        expert.check_compatibility(amateur)


def test_the_amateur_vocabulary_may_be_larger_but_not_smaller():
    smaller = create_character_tokenizer({"a": 0, "b": 1})
    larger = create_character_tokenizer({"a": 0, "b": 1, "c": 2})
    smaller.check_compatibility(larger)
    with pytest.raises(StartupError, match=r"id 2 is 'c' in .* and missing in"):
        larger.check_compatibility(smaller)
