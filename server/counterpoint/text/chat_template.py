"""Renders and encodes chat messages, so that only the template can produce control tokens."""

import inspect
import json
import re
import uuid
from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile
from typing import Any, Self

import tokenizers
from jinja2 import TemplateSyntaxError

from counterpoint.errors import RequestError, StartupError
from counterpoint.text.delimiters import escape_delimiters, find_delimiters
from counterpoint.text.grammar import THINK_END, THINK_START, ReasoningMode
from counterpoint.text.json_values import JsonObject, map_strings
from counterpoint.text.tokenizer import Tokenizer, encode_text
from counterpoint.text.tool_prompt import (
    TOOL_CALL_END,
    TOOL_CALL_START,
    TOOL_DELIMITERS,
    inject_tool_prompt,
)

# Inserted into each control token string in client text, so that it is tokenized as plain text.
# It is random, so that clients cannot guess it, and hexadecimal, so that `tojson` preserves it.
_ESCAPE_MARKER = uuid.uuid4().hex


class ChatTemplate:
    """A Jinja chat template. Pass the result of `render` to `encode`."""

    def __init__(self, tokenizer: Tokenizer, source: str) -> None:
        self.source = source
        self._tokenizer = tokenizer
        # Template variables share a namespace with the parameters of `apply_chat_template`.
        parameters = inspect.signature(tokenizer.pretrained.apply_chat_template).parameters
        self._reserved_names = {*parameters, "self", "messages", "conversations"}

        added_tokens = tokenizer.backend.get_added_tokens_decoder()
        special_tokens = [token.content for token in added_tokens.values() if token.special]
        # Control tokens are the special tokens and the added tokens that occur in the template.
        # Some checkpoints do not flag their turn delimiters as special.
        control_tokens = {
            token_id: token.content
            for token_id, token in added_tokens.items()
            if token.special or (token.content.strip() and token.content in source)
        }
        self._control_token_pattern = _compile_token_start_pattern(control_tokens.values())
        self._special_token_pattern = _compile_token_start_pattern(special_tokens)
        self._control_token_ids = control_tokens.keys() - {tokenizer.pretrained.unk_token_id}
        self._unescaping_tokenizer = _create_unescaping_tokenizer(tokenizer.backend, control_tokens)
        self._text_delimiters = find_delimiters(source).difference(control_tokens.values())
        self._supports_tools = re.search(r"\btools\b", source) is not None
        self._tool_prompt_role = "system" if self._accepts_roles("system", "user") else "user"

    @classmethod
    def from_tokenizer(cls, tokenizer: Tokenizer, source: str | None = None) -> Self | None:
        """Use `source` if given, else the tokenizer's template. Return None if there is neither."""
        source = source or tokenizer.pretrained.chat_template
        if isinstance(source, dict):
            tool_source = source.get("tool_use")
            source = source.get("default")
            if source and tool_source:
                source = f"{{% if tools %}}{tool_source}{{% else %}}{source}{{% endif %}}"
        return cls(tokenizer, source) if source else None

    def render(
        self,
        messages: Sequence[JsonObject],
        variables: JsonObject | None = None,
        tools: Sequence[JsonObject] = (),
    ) -> str:
        """Render `messages` and the generation prompt, escaping control tokens in client text."""
        if reserved_names := self._reserved_names.intersection(variables or ()):
            raise RequestError(
                f"chat_template_kwargs cannot set {min(reserved_names)!r}; remove it.",
                "chat_template_kwargs",
            )
        messages = [{**message, "role": self._map_role(message["role"])} for message in messages]
        delimiters = self._text_delimiters
        if not self._supports_tools and _uses_tools(messages, tools):
            delimiters |= TOOL_DELIMITERS
        messages = [_escape_message_delimiters(message, delimiters) for message in messages]
        tools, variables = escape_delimiters([list(tools), variables], delimiters)
        if not self._supports_tools:
            messages = inject_tool_prompt(messages, tools, self._tool_prompt_role)
            tools = ()
        conversation = [self._escape_control_tokens(message) for message in messages]
        variables = {**(variables or {}), "tools": list(tools) or None}
        try:
            variables = _insert_escape_markers(variables, self._control_token_pattern)
            return self._apply_template(conversation, variables)
        except Exception as error:  # a Jinja template can raise any exception
            reason = str(error).replace(_ESCAPE_MARKER, "").rstrip(".")
            raise RequestError(
                f"The model's chat template rejected the messages: {reason}. "
                "Change the messages, or start the server with another --chat-template.",
                "messages",
            ) from error

    def get_reasoning_mode(self, rendered_prompt: str) -> ReasoningMode:
        """Return the state of the reasoning block at the end of `rendered_prompt`."""
        prompt = rendered_prompt.rstrip()
        if THINK_END not in self.source or prompt.endswith(THINK_END):
            return "disabled"
        return "started" if prompt.endswith(THINK_START) else "optional"

    def encode(self, rendered_prompt: str) -> list[int]:
        """Return the token ids of `rendered_prompt`. BOS is added only by the template."""
        if _ESCAPE_MARKER not in rendered_prompt:
            return self._tokenizer.encode(rendered_prompt, add_special_tokens=False)
        token_ids = encode_text(
            self._unescaping_tokenizer, rendered_prompt, add_special_tokens=False
        )
        # Some tokenizers, such as Unigram ones, also produce control token ids from escaped text.
        num_control_tokens = sum(token_id in self._control_token_ids for token_id in token_ids)
        num_unescaped_tokens = len(self._control_token_pattern.findall(rendered_prompt))
        if num_control_tokens > num_unescaped_tokens:
            raise RequestError(
                "The messages contain a control token string that this model's tokenizer "
                "cannot encode as plain text; remove it.",
                "messages",
            )
        return token_ids

    def compute_prefix_token_ids(self) -> tuple[int, ...]:
        """Return the token ids that precede the content of a single user message."""
        conversations = [[{"role": "user", "content": content}] for content in ("a", "1")]
        try:
            prompts = [self.encode(self.render(messages)) for messages in conversations]
        except RequestError:
            return ()
        equal_pairs = takewhile(lambda pair: pair[0] == pair[1], zip(*prompts, strict=False))
        return tuple(token_id for token_id, _ in equal_pairs)

    def _map_role(self, role: str) -> str:
        return "system" if role == "developer" and "developer" not in self.source else role

    def _escape_control_tokens(self, message: JsonObject) -> dict[str, Any]:
        escaped: dict[str, Any] = _insert_escape_markers(message, self._control_token_pattern)
        if message["role"] == "assistant":
            # Templates parse non-special tags, such as <think>, in earlier assistant messages.
            content = message["content"]
            escaped["content"] = _insert_escape_markers(content, self._special_token_pattern)
        return escaped

    def _apply_template(self, conversation: list[dict[str, Any]], variables: JsonObject) -> str:
        rendered_prompt = self._tokenizer.pretrained.apply_chat_template(
            conversation,
            chat_template=self.source,
            add_generation_prompt=True,
            tokenize=False,
            **variables,
        )
        return str(rendered_prompt)

    def _accepts_roles(self, *roles: str) -> bool:
        try:
            self._apply_template([{"role": role, "content": "Hello"} for role in roles], {})
        except TemplateSyntaxError as error:
            raise StartupError(
                f"The chat template is not valid Jinja, on line {error.lineno}: {error.message}"
            ) from error
        except Exception:
            return False
        return True


def _uses_tools(messages: Sequence[JsonObject], tools: Sequence[JsonObject]) -> bool:
    return bool(tools) or any(
        message["role"] == "tool" or "tool_calls" in message for message in messages
    )


def _escape_message_delimiters(message: JsonObject, delimiters: frozenset[str]) -> JsonObject:
    escaped: dict[str, Any] = escape_delimiters(message, delimiters)
    if message["role"] == "assistant":
        # Templates parse reasoning and tool call tags in earlier assistant messages.
        content_delimiters = delimiters - {THINK_START, THINK_END, TOOL_CALL_START, TOOL_CALL_END}
        escaped["content"] = escape_delimiters(message["content"], content_delimiters)
    return escaped


def _compile_token_start_pattern(tokens: Iterable[str]) -> re.Pattern[str]:
    """Match the first character of each occurrence of `tokens`, overlapping ones included."""
    alternatives = "|".join(map(re.escape, tokens)) or "(?!)"  # (?!) never matches
    return re.compile(f"(?={alternatives}).", re.DOTALL)


def _insert_escape_markers(value: Any, pattern: re.Pattern[str]) -> Any:
    """Insert `_ESCAPE_MARKER` after each match of `pattern` in the strings of a JSON value."""
    return map_strings(value, lambda text: pattern.sub(rf"\g<0>{_ESCAPE_MARKER}", text))


def _create_unescaping_tokenizer(
    backend: tokenizers.Tokenizer, control_tokens: Mapping[int, str]
) -> tokenizers.Tokenizer:
    """Copy `backend`, so that it matches `control_tokens` and then removes the escape markers."""
    config = json.loads(backend.to_str())
    for token in config["added_tokens"]:
        if token["id"] in control_tokens:
            token["normalized"] = False
    normalizers = [{"type": "Replace", "pattern": {"String": _ESCAPE_MARKER}, "content": ""}]
    if config["normalizer"]:
        normalizers.append(config["normalizer"])
    config["normalizer"] = {"type": "Sequence", "normalizers": normalizers}
    return tokenizers.Tokenizer.from_str(json.dumps(config))
