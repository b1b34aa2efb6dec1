"""Incrementally parses chat output into content, reasoning and tool calls."""

import json
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from transformers.utils.chat_parsing import ResponseParser

from counterpoint.text.grammar import THINK_END, THINK_START
from counterpoint.text.json_values import JsonObject
from counterpoint.text.tool_prompt import TOOL_CALL_END, TOOL_CALL_START

# Maps the text fields of response templates to those of `ParsedOutput`.
_OUTPUT_FIELDS = {
    "content": "content",
    "reasoning": "reasoning",
    "reasoning_content": "reasoning",
    "thinking": "reasoning",
}


class ParsedToolCall(NamedTuple):
    call_index: int  # within the message
    id: str
    name: str
    arguments: str  # JSON


@dataclass
class ParsedOutput:
    content: str = ""
    reasoning: str = ""
    tool_calls: list[ParsedToolCall] = field(default_factory=list)


def build_default_response_template(
    *, parse_reasoning: bool, parse_tool_calls: bool, has_tool_grammar: bool = False
) -> dict[str, Any]:
    """Return a transformers response template for the `<think>` and `<tool_call>` tags."""
    fields: dict[str, JsonObject] = {"content": {}}
    if parse_reasoning:
        fields["reasoning"] = {"open_pattern": rf"\A\s*{THINK_START}", "close": THINK_END}
    if parse_tool_calls:
        # The grammar puts a newline before the end tag. A JSON string cannot contain a raw
        # newline, so the same tag inside an argument does not end the call.
        end_tag = f"\n{TOOL_CALL_END}" if has_tool_grammar else TOOL_CALL_END
        fields["tool_calls"] = {
            "open": TOOL_CALL_START,
            "close": end_tag,
            "content": "json",
            "repeats": True,
        }
    return {"start_anchor_pattern": r"\A", "fields": fields}


class ChatOutputParser:
    """A streaming parser of one choice's chat output.

    It emits text immediately, stripped of outer whitespace, and each tool call when complete.
    After a malformed tool call, all remaining text is emitted as content, so that none is lost.
    With `preserve_whitespace`, only newlines after a reasoning block or tool call are stripped
    from the start of the content.
    """

    def __init__(
        self,
        response_template: JsonObject,
        prefix: str,
        tools: Sequence[JsonObject],
        *,
        single_tool_call: bool = False,
        preserve_whitespace: bool = False,
    ) -> None:
        self.num_tool_calls = 0
        # `_parser` becomes None after a parse error.
        self._parser: ResponseParser | None = ResponseParser(
            dict(response_template), prefix, tools=[dict(tool) for tool in tools]
        )
        self._has_tools = bool(tools)
        self._single_tool_call = single_tool_call
        self._preserve_whitespace = preserve_whitespace
        self._has_seen_non_content = False
        self._pending_text = ""  # input that is not yet emitted as text or as a tool call
        # By output field: trailing whitespace, buffered until more text arrives. A field has a key
        # only once it has emitted text.
        self._pending_whitespace: dict[str, str] = {}

    def parse_tokens(self, token_texts: Iterable[str], *, final: bool) -> ParsedOutput:
        """Parse one token at a time, so that the result is the same with and without streaming."""
        output = ParsedOutput()
        for text in token_texts:
            # Inside a tag or tool call, parse one character at a time, because a token may end
            # one tool call and start the next.
            fragments = list(text) if self._pending_text else [text]
            for fragment in fragments:
                self._parse_fragment(output, fragment)
        if final:
            self._parse_fragment(output, None)
        return output

    def _parse_fragment(self, output: ParsedOutput, text: str | None) -> None:
        """Add the result of parsing `text` to `output`. None marks the end of the input."""
        self._pending_text += text or ""
        if parser := self._parser:
            try:
                events = parser.finalize()[1] if text is None else parser.feed(text)
                for event in events:
                    self._handle_event(output, event)
            except (ValueError, KeyError, TypeError, RecursionError):
                self._parser = None
        if not self._parser:
            self._emit_text(output, "content", self._pending_text)

    def _handle_event(self, output: ParsedOutput, event: JsonObject) -> None:
        self._has_seen_non_content |= event["field"] != "content"
        match event:
            case {"type": "region_chunk", "field": name, "text": text} if name in _OUTPUT_FIELDS:
                self._emit_text(output, _OUTPUT_FIELDS[name], text)
            case {"type": "region_close", "field": "tool_calls", "value": value}:
                raw_calls = value if isinstance(value, list) else [value]
                # Validate every call before emitting any of them.
                calls = [self._parse_tool_call(call) for call in raw_calls]
                for name, arguments in calls:
                    self._emit_tool_call(output, name, arguments)
                self._pending_text = ""
            case {"type": "region_close", "field": name} if name != "content":
                self._pending_text = ""  # the block's tags, which a parse error must not emit

    def _parse_tool_call(self, call: Any) -> tuple[str, str]:
        """Return the function name and the JSON text of the arguments."""
        match call:
            case {"function": function}:
                return self._parse_tool_call(function)
            case {"name": str(name)} if self._has_tools and name.isprintable():
                arguments = call.get("arguments", {})
                if isinstance(arguments, str):
                    arguments = json.loads(arguments)
                return name, json.dumps(arguments, allow_nan=False)
        raise ValueError("expected a tool call with a printable name, in a request with tools")

    def _emit_tool_call(self, output: ParsedOutput, name: str, arguments: str) -> None:
        if self._single_tool_call and self.num_tool_calls:
            return
        # Mistral's chat template accepts only ids of nine alphanumeric characters.
        call_id = secrets.token_hex(5)[:9]
        output.tool_calls.append(ParsedToolCall(self.num_tool_calls, call_id, name, arguments))
        self.num_tool_calls += 1

    def _emit_text(self, output: ParsedOutput, field_name: str, text: str) -> None:
        if text:
            self._pending_text = self._pending_text.partition(text)[2]
        preserve_whitespace = self._preserve_whitespace and field_name == "content"
        if field_name in self._pending_whitespace:
            text = self._pending_whitespace[field_name] + text
        elif not preserve_whitespace:
            text = text.lstrip()
        elif self._has_seen_non_content:
            text = text.lstrip("\n")
        if text:
            emitted_text = text if preserve_whitespace else text.rstrip()
            self._pending_whitespace[field_name] = text[len(emitted_text) :]
            setattr(output, field_name, getattr(output, field_name) + emitted_text)
