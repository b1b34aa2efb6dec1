"""Writing and reading the generated checkpoints, with one thread for each safetensors shard."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from benchmarks.gpu_check import tokenizer as tokenizer_module
from benchmarks.gpu_check import weights
from benchmarks.gpu_check.weights import ModelPair, PairConfig

SHARD_COUNT = 8
FINGERPRINT_FILE = "fingerprint.txt"


def compute_fingerprint(config: PairConfig) -> str:
    """Hash `config` and the generating code, so that outdated checkpoints are not reused."""
    sources = [Path(str(module.__file__)).read_text() for module in (tokenizer_module, weights)]
    return hashlib.sha256(repr((config, sources)).encode()).hexdigest()


def has_checkpoints(directory: Path, config: PairConfig) -> bool:
    path = directory / FINGERPRINT_FILE
    return path.exists() and path.read_text() == compute_fingerprint(config)


def save_checkpoints(
    directory: Path, config: PairConfig, models: ModelPair, tokenizer: PreTrainedTokenizerFast
) -> None:
    (directory / FINGERPRINT_FILE).unlink(missing_ok=True)
    shards: dict[Path, dict[str, Tensor]] = {}
    for role, model in models.items():
        model.config.save_pretrained(directory / role)
        tokenizer.save_pretrained(directory / role)
        tensors, weight_map = model.state_dict(), {}
        for index, (name, tensor) in enumerate(tensors.items()):
            weight_map[name] = f"model-{index % SHARD_COUNT}.safetensors"
            shards.setdefault(directory / role / weight_map[name], {})[name] = tensor
        metadata = {"total_size": sum(tensor.nbytes for tensor in tensors.values())}
        (directory / role / "model.safetensors.index.json").write_text(
            json.dumps({"metadata": metadata, "weight_map": weight_map})
        )
    with ThreadPoolExecutor(len(shards)) as executor:
        list(executor.map(_save_shard, shards, shards.values()))
    (directory / FINGERPRINT_FILE).write_text(compute_fingerprint(config))


def load_checkpoints(directory: Path, models: ModelPair) -> None:
    """Copy the weights into `models`. No device memory is allocated, so a server can be sizing its
    KV cache at the same time."""
    with ThreadPoolExecutor(SHARD_COUNT) as executor:
        for role, model in models.items():
            paths = (directory / role).glob("*.safetensors")
            list(executor.map(partial(_load_shard, model.state_dict()), paths))


def _save_shard(path: Path, tensors: dict[str, Tensor]) -> None:
    save_file({name: tensor.cpu() for name, tensor in tensors.items()}, path, {"format": "pt"})


def _load_shard(parameters: dict[str, Tensor], path: Path) -> None:
    for name, tensor in load_file(path).items():
        parameters[name].copy_(tensor)
