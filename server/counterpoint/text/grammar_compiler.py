"""Compiles grammars to llguidance matchers for one tokenizer.

Matchers are not cached. Copies of a matcher share its lexer, even after `deep_copy`, so one request
that exceeded the lexer's limits would fail every other request with the same grammar.
"""

import json
import re
import threading
import uuid
from collections.abc import Callable, Collection
from concurrent.futures import Future
from contextlib import suppress
from functools import cached_property, partial

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from counterpoint.concurrency import run_into_future
from counterpoint.errors import RequestError
from counterpoint.text.json_grammar import MAX_GRAMMAR_LENGTH
from counterpoint.text.tokenizer import Tokenizer

# Compilation needs a large stack: llguidance recurses through each `$ref` and its subschemas, and a
# stack overflow kills the process.
_COMPILE_STACK_BYTES = 256 << 20
_stack_size_lock = threading.Lock()

# The source location in an llguidance error. It refers to the Lark text, which clients never see.
_ERROR_LOCATION = re.compile(r"^at \d+\(\d+\): |^ *\d+ \| .*|^ *\^+$|<non-verbose/>", re.MULTILINE)


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, eos_token_ids: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._eos_token_ids = sorted(eos_token_ids)

    def build_tokenizer(self) -> None:
        """Build llguidance's tokenizer now, so that the first grammar does not wait for it."""
        with suppress(ValueError):  # `compile` reports the error; other requests still work
            _ = self._llguidance_tokenizer

    def compile(self, grammar: str, param: str) -> LLMatcher:
        """Return a matcher for `grammar`, or raise `RequestError` for the request field `param`."""
        if len(grammar) > MAX_GRAMMAR_LENGTH:
            raise RequestError(
                f"{param} is over the limit of {MAX_GRAMMAR_LENGTH} characters; shorten it.", param
            )
        try:
            return _run_with_large_stack(partial(self._create_matcher, grammar))
        except ValueError as error:
            reason = " ".join(_ERROR_LOCATION.sub("", str(error)).split())[:400].rstrip(".")
            reason = reason.replace("NoExtensionBias", "no text can match it")
            if "coerce_one_of" in reason:  # an option that clients cannot set
                reason = "the branches of a oneOf may overlap; use anyOf"
            raise RequestError(f"{param} cannot be enforced: {reason}.", param) from error

    @cached_property
    def _llguidance_tokenizer(self) -> LLTokenizer:
        if not self._eos_token_ids:
            raise ValueError("the model has no EOS token")
        adapter = _TokenizerAdapter(self._tokenizer, self._eos_token_ids[0])
        return LLTokenizer(TokenizerWrapper(adapter), eos_token=self._eos_token_ids)

    def _create_matcher(self, grammar: str) -> LLMatcher:
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._llguidance_tokenizer, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # sets the error state if the grammar matches no text
        if matcher.is_error():
            raise ValueError(matcher.get_error())
        return matcher


class _TokenizerAdapter:
    """The input of `TokenizerWrapper`. llguidance calls it to encode text that a grammar forces."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, eos_token_id: int) -> None:
        vocabulary = tokenizer.vocabulary
        self.eos_token_id = eos_token_id
        self.tokens = [vocabulary[token_id] for token_id in range(len(vocabulary))]
        # llguidance never matches a special token against a grammar's strings and regexes. Mark
        # tags such as <think> as special too, because checkpoints rarely do.
        tag_token_ids = {
            token_id
            for token, token_id in tokenizer.added_token_ids.items()
            if re.fullmatch("<.*>", token)
        }
        self.special_token_ids = sorted(vocabulary.special_ids | tag_token_ids)
        self._text_tokenizer = _create_plain_text_tokenizer(tokenizer, self.special_token_ids)

    def __call__(self, text: bytes) -> list[int]:
        return self._text_tokenizer.tokenize_bytes(text)


def _create_plain_text_tokenizer(tokenizer: Tokenizer, special_ids: Collection[int]) -> LLTokenizer:
    """Copy `tokenizer`, so that it never produces `special_ids` and adds no prefix space."""
    serialized = tokenizer.backend.to_str()
    config = json.loads(serialized.replace('"add_prefix_space":true', '"add_prefix_space":false'))
    config["added_tokens"] = []
    if config["model"]["type"] == "Unigram":  # its base vocabulary has the special tokens too
        pieces = config["model"]["vocab"]
        for token_id in special_ids:
            if token_id < len(pieces):
                pieces[token_id][0] = uuid.uuid4().hex
    # `eos_token` is unused, and the real EOS may have been removed with the added tokens.
    return LLTokenizer(json.dumps(config), eos_token=0)


def _run_with_large_stack(function: Callable[[], LLMatcher]) -> LLMatcher:
    # Use a thread, because an executor rejects new work once the main thread has returned.
    future: Future[LLMatcher] = Future()
    thread = threading.Thread(target=run_into_future, args=[function, future])
    with _stack_size_lock:  # `threading.stack_size` is process-wide
        previous_size = threading.stack_size(_COMPILE_STACK_BYTES)
        try:
            thread.start()
        finally:
            threading.stack_size(previous_size)
    thread.join()
    return future.result()
