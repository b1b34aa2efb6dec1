"""Starts a server, runs the cases sequentially, and prints the results as a table."""

import argparse
import re
import shlex
import sys
import time
from collections.abc import Sequence

from transformers import AutoTokenizer

from benchmarks.engines import COUNTERPOINT_COMMAND, run_server
from benchmarks.feature_latency.cases import (
    PROMPT_LENGTHS,
    PromptSource,
    build_cases,
    build_chat_body,
)
from benchmarks.feature_latency.prefill_stall import measure_prefill_stall
from benchmarks.feature_latency.timing import CaseResult, create_http_client, run_case, send_request
from benchmarks.report import format_table
from benchmarks.roofline import Roofline, count_parameters
from benchmarks.workloads import CHAT, BenchmarkError
from counterpoint.engine.gc_utils import freeze_gc_heap

HEADER = ("Case", "Prompt tokens", "Output tokens", "Seconds", "Roofline seconds", "Ratio")


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.feature_latency",
        description="The models need a chat template, 16-bit weights and a 4,096-token context.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add_flag = parser.add_argument
    add_flag("--expert", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="Hub id or directory")
    add_flag("--amateur", default=CHAT.amateur, help="Hub id or directory")
    add_flag("--only", type=re.compile, default="", help='regex over the case names and "stall"')
    add_flag(
        "--server-flags",
        type=shlex.split,
        default=[],
        help='for example, --server-flags="--max-batch 8"',
    )
    return parser.parse_args(argv)


def _format_row(case_name: str, result: CaseResult, min_seconds: float) -> list[str]:
    return [
        case_name,
        f"{result.num_prompt_tokens:,}",
        f"{result.num_output_tokens:,}",
        f"{result.seconds:.2f}",
        f"{min_seconds:.2f}",
        f"{result.seconds / min_seconds:.2f}x",
    ]


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_arguments(argv)
    roofline = Roofline.measure_hardware()
    num_parameters = count_parameters(args.expert)
    weight_bytes = 2 * num_parameters
    prompts = PromptSource(AutoTokenizer.from_pretrained(args.expert).encode)
    model_flags = ["--expert", args.expert, "--amateur", args.amateur]
    command = [*COUNTERPOINT_COMMAND, "serve", *model_flags, *args.server_flags]
    # A full garbage collection over torch's objects here would be measured as server latency.
    freeze_gc_heap()
    rows = []
    start_time = time.perf_counter()
    with (
        run_server(command, chat=True, extra_body={}) as server,
        create_http_client(server.url) as http,
    ):
        print(f"Healthy after {time.perf_counter() - start_time:.1f} s.\n")
        # Warm up the acceptance-rate estimates of speculative decoding.
        send_request(http, build_chat_body(prompts.chat_prompts[-1], max_tokens=256))
        for case in build_cases(prompts):
            if not args.only.search(case.name):
                continue
            result = run_case(http, case)
            min_seconds = result.compute_min_seconds(roofline, num_parameters, weight_bytes)
            rows.append(_format_row(case.name, result, min_seconds))
            print(*rows[-1], sep="\t", file=sys.stderr)
        if rows:
            print(format_table(HEADER, rows), end="\n\n")
        if args.only.search("stall"):
            print(measure_prefill_stall(http, prompts, PROMPT_LENGTHS[-1]))
    print(
        f"The roofline uses {roofline.bytes_per_second / 1e9:.1f} GB/s and "
        f"{roofline.flops / 1e9:.0f} GFLOP/s."
    )


if __name__ == "__main__":
    try:
        main()
    except BenchmarkError as error:
        sys.exit(str(error))
