"""The settings. Each field is a flag and a `COUNTERPOINT_*` environment variable, and each field
of `ModelSettings` is also a keyword argument of `LLM`."""

import ctypes
import json
import os
import re
from dataclasses import dataclass, field
from ipaddress import ip_address
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    FilePath,
    NonNegativeInt,
    PositiveInt,
    model_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from counterpoint.engine.config import EngineConfig, ModelSource, Speculation, Weights
from counterpoint.engine.protocol import AMATEUR, EXPERT
from counterpoint.errors import StartupError
from counterpoint.flags import Flag, Options, split_items
from counterpoint.params.base import UnitInterval, Weight

DEFAULT_EXPERT = "openai-community/gpt2-large"
DEFAULT_AMATEUR = "openai-community/gpt2"


def _parse_json_string(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        raise ValueError('Input should be a JSON object, such as {"revision": "main"}') from None


def _convert_path_to_string(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _validate_api_keys(keys: list[str]) -> list[str]:
    if not keys or not all(re.fullmatch(r"[\w.~+/=-]+", key, re.ASCII) for key in keys):
        raise ValueError("A key should contain only letters, digits and the characters -._~+/=")
    return keys


def _validate_aux_models(entries: list[str]) -> list[str]:
    names = {EXPERT, AMATEUR}
    for entry in entries:
        match = re.fullmatch(r"([\w.-]+)=.+", entry)
        if not match:
            raise ValueError(f"Input should be NAME=ID, such as small=./model, not {entry!r}")
        if match[1] in names:
            raise ValueError(f"The name {match[1]} is already in use")
        names.add(match[1])
    return entries


def _normalize_origins(origins: list[str]) -> list[str]:
    origins = [origin.lower().rstrip("/") for origin in origins]
    if not all(re.fullmatch(r"\*|[a-z][\w+.-]*://[^/\s]+", origin) for origin in origins):
        raise ValueError("An origin should be a scheme and a host, as in http://localhost:3000")
    return origins


def _validate_hosts(hosts: list[str]) -> list[str]:
    for host in hosts:
        if not re.fullmatch(r"\*|[\w.:\[\]-]+", host, re.ASCII):
            raise ValueError(f"Input should be a hostname, such as llm.example, not {host!r}")
    return hosts


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _is_expert_on_gpu(settings: dict[str, Any]) -> bool:
    if settings.get("emulate_gpu"):
        return True
    if device := settings.get("device"):
        return bool(device.startswith("cuda"))
    # `torch.cuda.is_available` would delay the engine process until torch has been imported.
    try:
        return bool(ctypes.CDLL("libcuda.so.1").cuInit(0) == 0)  # creates no CUDA context
    except OSError:
        return False


Seconds = Annotated[float, Field(gt=0)]
_Item = TypeVar("_Item")  # pydantic-settings cannot find `NoDecode` inside a `type` statement
Items = Annotated[list[_Item], NoDecode, BeforeValidator(split_items)]
Name = Annotated[str, Field(min_length=1)]
ModelId = Annotated[Name, BeforeValidator(_convert_path_to_string)]
Kwargs = Annotated[dict[str, Any], NoDecode, BeforeValidator(_parse_json_string)]


class ModelSettings(BaseSettings, Options):
    """The models to load, and the configuration of the engine."""

    model_config = SettingsConfigDict(
        env_prefix="COUNTERPOINT_",
        env_ignore_empty=True,
        use_attribute_docstrings=True,
        title="models and engine",
    )

    expert: ModelId = DEFAULT_EXPERT
    """The expert model: a hub id or a directory."""

    amateur: ModelId | None = None
    """The smaller model to contrast it with: a hub id, a directory, or `none`.
    If unset with the default expert, openai-community/gpt2."""

    expert_kwargs: Kwargs = {}
    """JSON arguments for the expert's `from_pretrained`."""

    amateur_kwargs: Kwargs = {}
    """JSON arguments for the amateur's `from_pretrained`."""

    aux: Annotated[Items[str], AfterValidator(_validate_aux_models)] = []
    """NAME=ID: an additional model, which a request's `terms` can name. Repeatable."""

    device: Name | None = None
    """A torch device, such as cpu or cuda:1. If unset, the GPU if there is one."""

    amateur_device: Name | None = None
    """The amateur's device. If unset, the expert's."""

    weights: Weights = "auto"
    """The storage format of the weights. `auto` keeps the checkpoint's values on a CPU."""

    speculation: Speculation = "auto"
    """Speculative decoding: draft several tokens and verify them in one forward pass."""

    kv_cache_tokens: PositiveInt | None = None
    """The capacity of each model's KV cache. If unset, derived from the free memory."""

    max_model_len: PositiveInt | None = None
    """The maximum length of prompt plus output. If unset, derived from the models and KV cache."""

    max_batch: PositiveInt | None = None
    """The maximum number of running sequences. If unset, 64 on a CPU and 256 on a GPU."""

    max_num_batched_tokens: PositiveInt | None = None
    """The maximum number of tokens per model and step; longer prompts are prefilled in chunks.
    If unset, it depends on the device."""

    gpu_memory_utilization: float = Field(EngineConfig.gpu_memory_utilization, gt=0, le=1)
    """The fraction of each GPU's memory that may be in use once the KV cache is allocated."""

    enforce_eager: bool = EngineConfig.enforce_eager
    """Do not capture CUDA graphs."""

    async_scheduling: bool = EngineConfig.async_scheduling
    """On a GPU, schedule the next step while the current step runs."""

    emulate_gpu: Annotated[bool, Flag(is_hidden=True)] = EngineConfig.emulate_gpu
    """Run the GPU path on a CPU, for benchmarks' dry runs. Requires TRITON_INTERPRET=1."""

    engine_process: bool = Field(default_factory=_is_expert_on_gpu)
    """Run the engine in its own process. If unset, on when the expert is on a GPU."""

    max_queue: NonNegativeInt = 512
    """The maximum number of waiting sequences. The server rejects more with status 429."""

    chat_template: FilePath | None = None
    """A Jinja file that replaces the tokenizer's chat template."""

    alpha: UnitInterval = 0.1
    """The default plausibility threshold, from 0 to 1."""

    amateur_weight: Weight | None = None
    """The default weight of the amateur. If unset, 1 for completions and 0.1 for chat."""

    served_name: Name | None = None
    """The model's id in the API. If unset, the expert's."""

    @model_validator(mode="after")
    def _require_amateur(self) -> Self:
        if self.amateur is None and self.expert != DEFAULT_EXPERT:
            raise StartupError(
                f"{self.expert} needs an --amateur: the hub id or directory of a smaller model "
                "with the same tokenizer, or `none` to serve it without contrast."
            )
        return self

    @property
    def sources(self) -> dict[str, ModelSource]:
        """The models to load, by role."""
        sources = {EXPERT: ModelSource(self.expert, self.expert_kwargs, self.device)}
        amateur = self.amateur or DEFAULT_AMATEUR
        if amateur != "none":
            device = self.amateur_device or self.device
            sources[AMATEUR] = ModelSource(amateur, self.amateur_kwargs, device)
        for entry in self.aux:
            name, _, model = entry.partition("=")
            sources[name] = ModelSource(model, device=self.device)
        return sources


@dataclass(frozen=True)
class HttpConfig:
    """The settings of the ASGI application."""

    api_keys: tuple[str, ...] = field(default=(), repr=False)  # if empty, no key is required
    allowed_hosts: tuple[str, ...] = ()  # applies only without api_keys
    cors_origins: tuple[str, ...] = ()
    root_path: str = ""  # empty, or with a leading slash and no trailing slash
    queue_timeout: float = 300.0
    step_timeout: float = 120.0


class ServeSettings(ModelSettings):
    """Serve over HTTP. Each flag is also an environment variable, such as COUNTERPOINT_PORT."""

    model_config = SettingsConfigDict(title="server")

    host: Name = "127.0.0.1"
    """The address to listen on."""

    port: int = Field(8000, ge=0, le=65535)
    """The port to listen on; 0 selects a free port."""

    api_key: Annotated[Items[str], AfterValidator(_validate_api_keys)] = Field(
        [], repr=False, validate_default=False
    )
    """A key that clients must send as a bearer token. Repeatable."""

    allow_anonymous: bool = False
    """Allow a non-loopback --host without --api-key, so that any client is served."""

    allowed_host: Annotated[Items[str], AfterValidator(_validate_hosts)] = []
    """A Host header that a server without keys accepts, besides loopback names and IP addresses,
    or * for all. Repeatable."""

    cors_origin: Annotated[Items[str], AfterValidator(_normalize_origins)] = []
    """An origin that may send cross-origin requests, or * for all. Repeatable."""

    root_path: str = Field("", pattern=r"^[A-Za-z0-9._~/-]*$")
    """The path prefix under which a reverse proxy exposes the server, such as /llm."""

    queue_timeout: Seconds = HttpConfig.queue_timeout
    """Seconds that a request may wait in the queue before it fails with status 503."""

    step_timeout: Seconds = HttpConfig.step_timeout
    """Seconds after which an engine step counts as hung: requests and /health then fail."""

    drain_timeout: float = Field(30, ge=0)
    """Seconds to wait for accepted requests to finish after SIGTERM."""

    log_format: Literal["text", "json"] = "text"
    """`json` writes one object per line."""

    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """`warning` omits the access log; `debug` adds health probes to it."""

    @model_validator(mode="after")
    def _require_api_key_beyond_loopback(self) -> Self:
        if not (self.api_key or self.allow_anonymous or _is_loopback(self.host)):
            raise StartupError(
                f"--host {self.host} may be reachable from other machines: set --api-key "
                "(or COUNTERPOINT_API_KEY), or pass --allow-anonymous to serve them all."
            )
        return self

    @property
    def http_config(self) -> HttpConfig:
        return HttpConfig(
            api_keys=tuple(self.api_key),
            allowed_hosts=(self.host, *self.allowed_host),
            cors_origins=tuple(self.cors_origin),
            root_path=f"/{self.root_path.strip('/')}".rstrip("/"),
            queue_timeout=self.queue_timeout,
            step_timeout=self.step_timeout,
        )
