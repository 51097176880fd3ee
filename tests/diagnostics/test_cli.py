"""The `rankwise check` command: exit codes, output and process cleanup."""

import json
import signal
import subprocess
import sys
import time

import psutil
import pytest
from support.processes import kill_process_tree, run_command, start_process

pytestmark = pytest.mark.slow
SCRIPT = """
import os, subprocess, sys, time
from pathlib import Path
import torch, torch.distributed as dist
import rankwise

def make_loader():
    print("output that must not corrupt the JSON")
    dist.init_process_group("nccl")
    return rankwise.DataLoader(range(100), 4, shuffle=True)

def make_sampler_from_set():
    return rankwise.DistributedSamplerWrapper({f"sample {i}" for i in range(99)})

def raise_on_rank_1():
    assert dist.get_rank() == 0, "[bold]\\x1b[2Jbroken"
    return make_loader()

def exit_on_rank_1():
    return os._exit(7) if dist.get_rank() else make_loader()

def hang_on_rank_1():
    if dist.get_rank():
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(99)"])
        Path("pids.tmp").write_text(f"{os.getpid()} {child.pid}")
        Path("pids.tmp").rename("pids")
        time.sleep(99)
    return make_loader()
"""
CHECK_COMMAND = [sys.executable, "-m", "rankwise", "check"]


@pytest.fixture
def script_directory(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    (tmp_path / "train.py").write_text(SCRIPT)
    return tmp_path


def assert_processes_exit(script_directory):
    def is_running(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 10
    while any(map(is_running, map(int, (script_directory / "pids").read_text().split()))):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_report_is_printed_as_json_or_as_text(script_directory):
    report = json.loads(
        run_command(
            [*CHECK_COMMAND, "train:make_loader", "--json", "--world-size", "3"],
            cwd=script_directory,
            stderr=subprocess.DEVNULL,
        )
    )
    assert (report["ok"], report["picture"]["steps"]) == (True, [9, 9, 9])
    output = run_command(
        [*CHECK_COMMAND, "train.py:make_sampler_from_set"], cwd=script_directory, code=1, env={"COLUMNS": "80"}
    )
    assert "1 FINDING" in output
    assert max(map(len, output.splitlines())) <= 80


@pytest.mark.parametrize(
    ("arguments", "expected_fragments"),
    [
        (["train.py:raise_on_rank_1"], ["rank 1 failed", "train.py", "AssertionError: [bold]\\x1b[2Jbroken"]),
        (["train.py:exit_on_rank_1"], ["rank 1 exited with code 7"]),
        (["train.py:missing"], ["no function 'missing'"]),
        (["missing:make_loader"], ["No module named 'missing'"]),
        (["trian.py:make_loader"], ["no file 'trian.py'"]),
        (["train.py:make_loader", "--world-size", "0"], ["world_size must be"]),
    ],
)
def test_errors_are_reported_with_exit_code_2(script_directory, arguments, expected_fragments):
    output = run_command([*CHECK_COMMAND, *arguments], cwd=script_directory, code=2)
    assert all(fragment in output for fragment in expected_fragments), output


def test_timeout_names_stalled_rank_and_terminates_it(script_directory):
    output = run_command([*CHECK_COMMAND, "train.py:hang_on_rank_1", "--timeout", "3"], cwd=script_directory, code=2)
    assert "rank 1 is calling train.py:hang_on_rank_1" in output
    assert_processes_exit(script_directory)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_signal_to_command_terminates_ranks(script_directory, signal_number):
    process = start_process(
        [*CHECK_COMMAND, "train.py:hang_on_rank_1"],
        cwd=script_directory,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        while not (script_directory / "pids").exists():
            assert process.poll() is None
            time.sleep(0.05)
        process.send_signal(signal_number)
        output = process.communicate(timeout=20)[0]
        assert signal_number == signal.SIGKILL or (process.returncode, "interrupted" in output) == (2, True)
        assert_processes_exit(script_directory)
    finally:
        kill_process_tree(process)


def test_command_starts_without_importing_torch():
    code = "import sys, rankwise.diagnostics.cli; print(*sys.modules)"
    assert "torch" not in run_command([sys.executable, "-c", code]).split()


def test_importing_rankwise_imports_no_framework():
    code = "import sys; from rankwise import *; print(*sys.modules)"
    modules = set(run_command([sys.executable, "-c", code]).split())
    assert "rankwise.dataloader" in modules
    assert not modules & {"lightning", "accelerate", "transformers", "ray", "ignite", "torchdata"}
