"""`/v1/completions` and `/v1/chat/completions`."""

from typing import Any

from fastapi import APIRouter, Request

from counterpoint.entrypoints.http.context import ServingContext, ServingContextDep
from counterpoint.entrypoints.http.generation_response import GenerationResponse
from counterpoint.entrypoints.http.json_route import JsonRoute
from counterpoint.entrypoints.http.middleware.auth import get_tenant_salt
from counterpoint.entrypoints.http.openai.chat import CHAT_PATH, ChatCompletion, ChatRequest
from counterpoint.entrypoints.http.openai.completions import (
    COMPLETIONS_PATH,
    Completion,
    CompletionRequest,
)
from counterpoint.entrypoints.http.openai.protocol import GenerationRequest
from counterpoint.entrypoints.http.openai.response import ResponseBuilder

router = APIRouter(route_class=JsonRoute)

_STREAMING_RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {
        "description": "The response; with `stream`, its chunks as events and then `[DONE]`.",
        "content": {"text/event-stream": {}},
    }
}


@router.post(
    COMPLETIONS_PATH,
    operation_id="create_completion_v1_completions_post",
    response_model=Completion,
    responses=_STREAMING_RESPONSES,
)
async def create_completion(
    body: CompletionRequest, context: ServingContextDep, request: Request
) -> GenerationResponse:
    """Continue one prompt or several. Choice `i * n + j` is the j-th for prompt i."""
    return await _create_response(body, context, request)


@router.post(
    CHAT_PATH,
    operation_id="create_chat_completion_v1_chat_completions_post",
    response_model=ChatCompletion,
    responses=_STREAMING_RESPONSES,
)
async def create_chat_completion(
    body: ChatRequest, context: ServingContextDep, request: Request
) -> GenerationResponse:
    """Generate the assistant's next message. The model needs a chat template."""
    return await _create_response(body, context, request)


async def _create_response(
    body: GenerationRequest, context: ServingContext, request: Request
) -> GenerationResponse:
    num_body_bytes = len(await request.body())
    tenant_salt = get_tenant_salt(request.scope)
    builder = await ResponseBuilder.from_request(context.llm, body, num_body_bytes, tenant_salt)
    return GenerationResponse(context.llm, builder)
