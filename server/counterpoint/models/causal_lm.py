"""The interface of all backends: a transformers decoder and its LM head, over a paged KV cache."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor, nn

from counterpoint.models.batch import ForwardBatch, SequenceInput
from counterpoint.models.config import ModelConfig


class KVCache(Protocol):
    """The keys and values of one model, in blocks."""

    def build_attention_metadata(self, batch: ForwardBatch) -> object:
        """Return the `paged` argument that the decoder layers receive for `batch`."""

    def copy_slots(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        """Copy keys and values between slots. A slot is `block * block_size + offset`.

        Backends copy in order or in parallel, so a source must not be an earlier target.
        """


class LMHead(Protocol):
    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        """Map [rows, hidden size] to float32 [rows, vocab size]."""

    def compute_candidate_logits(self, hidden_states: Tensor, token_ids: Tensor) -> Tensor:
        """Return `compute_logits(hidden_states).gather(1, token_ids)`."""


@dataclass(frozen=True)
class CausalLM:
    """A loaded model, as built by one of the backends."""

    decoder: nn.Module
    lm_head: LMHead
    logit_softcap: float | None
    config: ModelConfig
    device: torch.device  # of the input tensors
    weight_bytes: int
    kv_bytes_per_token: int
    create_kv_cache: Callable[[int, int], KVCache]  # takes `num_blocks` and `block_size`
    layer_devices: tuple[torch.device, ...] = ()  # if empty, all layers are on `device`
    max_num_batched_tokens: int = 256  # a step with more prefill tokens would stall decoding
    uses_cuda_backend: bool = False

    @property
    def kv_bytes_by_device(self) -> dict[torch.device, int]:
        """The KV cache bytes of one token on each device."""
        layer_counts = Counter(self.layer_devices or [self.device])
        return {
            device: self.kv_bytes_per_token * count // layer_counts.total()
            for device, count in layer_counts.items()
        }

    @property
    def is_on_host(self) -> bool:
        """Whether the host can read its outputs without a device synchronization."""
        return self.device.type == "cpu"

    def capture_graphs(self, kv_cache: KVCache) -> None:
        """Capture the CUDA graphs that run on `kv_cache`, if the backend uses any."""

    def check_device(self) -> None:
        """Raise if the device has an unrecoverable error, such as an illegal memory access."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def forward(self, inputs: Sequence[SequenceInput], kv_cache: KVCache) -> Tensor:
        """Store the KV of `inputs`, and return the last `num_logits` hidden states of each."""
        batch = ForwardBatch.pack(inputs)
        token_ids, positions, logits_indices = (
            torch.from_numpy(array).to(self.device)
            for array in (batch.token_ids, batch.positions, batch.logits_indices)
        )
        output = self.decoder(
            input_ids=token_ids[None],
            position_ids=positions[None],
            use_cache=False,
            paged=kv_cache.build_attention_metadata(batch),
        )
        hidden_states: Tensor = output.last_hidden_state[0]
        return hidden_states.index_select(0, logits_indices.to(hidden_states.device))

    def compute_logits(self, hidden_states: Tensor, token_ids: Tensor | None = None) -> Tensor:
        """Return float32 logits for the whole vocabulary, or only for each row's `token_ids`."""
        if token_ids is None:
            logits = self.lm_head.compute_logits(hidden_states)
        else:
            logits = self.lm_head.compute_candidate_logits(hidden_states, token_ids)
        if self.logit_softcap:
            return torch.tanh(logits / self.logit_softcap) * self.logit_softcap
        return logits
