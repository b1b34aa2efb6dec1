"""`counterpoint eval`: run each decoding method on the prompts, and report its metrics."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, Field, PositiveInt
from pydantic_settings import SettingsConfigDict

from counterpoint.config import Items, Kwargs, ModelSettings, Name
from counterpoint.engine.config import CPU_MAX_NUM_SEQS
from counterpoint.engine.protocol import AMATEUR
from counterpoint.entrypoints.http.openai.protocol import GenerationRequest
from counterpoint.entrypoints.logs import configure_logging
from counterpoint.errors import translate_write_errors
from counterpoint.evaluation.fingerprints import compute_checkpoint_fingerprint, hash_file
from counterpoint.evaluation.methods import METHODS, MethodName, RequestFields, create_sweep
from counterpoint.evaluation.prompts import Prompt, read_prompts
from counterpoint.evaluation.report import Report, check_output_directory
from counterpoint.evaluation.results import Result, Scorer
from counterpoint.evaluation.runs import Client, MethodRunner, RunCache
from counterpoint.params.base import UnitInterval, Weight
from counterpoint.transformers_logs import redirect_transformers_logs

logger = logging.getLogger(__name__)

DEFAULT_SWEEPS = {
    **create_sweep("alpha", [0.05, 0.2, 0.4]),
    **create_sweep("amateur_weight", [0.25, 0.5, 0.75]),
}


def _validate_custom_methods(methods: dict[str, Any]) -> dict[str, Any]:
    """Reject unknown fields. The server ignores them, so a typo would silently have no effect."""
    known_fields = {*GenerationRequest.model_fields, "chat_template_kwargs"} - {"n", "stream"}
    for name, fields in methods.items():
        if not isinstance(fields, dict):
            raise ValueError('Input should name each method, as in {"warm": {"temperature": 0.7}}')
        if unknown_fields := fields.keys() - known_fields:
            raise ValueError(f"The method {name!r} cannot set {min(unknown_fields)!r}")
    return methods


class EvalSettings(ModelSettings):
    """Compare decoding methods. Rerun the command to resume."""

    model_config = SettingsConfigDict(title="options")

    prompts: Path | None = None
    """Plain text with one prompt per line, or JSON records with `prompt` or `messages`, and
    optionally `reference` or `answer`. If unset, the built-in default prompts."""

    chat: bool = False
    """Send each prompt as a user message."""

    limit: PositiveInt | None = None
    """Use only the first N prompts."""

    max_tokens: PositiveInt = 128
    """The maximum number of tokens to generate for each prompt."""

    suppress_eos: bool = False
    """Suppress the end-of-sequence token, so that every text has --max-tokens tokens."""

    methods: Items[MethodName] = Field(["greedy", "top-k", "nucleus", "contrastive"], min_length=1)
    """The methods to run, comma-separated. The first is the baseline for the others."""

    sweep_alpha: Items[UnitInterval] = Field([])
    """Also run `contrastive` with each of these alphas. If no method or sweep is
    specified, 0.05,0.2,0.4."""

    sweep_weight: Items[Weight] = Field([])
    """Also run `contrastive` with each of these amateur weights. If no method or sweep is
    specified, 0.25,0.5,0.75."""

    custom: Annotated[Kwargs, AfterValidator(_validate_custom_methods)] = Field({})
    """Additional methods, as a JSON object that maps each method name to its request fields."""

    encoder: Name = "sentence-transformers/all-MiniLM-L6-v2"
    """The mean-pooled sentence encoder that measures coherence, or `none`."""

    seed: int = 0
    """The random seed of the sampling methods."""

    output: Path = Path("evaluation")
    """The directory for report.html, results.json and the cached runs."""

    overwrite: bool = False
    """Replace a report.html or results.json in --output that another program wrote."""

    def build_methods(self) -> dict[str, RequestFields]:
        """Return the request fields of each method to run, by method name."""
        methods: dict[str, RequestFields] = {name: METHODS[name] for name in self.methods}
        if not self.model_fields_set & {"methods", "sweep_alpha", "sweep_weight", "custom"}:
            methods |= DEFAULT_SWEEPS
        methods |= create_sweep("alpha", self.sweep_alpha)
        methods |= create_sweep("amateur_weight", self.sweep_weight)
        common_fields = {"max_tokens": self.max_tokens, "seed": self.seed}
        if self.suppress_eos:
            common_fields["min_tokens"] = self.max_tokens
        return {name: common_fields | fields for name, fields in (methods | self.custom).items()}

    def compute_model_cache_key(self) -> object:
        """Return the part of the run cache key that identifies the models and their settings.

        It omits `encoder`, which affects only scoring.
        """
        fingerprints = [
            compute_checkpoint_fingerprint(source.name, source.kwargs)
            for source in self.sources.values()
        ]
        template_hash = hash_file(self.chat_template) if self.chat_template else None
        flags = self.model_dump(include=set(ModelSettings.model_fields))
        return version("counterpoint"), flags, fingerprints, template_hash


def run_command(arguments: list[str]) -> None:
    settings = EvalSettings.from_command_line("eval", arguments)
    prompts = read_prompts(settings.prompts, settings.chat)[: settings.limit]
    configure_logging("text", "info")
    redirect_transformers_logs()
    with translate_write_errors(settings.output):
        if not settings.overwrite:
            check_output_directory(settings.output)
        report = _evaluate_methods(settings, prompts)
    print(f"\n{report.format_table()}\nPlots and samples: {settings.output / 'report.html'}")


def _evaluate_methods(settings: EvalSettings, prompts: list[Prompt]) -> Report:
    base_key = settings.compute_model_cache_key(), [prompt.build_request() for prompt in prompts]
    cache = RunCache(settings.output / "runs", base_key, len(prompts))
    encoder_name = None if settings.encoder == "none" else settings.encoder
    scorer = Scorer(prompts, encoder_name)
    amateur = settings.sources.get(AMATEUR)
    model_names = settings.expert, amateur.name if amateur else None, encoder_name
    reference_results = scorer.score_references()
    results: list[Result] = []
    methods = settings.build_methods()
    uncached_names = [name for name, fields in methods.items() if not cache.load_run(fields)]

    # Loading and scoring run outside the event loop, where Ctrl-C interrupts them immediately.
    with asyncio.Runner() as event_loop, ExitStack() as stack:
        if uncached_names:
            client = stack.enter_context(_open_client(settings))
            runner = MethodRunner(client, prompts, settings.max_batch or CPU_MAX_NUM_SEQS)
            for name in uncached_names:
                event_loop.run(runner.validate_method(name, methods[name]))
        for name, fields in methods.items():
            if completed_run := cache.load_run(fields):
                logger.info("Reusing the cached run of %s.", name)
            else:
                logger.info("Running %s on %d prompts.", name, len(prompts))
                completed_run = event_loop.run(runner.run_method(name, fields))
                cache.save_run(fields, completed_run)
            results.append(scorer.score_run(name, fields, completed_run))
            report = Report(*model_names, prompts, results + reference_results)
            report.write_files(settings.output)
    return report


@contextmanager
def _open_client(settings: ModelSettings) -> Iterator[Client]:
    """Load the models in this process."""
    from counterpoint.entrypoints.http.openai.in_process import create_response
    from counterpoint.frontend.async_llm import AsyncLLM

    with AsyncLLM.from_settings(settings, redirect_logs=True) as llm:
        yield partial(create_response, llm)
