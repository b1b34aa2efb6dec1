"""The search space of OpenVINO and llama.cpp settings, and the tuned configs chosen from it."""

from dataclasses import replace
from functools import partial

from benchmarks.baselines.llama_cpp import LlamaCppConfig
from benchmarks.baselines.openvino import OpenVINOConfig
from benchmarks.engines import EngineVariant
from benchmarks.workloads import Workload

BaselineConfig = OpenVINOConfig | LlamaCppConfig

MAX_LOW_CONCURRENCY = 4  # client counts up to this use the settings tuned for one client


def enable_activation_quantization(config: OpenVINOConfig) -> OpenVINOConfig:
    """Quantize activations in groups of 128, which gives integer matmuls with int8 weights."""
    properties = {**config.properties, "DYNAMIC_QUANTIZATION_GROUP_SIZE": 128}
    return replace(config, compute_dtype="f32", properties=properties)


PAGED = OpenVINOConfig()
DENSE = OpenVINOConfig(use_paged_attention=False)
DRAFT_3, DRAFT_4, DRAFT_5 = (
    OpenVINOConfig(generation_config={"num_assistant_tokens": count}, use_draft_model=True)
    for count in (3, 4, 5)
)
PROMPT_LOOKUP = OpenVINOConfig(
    properties={"prompt_lookup": True},
    generation_config={"num_assistant_tokens": 5, "max_ngram_size": 3},
)

_NGRAM_FLAGS = "--spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 7"
LLAMA_FLASH_ATTENTION = LlamaCppConfig("--flash-attn on")
LLAMA_UNIFIED_KV = LlamaCppConfig("--flash-attn off --kv-unified")
LLAMA_DRAFT = LlamaCppConfig(
    "--flash-attn off --spec-type draft-simple --spec-draft-n-max 3", use_draft_model=True
)
LLAMA_NGRAM = LlamaCppConfig(f"--flash-attn off --spec-type ngram-simple {_NGRAM_FLAGS}")
LLAMA_NGRAM_AND_DRAFT = LlamaCppConfig(
    f"--flash-attn off --spec-type ngram-simple,draft-simple --spec-draft-n-max 3 {_NGRAM_FLAGS}",
    use_draft_model=True,
)

# (engine, workload, weight dtype) -> the fastest configs at (low, high) concurrency, measured with
# the tuning prompts on two Zen 5 cores. Two configs are listed where the faster one depends on how
# repetitive the text is.
TUNED_CONFIGS: dict[tuple[str, str, str], tuple[list[BaselineConfig], list[BaselineConfig]]] = {
    ("openvino", "story", "fp32"): ([DRAFT_4, PROMPT_LOOKUP], [DENSE]),
    ("openvino", "story", "fp16"): ([DRAFT_4, PROMPT_LOOKUP], [PAGED]),
    ("openvino", "story", "int8"): (
        [DRAFT_3, enable_activation_quantization(PROMPT_LOOKUP)],
        [enable_activation_quantization(DENSE)],
    ),
    ("openvino", "chat", "bf16"): ([DRAFT_5], [PAGED]),
    ("llama.cpp", "story", "fp32"): ([LLAMA_NGRAM_AND_DRAFT], [LLAMA_UNIFIED_KV]),
    ("llama.cpp", "story", "fp16"): ([LLAMA_NGRAM], [LLAMA_UNIFIED_KV]),
    ("llama.cpp", "story", "int8"): ([LLAMA_NGRAM], [LLAMA_UNIFIED_KV]),
    ("llama.cpp", "chat", "bf16"): ([LLAMA_DRAFT], [LLAMA_UNIFIED_KV]),
}


def get_all_configs(engine: str, weight_dtype: str) -> list[BaselineConfig]:
    if engine == "llama.cpp":
        return [
            LLAMA_FLASH_ATTENTION,
            LLAMA_UNIFIED_KV,
            LLAMA_DRAFT,
            LLAMA_NGRAM,
            LLAMA_NGRAM_AND_DRAFT,
        ]
    configs = [PAGED, DENSE, DRAFT_3, DRAFT_4, DRAFT_5, PROMPT_LOOKUP]
    if weight_dtype == "int8":
        return [*configs, *map(enable_activation_quantization, configs)]
    return configs


def get_installed_configs(
    engine: str, workload: Workload, weight_dtype: str, num_clients: int, include_all: bool = False
) -> list[EngineVariant]:
    """Return the tuned configs for `num_clients`, or all configs. Empty if not installed."""
    if weight_dtype not in workload.weight_dtypes:
        return []
    if include_all:
        configs = get_all_configs(engine, weight_dtype)
    else:
        low_concurrency, high_concurrency = TUNED_CONFIGS[engine, workload.name, weight_dtype]
        configs = low_concurrency if num_clients <= MAX_LOW_CONCURRENCY else high_concurrency
    engine_configs = []
    for config in configs:
        if weight_dtype == "fp32" and isinstance(config, OpenVINOConfig):
            config = replace(config, compute_dtype="f32")
        if config.is_installed(workload, weight_dtype):
            start_engine = partial(config.start_engine, workload, weight_dtype, num_clients)
            engine_configs.append(EngineVariant(config.describe_settings(), start_engine))
    return engine_configs
