"""The training loop. Batches and RNG seeds derive from the step index, so resuming is exact."""

import hashlib
import logging
import math
from dataclasses import asdict, dataclass
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor
from tqdm import tqdm
from transformers import get_cosine_schedule_with_warmup

from counterpoint.errors import CounterpointError
from counterpoint.training.checkpoint_directory import CheckpointDirectory
from counterpoint.training.config import TrainingConfig
from counterpoint.training.corpus import Corpus

logger = logging.getLogger(__name__)

WARMUP_FRACTION = 0.05
WEIGHT_DECAY = 0.1
MAX_GRADIENT_NORM = 1.0

# The fields of `TrainingConfig` that `_compute_run_digest` hashes under another name, so that the
# digests in existing training states still match.
_DIGEST_FIELD_NAMES = {
    "num_steps": "steps",
    "sequence_length": "row_tokens",
    "eval_interval": "check_every",
}


@dataclass
class TrainingProgress:
    """The current step, and the initial and best perplexities on the validation split."""

    initial_perplexity: float
    step: int = 0
    best_perplexity: float = math.inf
    best_step: int = 0

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> "TrainingProgress":
        return cls(state["first"], state["step"], state["best"], state["best_step"])

    def to_state_dict(self) -> dict[str, Any]:
        """Serialize for training-state.pt. Renaming a key would break existing files."""
        return {
            "first": self.initial_perplexity,
            "step": self.step,
            "best": self.best_perplexity,
            "best_step": self.best_step,
        }


class Trainer:
    def __init__(
        self, model: Any, corpus: Corpus, config: TrainingConfig, accelerator: Accelerator
    ) -> None:
        self._model = model
        self._corpus = corpus
        self._config = config
        self._accelerator = accelerator
        self._run_digest = _compute_run_digest(model, corpus, config, accelerator.num_processes)
        self._best_weights: dict[str, Tensor] = {}

        matrices = [weight for weight in model.parameters() if weight.ndim > 1]
        vectors = [weight for weight in model.parameters() if weight.ndim == 1]
        parameter_groups = [
            {"params": matrices, "weight_decay": WEIGHT_DECAY},
            {"params": vectors, "weight_decay": 0.0},
        ]
        optimizer = torch.optim.AdamW(parameter_groups, lr=config.learning_rate, betas=(0.9, 0.95))
        # The LR scheduler is not passed to `accelerator.prepare`, which would advance it once per
        # process in each step.
        self._lr_scheduler = get_cosine_schedule_with_warmup(
            optimizer, int(WARMUP_FRACTION * config.num_steps), config.num_steps
        )
        self._wrapped_model, self._optimizer = accelerator.prepare(model, optimizer)

    def train_model(self, directory: CheckpointDirectory) -> TrainingProgress:
        """Train to `num_steps`, then load the weights with the lowest validation perplexity."""
        config, accelerator = self._config, self._accelerator
        progress = self._start_or_resume(directory.load_state(self._run_digest))
        global_batch_size = config.batch_size * accelerator.num_processes
        batches = self._corpus.iterate_batches(global_batch_size, progress.step)
        with tqdm(
            total=config.num_steps,
            initial=progress.step,
            unit="step",
            leave=False,
            disable=None if accelerator.is_main_process else True,  # None: enabled only on a TTY
        ) as progress_bar:
            while progress.step < config.num_steps:
                loss = self._run_step(progress.step, next(batches))
                progress.step += 1
                progress_bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
                progress_bar.update()
                if progress.step % config.eval_interval == 0 or progress.step == config.num_steps:
                    self._validate_and_save(progress, loss, directory)
        self._model.load_state_dict(self._best_weights, strict=False)
        return progress

    def _start_or_resume(self, state: dict[str, Any] | None) -> TrainingProgress:
        if state is None:
            progress = TrainingProgress(self._compute_validation_perplexity())
            logger.info("Before training: validation perplexity %.1f", progress.initial_perplexity)
            return progress
        self._model.load_state_dict(state["weights"])
        self._optimizer.load_state_dict(state["optimizer"])
        self._lr_scheduler.load_state_dict(state["schedule"])
        self._best_weights = state["best_weights"]
        logger.info("Resuming after step %d.", state["progress"]["step"])
        return TrainingProgress.from_state_dict(state["progress"])

    def _run_step(self, step: int, global_batch: Tensor) -> float:
        """Run one optimizer step, and return the loss averaged over the processes."""
        accelerator = self._accelerator
        rank, num_processes = accelerator.process_index, accelerator.num_processes
        torch.manual_seed(hash((self._config.seed, step, rank)))  # for dropout
        input_ids = global_batch[rank::num_processes].to(accelerator.device)
        self._wrapped_model.train()
        loss = self._wrapped_model(input_ids, labels=input_ids, use_cache=False).loss
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(self._wrapped_model.parameters(), MAX_GRADIENT_NORM)
        self._optimizer.step()
        self._optimizer.zero_grad()
        self._lr_scheduler.step()
        return float(accelerator.reduce(loss.detach(), "mean"))

    def _validate_and_save(
        self, progress: TrainingProgress, loss: float, directory: CheckpointDirectory
    ) -> None:
        """Compute the validation perplexity, update the best weights, and save the state."""
        perplexity = self._compute_validation_perplexity()
        if not math.isfinite(perplexity):
            raise CounterpointError(
                f"Training diverged by step {progress.step} (validation perplexity {perplexity}): "
                f"lower --learning-rate ({self._config.learning_rate:g})."
            )
        if perplexity < progress.best_perplexity:
            progress.best_perplexity, progress.best_step = perplexity, progress.step
            self._best_weights = {
                name: weight.detach().to("cpu", copy=True)
                for name, weight in self._model.named_parameters()
            }
        if self._accelerator.is_main_process:
            state = {
                "progress": progress.to_state_dict(),
                "weights": self._model.state_dict(),
                "optimizer": self._optimizer.state_dict(),
                "schedule": self._lr_scheduler.state_dict(),
                "best_weights": self._best_weights,
            }
            directory.save_state(self._run_digest, state)
        message = "Step %d of %d: loss %.3f, validation perplexity %.1f"
        logger.info(message, progress.step, self._config.num_steps, loss, perplexity)

    @torch.no_grad()
    def _compute_validation_perplexity(self) -> float:
        self._model.eval()
        sequences = torch.from_numpy(self._corpus.validation).long().to(self._accelerator.device)
        loss_sums = [
            self._model(input_ids, labels=input_ids, use_cache=False).loss * len(input_ids)
            for input_ids in torch.split(sequences, self._config.batch_size)
        ]
        return float((torch.stack(loss_sums).sum() / len(sequences)).exp())


def _compute_run_digest(
    model: Any, corpus: Corpus, config: TrainingConfig, num_processes: int
) -> str:
    """Hash every input that must be unchanged for a run to resume.

    The digest is saved in training-state.pt, so the format of `settings` must not change.
    """
    config_fields = ", ".join(
        f"{_DIGEST_FIELD_NAMES.get(name, name)}={value!r}" for name, value in asdict(config).items()
    )
    settings = (
        f"({model.name_or_path!r}, {model.config.to_json_string()!r}, "
        f"Recipe({config_fields}), {num_processes})"
    )
    digest = hashlib.sha256(settings.encode())
    digest.update(corpus.training.data)
    return digest.hexdigest()
