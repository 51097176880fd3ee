"""Start, monitor and terminate the child processes: one per rank, and a reference process with world size 1.

`rank=None` denotes the reference process.
"""

import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path

from .config import CheckConfig
from .errors import CheckError
from .traces import INITIAL_STATUS, RankDisagreement, RankTrace

_STARTUP_TIMEOUT_SECONDS = 300  # Importing torch can take longer than the user's timeout.


@dataclass
class _ChildProcess:
    name: str
    process: BaseProcess
    connection: Connection
    log_path: Path
    status: str = INITIAL_STATUS
    last_progress_time: float = field(default_factory=time.monotonic)
    trace: RankTrace | None = None


def collect_traces(config: CheckConfig, report_progress: Callable[[str], None]) -> list[RankTrace] | RankDisagreement:
    """Return the trace of each rank, followed by that of the reference process. No child outlives this call."""
    _validate_target(config)
    children: list[_ChildProcess] = []
    with tempfile.TemporaryDirectory(prefix="rankwise-") as temporary_directory:
        try:
            for rank in [*range(config.world_size), None]:
                children.append(_start_child(config, rank, Path(temporary_directory)))
            return _wait_for_traces(children, config.timeout, report_progress)
        finally:
            for child in children:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(child.process.pid or 0, signal.SIGKILL)
                child.process.kill()
            for child in children:
                child.process.join()
                child.connection.close()


def _validate_target(config: CheckConfig) -> None:
    if not hasattr(os, "fork"):
        raise CheckError("the check requires Linux or macOS. On Windows, run it under WSL.")
    if isinstance(config.target, str):
        location, _, function_name = config.target.rpartition(":")
        if not (location and function_name):
            raise CheckError(f"the target must be file.py:function or module:function, but got {config.target!r}")
        if (location.endswith(".py") or os.sep in location) and not os.path.isfile(location):
            raise CheckError(f"there is no file {location!r} in {os.getcwd()}")
    elif (dist := sys.modules.get("torch.distributed")) and dist.is_initialized():
        raise CheckError(
            "torch.distributed is initialized in this process, and forked ranks would inherit its process group. "
            "Pass make_loader='file.py:function'."
        )


def _start_child(config: CheckConfig, rank: int | None, temporary_directory: Path) -> _ChildProcess:
    context = multiprocessing.get_context("fork")
    log_path = temporary_directory / f"{rank}.log"
    parent_connection, child_connection = context.Pipe(duplex=False)
    process = context.Process(target=_run_child, args=(config, rank, temporary_directory, log_path, child_connection))
    process.start()
    child_connection.close()
    name = "the reference process" if rank is None else f"rank {rank}"
    return _ChildProcess(name, process, parent_connection, log_path)


def _run_child(
    config: CheckConfig, rank: int | None, temporary_directory: Path, log_path: Path, connection: Connection
) -> None:
    """Set up a forked child and run `rank_process.main`, in a new interpreter if the target is a string."""
    os.setsid()  # In its own session, the child receives no Ctrl-C, and killpg also reaches its descendants.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    sys.stdout = sys.stderr = log_path.open("w", buffering=1)
    for file_descriptor in (1, 2):
        os.dup2(sys.stdout.fileno(), file_descriptor)
    world_size = 1 if rank is None else config.world_size
    os.environ.update(
        RANK=str(rank or 0),
        LOCAL_RANK=str(rank or 0),
        WORLD_SIZE=str(world_size),
        LOCAL_WORLD_SIZE=str(world_size),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT="29500",
        GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
        CUDA_VISIBLE_DEVICES="",
        ACCELERATE_USE_CPU="true",
        OMP_NUM_THREADS="1",
        RAY_ENABLE_AUTO_CONNECT="0",
        TORCHELASTIC_USE_AGENT_STORE="False",
    )
    arguments = config, rank, str(temporary_directory), connection.fileno(), os.getppid()
    if isinstance(config.target, str):
        os.set_inheritable(connection.fileno(), True)
        arguments_path = temporary_directory / f"{rank}.pickle"
        # `arguments` is pickled separately, because unpickling it imports rankwise and so needs `sys.path`.
        arguments_path.write_bytes(pickle.dumps((sys.path, pickle.dumps(arguments))))
        code = (
            "import pickle, sys; sys.path[:], arguments = pickle.load(open(sys.argv[1], 'rb'));"
            "from rankwise.diagnostics.rank_process import main; main(*pickle.loads(arguments))"
        )
        os.execv(sys.executable, [sys.executable, "-c", code, str(arguments_path)])
    from .rank_process import main  # Imports torch, which the parent process does not need.

    main(*arguments)


def _wait_for_traces(
    children: list[_ChildProcess], timeout: float, report_progress: Callable[[str], None]
) -> list[RankTrace] | RankDisagreement:
    while running := [child for child in children if child.trace is None]:
        ready_connections = wait([child.connection for child in running], timeout=0.2)
        for child in running:
            if child.connection in ready_connections and (disagreement := _receive_message(child)):
                return disagreement
        # The ranks wait for each other, so they time out only as a group. The reference process is independent.
        _raise_if_stalled(children[:-1], timeout)
        _raise_if_stalled(children[-1:], timeout)
        done_count = len(children) - len(running)
        report_progress(f"{running[0].name} is {running[0].status} ({done_count} of {len(children)} done)")
    return [child.trace for child in children if child.trace]


def _raise_if_stalled(children: list[_ChildProcess], timeout: float) -> None:
    """Raise CheckError if some of `children` are running, and none has made progress for `timeout` seconds."""
    running = [child for child in children if child.trace is None]
    if any(child.status == INITIAL_STATUS for child in running):
        timeout = max(timeout, _STARTUP_TIMEOUT_SECONDS)
    if running and time.monotonic() - max(child.last_progress_time for child in children) > timeout:
        statuses = "; ".join(f"{child.name} is {child.status}" for child in running)
        raise CheckError(f"no progress for {timeout:g} s: {statuses}. If the loader is slow, increase the timeout.")


def _receive_message(child: _ChildProcess) -> RankDisagreement | None:
    """Update `child` from its next message. Raise CheckError if it failed or exited."""
    try:
        message = child.connection.recv()
    except (EOFError, OSError):
        child.process.join(5)
        log_tail = child.log_path.read_text(errors="replace")[-1500:]
        raise CheckError(
            f"{child.name} exited with code {child.process.exitcode} while {child.status}\n{log_tail}".strip()
        ) from None
    if isinstance(message, CheckError):
        raise CheckError(f"{child.name} {message}")
    if isinstance(message, RankDisagreement):
        return message
    if message != child.status:
        child.last_progress_time = time.monotonic()
    if isinstance(message, RankTrace):
        child.trace = message
    else:
        child.status = message
    return None
