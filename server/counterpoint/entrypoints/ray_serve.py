"""The server as a Ray Serve application: each replica runs the ASGI app and all the models."""

import errno
from typing import Any, Self

from fastapi import FastAPI
from prometheus_client import CollectorRegistry, start_http_server
from pydantic import Field, model_validator
from ray import serve

from counterpoint.config import Name, ServeSettings
from counterpoint.engine.config import GPU_MAX_NUM_SEQS
from counterpoint.engine.gc_utils import freeze_gc_heap
from counterpoint.entrypoints.http.app import create_app
from counterpoint.entrypoints.logs import configure_logging
from counterpoint.errors import StartupError
from counterpoint.frontend.async_llm import AsyncLLM

_MAX_REPLICAS_PER_MACHINE = 64


class ReplicaSettings(ServeSettings):
    """A replica's settings. `host` and `port` have no effect: clients connect to Ray's proxy."""

    metrics_host: Name = "127.0.0.1"
    metrics_port: int = Field(9400, gt=0, le=65535 - _MAX_REPLICAS_PER_MACHINE)

    @model_validator(mode="after")
    def _require_api_key(self) -> Self:
        if not (self.api_key or self.allow_anonymous):
            raise StartupError(
                "Ray's proxy may be reachable from other machines: set COUNTERPOINT_API_KEY, or "
                "put `allow_anonymous: true` in args to serve any client."
            )
        return self


class Replica:
    def __init__(self, args: dict[str, Any]) -> None:
        # Read on the replica, so that COUNTERPOINT_API_KEY never enters Ray's object store.
        self._settings = settings = ReplicaSettings.from_keywords(**args)
        configure_logging(settings.log_format, settings.log_level)
        self._llm = AsyncLLM.from_settings(settings)
        _start_metrics_server(self._llm.metrics.registry, settings)
        freeze_gc_heap()

    def __serve_build_asgi_app__(self) -> FastAPI:
        return create_app(self._llm, self._settings.http_config)

    async def check_health(self) -> None:
        """Ray replaces a replica that raises here."""
        self._llm.check_health()


def build_application(args: dict[str, Any]) -> Any:
    """Return the application for `serve run`. `args` are the settings of `counterpoint serve`."""
    settings = ReplicaSettings.from_keywords(**args)
    capacity = (settings.max_batch or GPU_MAX_NUM_SEQS) + settings.max_queue
    deployment = serve.deployment(
        name="Counterpoint",
        # Ray's default of 5 would limit the batch size. This limit exceeds `capacity`, so that an
        # overloaded replica receives the excess requests and rejects them with 429.
        max_ongoing_requests=2 * capacity,
        max_queued_requests=capacity,
        graceful_shutdown_timeout_s=settings.drain_timeout,
    )
    return deployment(serve.ingress()(Replica)).bind(args)


def _start_metrics_server(registry: CollectorRegistry, settings: ReplicaSettings) -> None:
    """Serve this replica's metrics on its own port, since Ray's proxy picks an arbitrary replica.

    The port is the lowest free one from `metrics_port`, so a restarted replica reuses a freed port.
    """
    first_port = settings.metrics_port
    for port in range(first_port, first_port + _MAX_REPLICAS_PER_MACHINE):
        try:
            start_http_server(port, settings.metrics_host, registry)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
        else:
            return
    raise StartupError(f"Ports {first_port} to {port} are all in use; choose another metrics_port.")
