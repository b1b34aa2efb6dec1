"""The CPU and reference backends return transformers' logits, however their inputs are batched."""

import random

import pytest
import torch
from transformers import AutoModelForCausalLM, Gemma3Config

from counterpoint.backends.cpu.causal_lm import create_cpu_models
from counterpoint.backends.reference import create_reference_model
from counterpoint.models.batch import SequenceInput
from counterpoint.models.loader import Checkpoint
from tests.tiny import MAX_MODEL_LEN, VARIANTS, VOCAB_SIZE, create_tiny_model, randomize_weights

BACKENDS = ["cpu_kernels", "reference"]


def load_model(hf_model, directory, backend, dtype=torch.float32, kv_dtype=torch.float32):
    """Save `hf_model` to `directory`, and load that checkpoint on `backend`."""
    hf_model.save_pretrained(directory)
    checkpoint = Checkpoint.from_name(str(directory), {})
    loaded_model = checkpoint.load(checkpoint.dtype, torch.device("cpu"))
    if backend == "reference":
        return create_reference_model(loaded_model)
    return create_cpu_models(loaded_model, [dtype], kv_dtype)[0]


def compute_expected_logits(hf_model, token_ids):
    return hf_model(torch.tensor([token_ids]), use_cache=False).logits[0]


def assert_logits_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def create_random_token_ids(rng, count):
    return [rng.randrange(3, VOCAB_SIZE) for _ in range(count)]


def create_nan_kv_cache(model, num_blocks, block_size):
    """Return a cache filled with NaN, so that reading an unwritten slot corrupts the logits."""
    kv_cache = model.create_kv_cache(num_blocks, block_size)
    if hasattr(kv_cache, "pools"):
        buffers = kv_cache.pools.values()
    else:
        buffers = kv_cache.keys, kv_cache.values
    for buffer in buffers:
        # An fp16 buffer is stored as int16, in which -1 has the bit pattern of an fp16 NaN.
        buffer[:] = torch.nan if buffer.dtype.itemsize == 4 else -1
    return kv_cache


def compute_chunked_logits(model, sequences, block_size, rng, max_chunk_size=30):
    """Prefill `sequences` together, with random chunk sizes and randomly ordered blocks."""
    blocks_per_seq = -(-MAX_MODEL_LEN // block_size)
    num_blocks = blocks_per_seq * len(sequences)
    kv_cache = create_nan_kv_cache(model, num_blocks, block_size)
    block_ids = rng.sample(range(num_blocks), num_blocks)
    logits = [[] for _ in sequences]
    while True:
        unfinished_indices = [
            i for i, sequence in enumerate(sequences) if len(logits[i]) < len(sequence)
        ]
        if not unfinished_indices:
            return [torch.stack(rows) for rows in logits]
        inputs = []
        for i in unfinished_indices:
            start = len(logits[i])
            chunk = sequences[i][start : start + rng.randint(1, max_chunk_size)]
            block_table = block_ids[i * blocks_per_seq : (i + 1) * blocks_per_seq]
            inputs.append(SequenceInput(chunk, start, block_table, num_logits=len(chunk)))
        batch_logits = model.compute_logits(model.forward(inputs, kv_cache))
        chunk_sizes = [seq_input.num_logits for seq_input in inputs]
        for i, chunk_logits in zip(
            unfinished_indices, batch_logits.split(chunk_sizes), strict=True
        ):
            logits[i].extend(chunk_logits)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("variant", VARIANTS)
def test_chunked_batches_match_transformers(variant, backend, tmp_path):
    hf_model, rng = create_tiny_model(variant), random.Random(0)
    model = load_model(hf_model, tmp_path, backend)
    sequences = [create_random_token_ids(rng, length) for length in (1, 17, 64, MAX_MODEL_LEN)]
    for block_size in (1, 5, 16, 48):
        logits_by_sequence = compute_chunked_logits(model, sequences, block_size, rng)
        for token_ids, logits in zip(sequences, logits_by_sequence, strict=True):
            assert_logits_close(logits, compute_expected_logits(hf_model, token_ids))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("variant", ["gpt2", "mistral", "gemma2"])
def test_draft_tree_nodes_attend_only_to_their_ancestors(variant, backend, tmp_path):
    hf_model, rng = create_tiny_model(variant), random.Random(1)
    model = load_model(hf_model, tmp_path, backend)
    prefix_length = 21
    prefix_ids = create_random_token_ids(rng, prefix_length)
    node_ids = create_random_token_ids(rng, 30)
    paths = []
    for kv_index in range(prefix_length, prefix_length + len(node_ids)):
        parent_path = rng.choice([[], *paths[-4:]])
        paths.append([*parent_path, kv_index])

    def get_token_ids(path):
        return prefix_ids + [node_ids[kv_index - prefix_length] for kv_index in path]

    # The tree takes two forward passes, so the second one attends to cached nodes.
    kv_cache, block_table = create_nan_kv_cache(model, 8, 8), range(8)
    inputs = [
        SequenceInput(prefix_ids + node_ids[:9], 0, block_table, 9, paths[:9], prefix_length),
        SequenceInput(node_ids[9:], prefix_length + 9, block_table, 21, paths[9:], prefix_length),
    ]
    hidden_states = [model.forward([seq_input], kv_cache) for seq_input in inputs]
    logits = model.compute_logits(torch.cat(hidden_states))
    for node_logits, path in zip(logits, paths, strict=True):
        token_ids = get_token_ids(path)
        assert_logits_close(node_logits, compute_expected_logits(hf_model, token_ids)[-1])
        if backend == "cpu_kernels":
            [sequential_logits] = compute_chunked_logits(model, [token_ids], 16, rng)
            assert torch.equal(node_logits, sequential_logits[-1])

    # Accept the longest path, then decode one more token.
    accepted_path = max(paths, key=len)
    length = prefix_length + len(accepted_path)
    kv_cache.copy_slots(accepted_path, range(prefix_length, length))
    next_hidden_states = model.forward([SequenceInput([7], length, block_table, 1)], kv_cache)
    expected = compute_expected_logits(hf_model, [*get_token_ids(accepted_path), 7])
    assert_logits_close(model.compute_logits(next_hidden_states)[0], expected[-1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.int16, torch.int8])
@pytest.mark.parametrize("variant", VARIANTS)
def test_cpu_kernels_are_batch_invariant(variant, dtype, tmp_path):
    kv_dtype = torch.float32 if dtype == torch.float32 else torch.float16
    model = load_model(create_tiny_model(variant), tmp_path, "cpu_kernels", dtype, kv_dtype)
    rng = random.Random(2)
    sequences = [create_random_token_ids(rng, length) for length in (50, 3, MAX_MODEL_LEN)]
    unbatched = compute_chunked_logits(model, sequences[:1], 16, rng, max_chunk_size=1)
    batched = compute_chunked_logits(model, sequences, 7, rng, max_chunk_size=MAX_MODEL_LEN)
    assert torch.equal(unbatched[0], batched[0])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("variant", ["gpt2", "llama", "gemma2"])
def test_16_bit_checkpoint_runs_in_float32_arithmetic(variant, dtype, tmp_path):
    model = load_model(create_tiny_model(variant).to(dtype), tmp_path, "cpu_kernels", dtype)
    float32_model = AutoModelForCausalLM.from_pretrained(
        tmp_path, dtype=torch.float32, attn_implementation="eager"
    )
    rng = random.Random(3)
    token_ids = create_random_token_ids(rng, 40)
    [logits] = compute_chunked_logits(model, [token_ids], 16, rng)
    assert_logits_close(logits, compute_expected_logits(float32_model, token_ids))


@pytest.mark.parametrize("backend", BACKENDS)
def test_text_model_of_multimodal_gemma_matches_transformers(backend, tmp_path):
    vision_sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = Gemma3Config(
        text_config=create_tiny_model("gemma3", final_logit_softcapping=None).config.to_dict(),
        vision_config={**vision_sizes, "num_attention_heads": 2, "image_size": 16, "patch_size": 4},
        mm_tokens_per_image=4,
    )
    hf_model = randomize_weights(
        AutoModelForCausalLM.from_config(config, attn_implementation="eager"), 0
    )
    rng = random.Random(4)
    token_ids = create_random_token_ids(rng, 40)
    [logits] = compute_chunked_logits(load_model(hf_model, tmp_path, backend), [token_ids], 16, rng)
    assert_logits_close(logits, compute_expected_logits(hf_model, token_ids))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("num_candidates", [1, 30])
def test_candidate_logits_equal_full_vocabulary_logits(num_candidates, backend, tmp_path):
    model = load_model(create_tiny_model("gemma2", vocab_size=500), tmp_path, backend)
    generator = torch.Generator().manual_seed(0)
    hidden_states = torch.randn(3, 40, generator=generator)
    token_ids = torch.randint(500, (3, num_candidates), generator=generator)
    expected = model.compute_logits(hidden_states).gather(1, token_ids)
    assert torch.equal(model.compute_logits(hidden_states, token_ids), expected)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("variant", "unused_settings"),
    [
        ("llama", {"hidden_activation": "gelu", "activation_function": "relu"}),
        ("gpt2", {"num_key_value_heads": 2, "head_dim": 4, "hidden_activation": "relu"}),
        ("opt", {"return_dict": False}),
    ],
)
def test_unused_config_keys_are_ignored(variant, unused_settings, backend, tmp_path):
    rng = random.Random(0)
    token_ids = create_random_token_ids(rng, 20)
    model = load_model(create_tiny_model(variant, **unused_settings), tmp_path, backend)
    [logits] = compute_chunked_logits(model, [token_ids], 16, rng)
    assert_logits_close(logits, compute_expected_logits(create_tiny_model(variant), token_ids))
