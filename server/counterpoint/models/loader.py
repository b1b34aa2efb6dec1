"""Loads a transformers model from a Hub id or a directory, and rejects unsupported ones."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from counterpoint.errors import StartupError, translate_load_errors
from counterpoint.models.architectures import ARCHITECTURES
from counterpoint.models.attention import ATTN_IMPLEMENTATION


@dataclass(frozen=True)
class Checkpoint:
    """A model whose config has been validated, and whose weights are not loaded yet."""

    name: str
    kwargs: Mapping[str, Any]
    config: Any
    num_parameters: int

    @staticmethod
    def from_name(name: str, kwargs: Mapping[str, Any]) -> "Checkpoint":
        kwargs = {"trust_remote_code": False, **kwargs}
        if kwargs.get("dtype") == "auto":  # the default, which a config cannot hold
            del kwargs["dtype"]
        with translate_load_errors(name):
            config, _ = AutoConfig.from_pretrained(name, return_unused_kwargs=True, **kwargs)
            if reason := _get_unsupported_reason(config):
                raise StartupError(f"{name} cannot be served: {reason}.")
            with torch.device("meta"):
                meta_model = AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call]
        return Checkpoint(name, kwargs, config, meta_model.num_parameters())

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the stored weights, according to the config."""
        dtype: torch.dtype = self.config.dtype or torch.float32
        return dtype

    def load(self, dtype: torch.dtype | None, device: torch.device) -> Any:
        """Return the transformers model. If `dtype` is None, keep that of the weight files."""
        config = copy.deepcopy(self.config)
        config.dtype = None  # otherwise "auto" would use this value, and not inspect the files
        config.get_text_config().return_dict = True
        model_kwargs = {
            key: value
            for key, value in self.kwargs.items()
            if key == "dtype" or not hasattr(config, key)
        }
        device_map = None if device.type == "cpu" else device
        defaults = {"dtype": dtype or "auto", "device_map": device_map}
        forced_kwargs = {
            "config": config,
            "attn_implementation": ATTN_IMPLEMENTATION,
            "output_loading_info": True,
        }
        # Shape mismatches are rejected below, because transformers' error does not name the tensor.
        forced_kwargs["ignore_mismatched_sizes"] = True
        with translate_load_errors(self.name):
            loaded: Any = AutoModelForCausalLM.from_pretrained(
                self.name, **{**defaults, **model_kwargs, **forced_kwargs}
            )
        model, loading_info = loaded
        missing_keys = sorted(loading_info["missing_keys"])
        if missing_keys:  # transformers initializes these weights randomly
            raise StartupError(
                f"{self.name} cannot be served: it has no weights for {missing_keys[0]}."
            )
        if loading_info["mismatched_keys"]:
            key, stored_shape, expected_shape = min(loading_info["mismatched_keys"])
            raise StartupError(
                f"{self.name} cannot be served: {key} has shape {list(stored_shape)}, "
                f"but its config requires {list(expected_shape)}."
            )
        if any(weight.is_meta for weight in model.parameters()):
            raise StartupError(
                f"{self.name} cannot be served: its device_map offloads weights to the CPU or to "
                "disk, which is not supported, so use more GPUs or a smaller model."
            )
        check_finite_weights(self.name, model)
        return model.eval().requires_grad_(False)


@torch.no_grad()
def check_finite_weights(name: str, model: torch.nn.Module) -> None:
    """Raise `StartupError` if a parameter of `model`, loaded from `name`, has a NaN or an infinity.

    `aminmax` propagates both and allocates only scalars, and the host synchronizes once.
    """
    weights = {key: weight for key, weight in model.named_parameters() if weight.numel()}
    finite_flags = [torch.stack(weight.aminmax()).isfinite().all() for weight in weights.values()]
    is_finite_by_weight = torch.stack(
        [flag.to(finite_flags[0].device) for flag in finite_flags]
    ).tolist()
    for (key, weight), is_finite in zip(weights.items(), is_finite_by_weight, strict=True):
        if not is_finite:
            raise StartupError(
                f"Cannot load {name}: {key} contains NaN or infinite values as {weight.dtype}."
            )


def _get_unsupported_reason(config: Any) -> str | None:
    text_config = config.get_text_config()
    is_supported_wrapper = config.model_type in (text_config.model_type, "gemma3")
    if text_config.model_type not in ARCHITECTURES or not is_supported_wrapper:
        supported = ", ".join(ARCHITECTURES)
        return f"its architecture is {config.model_type}, and the supported ones are {supported}"
    if not type(config).__module__.startswith("transformers."):
        return "it runs custom code, which does not use the paged KV cache"
    if getattr(config, "quantization_config", None):
        return "it is pre-quantised, so use the original checkpoint"
    if getattr(text_config, "use_bidirectional_attention", False) or not getattr(
        text_config, "is_causal", True
    ):
        return "its attention is not causal"
    return None
