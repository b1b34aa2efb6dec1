"""Which texts an `OutputConstraint` accepts, whether or not tags like <think> are added tokens."""

from functools import cache

import pytest
import tokenizers
from tokenizers import decoders, pre_tokenizers
from tokenizers.models import Unigram
from transformers import PreTrainedTokenizerFast

from counterpoint.errors import RequestError
from counterpoint.text.grammar import OutputConstraint, build_json_rule, build_regex_rule
from counterpoint.text.grammar_compiler import GrammarCompiler
from counterpoint.text.tokenizer import Tokenizer
from tests.text.samples import create_llama_tokenizer

POINT_SCHEMA = {"$defs": {"x": {"type": "integer"}}, "properties": {"x": {"$ref": "#/$defs/x"}}}
TOOL_SCHEMAS = {"move": POINT_SCHEMA, "rest": {"additionalProperties": False}}
MOVE_CALL = '<tool_call>\n{"name": "move", "arguments": {"x": 1}}\n</tool_call>'
REST_CALL = '<tool_call>\n{"name": "rest", "arguments": {}}\n</tool_call>'
INVALID_CALL = MOVE_CALL.replace("1", "true")
OBJECT_RULE = build_json_rule({"type": "object"})


@cache
def create_compiler(tags_are_added_tokens):
    hf_tokenizer = create_llama_tokenizer(add_prefix_space=False)
    if tags_are_added_tokens:
        hf_tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer = Tokenizer(hf_tokenizer)
    return tokenizer, GrammarCompiler(tokenizer, [tokenizer.eos_id])


@pytest.mark.parametrize("tags_are_added_tokens", [False, True])
@pytest.mark.parametrize(
    ("constraint", "valid_texts", "invalid_texts"),
    [
        (
            OutputConstraint(OBJECT_RULE),
            ['{"a": [1,2]}'],
            ["[]", '{"a":  1}', " {}", "{} ", "<think></think>{}"],
        ),
        (
            OutputConstraint(build_regex_rule(r"\d/\n")),
            ["1/\n"],
            ["\N{ARABIC-INDIC DIGIT ONE}/\n", "1/"],
        ),
        (
            OutputConstraint(OBJECT_RULE, reasoning_mode="optional"),
            ["{}", "<think>a < b</think>\n\n{}"],
            ["a{}"],
        ),
        (
            OutputConstraint(OBJECT_RULE, reasoning_mode="started"),
            ["a\nb</think>{}"],
            ["{}", "</think>a</think>{}"],
        ),
        (
            OutputConstraint(None, TOOL_SCHEMAS, require_tool_call=True),
            [MOVE_CALL, f"{REST_CALL}\n{MOVE_CALL}"],
            ["", "Hi", INVALID_CALL],
        ),
        (
            OutputConstraint(None, TOOL_SCHEMAS, require_tool_call=True, single_tool_call=True),
            [REST_CALL],
            [f"{REST_CALL}\n{MOVE_CALL}"],
        ),
        (
            OutputConstraint(None, TOOL_SCHEMAS),
            ["", "Hi", f"Hi {MOVE_CALL}\n{REST_CALL} bye"],
            [INVALID_CALL, f"Hi {INVALID_CALL}"],
        ),
        (
            OutputConstraint(None, TOOL_SCHEMAS, single_tool_call=True),
            ["Hi", f"Hi {MOVE_CALL}"],
            [f"{MOVE_CALL}\n{REST_CALL}"],
        ),
        (OutputConstraint(OBJECT_RULE, TOOL_SCHEMAS), ["{}", MOVE_CALL], ["Hi", "{}" + MOVE_CALL]),
    ],
)
def test_a_constraint_accepts_exactly_its_valid_texts(
    tags_are_added_tokens, constraint, valid_texts, invalid_texts
):
    tokenizer, compiler = create_compiler(tags_are_added_tokens)
    grammar = constraint.build_grammar(tokenizer.added_token_ids)
    initial_matcher = compiler.compile(grammar, "response_format")

    def is_accepted(text):
        matcher = initial_matcher.deep_copy()
        for token_id in [*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_id]:
            if not matcher.compute_logit_bias()[token_id]:
                return False
            matcher.consume_token(token_id)
        return True

    assert [text for text in valid_texts + invalid_texts if is_accepted(text)] == valid_texts


@pytest.mark.parametrize(
    ("pattern", "expected_cause"), [("(?ix) a\n b", "x flag"), ("a\\", "backslash")]
)
def test_a_regex_that_lark_conversion_would_change_is_rejected(pattern, expected_cause):
    with pytest.raises(RequestError, match=expected_cause):
        build_regex_rule(pattern)


def test_the_error_for_overlapping_oneof_schemas_suggests_anyof():
    schema = {"oneOf": [{"type": "integer"}, {"type": "number"}]}
    _, compiler = create_compiler(False)
    constraint = OutputConstraint(build_json_rule(schema))
    with pytest.raises(RequestError, match="use anyOf"):
        compiler.compile(constraint.build_grammar({}), "response_format")


def test_every_eos_token_id_ends_a_match():
    tokenizer, _ = create_compiler(False)
    compiler = GrammarCompiler(tokenizer, {1, 2})
    [letter_id] = tokenizer.encode("a", add_special_tokens=False)
    grammar = OutputConstraint(build_regex_rule("a+")).build_grammar({})
    num_consumed_tokens = [
        compiler.compile(grammar, "").try_consume_tokens([letter_id, token_id])
        for token_id in range(3)
    ]
    assert num_consumed_tokens == [1, 2, 2]


def create_added_eos_tokenizer():
    """As in Qwen and Llama 3, the EOS is an added token outside the base vocabulary."""
    hf_tokenizer = create_llama_tokenizer(add_prefix_space=False)
    hf_tokenizer.add_special_tokens({"eos_token": "<end>", "extra_special_tokens": ["<think>"]})
    return hf_tokenizer


def create_unigram_tokenizer():
    pieces = [(name, 0.0) for name in ("<unk>", "<s>", "</s>")]
    backend = tokenizers.Tokenizer(Unigram(pieces + [(char, -1.0) for char in "▁<>/abdehiknst"], 0))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    special_tokens = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, **special_tokens)


@pytest.mark.parametrize("text", ["a</s>b", "<s>", "the <think> <end>"])
@pytest.mark.parametrize(
    "create_tokenizer",
    [create_llama_tokenizer, create_added_eos_tokenizer, create_unigram_tokenizer],
)
def test_forced_text_encodes_special_token_strings_as_plain_text(create_tokenizer, text):
    tokenizer = Tokenizer(create_tokenizer())
    compiler = GrammarCompiler(tokenizer, [tokenizer.eos_id])
    grammar = OutputConstraint(build_regex_rule(text)).build_grammar({})
    matcher = compiler.compile(grammar, "regex")
    forced_ids = []
    # `compute_logit_bias` gives 200 for an allowed token, and 0 for the others.
    while (token_id := matcher.compute_logit_bias().index(200)) != tokenizer.eos_id:
        assert matcher.consume_token(token_id)
        forced_ids.append(token_id)
    assert b"".join(tokenizer.vocabulary[token_id] for token_id in forced_ids) == text.encode()
    assert not set(forced_ids) & set(tokenizer.added_token_ids.values())


def test_non_object_tool_parameters_are_rejected():
    constraint = OutputConstraint(None, {"echo": {"type": "string"}}, require_tool_call=True)
    with pytest.raises(RequestError, match=r'parameters of echo .* "object"'):
        constraint.build_grammar({})
