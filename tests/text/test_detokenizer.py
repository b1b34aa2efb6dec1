"""Incremental detokenization: multi-byte characters, stop strings and token offsets."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers.processors import ByteLevel
from transformers import AutoTokenizer

from counterpoint.text.detokenizer import Detokenizer, compute_token_offsets
from counterpoint.text.tokenizer import Tokenizer
from tests.text.samples import EDGE_CASE_TEXT, GPT2, SMOL, get_hf_tokenizer


def encode_words(*words):
    """Return GPT-2's token ids for `words`, encoding each word separately."""
    return [token_id for word in words for token_id in get_hf_tokenizer(GPT2).encode(word)]


def run_detokenizer(detokenizer, token_ids, pop_indices=None):
    """Return the text from each `pop_text` call, and all token spans.

    `pop_text` is called after each token, or only at `pop_indices`, and once more at the end.
    """
    results = []
    for index, token_id in enumerate(token_ids):
        detokenizer.add_token(token_id)
        if pop_indices is None or index in pop_indices:
            results.append(detokenizer.pop_text(final=detokenizer.matched_stop_string))
    results.append(detokenizer.pop_text(final=True))
    return [text for text, _ in results], [span for _, spans in results for span in spans]


def test_an_incomplete_character_is_buffered(load_tokenizer):
    texts, _ = run_detokenizer(Detokenizer(load_tokenizer(GPT2).vocabulary), encode_words("🎉"))
    assert texts == ["", "", "🎉", ""]


def test_an_incomplete_final_character_becomes_the_replacement_character(load_tokenizer):
    texts, _ = run_detokenizer(
        Detokenizer(load_tokenizer(GPT2).vocabulary), encode_words("a🎉")[:-1]
    )
    assert "".join(texts) == "a\ufffd"


def test_sentencepiece_output_keeps_its_leading_space(load_tokenizer):
    token_ids = get_hf_tokenizer("sentencepiece").convert_tokens_to_ids(["▁the", "▁and"])
    texts, _ = run_detokenizer(Detokenizer(load_tokenizer("sentencepiece").vocabulary), token_ids)
    assert texts == [" the", " and", ""]


def test_special_tokens_are_counted_but_add_no_text(load_tokenizer):
    detokenizer = Detokenizer(load_tokenizer(GPT2).vocabulary)
    texts, _ = run_detokenizer(detokenizer, encode_words("a", "<|endoftext|>", "b"))
    assert ("".join(texts), detokenizer.num_tokens) == ("ab", 3)


@pytest.mark.parametrize(
    ("stops", "expected_text", "expected_num_tokens"),
    [
        (["two three"], "one ", 3),  # across tokens
        (["e t"], "on", 2),  # from inside one token to inside the next
        (["hr"], "one two t", 3),
        (["ee", "three"], "one two ", 3),  # the earliest match, not the first listed
        (["one"], "", 1),
        (["four!"], "one two three four", 4),  # buffered, and flushed at the end
    ],
)
def test_text_ends_before_the_earliest_stop_string(
    load_tokenizer, stops, expected_text, expected_num_tokens
):
    detokenizer = Detokenizer(load_tokenizer(GPT2).vocabulary, stops)
    texts, _ = run_detokenizer(detokenizer, encode_words("one", " two", " three", " four"))
    assert ("".join(texts), detokenizer.num_tokens) == (expected_text, expected_num_tokens)


def test_buffered_text_is_emitted_when_no_stop_string_can_match(load_tokenizer):
    detokenizer = Detokenizer(load_tokenizer(GPT2).vocabulary, [" two!"])
    texts, _ = run_detokenizer(detokenizer, encode_words("one", " two", " three"))
    assert texts == ["one", "", " two three", ""]


def test_stop_strings_are_ignored_until_min_tokens(load_tokenizer):
    detokenizer = Detokenizer(load_tokenizer(GPT2).vocabulary, ["."], min_tokens=2)
    texts, _ = run_detokenizer(detokenizer, encode_words("a", ".", "b", ".", "c"))
    assert "".join(texts) == "a.b"


@settings(deadline=None)
@given(
    # GPT-2 ids below 50256 are not special, and 94 to 255 are single bytes, mostly non-ASCII.
    token_ids=st.lists(st.integers(0, 50255) | st.integers(94, 255), max_size=20),
    pop_indices=st.sets(st.integers(0, 20)),
)
def test_any_tokens_decode_as_in_transformers(load_tokenizer, token_ids, pop_indices):
    texts, spans = run_detokenizer(
        Detokenizer(load_tokenizer(GPT2).vocabulary), token_ids, pop_indices
    )
    assert "".join(texts) == get_hf_tokenizer(GPT2).decode(token_ids)
    assert [span.token_id for span in spans] == token_ids


@settings(deadline=None)
@given(
    words=st.lists(st.sampled_from(["a", "b", "ab", "ba", " a", "é", "🎉"]), max_size=12),
    stops=st.lists(st.text("ab é🎉", min_size=1, max_size=4), max_size=5),
    pop_indices=st.sets(st.integers(0, 30)),
)
def test_stop_matching_equals_a_full_text_search_for_any_pop_schedule(
    load_tokenizer, words, stops, pop_indices
):
    token_ids = encode_words(*words)
    for num_tokens in range(len(token_ids) + 1):
        expected = get_hf_tokenizer(GPT2).decode(token_ids[:num_tokens])
        if stop_offsets := [expected.index(stop) for stop in stops if stop in expected]:
            expected = expected[: min(stop_offsets)]
            break

    detokenizer = Detokenizer(load_tokenizer(GPT2).vocabulary, stops)
    texts, spans = run_detokenizer(detokenizer, token_ids, pop_indices)
    assert ("".join(texts), detokenizer.num_tokens) == (expected, num_tokens)
    assert b"".join(span.token_bytes for span in spans) == expected.encode()
    detokenizer = Detokenizer(load_tokenizer(GPT2).vocabulary, stops)
    _, single_pop_spans = run_detokenizer(detokenizer, token_ids, pop_indices=set())
    assert spans == single_pop_spans


@pytest.mark.parametrize("family", [GPT2, "sentencepiece"])
def test_token_offsets_equal_the_offset_mapping(load_tokenizer, family):
    encoding = get_hf_tokenizer(family)(EDGE_CASE_TEXT, return_offsets_mapping=True)
    spans = compute_token_offsets(load_tokenizer(family), encoding.input_ids, EDGE_CASE_TEXT)
    assert [span.offset for span in spans] == [start for start, _ in encoding.offset_mapping]


def test_token_offsets_are_correct_for_a_non_canonical_tokenization(load_tokenizer):
    spans = compute_token_offsets(
        load_tokenizer(GPT2), encode_words("t", "he", " é", "nd"), "the énd"
    )
    assert [span.offset for span in spans] == [0, 1, 3, 5]


def test_dropped_characters_and_trimmed_offsets_do_not_shift_later_tokens():
    hf_tokenizer = AutoTokenizer.from_pretrained(SMOL)  # it has no token for U+0004
    hf_tokenizer.backend_tokenizer.post_processor = ByteLevel(trim_offsets=True)
    tokenizer, text = Tokenizer(hf_tokenizer), "one\x04\x04 two three four"
    spans = compute_token_offsets(tokenizer, tokenizer.encode(text), text)
    assert [span.offset for span in spans[2:]] == [text.index(" three"), text.index(" four")]
    text = "if x:\n    return"
    spans = compute_token_offsets(tokenizer, tokenizer.encode(text), text)
    assert spans[-1].offset == text.index(" return")
