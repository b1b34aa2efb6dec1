"""CUDA graph capture."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

ForwardFn = Callable[[], Tensor]


class GraphRecorder(Protocol):
    def capture(self, forward: ForwardFn) -> ForwardFn:
        """Return a function that replays `forward` on the current stream.

        Its result is valid until the next replay of any graph from this recorder.
        """


class CudaGraphRecorder:
    """Captures CUDA graphs. They share one memory pool, so they must not run concurrently."""

    def __init__(self, device: torch.device) -> None:
        # cuBLAS has a workspace for each stream. Graphs of different models run concurrently, so
        # they must be captured on different streams.
        self._stream: Any = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._pool = torch.cuda.graph_pool_handle()

    def capture(self, forward: ForwardFn) -> ForwardFn:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            forward()  # compilation and cuBLAS initialization cannot be captured
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            result = forward()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay


class EagerRecorder:
    """Replays by calling `forward` again, so the CUDA graph code path can run without a GPU."""

    def capture(self, forward: ForwardFn) -> ForwardFn:
        return forward


def create_graph_recorder(device: torch.device) -> GraphRecorder:
    return CudaGraphRecorder(device) if device.type == "cuda" else EagerRecorder()
