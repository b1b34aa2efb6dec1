"""Evaluation prompts, with their optional reference continuations and expected answers."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from counterpoint.errors import InputError
from counterpoint.records import InputFile, Record


@dataclass(frozen=True)
class Prompt:
    text: str  # for a conversation, the content of its last message
    messages: list[dict[str, str]] | None = None
    reference: str | None = None  # a human-written continuation
    answer: str | None = None  # the expected answer; see `answers.is_correct`
    location: str = ""  # the file, and the line or item number

    def build_request(self) -> tuple[str, dict[str, Any]]:
        """Return the route, and the request fields for this prompt with logprobs enabled."""
        if self.messages:
            return "/v1/chat/completions", {"messages": self.messages, "logprobs": True}
        return "/v1/completions", {"prompt": self.text, "logprobs": 0}


def read_prompts(path: Path | None, chat: bool) -> list[Prompt]:
    """Read `path`, or the default prompts if it is None. With `chat`, each is a user message."""
    path = path or Path(__file__).parent / "default_prompts" / ("chat.txt" if chat else "text.txt")
    records = InputFile(path).read_records("prompt")
    prompts = [_parse_prompt(record, chat) for record in records]
    if not prompts:
        raise InputError(f"{path} contains no prompts.")
    return prompts


def _parse_prompt(record: Record, chat: bool) -> Prompt:
    messages: list[dict[str, str]] | None
    if "messages" in record.fields:
        messages = record.get_messages()
        text = messages[-1]["content"]
    else:
        text = record.get_string("prompt")
        messages = [{"role": "user", "content": text}] if chat else None
    if not text.strip():
        raise record.create_error("the prompt is empty.")
    reference = record.get_string("reference") if "reference" in record.fields else None
    return Prompt(text, messages, reference, _parse_answer(record), record.location)


def _parse_answer(record: Record) -> str | None:
    answer = record.fields.get("answer", "")
    if type(answer) not in (str, int, float):
        raise record.create_error('expected a string or a number in "answer".')
    return str(answer).strip() or None
