"""`counterpoint generate`: stream one completion to standard output."""

import asyncio
import json
import sys
from typing import Any, Self

from pydantic import model_validator

from counterpoint.entrypoints.cli.client import Client, open_client
from counterpoint.entrypoints.cli.completion import StreamedCompletion
from counterpoint.entrypoints.cli.request_options import RequestOptions, parse_arguments
from counterpoint.entrypoints.cli.terminal import replace_control_characters
from counterpoint.errors import StartupError
from counterpoint.params.base import UnitInterval


class GenerateOptions(RequestOptions):
    """Stream one completion."""

    alpha: UnitInterval | None = None
    """The plausibility threshold, from 0 to 1. If unset, 0.1."""

    contrast: bool = True
    """With --no-contrast, decode with the expert alone."""

    @model_validator(mode="after")
    def _reject_alpha_without_contrast(self) -> Self:
        if self.alpha is not None and not self.contrast:
            raise StartupError("--alpha cannot be used with --no-contrast.")
        return self


def run_command(arguments: list[str]) -> None:
    options, target = parse_arguments("generate", arguments, GenerateOptions)
    body = options.create_request_body(options.read_prompt())
    contrastive = options.model_dump(include={"alpha", "amateur_weight"}, exclude_none=True)
    if not options.contrast:
        body["contrastive"] = False
    elif contrastive:
        body["contrastive"] = contrastive

    with open_client(target) as client:
        completion = asyncio.run(_stream_completion(client, body, not options.print_json))
    if options.print_json:
        print(json.dumps(completion.to_dict()))
        return
    print()
    if sys.stdout.isatty():
        num_tokens = completion.usage["completion_tokens"]
        rate = completion.tokens_per_second
        print(f"\n{num_tokens} tokens, {rate:.1f} tokens/s", file=sys.stderr)


async def _stream_completion(
    client: Client, body: dict[str, Any], print_text: bool
) -> StreamedCompletion:
    completion = StreamedCompletion()
    # A terminal shows the prompt before the completion. A pipe receives only the completion.
    unprinted_prompt = body.get("prompt", "")

    def print_choice(choice: dict[str, Any]) -> None:
        nonlocal unprinted_prompt
        text = choice["text"]
        if sys.stdout.isatty():
            text = replace_control_characters(unprinted_prompt + text)
            unprinted_prompt = ""
        if print_text:
            print(text, end="", flush=True)

    await completion.stream_response(client, body, print_choice)
    return completion
