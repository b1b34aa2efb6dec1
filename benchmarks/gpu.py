"""Check and time the server on a GPU, with random weights: `python benchmarks/gpu.py --http`."""

import sys
from pathlib import Path

if not __package__:
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

from benchmarks.gpu_check.cli import main

if __name__ == "__main__":
    sys.exit(main())
