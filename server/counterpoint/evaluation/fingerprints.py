"""Identifies the contents of a checkpoint, for the key of the run cache."""

import hashlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from counterpoint.errors import translate_load_errors
from counterpoint.evaluation.report import RESULTS_FILE_NAME

# Weights, configs, vocabularies and chat templates, but not optimizer states or logs.
_CHECKPOINT_FILE_PATTERNS = (
    *("*.safetensors", "*.bin", "*.gguf", "*.json", "*.txt", "*.model", "*.tiktoken", "*.py"),
    *("*.jinja", "additional_chat_templates/*.jinja"),
)


def compute_checkpoint_fingerprint(name: str, model_kwargs: Mapping[str, Any]) -> object:
    """Return the commit hash that a hub id resolves to, or a local directory's file hashes."""
    with translate_load_errors(name):
        if Path(name).is_dir():
            return _hash_checkpoint_files(Path(name, model_kwargs.get("subfolder") or ""))
        from transformers.utils import hub  # slow to import, and `--help` does not need it

        # A GGUF repository may have no config.json.
        file_name = model_kwargs.get("gguf_file") or "config.json"
        return hub.extract_commit_hash(hub.cached_file(name, file_name, **model_kwargs), None)


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _hash_checkpoint_files(directory: Path) -> dict[str, str]:
    """Return each checkpoint file's content hash, by path.

    An mtime is unreliable: in copies and container images, different files can have the same one.
    """
    paths = sorted(
        path
        for pattern in _CHECKPOINT_FILE_PATTERNS
        for path in directory.glob(pattern)
        if path.is_file() and path.name != RESULTS_FILE_NAME  # --output may be this directory
    )
    with ThreadPoolExecutor() as executor:
        hashes = executor.map(hash_file, paths)
    return {str(path): file_hash for path, file_hash in zip(paths, hashes, strict=True)}
