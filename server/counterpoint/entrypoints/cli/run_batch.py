"""`counterpoint run-batch`: run a file of requests in OpenAI's batch format."""

import asyncio
import hashlib
import json
import logging
import time
from pathlib import Path
from typing import Annotated

from counterpoint.config import ModelSettings
from counterpoint.entrypoints.batch.input_file import BatchInput, open_batch_input
from counterpoint.entrypoints.batch.output_file import BatchOutput, open_batch_output
from counterpoint.entrypoints.logs import configure_logging
from counterpoint.errors import InputError, translate_write_errors
from counterpoint.flags import Flag, Options, parse_flags

logger = logging.getLogger(__name__)

# A resumed run may change these settings, for example after running out of memory.
_PERFORMANCE_SETTINGS = {
    "device",
    "amateur_device",
    "speculation",
    "kv_cache_tokens",
    "max_model_len",
    "max_batch",
    "max_num_batched_tokens",
    "max_queue",
    "gpu_memory_utilization",
    "enforce_eager",
    "async_scheduling",
    "engine_process",
}


class BatchOptions(Options):
    """Run a file of requests in OpenAI's batch format. Rerun the command to resume."""

    input_file: Annotated[Path, Flag("-i")]
    """The requests: one JSON object per line, with `custom_id`, `method`, `url` and `body`."""

    output_file: Annotated[Path, Flag("-o")]
    """The results: one JSON object per request, in order of completion."""


def run_command(arguments: list[str]) -> None:
    batch_values, model_values = parse_flags("run-batch", arguments, [BatchOptions, ModelSettings])
    options = BatchOptions.from_flags(batch_values)
    settings = ModelSettings.from_flags(model_values)
    input_path, output_path = options.input_file, options.output_file
    configure_logging("text", "info")

    with open_batch_input(input_path) as batch_input, translate_write_errors(output_path):
        if output_path.exists() and output_path.samefile(input_path):
            raise InputError(f"--output-file ({output_path}) is the input file; choose another.")
        run_digest = _compute_run_digest(batch_input, settings)
        with open_batch_output(output_path, run_digest, batch_input.num_requests) as output:
            if output.num_results < batch_input.num_requests:
                _run_remaining_requests(settings, batch_input, output)
    print(f"Results in {output_path}: {output.num_results}, with errors: {output.num_errors}.")


def _compute_run_digest(batch_input: BatchInput, settings: ModelSettings) -> str:
    """Hash the requests, and the settings that determine their results."""
    values = settings.model_dump(mode="json", exclude=_PERFORMANCE_SETTINGS, exclude_defaults=True)
    key = json.dumps([batch_input.digest, values], sort_keys=True)
    return hashlib.sha256(key.encode()).hexdigest()[:16]


def _run_remaining_requests(
    settings: ModelSettings, batch_input: BatchInput, output: BatchOutput
) -> None:
    # These slow imports are deferred, because --help does not need them.
    from counterpoint.engine.gc_utils import freeze_gc_heap
    from counterpoint.entrypoints.batch.runner import BatchRunner
    from counterpoint.frontend.async_llm import AsyncLLM

    if output.num_results:
        logger.info("Resuming after %d of %d.", output.num_results, batch_input.num_requests)
    with AsyncLLM.from_settings(settings, redirect_logs=True) as llm:
        freeze_gc_heap()
        runner = BatchRunner(llm, batch_input, output)
        start_time = time.perf_counter()
        asyncio.run(runner.run_remaining_requests())
        elapsed_seconds = time.perf_counter() - start_time
    logger.info("Generated %d tokens in %.2f s.", runner.num_output_tokens, elapsed_seconds)
