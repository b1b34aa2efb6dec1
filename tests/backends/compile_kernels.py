"""Compiles the Triton kernels for real GPUs. Run it in a process with TRITON_INTERPRET=0.

The kernel arguments are recorded from the backend and the runner, at the shapes of real models.
"""

from contextlib import ExitStack
from unittest import mock

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from counterpoint.backends.cuda import attention, attention_kernels, layer_kernels, layers
from counterpoint.models.architectures import LinearWeights, NormWeights
from counterpoint.models.config import ModelConfig
from counterpoint.runner.gpu import history_kernels, sampler_kernels
from counterpoint.runner.gpu.input_batch import RequestSlotParams
from counterpoint.runner.gpu.sampler import Sampler, SamplingMetadata
from counterpoint.runner.gpu.token_history import TokenHistory
from counterpoint.sampling.config import SamplerConfig

# The shared memory limit of one Triton program, by compute capability. The value for 80 is the
# limit of an A10 or L4, which is lower than that of an A100.
SHARED_MEMORY_BYTES = {80: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024}
POINTER_TYPES = {
    torch.bfloat16: "*bf16",
    torch.float16: "*fp16",
    torch.float32: "*fp32",
    torch.int32: "*i32",
    torch.int64: "*i64",
}
# dtype, num_heads, num_kv_heads, head_dim, sliding_window, softcap
GPT2_LARGE = torch.float16, 20, 20, 64, None, None
LLAMA_8B = torch.bfloat16, 32, 8, 128, None, None
GEMMA2_9B = torch.bfloat16, 16, 8, 256, 4096, 50.0
KERNELS = [
    attention_kernels.store_kv_cache,
    attention_kernels.paged_attention,
    attention_kernels.merge_attention_splits,
    layer_kernels.normalize_rows,
    layer_kernels.activate_rows,
    layer_kernels.gemv,
    sampler_kernels.apply_penalties,
    sampler_kernels.sample_tokens,
    history_kernels.update_input_ids_and_positions,
    history_kernels.accept_tokens,
    history_kernels.propose_ngram_drafts,
]


def launch_attention(limits, dtype, num_heads, num_kv_heads, head_dim, sliding_window, softcap):
    config = attention.select_attention_config(
        ModelConfig(1, num_heads, num_kv_heads, head_dim, 1, 1), dtype, limits
    )
    kv_cache = torch.empty((2, 4096, num_kv_heads, head_dim), dtype=dtype)
    metadata = {kv_cache.device: torch.empty(64, dtype=torch.int64)}
    qkv = torch.empty((2, num_heads + 2 * num_kv_heads, head_dim), dtype=dtype)
    head_norm_weights = torch.empty((2, head_dim)) if softcap else None
    params = attention.AttentionParams(0.1, sliding_window, softcap, head_norm_weights)
    rotary = (torch.empty((1, 2, head_dim), dtype=dtype),) * 2 if num_heads > num_kv_heads else None
    paged_attention = attention.PagedAttention(config, [kv_cache], 16, metadata, 1, 1)
    paged_attention.attend_packed(0, qkv, params, rotary)


def launch_linear_layers():
    weight, vector = torch.empty((8192, 4096), dtype=torch.bfloat16), torch.empty(4096)
    for num_rows in 1, 2:
        x = torch.empty((num_rows, 4096), dtype=torch.bfloat16)
        layers.FusedLinear(
            LinearWeights(weight), NormWeights(vector, vector, 1e-5, False), "silu", True
        )(x)
        biased_weights = LinearWeights(weight, weight[:, 0])
        layers.FusedLinear(biased_weights, NormWeights(vector, vector, 1e-5, True), "gelu")(x)


def launch_sampler():
    token_history = TokenHistory(1, 64, torch.device("meta"))
    sampler = Sampler(token_history, 128256, frozenset())  # Llama 3's vocabulary size
    sampler.add_requests([RequestSlotParams(0, [0], 1, 2, SamplerConfig(presence_penalty=1))])
    logits, results = torch.empty((1, 128256)), torch.empty(4, dtype=torch.int32)
    zeros = np.zeros(1, np.int64)
    metadata = SamplingMetadata(zeros, zeros, zeros, zeros[:, None], np.zeros((1, 1), np.float32))
    sampler.sample_tokens(logits, sampler.process_logits(logits, metadata), results)
    sampler.sample_draft_tokens(logits, zeros, 0)
    token_history.update_input_ids_and_positions(
        np.zeros((1, 3), np.int64), torch.empty(64, dtype=torch.int64)
    )
    token_history.propose_ngram_drafts(zeros, 2)
    token_history.accept_tokens(np.zeros((1, 3), np.int64), results, results)


def record_launches(architecture):
    """Yield each launch's kernel, arguments and options."""
    limits = attention.DeviceLimits(SHARED_MEMORY_BYTES[architecture], 132)  # an H100 has 132 SMs
    with torch.device("meta"), ExitStack() as stack:
        spies = [stack.enter_context(mock.patch.object(kernel, "run")) for kernel in KERNELS]
        for model in GPT2_LARGE, LLAMA_8B, GEMMA2_9B:
            launch_attention(limits, *model)
        launch_linear_layers()
        launch_sampler()
    for kernel, spy in zip(KERNELS, spies, strict=True):
        assert spy.called, kernel
        for call in spy.call_args_list:
            options = {key: value for key, value in call.kwargs.items() if key.startswith("num_")}
            yield kernel, call.args, options


def create_source(kernel, arguments):
    signature, constants, attributes = {}, {}, {}
    for index, (parameter, value) in enumerate(zip(kernel.params, arguments, strict=True)):
        if parameter.is_constexpr or value is None:
            signature[parameter.name], constants[parameter.name] = "constexpr", value
        elif isinstance(value, torch.Tensor):
            signature[parameter.name] = POINTER_TYPES[value.dtype]
            attributes[index,] = [["tt.divisibility", 16]]
        else:
            signature[parameter.name] = "fp32" if isinstance(value, float) else "i32"
    return ASTSource(kernel, signature, constants, attributes)


if __name__ == "__main__":
    for architecture, max_shared_bytes in SHARED_MEMORY_BYTES.items():
        target = GPUTarget("cuda", architecture, 32)  # 32 is the warp size
        for kernel, arguments, options in record_launches(architecture):
            compiled = triton.compile(create_source(kernel, arguments), target, options)
            shared_bytes = compiled.metadata.shared
            print(f"sm_{architecture} {kernel.__name__}: {shared_bytes} bytes of shared memory")
            assert compiled.asm["cubin"]
            assert shared_bytes <= max_shared_bytes
