"""The CPU kernels are correct when they are compiled for other vector widths than the host's.

An x86 host cannot run Arm instructions, but it can run the four-lane tiles that Arm uses.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from counterpoint.backends.cpu.target import FEATURES, LANES

TEST_FILES = [Path(__file__).with_name(name) for name in ("test_causal_lm.py", "test_cpu_gemm.py")]
# Each weight dtype is slow to compile, so bf16 and fp16, which share float32's code, are omitted.
TEST_FILTER = (
    "(gemma2 and cpu_kernels and (chunked or draft_tree)) or (candidate_logits and cpu_kernels)"
    " or test_int8 or test_int16"
)
SCRIPT = """
import platform, sys, numba, pytest, torch
machine, lanes, *arguments = sys.argv[1:]
original_machine, platform.machine = platform.machine, lambda: machine
from counterpoint.backends.cpu import target
platform.machine = original_machine
assert target.IS_SUPPORTED and target.LANES == int(lanes)
sys.exit(pytest.main(arguments))
"""


@pytest.mark.skipif("avx2" not in FEATURES, reason="requires an x86 processor with AVX2")
@pytest.mark.parametrize(("machine", "lanes"), [("x86_64", 8), ("aarch64", 4)], ids=["AVX2", "Arm"])
def test_kernel_tests_pass_with_narrower_vectors(machine, lanes, cache):
    if lanes == LANES and "avxvnni" not in FEATURES:
        pytest.skip("this is the host's own target, which the other tests cover")
    environment = os.environ | {
        "NUMBA_CPU_NAME": "haswell",
        "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c",
        "NUMBA_CACHE_DIR": str(cache.mkdir(f"kernels-{machine}")),
    }
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT, machine, str(lanes), "-q", "-k", TEST_FILTER, *TEST_FILES],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
