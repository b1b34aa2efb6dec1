"""Random Llama weights with which the prompt determines the acceptance rate of amateur drafts.

The vocabulary has two regions. Hidden dimensions 0 and 1 indicate the current token's region. No
layer writes these dimensions, and the LM head uses them to suppress the other region, so a
completion stays in the region of its prompt's last token.

- In the independent region, the models share nothing, and the layers contribute about half of the
  logits' variance. Drafts are rejected, and errors in attention are visible.
- In the shared region, the models have the same embeddings and head rows, and their layers act as
  independent noise. Larger embeddings reduce the relative noise, and their scale is calibrated to
  reach `TARGET_AGREEMENT`.

Every matrix is dense and has its full shape, so a forward pass costs the same in both regions.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, LlamaConfig

from benchmarks.gpu_check.tokenizer import EOS_TOKEN_ID, VocabularyLayout

ALPHA = 0.1
SPECULATIVE_AMATEUR_WEIGHT = 1 / 3
TARGET_AGREEMENT = 0.7  # The fraction of shared-region tokens that are the amateur's top-1 token.
LOGIT_STD = 4.0  # About ten tokens pass alpha=0.1, as with trained weights.
# Large enough that a few keys dominate, so attention does not average to 0 in a long context.
ATTENTION_SCORE_STD = 2.5
# The gains of o_proj and down_proj. Each is divided by sqrt(layer count), so that the sum of the
# layers' outputs has the same scale at any depth.
ATTENTION_GAIN, MLP_GAIN = 1.5, 0.8
SUPPRESSION_LOGIT = -56.0
INDEPENDENT_DIMENSION, SHARED_DIMENSION, INDICATOR_DIMENSION_COUNT = 0, 1, 2

Model = Any  # LlamaForCausalLM, whose submodules are untyped
ModelPair = dict[str, Model]  # keys: "expert" and "amateur"


class ModelShape(NamedTuple):
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int


class PairConfig(NamedTuple):
    expert: ModelShape
    amateur: ModelShape  # Its hidden_size must divide the expert's.
    vocab_size: int
    context_length: int
    dtype: torch.dtype


# The shapes of Llama 3.1 8B and Llama 3.2 1B.
LLAMA_PAIR = PairConfig(
    ModelShape(4096, 14336, 32, 32, 8),
    ModelShape(2048, 8192, 16, 32, 8),
    vocab_size=128256,
    context_length=32768,
    dtype=torch.bfloat16,
)
TINY_PAIR = PairConfig(
    ModelShape(64, 64, 2, 2, 1),
    ModelShape(32, 32, 1, 2, 1),
    vocab_size=1024,
    context_length=128,
    dtype=torch.float32,
)


def allocate_models(config: PairConfig, device: str) -> ModelPair:
    models = {}
    for role, shape in ("expert", config.expert), ("amateur", config.amateur):
        model_config = LlamaConfig(
            **shape._asdict(),
            architectures=["LlamaForCausalLM"],
            vocab_size=config.vocab_size,
            max_position_embeddings=config.context_length,
            rope_parameters={"rope_type": "default", "rope_theta": 500000.0},
            tie_word_embeddings=False,
            bos_token_id=EOS_TOKEN_ID,
            eos_token_id=EOS_TOKEN_ID,
        )
        with torch.device(device):
            model = AutoModelForCausalLM.from_config(  # type: ignore[no-untyped-call]
                model_config, dtype=config.dtype
            )
        models[role] = model.eval().requires_grad_(False)
    return models


def compute_logits(model: Model, token_ids: Tensor, position_count: int) -> Tensor:
    """Return the logits at the last `position_count` positions, with a float32 head."""
    hidden_states = model.model(input_ids=token_ids, use_cache=False).last_hidden_state
    chunks = model.lm_head.weight.split(16384)  # A float32 copy of the whole head is 2 GB.
    hidden_states = hidden_states[:, -position_count:].float()
    return torch.cat([hidden_states @ chunk.float().T for chunk in chunks], dim=-1)


def initialize_weights(models: ModelPair, layout: VocabularyLayout) -> float:
    """Overwrite the weights of `models`, and return the calibrated top-1 agreement."""
    torch.manual_seed(0)
    amateur = models["amateur"]
    rank = amateur.config.hidden_size
    shared_embeddings, shared_head = torch.randn(
        2, len(layout.shared_ids), rank, device=amateur.device
    )
    shared_embeddings[:, :INDICATOR_DIMENSION_COUNT] = 0
    shared_head *= LOGIT_STD / math.sqrt(rank)
    for model in models.values():
        _initialize_layers(model)
        _initialize_head(model, layout, shared_head)
        embeddings = model.model.embed_tokens.weight.normal_()
        embeddings[:, INDEPENDENT_DIMENSION], embeddings[:, SHARED_DIMENSION] = 1, 0

    # Bisect on the embedding scale. Random tokens approximate generated ones, which are nearly
    # uniform over the shared region.
    length = min(256, amateur.config.max_position_embeddings)
    token_ids = torch.randint(
        layout.shared_ids.start, layout.size, (16, length), device=amateur.device
    )
    low, high = 1.0, 64.0
    for _ in range(8):
        scale = math.sqrt(low * high)
        # The expert gets most of the noise, so that errors in verifying drafts are visible.
        _set_shared_embeddings(models["expert"], shared_embeddings, scale)
        _set_shared_embeddings(amateur, shared_embeddings, 2 * scale)
        agreement = measure_agreement(models, token_ids, length // 2)
        low, high = (scale, high) if agreement < TARGET_AGREEMENT else (low, scale)
    return agreement


def measure_agreement(models: ModelPair, token_ids: Tensor, position_count: int) -> float:
    """Return how often greedy contrastive decoding chooses the amateur's top-1 token."""
    expert = compute_logits(models["expert"], token_ids, position_count)
    amateur = compute_logits(models["amateur"], token_ids, position_count)
    implausible = expert < expert.amax(-1, keepdim=True) + math.log(ALPHA)
    scores = (expert - SPECULATIVE_AMATEUR_WEIGHT * amateur).masked_fill_(implausible, -math.inf)
    return (scores.argmax(-1) == amateur.argmax(-1)).float().mean().item()


def _initialize_layers(model: Model) -> None:
    depth_scale = len(model.model.layers) ** -0.5
    for layer in model.model.layers:
        attention, mlp = layer.self_attn, layer.mlp
        for projection, gain in (
            (attention.q_proj, math.sqrt(ATTENTION_SCORE_STD)),
            (attention.k_proj, math.sqrt(ATTENTION_SCORE_STD)),
            (attention.v_proj, 1),
            (attention.o_proj, ATTENTION_GAIN * depth_scale),
            (mlp.gate_proj, 1),
            (mlp.up_proj, 1),
            (mlp.down_proj, MLP_GAIN * depth_scale),
        ):
            projection.weight.normal_(std=gain / math.sqrt(projection.in_features))
        attention.o_proj.weight[:INDICATOR_DIMENSION_COUNT] = 0
        mlp.down_proj.weight[:INDICATOR_DIMENSION_COUNT] = 0
        # With norm weights of 1, a fused kernel that skips or swaps them would pass the check.
        layer.input_layernorm.weight.uniform_(0.75, 1.25)
        layer.post_attention_layernorm.weight.uniform_(0.75, 1.25)


def _initialize_head(model: Model, layout: VocabularyLayout, shared_head: Tensor) -> None:
    head, boundary = model.lm_head.weight, layout.shared_ids.start
    head.normal_(std=LOGIT_STD / math.sqrt(head.shape[1]))
    repeat_count = head.shape[1] // shared_head.shape[1]
    head[boundary:] = shared_head.repeat(1, repeat_count) / repeat_count
    head[:, :INDICATOR_DIMENSION_COUNT] = 0
    head[boundary:, INDEPENDENT_DIMENSION] = SUPPRESSION_LOGIT
    head[:boundary, SHARED_DIMENSION] = SUPPRESSION_LOGIT
    head[layout.suppressed_ids, INDEPENDENT_DIMENSION] = SUPPRESSION_LOGIT


def _set_shared_embeddings(model: Model, shared_embeddings: Tensor, scale: float) -> None:
    rows = model.model.embed_tokens.weight[-len(shared_embeddings) :]
    rows.copy_(scale * shared_embeddings.repeat(1, rows.shape[1] // shared_embeddings.shape[1]))
    rows[:, SHARED_DIMENSION] = scale
