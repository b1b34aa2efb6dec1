"""A first token bypasses the flush delay, and a small request is prepared on the event loop."""

import asyncio
import threading

import pytest

from counterpoint.engine.protocol import EngineCoreOutput
from counterpoint.frontend.input_processor import InputProcessor
from counterpoint.frontend.output_collector import OutputCoalescer, RequestOutputCollector
from counterpoint.frontend.threads import MAX_INLINE_BYTES
from tests.api.harness import CHAT_PATH, COMPLETIONS_PATH


@pytest.mark.parametrize("path", [COMPLETIONS_PATH, CHAT_PATH])
@pytest.mark.parametrize(
    ("fields", "expected_on_event_loop"),
    [
        ({}, True),
        ({"padding": "a" * MAX_INLINE_BYTES}, False),
        ({"padding": "a" * (MAX_INLINE_BYTES // 2), "n": 2}, False),
    ],
)
def test_only_a_small_request_is_prepared_on_the_event_loop(
    contrastive_server, monkeypatch, path, fields, expected_on_event_loop
):
    thread_names = []
    monkeypatch.setattr(
        InputProcessor,
        "_check_choice_count",
        lambda *_: thread_names.append(threading.current_thread().name),
    )
    assert contrastive_server.post(path, **fields).status_code == 200
    # The event loop runs in the thread named "http".
    assert [name == "http" for name in thread_names] == [expected_on_event_loop]


@pytest.mark.parametrize(
    ("is_first", "finish_reason", "expected_delivery"),
    [(True, None, True), (False, "length", True), (False, None, False)],
)
def test_only_first_and_last_outputs_bypass_the_flush_delay(
    monkeypatch, is_first, finish_reason, expected_delivery
):
    monkeypatch.setattr("counterpoint.frontend.output_collector._FLUSH_DELAY_PER_REQUEST", 3600)

    async def put_output_during_delay():
        coalescer = OutputCoalescer()
        earlier_collector = RequestOutputCollector([0], True)
        collector = RequestOutputCollector([1], True)
        coalescer.put_output(earlier_collector, EngineCoreOutput(0, (5,)), is_first=False)
        await earlier_collector.get_outputs()
        coalescer.put_output(
            collector, EngineCoreOutput(1, (5,), finish_reason=finish_reason), is_first=is_first
        )
        consumer_task = asyncio.create_task(collector.get_outputs())
        await asyncio.sleep(0)
        return consumer_task.done()

    assert asyncio.run(put_output_during_delay()) is expected_delivery
