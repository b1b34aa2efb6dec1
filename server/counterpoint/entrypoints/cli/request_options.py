"""The flags that `generate` and `compare` share, and the request body that they define."""

import sys
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import ConfigDict, Field

from counterpoint.config import ModelSettings
from counterpoint.errors import InputError, StartupError
from counterpoint.flags import Flag, Options, format_flag, parse_flags
from counterpoint.params.base import UnitInterval
from counterpoint.params.sampling import Preset

_SAMPLING_FIELDS = {"max_tokens", "temperature", "top_k", "top_p", "seed", "preset"}
# These settings cannot affect a request that `generate` or `compare` sends.
_UNUSED_MODEL_SETTINGS = {"aux", "served_name"}


class ServerOptions(Options):
    model_config = ConfigDict(title="using a running server, instead of loading the models")

    url: str = ""
    """The server's URL, such as http://127.0.0.1:8000."""

    api_key: str | None = Field(None, repr=False)
    """The server's API key. If unset, COUNTERPOINT_API_KEY."""


class RequestOptions(Options):
    prompt: Annotated[str | None, Flag(is_positional=True)] = None
    """If omitted or `-`, the prompt is read from standard input."""

    chat: bool = False
    """Send the prompt as a user message."""

    print_json: bool = Field(False, alias="json")
    """Print one JSON object at the end."""

    max_tokens: int | None = None
    """The maximum number of tokens to generate. If unset, 64, or 256 with --chat."""

    temperature: float | None = None
    """The sampling temperature. If unset, that of --preset, or else 0 (greedy)."""

    top_k: int | None = None
    """Sample from this many highest-scoring tokens."""

    top_p: UnitInterval | None = None
    """Sample from the smallest set of tokens whose cumulative probability reaches this value."""

    seed: int | None = None
    """The random seed."""

    preset: Preset | None = None
    """A named set of values for --temperature, --top-p and --top-k."""

    amateur_weight: float | None = None
    """The weight of the amateur. If unset, 1, or 0.1 with --chat."""

    def read_prompt(self) -> str:
        if self.prompt is not None and self.prompt != "-":
            return self.prompt
        if self.prompt is None and sys.stdin.isatty():
            raise InputError("Pass a prompt as an argument or on standard input.")
        try:
            text = sys.stdin.buffer.read().decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise InputError("Standard input is not UTF-8 text; save it as UTF-8.") from error
        # Text files end with a newline, which the model would read as the start of a paragraph.
        return text.replace("\r\n", "\n").removesuffix("\n")

    def create_request_body(self, prompt: str) -> dict[str, Any]:
        """Return the OpenAI request body, without `contrastive`."""
        body: dict[str, Any]
        if self.chat:
            body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": 256}
        else:
            body = {"prompt": prompt, "max_tokens": 64}
        if not self.preset:
            body["temperature"] = 0
        return body | self.model_dump(include=_SAMPLING_FIELDS, exclude_none=True)


def parse_arguments[T: RequestOptions](
    command: str, arguments: Sequence[str], options_class: type[T]
) -> tuple[T, ServerOptions | ModelSettings]:
    """Return the request options, and either the server to call or the models to load."""
    request_values, server_values, model_values = parse_flags(
        command, arguments, [options_class, ServerOptions, ModelSettings], _UNUSED_MODEL_SETTINGS
    )
    options = options_class.from_flags(request_values)
    if "url" not in server_values:
        return options, ModelSettings.from_flags(model_values)
    if model_values:
        flag = format_flag(next(iter(model_values)))
        raise StartupError(f"{flag} is for loading the models, and cannot be used with --url.")
    return options, ServerOptions.from_flags(server_values)
