"""Contrastive decoding with plain transformers, using KV caches and static batching."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from inspect import signature
from time import perf_counter
from typing import Self

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DynamicCache,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from benchmarks.load import RoundMetrics
from benchmarks.workloads import ALPHA, Workload


@torch.inference_mode()
def generate_tokens(
    expert: PreTrainedModel,
    amateur: PreTrainedModel,
    prompts: Sequence[Sequence[int]],
    max_tokens: int,
    alpha: float = ALPHA,
    amateur_weight: float = 1.0,
) -> list[list[int]]:
    """Decode greedily, ignoring EOS. The models may have different dtypes and devices."""

    def pad_left(sequences: list[Tensor]) -> Tensor:
        return pad_sequence(sequences, batch_first=True, padding_side="left").to(expert.device)

    input_ids = pad_left([torch.tensor(prompt) for prompt in prompts])  # [batch, uncached tokens]
    attention_mask = pad_left([torch.ones(len(prompt), dtype=torch.long) for prompt in prompts])
    position_ids = (attention_mask.cumsum(-1) - 1).clamp(min=0)
    expert_cache = DynamicCache(config=expert.config)
    amateur_cache = DynamicCache(config=amateur.config)
    # The name of the cache argument depends on the transformers version.
    cache_argument_name = (
        "cache" if "cache" in signature(expert.forward).parameters else "past_key_values"
    )
    log_alpha = math.log(alpha) if alpha else -math.inf

    def compute_logprobs(model: PreTrainedModel, cache: DynamicCache) -> Tensor:
        logits = model(
            input_ids=input_ids.to(model.device),
            attention_mask=attention_mask.to(model.device),
            position_ids=position_ids.to(model.device),
            use_cache=True,
            logits_to_keep=1,
            **{cache_argument_name: cache},
        ).logits
        return logits[:, -1].float().log_softmax(-1).to(expert.device)  # [batch, vocab]

    output_ids = []
    for _ in range(max_tokens):
        expert_logprobs = compute_logprobs(expert, expert_cache)
        amateur_logprobs = compute_logprobs(amateur, amateur_cache)
        # The two LM heads may be padded to different sizes.
        vocab_size = min(expert_logprobs.shape[-1], amateur_logprobs.shape[-1])
        expert_logprobs = expert_logprobs[:, :vocab_size]
        amateur_logprobs = amateur_logprobs[:, :vocab_size]
        threshold = expert_logprobs.amax(-1, keepdim=True) + log_alpha
        scores = expert_logprobs - amateur_weight * amateur_logprobs
        scores = scores.masked_fill(expert_logprobs < threshold, -math.inf)
        input_ids = scores.argmax(-1, keepdim=True)
        attention_mask = torch.cat([attention_mask, torch.ones_like(input_ids)], dim=-1)
        position_ids = position_ids[:, -1:] + 1
        output_ids.append(input_ids)
    return torch.cat(output_ids, dim=-1).tolist()


@dataclass(frozen=True)
class TransformersBaseline:
    workload: Workload
    tokenizer: PreTrainedTokenizerBase
    expert: PreTrainedModel
    amateur: PreTrainedModel

    @classmethod
    def from_workload(
        cls, workload: Workload, device: str = "cpu", dtype: torch.dtype = torch.float32
    ) -> Self:
        expert, amateur = (
            AutoModelForCausalLM.from_pretrained(name, dtype=dtype, device_map=device)
            for name in (workload.expert, workload.amateur)
        )
        return cls(workload, AutoTokenizer.from_pretrained(workload.expert), expert, amateur)

    def encode_prompt(self, prompt: str) -> list[int]:
        if not self.workload.chat:
            return self.tokenizer.encode(prompt)
        return self.tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, return_dict=False
        )

    def run_round(self, prompts: Sequence[str], num_clients: int, max_tokens: int) -> RoundMetrics:
        """Generate for every prompt, in static batches of `num_clients`."""
        start_time = perf_counter()
        prompt_ids = [self.encode_prompt(prompt) for prompt in prompts]
        num_output_tokens = 0
        for batch_start in range(0, len(prompt_ids), num_clients):
            outputs = generate_tokens(
                self.expert,
                self.amateur,
                prompt_ids[batch_start : batch_start + num_clients],
                max_tokens,
                amateur_weight=self.workload.amateur_weight,
            )
            num_output_tokens += sum(map(len, outputs))
        num_prompt_tokens = sum(map(len, prompt_ids))
        return RoundMetrics(num_output_tokens, num_prompt_tokens, perf_counter() - start_time)
