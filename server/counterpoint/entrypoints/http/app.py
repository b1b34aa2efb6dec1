"""Assembles the ASGI application."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version

from fastapi import FastAPI
from prometheus_client import disable_created_metrics
from starlette.middleware.cors import CORSMiddleware

from counterpoint.config import HttpConfig
from counterpoint.entrypoints.http.context import ServingContext
from counterpoint.entrypoints.http.exception_handlers import install_exception_handlers
from counterpoint.entrypoints.http.middleware.auth import AuthenticationMiddleware
from counterpoint.entrypoints.http.middleware.hosts import HostValidationMiddleware
from counterpoint.entrypoints.http.middleware.request_logging import RequestLoggingMiddleware
from counterpoint.entrypoints.http.middleware.root_path import RootPathMiddleware
from counterpoint.entrypoints.http.openapi import ERROR_RESPONSES, pin_schema_names
from counterpoint.entrypoints.http.routes import generation, playground, status, tokenization
from counterpoint.frontend.async_llm import AsyncLLM


def create_app(llm: AsyncLLM, config: HttpConfig) -> FastAPI:
    """Create an application whose lifespan starts and closes `llm`."""

    @asynccontextmanager
    async def run_llm(_: FastAPI) -> AsyncIterator[None]:
        async with llm:
            yield

    llm.queue_timeout = config.queue_timeout
    llm.engine.step_timeout = config.step_timeout
    disable_created_metrics()  # type: ignore[no-untyped-call]
    app = FastAPI(
        title="Counterpoint",
        summary="An OpenAI-compatible server for contrastive decoding.",
        description="In a request, null means omitted, and unknown top-level fields are ignored.",
        version=version("counterpoint"),
        lifespan=run_llm,
        responses=ERROR_RESPONSES,
        redoc_url=None,
    )
    app.state.serving_context = ServingContext(llm)
    for routes in generation, tokenization, status, playground:
        app.include_router(routes.router)
    install_exception_handlers(app)
    pin_schema_names(app)

    # Each middleware wraps those added before it. CORS wraps authentication, because a preflight
    # request has no API key.
    if config.api_keys:
        app.add_middleware(AuthenticationMiddleware, config.api_keys)
    else:
        app.add_middleware(HostValidationMiddleware, config.allowed_hosts)
    if config.cors_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=config.cors_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["Retry-After", "X-Request-Id"],
        )
    app.add_middleware(RequestLoggingMiddleware, llm.metrics)
    if config.root_path:
        app.add_middleware(RootPathMiddleware, config.root_path)
    return app
