"""llama.cpp's server, built for this machine's CPU, running the expert alone."""

from contextlib import AbstractContextManager
from dataclasses import dataclass

import psutil

from benchmarks.baselines import LLAMA_SERVER, get_gguf_path
from benchmarks.engines import EngineHandle, run_server
from benchmarks.workloads import Workload

CONTEXT_TOKENS_PER_CLIENT = 512


@dataclass(frozen=True)
class LlamaCppConfig:
    flags: str
    use_draft_model: bool = False  # the draft model is the amateur in int8

    def is_installed(self, workload: Workload, weight_dtype: str) -> bool:
        return LLAMA_SERVER.exists() and get_gguf_path(workload.expert, weight_dtype).exists()

    def describe_settings(self) -> str:
        prefix = "int8 amateur as draft, " if self.use_draft_model else ""
        return f"{prefix}`{self.flags}`"

    def start_engine(
        self, workload: Workload, weight_dtype: str, num_clients: int
    ) -> AbstractContextManager[EngineHandle]:
        command = [LLAMA_SERVER, "--model", get_gguf_path(workload.expert, weight_dtype)]
        if self.use_draft_model:
            command += ["--model-draft", get_gguf_path(workload.amateur, "int8")]
        command += ["--threads", str(psutil.cpu_count(logical=False))]
        command += ["--parallel", str(num_clients)]
        command += ["--ctx-size", str(num_clients * CONTEXT_TOKENS_PER_CLIENT)]
        command += ["--offline", "--no-ui"]
        command += ["--cache-ram", "0"]  # prompts never repeat, so a prompt cache cannot help
        command += self.flags.split()
        return run_server(command, workload.chat, {"samplers": ["top_k"], "top_k": 1})
