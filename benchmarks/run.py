"""Run each engine on the same prompts and compare them: `python -m benchmarks.run`."""

import argparse
import shlex
import signal
import sys
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path

from benchmarks import engines
from benchmarks.baselines import baseline_configs
from benchmarks.engines import EngineVariant
from benchmarks.interleaving import EngineFailure, run_interleaved
from benchmarks.load import parse_positive_int
from benchmarks.report import (
    COUNTERPOINT,
    ENGINES,
    EXPERT_ONLY_BASELINES,
    SPECULATION_OFF,
    TRANSFORMERS,
    EngineResult,
)
from benchmarks.result_store import ResultStore
from benchmarks.workloads import (
    WORKLOADS,
    BenchmarkError,
    Workload,
    partition_prompts,
    read_prompts,
)

_INSTALL_COMMAND = "python -m benchmarks.baselines.install"


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.run",
        description=f"OpenVINO and llama.cpp are optional: `{_INSTALL_COMMAND}` installs them.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add_flag = parser.add_argument
    default_engines = [name for name in ENGINES if name != SPECULATION_OFF]
    dtypes = ("auto", "fp32", "fp16", "int8")
    add_flag("--workloads", nargs="+", choices=WORKLOADS, default=[*WORKLOADS], help="model pairs")
    add_flag("--weights", nargs="+", choices=dtypes, help="weight dtypes; all if unset")
    add_flag("--engines", nargs="+", choices=ENGINES, default=default_engines, help="to compare")
    add_flag("--clients", nargs="+", type=parse_positive_int, default=[1, 16], help="concurrency")
    add_flag("--repeats", type=parse_positive_int, default=3, help="rounds; the median is reported")
    add_flag("--requests", type=parse_positive_int, default=2, help="minimum requests per round")
    add_flag("--prompts", default="held-out", help="held-out, tuning, or a JSONL file")
    add_flag("--all-settings", action="store_true", help="try every OpenVINO and llama.cpp config")
    add_flag(
        "--server-flags",
        type=shlex.split,
        default=[],
        help='for example, --server-flags="--max-batch 8"',
    )
    add_flag("--out", type=Path, default=Path("build/bench"), help="output directory")
    add_flag("--update", action="store_true", help="keep the results in --out that are not rerun")
    return parser.parse_args(argv)


def build_engine_configs(
    workload: Workload, num_clients: int, args: argparse.Namespace
) -> Iterator[tuple[str | None, dict[str, list[EngineVariant]]]]:
    """Yield each weight dtype with the configurations to run, by engine name."""
    weight_dtypes = [
        workload.checkpoint_dtype if dtype == "auto" else dtype
        for dtype in args.weights or workload.weight_dtypes
    ]
    server_flags = {
        COUNTERPOINT: args.server_flags,
        SPECULATION_OFF: [*args.server_flags, "--speculation", "off"],
    }

    def get_configs(engine: str, weight_dtype: str) -> list[EngineVariant]:
        if engine in EXPERT_ONLY_BASELINES:
            return baseline_configs.get_installed_configs(
                engine, workload, weight_dtype, num_clients, args.all_settings
            )
        flags = server_flags[engine]
        return [engines.create_counterpoint_config(workload, weight_dtype, num_clients, flags)]

    # Start Counterpoint first: with little free memory, it would skip its quantized draft model.
    start_order = (COUNTERPOINT, *EXPERT_ONLY_BASELINES, SPECULATION_OFF)
    selected_engines = [engine for engine in start_order if engine in args.engines]
    for weight_dtype in dict.fromkeys(weight_dtypes):
        yield weight_dtype, {name: get_configs(name, weight_dtype) for name in selected_engines}
    if TRANSFORMERS in args.engines:
        yield None, {TRANSFORMERS: [engines.create_transformers_config(workload)]}


def _describe_result(result: EngineResult) -> str:
    return (
        f"{result.workload}, {result.weight_dtype or 'fp32'}, concurrency {result.num_clients}, "
        f"{result.engine} ({result.settings})"
    )


def _add_note(store: ResultStore, message: str) -> None:
    """Print `message` once, and store its first line. Any further lines are an engine's log."""
    first_line = message.splitlines()[0]
    if first_line not in store.notes:
        print(message, file=sys.stderr)
        store.notes.append(first_line)


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_arguments(argv)
    workloads = [WORKLOADS[name] for name in dict.fromkeys(args.workloads)]
    client_counts = sorted(set(args.clients))
    partitions = {}
    for workload in workloads:
        prompts = read_prompts(args.prompts, workload)
        partitions[workload] = partition_prompts(
            prompts, client_counts, args.repeats, args.requests
        )
    run_parameters = (
        f"prompts: {Path(args.prompts).name}; clients: {client_counts}; "
        f"{args.repeats} rounds of at least {args.requests} requests"
    )
    open_store = ResultStore.from_directory if args.update else ResultStore.create_empty
    store = open_store(args.out, run_parameters)
    has_failure = False

    for workload, num_clients in product(workloads, client_counts):
        for weight_dtype, configs_by_engine in build_engine_configs(workload, num_clients, args):
            entries = []
            for engine, configs in configs_by_engine.items():
                if not configs:
                    _add_note(store, f"{engine} is skipped where not installed: {_INSTALL_COMMAND}")
                for config in configs:
                    empty_result = EngineResult(
                        workload.name, weight_dtype, num_clients, engine, config.description
                    )
                    entries.append((config, empty_result))
            for outcome in run_interleaved(entries, partitions[workload][num_clients]):
                if isinstance(outcome, EngineFailure):
                    _add_note(store, f"{_describe_result(outcome.result)} failed: {outcome.error}")
                    has_failure = True
                else:
                    summary = f"{_describe_result(outcome)}: {outcome.throughput:.1f} tokens/s"
                    print(summary, file=sys.stderr)
                    store.add_result(outcome)

    if not store.results:
        raise BenchmarkError("No engine produced a result.")
    print(store.write_files())
    print(f"Wrote results.md, results.json and chart.svg to {args.out}.", file=sys.stderr)
    if has_failure:
        raise BenchmarkError("An engine failed, so the comparison is incomplete.")


if __name__ == "__main__":
    # Raise KeyboardInterrupt on SIGTERM, so that the engine subprocesses are stopped too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        main()
    except (BenchmarkError, OSError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit("Interrupted.")
