"""Measures the host's work without any model: `python -m benchmarks.host_overhead`.

The model runner is replaced by one that returns immediately. What remains is the scheduler and the
engine's loop, and over HTTP also the transport, detokenization and streaming.
"""

import argparse
import random
import string
import sys
from collections.abc import Sequence
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter
from unittest import mock

import psutil
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from benchmarks.engines import run_server
from benchmarks.load import parse_positive_int
from counterpoint.config import ModelSettings
from counterpoint.engine.config import EngineConfig
from counterpoint.engine.core import EngineCore
from counterpoint.engine.engine import Engine
from counterpoint.engine.gc_utils import freeze_gc_heap
from counterpoint.engine.protocol import AMATEUR, EXPERT, EngineCoreRequest, EngineLimits, ScoreTerm
from counterpoint.entrypoints.cli import serve
from counterpoint.frontend import loader
from counterpoint.runner.interface import WaitForOutput
from counterpoint.sampling.config import SamplerConfig
from counterpoint.scheduling.output import (
    ModelRunnerOutput,
    RunnerCapabilities,
    SampledTokens,
    SchedulerOutput,
)
from counterpoint.scheduling.scheduler import Scheduler

VOCABULARY = string.ascii_lowercase[:16]
NUM_PROMPT_TOKENS = 32
MAX_MODEL_LEN = 4096
BLOCK_SIZE = 16
NUM_ROUNDS = 3
load_child_core = loader.load_child_core  # saved before `serve_no_op_engine` patches it


class NoOpRunner:
    """A `ModelRunner` that gives each request one token in each step."""

    capabilities = RunnerCapabilities(max_num_batched_tokens=2048, prefill_budget_divisor=1)

    def execute_model(self, scheduled: SchedulerOutput) -> None:
        self._output = ModelRunnerOutput()
        token_ids = (random.randrange(len(VOCABULARY)),)
        for decode in scheduled.decodes:
            num_computed_tokens = [count + 1 for count in decode.num_computed_tokens]
            self._output.sampled[decode.request_id] = SampledTokens(token_ids, num_computed_tokens)

    def sample_tokens(self) -> WaitForOutput:
        return lambda: self._output

    def add_grammar(self, request_id: int, matcher: object) -> None:
        raise NotImplementedError("NoOpRunner does not enforce grammars.")

    def check_device(self) -> None:
        pass


def create_no_op_engine(max_num_seqs: int) -> Engine:
    num_blocks = max_num_seqs * MAX_MODEL_LEN // BLOCK_SIZE
    model_names = frozenset({EXPERT, AMATEUR})
    limits = EngineLimits(
        model_names, len(VOCABULARY), MAX_MODEL_LEN, frozenset(), num_blocks, BLOCK_SIZE
    )
    return Engine(limits, Scheduler(limits, NoOpRunner.capabilities, max_num_seqs), NoOpRunner())


def load_no_op_engine(config: EngineConfig) -> Engine:
    assert config.max_num_seqs
    return create_no_op_engine(config.max_num_seqs)


def load_no_op_core(settings: ModelSettings, *arguments: bool) -> EngineCore:
    """Load the no-op core in the engine process, which does not inherit the server's patches."""
    with mock.patch("counterpoint.engine.build.load_engine", load_no_op_engine):
        return load_child_core(settings, *arguments)


def serve_no_op_engine() -> None:
    with (
        mock.patch("counterpoint.engine.build.load_engine", load_no_op_engine),
        mock.patch.object(loader, "load_child_core", load_no_op_core),
    ):
        serve.run_command(sys.argv[1:])


def save_tokenizer(directory: str) -> None:
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(VOCABULARY)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(directory)


def report_step_time(num_seqs: int, num_steps: int) -> None:
    engine = create_no_op_engine(num_seqs)
    freeze_gc_heap()  # as the server does
    sampling = SamplerConfig(alpha=0.1, temperature=0.7, top_p=0.9, frequency_penalty=0.5)
    for request_id in range(num_seqs):
        # The lengths vary, so that the sequences fill their blocks in different steps.
        length = NUM_PROMPT_TOKENS + request_id % BLOCK_SIZE
        prompt = tuple(random.choices(range(len(VOCABULARY)), k=length))
        terms = (ScoreTerm(AMATEUR, prompt, -1.0),)
        max_tokens = MAX_MODEL_LEN - length
        engine.add_requests([EngineCoreRequest(request_id, prompt, max_tokens, sampling, terms)])
    durations: list[float] = []
    while len(durations) < num_steps:
        start_time = perf_counter()
        outputs = engine.step().outputs
        if any(output.finish_reason for output in outputs):
            sys.exit(f"--steps ({num_steps}) does not fit the context of {MAX_MODEL_LEN} tokens.")
        if len(outputs) == num_seqs:
            durations.append(perf_counter() - start_time)
    print(f"{1000 * median(durations):.2f} ms a step, median: {num_seqs} sequences")


def report_http_throughput(num_seqs: int, num_steps: int, engine_process: bool) -> None:
    """Print the throughput of a server in a child process, with one client for each sequence."""
    # Use `-c`: with `-m`, the engine process would have to unpickle a function of `__main__`.
    program = "import benchmarks.host_overhead as module; module.serve_no_op_engine()"
    with TemporaryDirectory() as directory:
        save_tokenizer(directory)
        command = [sys.executable, "-c", program, "--expert", directory, "--amateur", directory]
        command += ["--device", "cpu", "--max-batch", str(num_seqs)]
        command.append("--engine-process" if engine_process else "--no-engine-process")
        with run_server(command, False, {}) as server:
            process, prompts = psutil.Process(server.pid), [VOCABULARY * 2] * num_seqs
            start_cpu = process.cpu_times()
            rounds = [server.run_round(prompts, num_seqs, num_steps) for _ in range(NUM_ROUNDS)]
            end_cpu = process.cpu_times()
    throughput = median(metrics.throughput for metrics in rounds)
    print(f"{throughput:,.0f} tokens a second over HTTP, median: {num_seqs} streams")
    if cpu_seconds := end_cpu.user + end_cpu.system - start_cpu.user - start_cpu.system:
        num_tokens = sum(metrics.num_output_tokens for metrics in rounds)
        print(f"{num_tokens / cpu_seconds:,.0f} tokens for each CPU second of the server process")


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.host_overhead", description=__doc__)
    parser.add_argument("--only", choices=["step", "http"])
    parser.add_argument("--sequences", type=parse_positive_int, default=256)
    parser.add_argument(
        "--steps", type=parse_positive_int, default=256, help="tokens for each sequence"
    )
    parser.add_argument("--engine-process", action=argparse.BooleanOptionalAction, default=True)
    arguments = parser.parse_args(argv)
    if arguments.only != "http":
        report_step_time(arguments.sequences, arguments.steps)
    if arguments.only != "step":
        report_http_throughput(arguments.sequences, arguments.steps, arguments.engine_process)


if __name__ == "__main__":
    main(sys.argv[1:])
