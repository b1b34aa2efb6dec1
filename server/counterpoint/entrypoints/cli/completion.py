"""Accumulates the chunks of a streamed response."""

import time
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any

from counterpoint.entrypoints.cli.client import Client


@dataclass
class StreamedCompletion:
    """The text and usage received so far, for a response with a single choice."""

    text: str = ""
    finish_reason: str | None = None
    usage: dict[str, Any] = field(default_factory=dict)  # empty until the last chunk
    elapsed_seconds: float = 0.0

    @property
    def tokens_per_second(self) -> float:
        return float(self.usage["completion_tokens"] / self.elapsed_seconds)

    async def stream_response(
        self, client: Client, body: dict[str, Any], on_choice: Callable[[dict[str, Any]], None]
    ) -> None:
        """Send `body`. Accumulate the choice of each chunk, then pass it to `on_choice`.

        For chat, `delta.content` is copied to `text`, so both endpoints have the same key.
        """
        path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        stream_fields = {"stream": True, "stream_options": {"include_usage": True}}
        start_time = time.perf_counter()
        async with aclosing(client(path, body | stream_fields)) as chunks:
            async for chunk in chunks:
                self.elapsed_seconds = time.perf_counter() - start_time
                self.usage = chunk.get("usage") or {}
                for choice in chunk["choices"]:
                    if "delta" in choice:
                        choice["text"] = choice["delta"].get("content") or ""
                    self.text += choice["text"]
                    self.finish_reason = choice["finish_reason"]
                    on_choice(choice)

    def to_dict(self) -> dict[str, Any]:
        return {
            "text": self.text,
            "finish_reason": self.finish_reason,
            "usage": self.usage,
            "tokens_per_second": round(self.tokens_per_second, 1),
        }
