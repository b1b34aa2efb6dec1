"""The hyperparameters of a training run."""

from dataclasses import dataclass

PRETRAINING_LEARNING_RATE = 3e-3
FINE_TUNING_LEARNING_RATE = 5e-5


@dataclass(frozen=True)
class ModelSize:
    """The dimensions of a model that is trained from scratch."""

    num_layers: int = 4
    hidden_size: int = 128
    num_heads: int = 4
    context_length: int | None = None  # None selects the expert's context length


@dataclass(frozen=True)
class TrainingConfig:
    """The settings of the training loop.

    A saved training state includes a hash of these fields' names, order and values, and cannot be
    resumed if the hash changes.
    """

    learning_rate: float  # the peak of the schedule
    num_steps: int = 500
    batch_size: int = 8  # sequences per step and process
    sequence_length: int = 128
    eval_interval: int = 50  # steps between validations, each of which saves the training state
    seed: int = 0
