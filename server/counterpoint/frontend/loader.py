"""Loads the tokenizers and the engine from settings. The fast checks run before the slow loads.

Modules that import torch are imported inside the functions, after the engine process has started.
"""

from __future__ import annotations

import logging
from functools import partial
from typing import TYPE_CHECKING

from counterpoint.config import ModelSettings
from counterpoint.engine.config import EngineConfig
from counterpoint.engine.protocol import EXPERT
from counterpoint.engine.subprocess_client import SubprocessClient
from counterpoint.frontend.engine_handle import EngineHandle
from counterpoint.transformers_logs import redirect_transformers_logs

if TYPE_CHECKING:
    from counterpoint.engine.client import EngineCoreClient
    from counterpoint.engine.core import EngineCore
    from counterpoint.frontend.input_processor import InputProcessor
    from counterpoint.text.chat_template import ChatTemplate
    from counterpoint.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


def load_frontend(
    settings: ModelSettings, redirect_logs: bool
) -> tuple[EngineHandle, InputProcessor]:
    """Load the tokenizers and the engine.

    `redirect_logs` applies `redirect_transformers_logs`, here and in the engine process.
    """
    if not settings.engine_process:
        from counterpoint.engine.thread_client import ThreadClient

        tokenizer, template = _load_and_check_tokenizers(settings, redirect_logs)
        core = _load_core(settings, tokenizer, template)
        return _create_frontend(settings, tokenizer, template, ThreadClient(core))

    # Copy only the base class's fields: a subclass holds API keys, and its module may import Ray.
    values = {name: getattr(settings, name) for name in ModelSettings.model_fields}
    child_settings = ModelSettings.model_construct(**values)
    client = SubprocessClient(partial(load_child_core, child_settings, redirect_logs))
    try:
        tokenizer, template = _load_and_check_tokenizers(settings, redirect_logs)
        client.wait_until_loaded()
        return _create_frontend(settings, tokenizer, template, client)
    except BaseException:
        client.stop()
        raise


def load_child_core(settings: ModelSettings, redirect_logs: bool) -> EngineCore:
    """Load the engine core in the engine process.

    That process loads its own tokenizer, so it never waits for its parent.
    """
    if redirect_logs:
        redirect_transformers_logs()
    return _load_core(settings, *_load_expert_tokenizer(settings))


def _load_core(
    settings: ModelSettings, tokenizer: Tokenizer, template: ChatTemplate | None
) -> EngineCore:
    from counterpoint.engine.build import load_engine
    from counterpoint.engine.core import EngineCore
    from counterpoint.text.grammar_compiler import GrammarCompiler

    engine = load_engine(
        EngineConfig(
            models=settings.sources,
            vocab_size=len(tokenizer.vocabulary),
            unused_ids=tokenizer.vocabulary.unused_ids,
            eos_token_ids=frozenset(() if tokenizer.eos_id is None else [tokenizer.eos_id]),
            template_prefix_ids=template.compute_prefix_token_ids() if template else (),
            weights=settings.weights,
            speculation=settings.speculation,
            kv_cache_tokens=settings.kv_cache_tokens,
            max_model_len=settings.max_model_len,
            max_num_seqs=settings.max_batch,
            max_num_batched_tokens=settings.max_num_batched_tokens,
            enforce_eager=settings.enforce_eager,
            async_scheduling=settings.async_scheduling,
            gpu_memory_utilization=settings.gpu_memory_utilization,
            emulate_gpu=settings.emulate_gpu,
        )
    )
    grammar_compiler = GrammarCompiler(tokenizer, engine.limits.eos_token_ids)
    grammar_compiler.build_tokenizer()
    return EngineCore(engine, grammar_compiler.compile)


def _create_frontend(
    settings: ModelSettings,
    tokenizer: Tokenizer,
    template: ChatTemplate | None,
    client: EngineCoreClient,
) -> tuple[EngineHandle, InputProcessor]:
    from counterpoint.frontend.input_processor import InputProcessor
    from counterpoint.frontend.served_model import ServedModel

    engine = EngineHandle(client, settings.max_queue)
    model = ServedModel(
        name=settings.served_name or settings.expert,
        tokenizer=tokenizer,
        chat_template=template,
        limits=engine.limits,
        default_alpha=settings.alpha,
        default_amateur_weight=settings.amateur_weight,
    )
    return engine, InputProcessor(model, max_choices=engine.capacity)


def _load_and_check_tokenizers(
    settings: ModelSettings, redirect_logs: bool
) -> tuple[Tokenizer, ChatTemplate | None]:
    from counterpoint.text.tokenizer import Tokenizer

    if redirect_logs:
        redirect_transformers_logs()
    logger.info("Loading the tokenizer of %s", settings.expert)
    tokenizer, template = _load_expert_tokenizer(settings)
    for role, source in settings.sources.items():
        if role != EXPERT:
            logger.info("Loading the tokenizer of %s", source.name)
            tokenizer.check_compatibility(Tokenizer.load(source.name, source.kwargs))
    return tokenizer, template


def _load_expert_tokenizer(settings: ModelSettings) -> tuple[Tokenizer, ChatTemplate | None]:
    from counterpoint.text.chat_template import ChatTemplate
    from counterpoint.text.template_file import load_chat_template
    from counterpoint.text.tokenizer import Tokenizer

    tokenizer = Tokenizer.load(settings.expert, settings.expert_kwargs)
    if settings.chat_template:
        return tokenizer, load_chat_template(tokenizer, settings.chat_template)
    return tokenizer, ChatTemplate.from_tokenizer(tokenizer)
