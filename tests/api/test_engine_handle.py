"""`EngineHandle` over an engine core in a thread: admission, health and grammar compilation."""

import asyncio
import threading
from contextlib import asynccontextmanager
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

from counterpoint.engine.core import EngineCore
from counterpoint.engine.protocol import GrammarSpec
from counterpoint.engine.thread_client import ThreadClient
from counterpoint.errors import QueueFullError, RequestError
from counterpoint.frontend.engine_handle import EngineHandle
from counterpoint.models.causal_lm import CausalLM
from tests.engine.engine_helpers import create_contrastive_request, create_engine

TIMEOUT_SECONDS = 60
REQUEST = create_contrastive_request(0, range(10, 30), 20, temperature=1)
GRAMMAR_REQUEST = replace(REQUEST, id=1, grammar_spec=GrammarSpec("start: /a/", "regex"))

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@asynccontextmanager
async def run_engine_handle(engine, compile_grammar=None):
    """Yield the handle and a queue of its outputs. None is queued when the core exits."""
    engine_handle = EngineHandle(ThreadClient(EngineCore(engine, compile_grammar)), max_queue=1)
    outputs = asyncio.Queue()
    await engine_handle.start(outputs.put_nowait, lambda: outputs.put_nowait(None))
    try:
        async with asyncio.timeout(TIMEOUT_SECONDS):
            yield engine_handle, outputs
    finally:
        engine_handle.stop()


async def collect_finish_reasons(outputs, count):
    reasons = {}
    while len(reasons) < count:
        step_outputs = (await outputs.get()).step_outputs.outputs
        reasons |= {
            step_output.request_id: step_output.finish_reason
            for step_output in step_outputs
            if step_output.finish_reason
        }
    return reasons


async def test_the_engine_thread_has_the_dynamo_config_of_the_loading_thread(monkeypatch):
    engine, recompile_limits = create_engine()[0], []
    step = engine.step
    monkeypatch.setattr(
        engine,
        "step",
        lambda: recompile_limits.append(torch._dynamo.config.recompile_limit) or step(),
    )
    with torch._dynamo.config.patch(recompile_limit=63):
        async with run_engine_handle(engine) as (engine_handle, outputs):
            engine_handle.add_requests([create_contrastive_request(0, [4], 1)])
            await collect_finish_reasons(outputs, 1)
    assert set(recompile_limits) == {63}


async def test_the_queue_is_bounded_and_a_rejected_group_adds_nothing():
    requests = [replace(REQUEST, id=i) for i in range(7)]
    async with run_engine_handle(create_engine(max_num_seqs=2)[0]) as (engine_handle, outputs):
        engine_handle.step_timeout = 0
        engine_handle.add_requests(requests[:3])
        # The capacity is 3 sequences. Each call adds a group, and the largest counts as 1 sequence.
        engine_handle.add_requests(requests[3:4])
        with pytest.raises(QueueFullError):
            engine_handle.add_requests(requests[4:6])
        engine_handle.abort_request(3)
        engine_handle.add_requests(requests[5:])
        assert (await collect_finish_reasons(outputs, 5)).keys() == {0, 1, 2, 5, 6}
        assert engine_handle.is_healthy


async def test_a_hung_step_makes_the_engine_unhealthy_even_after_an_abort(monkeypatch):
    engine, entered, released = create_engine()[0], threading.Event(), threading.Event()
    monkeypatch.setattr(
        CausalLM, "forward", lambda *_: (entered.set(), released.wait(TIMEOUT_SECONDS))
    )
    async with run_engine_handle(engine) as (engine_handle, _):
        engine_handle.step_timeout = 0
        engine_handle.add_requests([REQUEST])
        assert await asyncio.to_thread(entered.wait, TIMEOUT_SECONDS)
        engine_handle.abort_request(REQUEST.id)
        assert not engine_handle.is_healthy
        released.set()


async def test_a_lost_device_makes_the_engine_unhealthy(monkeypatch):
    engine = create_engine()[0]
    raise_device_error = Mock(side_effect=RuntimeError("illegal access"))
    monkeypatch.setattr(CausalLM, "forward", raise_device_error)
    monkeypatch.setattr(CausalLM, "check_device", raise_device_error)
    async with run_engine_handle(engine) as (engine_handle, outputs):
        engine_handle.add_requests([REQUEST])
        assert await outputs.get() is None
        assert not engine_handle.is_healthy


async def test_steps_run_during_compilation_and_an_aborted_request_is_not_added():
    entered, released = threading.Event(), threading.Event()

    def compile_grammar(text, field):
        entered.set()
        released.wait(TIMEOUT_SECONDS)

    async with run_engine_handle(create_engine()[0], compile_grammar) as (engine_handle, outputs):
        engine_handle.step_timeout = 0
        engine_handle.add_requests([GRAMMAR_REQUEST])
        assert await asyncio.to_thread(entered.wait, TIMEOUT_SECONDS)
        engine_handle.add_requests([REQUEST])
        assert (await collect_finish_reasons(outputs, 1)).keys() == {REQUEST.id}
        assert engine_handle.is_healthy  # a slow compilation is not a hung step
        engine_handle.abort_request(GRAMMAR_REQUEST.id)
        released.set()
        while not (output := await outputs.get()).grammar_results:
            pass
        assert not output.has_work


async def test_a_rejected_grammar_is_reported_and_its_request_is_not_added():
    error = RequestError("regex cannot be enforced.", "regex")
    async with run_engine_handle(create_engine()[0], Mock(side_effect=error)) as (
        engine_handle,
        outputs,
    ):
        engine_handle.add_requests([GRAMMAR_REQUEST])
        while not (output := await outputs.get()).grammar_results:
            pass
        assert output.grammar_results == [([GRAMMAR_REQUEST.id], error)]
        assert not output.has_work


async def test_a_crash_in_the_grammar_compiler_fails_only_its_request():
    async with run_engine_handle(create_engine()[0], Mock(side_effect=RuntimeError)) as (
        engine_handle,
        outputs,
    ):
        engine_handle.add_requests([GRAMMAR_REQUEST])
        engine_handle.add_requests([REQUEST])
        assert await collect_finish_reasons(outputs, 2) == {0: "length", 1: "error"}
