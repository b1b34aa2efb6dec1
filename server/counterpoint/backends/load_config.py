"""Selects the backend and the weight dtype for a checkpoint on a device, and loads the model."""

from dataclasses import dataclass, replace

import torch

from counterpoint.backends.cpu.causal_lm import create_cpu_models, supports_cpu_kernels
from counterpoint.backends.cpu.linear import HALF_PRECISION_DTYPE
from counterpoint.backends.cuda.self_test import load_cuda_model
from counterpoint.backends.reference import create_reference_model
from counterpoint.errors import StartupError
from counterpoint.models.causal_lm import CausalLM
from counterpoint.models.loader import Checkpoint

_WEIGHT_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "int8": torch.int8}
# Model types whose activations stay within the range of fp16. Others, such as Gemma, overflow.
_FP16_SAFE_MODEL_TYPES = frozenset({"gpt2", "opt", "gpt_neox"})


@dataclass(frozen=True)
class LoadedModel:
    model: CausalLM
    quantized_draft_model: CausalLM | None  # an int8 copy that can run on the KV cache of `model`
    eos_token_ids: frozenset[int]


@dataclass(frozen=True)
class LoadConfig:
    checkpoint: Checkpoint
    device: torch.device
    dtype: torch.dtype
    use_cpu_kernels: bool
    is_quantized: bool  # whether `--weights` selects a lossy format
    use_cuda_backend: bool = False  # falls back to the reference backend if the self-test fails

    @staticmethod
    def from_checkpoint(
        checkpoint: Checkpoint,
        device: torch.device,
        weights: str,
        kernels: bool,
        emulate_gpu: bool = False,
    ) -> "LoadConfig":
        """Select the backend and dtype. The last three arguments are fields of `EngineConfig`."""
        is_cpu = device.type == "cpu"
        use_cuda_backend = kernels and (device.type == "cuda" or emulate_gpu)
        use_cpu_kernels = (
            kernels and is_cpu and not emulate_gpu and supports_cpu_kernels(checkpoint.config)
        )
        if weights == "int8" and not use_cpu_kernels:
            raise StartupError(
                f"--weights int8 needs the CPU kernels, which cannot run {checkpoint.name} "
                f"on {device} here."
            )
        if weights == "fp16" and use_cpu_kernels:
            dtype = HALF_PRECISION_DTYPE
        elif weights in _WEIGHT_DTYPES:
            dtype = _WEIGHT_DTYPES[weights]
        elif is_cpu:  # only the kernels can convert 16-bit weights to float32 inside a GEMM
            dtype = checkpoint.dtype if use_cpu_kernels else torch.float32
        else:
            dtype = select_gpu_dtype(checkpoint, device)
        is_quantized = weights in ("fp16", "int8")
        return LoadConfig(
            checkpoint, device, dtype, use_cpu_kernels, is_quantized, use_cuda_backend
        )

    @property
    def weight_bytes(self) -> int:
        return self.checkpoint.num_parameters * self.dtype.itemsize

    @property
    def has_device_map(self) -> bool:
        """Whether accelerate assigns the weights to devices, which overrides `device`."""
        return self.device.type == "cuda" and bool(self.checkpoint.kwargs.get("device_map"))

    def with_auto_device_map(self) -> "LoadConfig":
        """Return a copy that splits the layers across all GPUs, unless `device_map` is set."""
        kwargs = {"device_map": "auto", **self.checkpoint.kwargs}
        return replace(self, checkpoint=replace(self.checkpoint, kwargs=kwargs))

    def with_at_least_16_bits(self) -> "LoadConfig":
        """Return a copy that has the dtype of `--weights fp16` in place of int8."""
        return replace(self, dtype=HALF_PRECISION_DTYPE) if self.dtype == torch.int8 else self

    def load_model(self, with_quantized_draft: bool, enforce_eager: bool = False) -> LoadedModel:
        hf_model = self.checkpoint.load(None if self.use_cpu_kernels else self.dtype, self.device)
        eos = hf_model.generation_config.eos_token_id
        eos_token_ids = frozenset([eos] if isinstance(eos, int) else eos or ())
        if self.use_cuda_backend and hf_model.device.type == self.device.type:
            return LoadedModel(load_cuda_model(hf_model, enforce_eager), None, eos_token_ids)
        if not self.use_cpu_kernels:
            return LoadedModel(create_reference_model(hf_model), None, eos_token_ids)

        # If the config's dtype differs from that of the weight files, only float32 is lossless.
        lossless_dtype = self.dtype if self.dtype == hf_model.dtype else torch.float32
        dtypes = [self.dtype if self.is_quantized else lossless_dtype]
        if with_quantized_draft and torch.int8 not in dtypes:
            dtypes.append(torch.int8)
        kv_dtype = torch.float16 if self.is_quantized else torch.float32
        model, *draft_models = create_cpu_models(hf_model, dtypes, kv_dtype)
        return LoadedModel(model, draft_models[0] if draft_models else None, eos_token_ids)


def select_gpu_dtype(checkpoint: Checkpoint, device: torch.device) -> torch.dtype:
    """Keep a 16-bit dtype that `device` supports. Otherwise choose one that cannot overflow."""
    is_fp16_safe = checkpoint.config.get_text_config().model_type in _FP16_SAFE_MODEL_TYPES
    if checkpoint.dtype == torch.float16 or (is_fp16_safe and checkpoint.dtype != torch.bfloat16):
        return torch.float16
    has_bf16 = device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.bfloat16 if has_bf16 else torch.float32
