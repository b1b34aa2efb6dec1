"""The engines that Counterpoint is compared with, and their installation paths."""

import os
from pathlib import Path

_CACHE_DIRECTORY = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
INSTALL_DIRECTORY = Path(
    os.environ.get("COUNTERPOINT_PEERS") or _CACHE_DIRECTORY / "counterpoint" / "peers"
).absolute()
VENV_BIN = INSTALL_DIRECTORY / "venv" / "bin"
LLAMA_SOURCE = INSTALL_DIRECTORY / "llama.cpp"
LLAMA_SERVER = LLAMA_SOURCE / "build" / "bin" / "llama-server"
NO_TELEMETRY_ENV = {"OPENVINO_TELEMETRY_OPTOUT": "1"}  # NNCF uses the same telemetry package


def get_gguf_path(model_name: str, weight_dtype: str) -> Path:
    return INSTALL_DIRECTORY / "models" / f"{Path(model_name).name}-{weight_dtype}.gguf"


def get_openvino_directory(model_name: str, weight_dtype: str) -> Path:
    return INSTALL_DIRECTORY / "models" / f"{Path(model_name).name}-{weight_dtype}-openvino"
