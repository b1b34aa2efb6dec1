"""Helpers for asyncio tasks and thread pools."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any


async def run_concurrently(coroutines: Iterable[Coroutine[Any, Any, None]]) -> None:
    """Await all of `coroutines`. The first exception cancels the others, and is then re-raised."""
    try:
        async with asyncio.TaskGroup() as task_group:
            for coroutine in coroutines:
                task_group.create_task(coroutine)
    except ExceptionGroup as group:
        first_error = group.exceptions[0]
    else:
        return
    raise first_error  # outside the handler, so that the group does not become its context


class ShutdownSafeExecutor(ThreadPoolExecutor):
    """A thread pool that runs functions in the calling thread once the main thread has returned.

    `ThreadPoolExecutor` rejects them from then on, although non-daemon threads are still running.
    """

    def submit[**P, T](
        self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> Future[T]:
        try:
            return super().submit(function, *args, **kwargs)
        except RuntimeError:
            future: Future[T] = Future()
        run_into_future(partial(function, *args, **kwargs), future)
        return future


def run_into_future[T](function: Callable[[], T], future: Future[T]) -> None:
    """Call `function`, and store its result or exception in `future`."""
    try:
        future.set_result(function())
    except BaseException as error:  # a Rust panic is not an `Exception`
        future.set_exception(error)
