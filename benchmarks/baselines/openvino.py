"""OpenVINO GenAI running the expert alone. It is timed in process, so it has no HTTP overhead."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from benchmarks.baselines import VENV_BIN, get_openvino_directory
from benchmarks.engines import EngineHandle, run_subprocess
from benchmarks.load import RoundMetrics
from benchmarks.workloads import BenchmarkError, Workload

_WORKER_PATH = Path(__file__).with_name("openvino_worker.py")
_PRINT_COMPUTE_DTYPE_SCRIPT = """
import openvino
print(openvino.Core().get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name())
"""


@cache
def get_default_compute_dtype() -> str:
    """Return OpenVINO's default inference precision, which is bf16 if the CPU supports it."""
    command = [VENV_BIN / "python", "-c", _PRINT_COMPUTE_DTYPE_SCRIPT]
    with run_subprocess(command, use_pipes=True) as process:
        return process.stdout.read().decode().strip()


@dataclass(frozen=True)
class OpenVINOConfig:
    # None selects OpenVINO's default. If that is bf16, float32 weights are converted to bf16 too.
    compute_dtype: str | None = None
    properties: Mapping[str, Any] = field(default_factory=dict)
    generation_config: Mapping[str, Any] = field(default_factory=dict)
    use_paged_attention: bool = True  # required by speculation; False is SDPA with a dense cache
    use_draft_model: bool = False  # the draft model is the amateur in int8

    def is_installed(self, workload: Workload, weight_dtype: str) -> bool:
        return get_openvino_directory(workload.expert, weight_dtype).exists()

    def describe_settings(self) -> str:
        settings = [
            f"{self.compute_dtype or get_default_compute_dtype()} arithmetic",
            "paged" if self.use_paged_attention else "SDPA",
        ]
        if self.use_draft_model:
            settings.append("int8 amateur as draft")
        options = {**self.properties, **self.generation_config}
        settings += [f"{name}={value}" for name, value in options.items()]
        return ", ".join(settings)

    @contextmanager
    def start_engine(
        self, workload: Workload, weight_dtype: str, num_clients: int
    ) -> Iterator[EngineHandle]:
        precision = {"INFERENCE_PRECISION_HINT": self.compute_dtype} if self.compute_dtype else {}
        draft_directory = get_openvino_directory(workload.amateur, "int8")
        pipeline_args = {
            "model_directory": str(get_openvino_directory(workload.expert, weight_dtype)),
            "draft_directory": str(draft_directory) if self.use_draft_model else None,
            "use_paged_attention": self.use_paged_attention,
            "properties": {**precision, **self.properties},
        }
        # -P keeps this directory off sys.path, where this file would shadow the openvino package.
        command = [VENV_BIN / "python", "-P", _WORKER_PATH, json.dumps(pipeline_args)]
        with run_subprocess(command, use_pipes=True) as worker:

            def run_round(
                prompts: Sequence[str], num_clients: int, max_tokens: int
            ) -> RoundMetrics:
                request = {
                    "prompts": prompts,
                    "chat": workload.chat,
                    "batch_size": num_clients,
                    "generation_config": {"max_new_tokens": max_tokens, **self.generation_config},
                }
                with suppress(BrokenPipeError):
                    worker.stdin.write(json.dumps(request).encode() + b"\n")
                    worker.stdin.flush()
                response = worker.stdout.readline()
                if not response:
                    raise BenchmarkError("The OpenVINO worker process exited.")
                return RoundMetrics(**json.loads(response))

            yield EngineHandle(run_round, worker.pid)
