"""Keeps the processing of large inputs off the event loop."""

import asyncio
from collections.abc import Callable
from contextvars import copy_context

MAX_INLINE_BYTES = 4096  # about 1 ms of tokenization


async def run_by_input_size[T](num_input_bytes: int, function: Callable[[], T]) -> T:
    """Call `function` in a thread, or on the event loop if `num_input_bytes` is small.

    For a small input, the switch to a thread and back takes longer than the call.
    """
    if num_input_bytes <= MAX_INLINE_BYTES:
        return function()
    try:
        future = asyncio.get_running_loop().run_in_executor(None, copy_context().run, function)
    except RuntimeError:  # executors reject functions once the main thread has returned
        return function()
    return await future
