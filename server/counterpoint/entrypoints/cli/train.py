"""`counterpoint train`: train an amateur for an expert on text files."""

import logging
import os
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Self

from pydantic import ConfigDict, Field, PositiveInt, model_validator

from counterpoint.config import DEFAULT_EXPERT, Kwargs, ModelId
from counterpoint.entrypoints.logs import configure_logging
from counterpoint.errors import StartupError, translate_write_errors
from counterpoint.flags import Flag, Options
from counterpoint.training.config import (
    FINE_TUNING_LEARNING_RATE,
    PRETRAINING_LEARNING_RATE,
    ModelSize,
    TrainingConfig,
)
from counterpoint.transformers_logs import redirect_transformers_logs

logger = logging.getLogger(__name__)


class _InputOutputOptions(Options):
    files: Annotated[list[Path], Flag(is_positional=True)]
    """Plain text, or JSON records with `text` or `messages`."""

    output: Path
    """The output directory."""

    overwrite: bool = False
    """Replace the model or the unfinished run in --output."""

    expert: ModelId = DEFAULT_EXPERT
    """The model whose tokenizer and context length are used: a hub id or a directory."""

    expert_kwargs: Kwargs = Field({})
    """JSON arguments for the expert's `from_pretrained`."""

    base_model: ModelId | None = Field(None, alias="from")
    """A pretrained model to fine-tune: a hub id or a directory."""

    cpu: bool = False
    """Train on the CPU even if there is a GPU."""


class _ModelSizeOptions(_InputOutputOptions):
    """The flags for the size of a new model. The field names are those of `ModelSize`."""

    model_config = ConfigDict(title="size of a new model")

    num_layers: PositiveInt = Field(ModelSize.num_layers, alias="layers")
    """The number of decoder layers."""

    hidden_size: PositiveInt = Field(ModelSize.hidden_size, alias="width")
    """The hidden size."""

    num_heads: PositiveInt = Field(ModelSize.num_heads, alias="heads")
    """The number of attention heads."""

    context_length: PositiveInt | None = Field(None, alias="context")
    """The context length. If unset, the expert's."""

    @model_validator(mode="after")
    def _validate_model_size(self) -> Self:
        explicit_names = self.model_fields_set & _get_field_names(ModelSize)
        if self.base_model and explicit_names:
            flag = _ModelSizeOptions.model_fields[min(explicit_names)].alias
            raise StartupError(
                f"--{flag} sets the size of a new model, and cannot be used with --from."
            )
        if self.hidden_size % (2 * self.num_heads):
            raise StartupError(
                f"--width ({self.hidden_size}) must be a multiple of twice --heads "
                f"({self.num_heads})."
            )
        return self

    def create_model_size(self) -> ModelSize:
        return ModelSize(**self.model_dump(include=_get_field_names(ModelSize)))


class TrainOptions(_ModelSizeOptions):
    """Train an amateur on an expert's tokenizer. Rerun the command to resume."""

    model_config = ConfigDict(title="training")

    num_steps: PositiveInt = Field(TrainingConfig.num_steps, alias="steps")
    """The number of optimizer steps."""

    batch_size: PositiveInt = TrainingConfig.batch_size
    """Sequences per step, in each process."""

    sequence_length: int = Field(TrainingConfig.sequence_length, ge=2, alias="row_tokens")
    """The sequence length."""

    eval_interval: PositiveInt = Field(TrainingConfig.eval_interval, alias="check_every")
    """Steps between checkpoints."""

    learning_rate: float | None = Field(
        None,
        gt=0,
        allow_inf_nan=False,
        description=f"The peak learning rate. If unset, {PRETRAINING_LEARNING_RATE}, or "
        f"{FINE_TUNING_LEARNING_RATE} with --from.",
    )

    seed: int = Field(TrainingConfig.seed, ge=0, lt=2**63)
    """The random seed."""

    def create_training_config(self) -> TrainingConfig:
        values = self.model_dump(include=_get_field_names(TrainingConfig))
        default_rate = FINE_TUNING_LEARNING_RATE if self.base_model else PRETRAINING_LEARNING_RATE
        values["learning_rate"] = self.learning_rate or default_rate
        return TrainingConfig(**values)


def _get_field_names(config_class: type[ModelSize | TrainingConfig]) -> set[str]:
    return {field.name for field in fields(config_class)}


def run_command(arguments: list[str]) -> None:
    options = TrainOptions.from_command_line("train", arguments)
    with translate_write_errors(options.output):
        _train_amateur(options)


def _train_amateur(options: TrainOptions) -> None:
    size = options.create_model_size()
    config = options.create_training_config()
    # Each step allocates a new logits tensor. Transparent huge pages reduce its page faults.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    import torch
    from accelerate import Accelerator
    from tqdm.contrib.logging import logging_redirect_tqdm

    from counterpoint.models.loader import Checkpoint
    from counterpoint.models.resources import get_cpu_count
    from counterpoint.text.tokenizer import Tokenizer
    from counterpoint.training.checkpoint_directory import CheckpointDirectory
    from counterpoint.training.corpus import Corpus
    from counterpoint.training.models import create_model, load_pretrained_model
    from counterpoint.training.trainer import Trainer

    output_directory = CheckpointDirectory(options.output, options.overwrite)
    accelerator = Accelerator(cpu=options.cpu)
    torch.set_num_threads(get_cpu_count())
    configure_logging("text", "info" if accelerator.is_main_process else "error")
    redirect_transformers_logs()

    expert = Checkpoint.from_name(options.expert, options.expert_kwargs)
    tokenizer = Tokenizer.load(options.expert, options.expert_kwargs)
    corpus = Corpus.from_files(options.files, tokenizer, config.sequence_length, config.seed)
    torch.manual_seed(config.seed)
    if options.base_model:
        model = load_pretrained_model(options.base_model, expert, tokenizer, config.sequence_length)
    else:
        model = create_model(expert, tokenizer, size, config.sequence_length)
    logger.info(
        "Training %.1f million parameters on %s: %.2f epochs of %d tokens, with %d for validation.",
        model.num_parameters() / 1e6,
        accelerator.device,
        config.num_steps * config.batch_size * accelerator.num_processes / len(corpus.training),
        corpus.training.size,
        corpus.validation.size,
    )
    with logging_redirect_tqdm():
        progress = Trainer(model, corpus, config, accelerator).train_model(output_directory)
    if accelerator.is_main_process:
        output_directory.save_model(model, tokenizer.pretrained)
        print(
            f"Validation perplexity went from {progress.initial_perplexity:.1f} to "
            f"{progress.best_perplexity:.1f}, at step {progress.best_step}. That model is saved in "
            f"{options.output}. To evaluate it:\n\n"
            f"  counterpoint eval --expert {options.expert} --amateur {options.output}\n"
        )
    accelerator.end_training()
