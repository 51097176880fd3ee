import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings
from support.rng import seed_all

os.environ.update(
    GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
    RAY_ENABLE_AUTO_CONNECT="0",
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
)
multiprocessing.set_forkserver_preload(["__main__", "torch", "pytest", "hypothesis", "rankwise.dataloader"])
torch.set_num_threads(1)  # Ranks are forked from this process, and OpenMP's thread pool is not fork-safe.

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=150, suppress_health_check=list(HealthCheck)
)
settings.register_profile("long", settings.get_profile("seeded"), max_examples=3000)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seed_global_rngs():
    seed_all(0)


@pytest.fixture(scope="session")
def isolated():
    """Return the prefix that runs a command in its own network namespace."""
    script = str(Path(__file__).parent / "support" / "run-isolated")
    result = subprocess.run([script, "true"], capture_output=True, text=True, timeout=30, check=False)
    if result.returncode:
        fail_or_skip = pytest.fail if os.environ.get("RANKWISE_REQUIRE_ISOLATION") else pytest.skip
        fail_or_skip(f"needs Linux network namespaces, unshare and ip: {result.stderr.strip()}")
    return [script]
