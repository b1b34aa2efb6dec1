"""`/v1/models`, `/health`, `/ready` and `/metrics`."""

import time
from typing import Literal, TypedDict

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from counterpoint.entrypoints.http.context import ServingContextDep
from counterpoint.frontend.served_model import ServedModel

router = APIRouter()

_START_TIME = int(time.time())


class ModelCard(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelCard]


class Health(TypedDict):
    status: Literal["ok"]


@router.get("/v1/models", operation_id="list_models_v1_models_get")
async def list_models(context: ServingContextDep) -> ModelList:
    """Two ids for one model: with the contrast, and the expert alone."""
    model = context.llm.model
    names = model.name, model.expert_only_name
    return {"object": "list", "data": [_create_model_card(model, name) for name in names]}


@router.get("/v1/models/{model:path}", operation_id="retrieve_model_v1_models__model__get")
async def retrieve_model(model: str, context: ServingContextDep) -> ModelCard:
    """One model, by an id that may contain slashes."""
    return _create_model_card(context.llm.model, context.llm.model.resolve_name(model))


@router.get("/health", operation_id="health_health_get", summary="Health")
async def get_health(context: ServingContextDep) -> Health:
    """200 while the engine is loaded and makes progress; otherwise 503."""
    context.llm.check_health()
    return {"status": "ok"}


@router.get("/ready", operation_id="ready_ready_get", summary="Ready")
async def get_readiness(context: ServingContextDep) -> Health:
    """Like `/health`, but also returns 503 during a graceful shutdown."""
    context.check_not_draining()
    return await get_health(context)


@router.get(
    "/metrics", operation_id="metrics_metrics_get", summary="Metrics", response_class=Response
)
async def get_metrics(context: ServingContextDep) -> Response:
    """Counters and timings, in Prometheus's text format."""
    return Response(generate_latest(context.llm.metrics.registry), media_type=CONTENT_TYPE_LATEST)


def _create_model_card(model: ServedModel, name: str) -> ModelCard:
    return {
        "id": name,
        "object": "model",
        "created": _START_TIME,
        "owned_by": "counterpoint",
        "max_model_len": model.limits.max_model_len,
    }
