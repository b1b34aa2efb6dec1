"""`/tokenize`, `/detokenize` and `/tokenizer_info`, in vLLM's format."""

from typing import TypedDict

from fastapi import APIRouter
from pydantic import ConfigDict

from counterpoint.entrypoints.http.context import ServingContextDep
from counterpoint.entrypoints.http.json_route import JsonRoute
from counterpoint.entrypoints.http.openai.protocol import ModelRequest
from counterpoint.errors import RequestError
from counterpoint.frontend.text_limit import check_text_size
from counterpoint.params.base import TokenIds
from counterpoint.params.chat import ChatTemplateParams, Messages

# These routes are synchronous, so FastAPI runs them in its thread pool, off the event loop.
router = APIRouter(route_class=JsonRoute)


class TokenizeRequest(ChatTemplateParams, ModelRequest):
    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": "Hello, world"}]})

    prompt: str | None = None
    """Raw text, as for completions. Give this or `messages`."""

    messages: Messages | None = None
    """A conversation, as for chat."""

    add_special_tokens: bool = True
    """Let the tokenizer add its BOS token to `prompt`. For `messages`, the template decides."""


class DetokenizeRequest(ModelRequest):
    model_config = ConfigDict(json_schema_extra={"examples": [{"tokens": [100, 200, 300]}]})

    tokens: TokenIds
    """The token ids to decode."""


class TokenizeResponse(TypedDict):
    tokens: list[int]
    count: int
    max_model_len: int


class DetokenizeResponse(TypedDict):
    prompt: str


class TokenizerInfo(TypedDict):
    eos_token: str | None
    bos_token: str | None
    pad_token: str | None
    chat_template: str | None


@router.post("/tokenize", operation_id="tokenize_tokenize_post", summary="Tokenize")
def tokenize_input(body: TokenizeRequest, context: ServingContextDep) -> TokenizeResponse:
    """The token ids of the model's input for a prompt or a conversation."""
    model = context.llm.model
    model.resolve_name(body.model)
    max_model_len = model.limits.max_model_len
    if body.prompt is not None and body.messages is None:
        check_text_size(len(body.prompt.encode()), max_model_len, "prompt")
        token_ids = model.tokenizer.encode(body.prompt, add_special_tokens=body.add_special_tokens)
    elif body.messages is not None and body.prompt is None:
        rendered = model.render_messages(body.messages, body)
        check_text_size(len(rendered.encode()), max_model_len, "messages")
        token_ids = model.require_chat_template().encode(rendered)
    else:
        raise RequestError("Give either prompt or messages.", "prompt")
    return {"tokens": token_ids, "count": len(token_ids), "max_model_len": max_model_len}


@router.post("/detokenize", operation_id="detokenize_detokenize_post", summary="Detokenize")
def detokenize_ids(body: DetokenizeRequest, context: ServingContextDep) -> DetokenizeResponse:
    """The text of token ids, control tokens included."""
    model = context.llm.model
    model.resolve_name(body.model)
    model.check_token_ids(body.tokens, "tokens")
    num_bytes = model.tokenizer.vocabulary.count_bytes(body.tokens)
    check_text_size(num_bytes, model.limits.max_model_len, "tokens")
    return {"prompt": model.tokenizer.decode(body.tokens)}


@router.get(
    "/tokenizer_info", operation_id="tokenizer_info_tokenizer_info_get", summary="Tokenizer Info"
)
def get_tokenizer_info(context: ServingContextDep) -> TokenizerInfo:
    """The special tokens, and the chat template in use."""
    model = context.llm.model
    pretrained = model.tokenizer.pretrained
    return {
        "eos_token": pretrained.eos_token,
        "bos_token": pretrained.bos_token,
        "pad_token": pretrained.pad_token,
        "chat_template": model.chat_template.source if model.chat_template else None,
    }
