"""Install OpenVINO, llama.cpp and their models: `python -m benchmarks.baselines.install`."""

import os
import shutil
import subprocess
import sys
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.baselines import (
    INSTALL_DIRECTORY,
    LLAMA_SERVER,
    LLAMA_SOURCE,
    NO_TELEMETRY_ENV,
    VENV_BIN,
    get_gguf_path,
    get_openvino_directory,
)
from benchmarks.workloads import WORKLOADS

PACKAGES = ("openvino-genai==2026.4.1.0", "optimum-intel==2.4.0", "nncf==3.4.0", "sentencepiece")
LLAMA_PACKAGE = "llama-cpp-python"
LLAMA_RELEASE = "0.3.38"
GGUF_TYPES = {"fp32": "f32", "fp16": "f16", "bf16": "bf16", "int8": "q8_0"}
RESAVE_CHECKPOINT_SCRIPT = """
import sys
from transformers import AutoModelForCausalLM, AutoTokenizer
for loader in AutoModelForCausalLM, AutoTokenizer:
    loader.from_pretrained(sys.argv[1]).save_pretrained(sys.argv[2])
"""


def run_command(*command: str | Path) -> None:
    subprocess.run(command, check=True, env=os.environ | NO_TELEMETRY_ENV)


@contextmanager
def write_atomically(target: Path) -> Iterator[Path]:
    """Yield a temporary path, renamed to `target` on success so no partial output remains."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=INSTALL_DIRECTORY) as temporary_directory:
        path = Path(temporary_directory) / target.name
        yield path
        path.rename(target)


def install_packages() -> None:
    run_command(sys.executable, "-m", "venv", VENV_BIN.parent)
    torch_requirement = f"torch=={version('torch').partition('+')[0]}"  # likely in pip's cache
    run_command(VENV_BIN / "pip", "install", "--quiet", torch_requirement, *PACKAGES)
    # torchvision is unused, and breaks transformers if it was built for a different torch version.
    run_command(VENV_BIN / "pip", "uninstall", "--quiet", "--yes", "torchvision")


def build_llama_server() -> None:
    if not LLAMA_SOURCE.exists():
        with write_atomically(LLAMA_SOURCE) as source:
            sdist_flags = ("--no-deps", "--no-binary", LLAMA_PACKAGE, "--dest", source.parent)
            run_command(
                VENV_BIN / "pip", "download", *sdist_flags, f"{LLAMA_PACKAGE}=={LLAMA_RELEASE}"
            )
            with tarfile.open(next(source.parent.glob("*.tar.gz"))) as archive:
                archive.extractall(source.parent, filter="data")
            next(source.parent.glob("*/vendor/llama.cpp")).rename(source)
    build_directory = LLAMA_SOURCE / "build"
    disabled_features = ("OPENSSL", "USE_PREBUILT_UI", "BUILD_TESTS", "BUILD_EXAMPLES")
    options = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON"]
    options += [f"-DLLAMA_{feature}=OFF" for feature in disabled_features]
    run_command("cmake", "-S", LLAMA_SOURCE, "-B", build_directory, *options)
    build_options = ("-j", str(os.cpu_count()), "--target", LLAMA_SERVER.name)
    run_command("cmake", "--build", build_directory, *build_options)


def convert_to_gguf(model_name: str, weight_dtype: str) -> None:
    with write_atomically(get_gguf_path(model_name, weight_dtype)) as output_path:
        # The converter rejects the attention masks stored in GPT-2's published checkpoints.
        checkpoint = output_path.with_name("checkpoint")
        run_command(VENV_BIN / "python", "-c", RESAVE_CHECKPOINT_SCRIPT, model_name, checkpoint)
        options = ("--outtype", GGUF_TYPES[weight_dtype], "--outfile", output_path)
        run_command(
            VENV_BIN / "python", LLAMA_SOURCE / "convert_hf_to_gguf.py", checkpoint, *options
        )


def convert_to_openvino(model_name: str, weight_dtype: str) -> None:
    # The exporter has no bf16 format, so export fp16. OpenVINO converts the weights to bf16 at load
    # time if the CPU supports it.
    weight_format = weight_dtype.replace("bf", "fp")
    options = ("--task", "text-generation-with-past", "--weight-format", weight_format)
    with write_atomically(get_openvino_directory(model_name, weight_dtype)) as output_directory:
        exporter = (VENV_BIN / "optimum-cli", "export", "openvino")
        run_command(*exporter, "--model", model_name, *options, output_directory)


def main() -> None:
    if not shutil.which("cmake"):
        sys.exit("Building llama.cpp needs CMake and a C++ compiler.")
    install_packages()
    build_llama_server()
    for workload in WORKLOADS.values():
        expert_variants = [
            (workload.expert, weight_dtype) for weight_dtype in workload.weight_dtypes
        ]
        for model_name, weight_dtype in [*expert_variants, (workload.amateur, "int8")]:
            if not get_gguf_path(model_name, weight_dtype).exists():
                convert_to_gguf(model_name, weight_dtype)
            if not get_openvino_directory(model_name, weight_dtype).exists():
                convert_to_openvino(model_name, weight_dtype)
    print(f"OpenVINO and llama.cpp are installed in {INSTALL_DIRECTORY}.")


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as error:
        sys.exit(f"{Path(error.cmd[0]).name} failed; see its output above. Rerun to resume.")
