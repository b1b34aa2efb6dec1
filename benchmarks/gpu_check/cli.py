"""Check `counterpoint serve` against transformers and time it, offline and on random weights."""

import argparse
import asyncio
import gc
import re
import shlex
import signal
from collections.abc import Awaitable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import torch

from benchmarks.gpu_check import cases
from benchmarks.gpu_check.cases import Case
from benchmarks.gpu_check.checkpoints import has_checkpoints, load_checkpoints, save_checkpoints
from benchmarks.gpu_check.client import Client, StreamedRequest
from benchmarks.gpu_check.correctness import (
    BFLOAT16_CHECK,
    DRY_RUN_CHECK,
    run_check,
    summarize_errors,
)
from benchmarks.gpu_check.oracle import Errors, Oracle
from benchmarks.gpu_check.report import Report
from benchmarks.gpu_check.server import start_server
from benchmarks.gpu_check.timing import compute_output_statistics, measure_case
from benchmarks.gpu_check.tokenizer import VocabularyLayout, build_tokenizer
from benchmarks.gpu_check.weights import LLAMA_PAIR, TINY_PAIR, allocate_models, initialize_weights

SHORT_TABLE_PATTERN = "^(greedy|speculative) c="
SPECULATION_OFF_SUFFIX = " [no drafts]"
DRY_RUN_ENVIRONMENT = {"TRITON_INTERPRET": "1", "COUNTERPOINT_EMULATE_GPU": "1"}
DRY_RUN_FLAGS = "--device cpu --weights fp32 --max-batch 8 --kv-cache-tokens 1024"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add_argument = parser.add_argument
    add_argument("--http", action="store_true", help="time every case, not only a short table")
    add_argument("--dry-run", action="store_true", help="run on the CPU, with tiny shapes")
    add_argument("--cases", type=re.compile, metavar="REGEX", help="time the matching labels")
    add_argument("--skip-check", action="store_true", help="skip the correctness check")
    add_argument(
        "--speculation",
        choices=["auto", "off"],
        help="start one server with this setting, instead of one with each",
    )
    add_argument("--server-flags", default="", help="for example --server-flags='--max-batch 64'")
    add_argument("--checkpoint-directory", type=Path, help="keep and reuse the checkpoints here")
    add_argument("--output", type=Path, help="write the results to this JSON file")
    arguments = parser.parse_args()
    arguments.cases = arguments.cases or re.compile("" if arguments.http else SHORT_TABLE_PATTERN)
    if not arguments.dry_run and not torch.cuda.is_available():
        parser.error("no CUDA device is available; --dry-run runs on the CPU")
    return arguments


@dataclass
class Benchmark:
    """Runs the correctness check and the timed cases on a server for each speculation setting."""

    arguments: argparse.Namespace
    report: Report
    checkpoint_directory: Path

    def __post_init__(self) -> None:
        self.dry_run: bool = self.arguments.dry_run
        self.pair_config = TINY_PAIR if self.dry_run else LLAMA_PAIR
        self.check_config = DRY_RUN_CHECK if self.dry_run else BFLOAT16_CHECK
        self.device_name = "CPU" if self.dry_run else torch.cuda.get_device_name()
        self.layout = VocabularyLayout(self.pair_config.vocab_size)
        # Allocate the oracle's models first: a server sizes its KV cache from the free memory.
        models = allocate_models(self.pair_config, "cpu" if self.dry_run else "cuda")
        self.oracle = Oracle(models, build_tokenizer(self.layout))

    async def run_servers(self) -> None:
        self.report.add_result(
            "configuration",
            {
                "device": self.device_name,
                "torch": str(torch.__version__),
                "max_error": self.check_config.max_error,
                "max_rms_error": self.check_config.max_rms_error,
                "server_flags": self.arguments.server_flags,
            },
        )
        oracle_loading = self._prepare_checkpoints()
        for speculation in "auto", "off":
            suffix = SPECULATION_OFF_SUFFIX if speculation == "off" else ""
            available_cases = cases.SPECULATION_CASES if suffix else cases.CASES
            selected_cases = [
                case for case in available_cases if self.arguments.cases.search(case.label + suffix)
            ]
            has_work = selected_cases or not self.arguments.skip_check
            if has_work and self.arguments.speculation in (None, speculation):
                with self.report.catch_failure(f"server{suffix}"):
                    await self._run_server(speculation, suffix, selected_cases, oracle_loading)

    def _prepare_checkpoints(self) -> Awaitable[None]:
        """Load the saved checkpoints, or generate and save them.

        Return a future that completes when the oracle's models have their weights.
        """
        directory, models = self.checkpoint_directory, self.oracle.models
        loop = asyncio.get_running_loop()
        if has_checkpoints(directory, self.pair_config):
            return loop.run_in_executor(None, load_checkpoints, directory, models)
        agreement = initialize_weights(models, self.layout)
        self.report.add_result("calibration", {"amateur_top1": agreement})
        torch.cuda.empty_cache()
        start_time = perf_counter()
        save_checkpoints(directory, self.pair_config, models, self.oracle.tokenizer)
        self.report.add_result("checkpoints", {"write_s": perf_counter() - start_time})
        completed: asyncio.Future[None] = loop.create_future()
        completed.set_result(None)
        return completed

    async def _run_server(
        self,
        speculation: str,
        suffix: str,
        selected_cases: list[Case],
        oracle_loading: Awaitable[None],
    ) -> None:
        flags = shlex.split(DRY_RUN_FLAGS) if self.dry_run else []
        flags += ["--speculation", speculation, *shlex.split(self.arguments.server_flags)]
        environment = DRY_RUN_ENVIRONMENT if self.dry_run else {}
        torch.cuda.empty_cache()
        start_time = perf_counter()
        async with start_server(self.checkpoint_directory, flags, environment) as client:
            self.report.add_result(f"startup{suffix}", {"ready_s": perf_counter() - start_time})
            await asyncio.wait_for(oracle_loading, self.check_config.timeout)
            if self.arguments.skip_check:
                await self._time_case(client, cases.WARMUP, suffix)
            else:
                with self.report.catch_failure(f"check{suffix}"):
                    await run_check(client, self.oracle, self.check_config, self.report, suffix)
                torch.cuda.empty_cache()
            gc.freeze()  # A full garbage collection would be measured as a gap between chunks.
            for case in selected_cases:
                await self._time_case(client, case, suffix)
            gc.unfreeze()

    async def _time_case(self, client: Client, case: Case, suffix: str) -> None:
        label = case.label + suffix
        with self.report.catch_failure(label):
            async with asyncio.timeout(self.check_config.timeout):
                scaled_case = case.shrink_for_dry_run() if self.dry_run else case
                values, streams = await measure_case(client, scaled_case, self.layout)
            with self.report.catch_failure(f"check {label}"):
                if case.uses_shared_ids or case == cases.SPECULATION_CASES[0]:
                    values |= compute_output_statistics(self.oracle, streams[:8])
                if case.has_verifiable_streams and not self.arguments.skip_check:
                    values |= self._verify_streams(case, streams)
            torch.cuda.empty_cache()
            results = self.report.results
            speculative_throughput = results.get(case.label, {}).get("tokens_per_s")
            if suffix and speculative_throughput:
                values["speculation_speedup"] = speculative_throughput / values["tokens_per_s"]
            target = cases.compare_with_target(label, values, self.device_name)
            baseline_tpot = results.get(cases.JSON_BASELINE_LABEL, {}).get("tpot_ms")
            if label == cases.JSON_LABEL and baseline_tpot:
                values["tpot_ratio"] = values["tpot_ms"] / baseline_tpot
                target = cases.format_target_result(
                    cases.MAX_JSON_TPOT_RATIO, values["tpot_ratio"] <= cases.MAX_JSON_TPOT_RATIO
                )
            self.report.add_result(label, {**values, **target})

    def _verify_streams(self, case: Case, streams: list[StreamedRequest]) -> dict[str, float]:
        """Verify a sample of the timed streams, which cover large batches and long contexts."""
        sample = [streams[0], streams[-1]] if case.request_count > 1 else streams[-1:]
        errors = Errors([error for stream in sample for error in self.oracle.verify_stream(stream)])
        values, passed = summarize_errors({"max": errors}, self.check_config, case.uses_shared_ids)
        if not passed:
            raise RuntimeError(f"A selection error exceeds the tolerance: {values}")
        return values


def main() -> int:
    """Return 1 if a check or a request failed. A missed performance target is only reported."""
    arguments = parse_arguments()
    # On SIGTERM, unwind as on Ctrl-C, which stops the server and deletes temporary checkpoints.
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    # cuDNN builds an attention plan for each new sequence length, which would take most of the
    # oracle's run time.
    torch.backends.cuda.enable_cudnn_sdp(False)
    report = Report(arguments.output)
    with TemporaryDirectory() as temporary_directory:
        directory = arguments.checkpoint_directory or Path(temporary_directory)
        asyncio.run(Benchmark(arguments, report, directory).run_servers())
    print(f"FAILED: {', '.join(report.failed_labels)}" if report.failed_labels else "Passed.")
    return 1 if report.failed_labels else 0
