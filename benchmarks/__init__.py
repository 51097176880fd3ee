"""Benchmarks against baseline libraries. Each suite's `run` yields named tables; see scripts/benchmark."""

import os
import sys
from pathlib import Path

ROOT_DIRECTORY = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT_DIRECTORY / "tests"))  # For the process launcher and fake samplers in tests/support.
os.environ.update(RAY_ENABLE_AUTO_CONNECT="0", HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
