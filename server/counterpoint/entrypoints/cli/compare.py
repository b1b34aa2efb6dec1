"""`counterpoint compare`: complete one prompt with the expert alone and with the contrast."""

import asyncio
import json
import secrets
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from pydantic import Field
from rich import box
from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from counterpoint.concurrency import run_concurrently
from counterpoint.entrypoints.cli.client import Client, open_client
from counterpoint.entrypoints.cli.completion import StreamedCompletion
from counterpoint.entrypoints.cli.request_options import RequestOptions, parse_arguments
from counterpoint.entrypoints.cli.terminal import replace_control_characters
from counterpoint.params.base import UnitInterval

MAX_ALPHAS = 8
_NGRAM_SIZE = 4
_MIN_COLUMN_WIDTH = 28


class CompareOptions(RequestOptions):
    """Show the expert's text beside the contrastive one."""

    alpha: list[UnitInterval] = Field([], min_length=1, max_length=MAX_ALPHAS)
    """The plausibility threshold, or several to compare, such as 0.02,0.1,0.5."""


@dataclass
class ComparisonColumn:
    """One column of the comparison table: a completion and its statistics."""

    title: str
    contrastive: dict[str, Any] | None  # the request field; None selects the expert alone
    completion: StreamedCompletion = field(default_factory=StreamedCompletion)
    tokens: list[str] = field(default_factory=list)
    # An override is a position where the expert's top-1 token neither had the highest contrastive
    # score nor was sampled.
    num_overrides: int = 0
    override_spans: list[tuple[int, int]] = field(default_factory=list)  # offsets in the text

    async def generate_text(
        self, client: Client, body: dict[str, Any], on_update: Callable[[], None]
    ) -> None:
        fields: dict[str, Any] = {"logprobs": 1, "contrastive": False}
        if "messages" in body:
            fields.update(logprobs=True, top_logprobs=1)
        if self.contrastive is not None:
            # Two candidates, so that the best-scoring token is listed besides the sampled one.
            fields["contrastive"] = self.contrastive | {"explain": 2}

        def on_choice(choice: dict[str, Any]) -> None:
            self._record_tokens(choice)
            on_update()

        await self.completion.stream_response(client, body | fields, on_choice)

    def _record_tokens(self, choice: dict[str, Any]) -> None:
        text = self.completion.text
        offset = len(text) - len(choice["text"])
        for index, (token, top_token) in enumerate(_get_sampled_and_top_tokens(choice["logprobs"])):
            self.tokens.append(token)
            start = text.find(token, offset)  # -1 for EOS, or for part of a multi-byte character
            if start >= 0:
                offset = start + len(token)
            if self.contrastive is None:
                continue
            best_scoring_token = choice["explain"][index]["candidates"][0]["token"]
            if top_token not in (token, best_scoring_token):
                self.num_overrides += 1
                if start >= 0:
                    self.override_spans.append((start, offset))

    def compute_repetition(self) -> float:
        """Return the fraction of token n-grams that repeat an earlier n-gram."""
        num_ngrams = len(self.tokens) - _NGRAM_SIZE + 1
        ngrams = [tuple(self.tokens[start : start + _NGRAM_SIZE]) for start in range(num_ngrams)]
        return 1 - len(set(ngrams)) / len(ngrams) if ngrams else 0.0

    def format_statistics(self) -> str:
        parts = [f"{self.compute_repetition():.0%} repeated"]
        if self.contrastive is not None:
            noun = "override" if self.num_overrides == 1 else "overrides"
            parts.append(f"{self.num_overrides} {noun}")
        if self.completion.usage:
            parts.append(f"{self.completion.tokens_per_second:.1f} tokens/s")
        return ", ".join(parts)

    def to_dict(self) -> dict[str, Any]:
        return {
            "contrastive": False if self.contrastive is None else self.contrastive,
            **self.completion.to_dict(),
            "repetition": round(self.compute_repetition(), 4),
            "overrides": self.num_overrides,
        }


def run_command(arguments: list[str]) -> None:
    options, target = parse_arguments("compare", arguments, CompareOptions)
    prompt = options.read_prompt()
    body = options.create_request_body(prompt)
    body.setdefault("seed", secrets.randbits(31))  # all columns sample with the same seed
    columns = _create_columns(options)

    with open_client(target) as client:
        if sys.stdout.isatty() and not options.print_json:
            _generate_with_live_table(client, body, columns)
            return
        asyncio.run(_generate_columns(client, body, columns, on_update=lambda: None))
    if options.print_json:
        results = [column.to_dict() for column in columns]
        print(json.dumps({"prompt": prompt, "seed": body["seed"], "results": results}))
        return
    sections = [
        f"== {column.title} ({column.format_statistics()})\n{column.completion.text}"
        for column in columns
    ]
    print("\n\n".join(sections))


def _create_columns(options: CompareOptions) -> list[ComparisonColumn]:
    contrastive = options.model_dump(include={"amateur_weight"}, exclude_none=True)
    columns = [ComparisonColumn("Expert alone", None)]
    for alpha in options.alpha:
        columns.append(ComparisonColumn(f"Alpha {alpha:g}", {"alpha": alpha, **contrastive}))
    if not options.alpha:
        columns.append(ComparisonColumn("With contrast", contrastive))
    return columns


def _generate_with_live_table(
    client: Client, body: dict[str, Any], columns: list[ComparisonColumn]
) -> None:
    console = Console()
    with Live(console=console, refresh_per_second=10) as live:

        def update_table() -> None:
            live.update(_render_table(columns, console.width))

        asyncio.run(_generate_columns(client, body, columns, update_table))


async def _generate_columns(
    client: Client,
    body: dict[str, Any],
    columns: list[ComparisonColumn],
    on_update: Callable[[], None],
) -> None:
    await run_concurrently(column.generate_text(client, body, on_update) for column in columns)
    on_update()


def _get_sampled_and_top_tokens(logprobs: dict[str, Any]) -> list[tuple[str, str]]:
    """Return the sampled token and the expert's top-1 token at each position of a chunk."""
    if "content" in logprobs:  # the chat format
        return [(item["token"], item["top_logprobs"][0]["token"]) for item in logprobs["content"]]
    top_tokens = [max(by_token, key=by_token.get) for by_token in logprobs["top_logprobs"]]
    return list(zip(logprobs["tokens"], top_tokens, strict=True))


def _render_table(columns: list[ComparisonColumn], terminal_width: int) -> Table:
    """Lay out `columns` side by side, and wrap those that exceed `terminal_width` to a new row."""
    columns_per_row = min(len(columns), max(1, terminal_width // _MIN_COLUMN_WIDTH))
    caption = Text.assemble(("Green", "green"), " tokens overrode the expert's top-1 token.")
    table = Table(box=box.ROUNDED, show_header=False, expand=True, caption=caption)
    for _ in range(columns_per_row):
        table.add_column(ratio=1, overflow="fold")
    for start in range(0, len(columns), columns_per_row):
        row = columns[start : start + columns_per_row]
        table.add_row(*(Text(column.title, "bold") for column in row))
        table.add_row(*map(_highlight_overrides, row))
        statistics = [Text("\n" + column.format_statistics(), "dim") for column in row]
        table.add_row(*statistics, end_section=True)
    return table


def _highlight_overrides(column: ComparisonColumn) -> Text:
    text = Text(replace_control_characters(column.completion.text))
    for start, end in column.override_spans:
        text.stylize("green", start, end)
    return text
