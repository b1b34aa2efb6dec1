"""A grammar's bitmask depends only on its own output, not on drafts or on other requests."""

from random import Random

import numpy as np
import pytest
from transformers import AutoTokenizer

from counterpoint.execution.grammar import Grammar
from counterpoint.text.grammar import OutputConstraint, build_json_rule, build_regex_rule
from counterpoint.text.grammar_compiler import GrammarCompiler
from counterpoint.text.tokenizer import Tokenizer

GPT2_MODEL_ID = "openai-community/gpt2"
PROPERTIES = {
    "a": {"enum": ["x", "yy"]},
    "b": {"type": "integer", "minimum": 0, "maximum": 9},
    "c": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
}
OBJECT_RULE = build_json_rule(
    {"type": "object", "properties": PROPERTIES, "additionalProperties": False}
)


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer.load(GPT2_MODEL_ID, {})


@pytest.fixture(scope="module")
def create_grammar(tokenizer):
    compiler = GrammarCompiler(tokenizer, [tokenizer.eos_id])
    return lambda rule: Grammar(
        compiler.compile(OutputConstraint(rule).build_grammar({}), "response_format")
    )


def get_allowed_ids(bitmask):
    return np.flatnonzero(
        np.unpackbits(np.frombuffer(bitmask, np.uint8), bitorder="little")
    ).tolist()


def try_consume_tokens(grammar, token_ids):
    """Return whether the bitmasks allow each of `token_ids` in turn."""
    for token_id in token_ids:
        if token_id not in get_allowed_ids(grammar.compute_bitmask(())):
            return False
        grammar.consume_tokens([token_id])
    return True


def test_a_rejected_draft_of_one_property_does_not_constrain_another(create_grammar, tokenizer):
    grammar = create_grammar(OBJECT_RULE)
    grammar.consume_tokens(tokenizer.encode('{"a":"x","'))
    grammar.compute_bitmask(tokenizer.encode('c":'))
    grammar.consume_tokens(tokenizer.encode('b":'))
    assert try_consume_tokens(grammar, tokenizer.encode("7"))


@pytest.mark.parametrize("seed", range(10))
def test_bitmasks_after_random_drafts_match_those_of_a_new_matcher(create_grammar, tokenizer, seed):
    rng = Random(seed)
    grammar = create_grammar(OBJECT_RULE)
    output_ids = []

    def get_checked_next_ids(draft_ids):
        """Return the non-EOS ids allowed after `draft_ids`. Assert that a new matcher agrees."""
        reference_grammar = create_grammar(OBJECT_RULE)
        reference_grammar.consume_tokens(output_ids + draft_ids)
        bitmask = grammar.compute_bitmask(draft_ids)
        assert bitmask == reference_grammar.compute_bitmask(())
        return [token_id for token_id in get_allowed_ids(bitmask) if token_id != tokenizer.eos_id]

    while next_ids := get_checked_next_ids([]):
        for _ in range(3):
            draft_ids = [rng.choice(next_ids)]
            while len(draft_ids) < 4 and grammar.accepts_tokens(draft_ids):
                next_draft_ids = get_checked_next_ids(draft_ids)
                if not next_draft_ids:
                    break
                draft_ids.append(rng.choice(next_draft_ids))
        output_ids.append(rng.choice(next_ids))
        grammar.consume_tokens(output_ids[-1:])
    assert output_ids


def test_exceeding_a_matcher_limit_fails_only_that_grammar(create_grammar, tokenizer):
    rule = build_regex_rule("x(b+|z((a{1000}){1000}){1000})")
    x_id, b_id, z_id, aaaa_id = tokenizer.pretrained.convert_tokens_to_ids(["x", "b", "z", "aaaa"])
    other_grammar, failing_grammar = create_grammar(rule), create_grammar(rule)
    assert try_consume_tokens(other_grammar, [x_id])
    assert not try_consume_tokens(failing_grammar, [x_id, z_id] + [aaaa_id] * 200)
    assert failing_grammar.has_failed
    assert try_consume_tokens(other_grammar, [b_id, b_id])
    assert try_consume_tokens(create_grammar(rule), [x_id, b_id, b_id])


def test_forced_text_gets_no_prefix_space_from_the_tokenizer(tokenizer):
    prefix_space_tokenizer = Tokenizer(
        AutoTokenizer.from_pretrained(GPT2_MODEL_ID, add_prefix_space=True)
    )
    assert prefix_space_tokenizer.encode("the") == tokenizer.encode(" the")
    matcher = GrammarCompiler(prefix_space_tokenizer, [prefix_space_tokenizer.eos_id]).compile(
        OutputConstraint('"the and"').build_grammar({}), "response_format"
    )
    assert try_consume_tokens(
        Grammar(matcher), [*tokenizer.encode("the and"), prefix_space_tokenizer.eos_id]
    )
