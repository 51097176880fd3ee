"""Launchers for ranks and commands. All use the loopback interface and a timeout."""

import contextlib
import functools
import multiprocessing
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from support.rng import seed_all

TESTS_DIRECTORY = Path(__file__).parents[1]
ROOT_DIRECTORY = TESTS_DIRECTORY.parent


def find_free_port():
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        return sock.getsockname()[1]


def _run_rank(
    function, args, rank, world_size, port, directory, group_timeout, init_group, separate_nodes, exit_receiver
):
    os.environ.update(
        RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size), LOCAL_WORLD_SIZE=str(world_size)
    )
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    if separate_nodes:  # NCCL accepts two ranks on one GPU only if they appear to be on different nodes.
        os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", NODE_RANK=str(rank), GROUP_RANK=str(rank))
        os.environ.update(NCCL_HOSTID=f"node{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    os.chdir(directory)
    torch.set_num_threads(1)
    seed_all(100 + rank)
    try:
        if init_group:
            # Apply `group_timeout` only after connecting, which can be slow on a busy machine.
            dist.init_process_group("gloo", timeout=timedelta(seconds=60))
            dist.barrier()
            dist.distributed_c10d._get_default_store().set_timeout(timedelta(seconds=group_timeout))
            set_timeout = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout  # Older torch.
            set_timeout(timedelta(seconds=group_timeout))
        result = function(rank, *args)
    except BaseException as error:
        error.trace = traceback.format_exc()
        result = error
    Path(directory, f"{rank}.tmp").write_bytes(pickle.dumps(result))
    Path(directory, f"{rank}.tmp").rename(Path(directory, f"{rank}.result"))
    exit_receiver.poll(600)  # Rank 0 serves the store, so no rank may exit before all have finished.


def run_on_ranks(
    world_size,
    function,
    *args,
    start_method="fork",
    group_timeout=60,
    init_group=True,
    return_errors=False,
    timeout=150,
    separate_nodes=False,
):
    """Call `function(rank, *args)` on `world_size` gloo ranks with different global seeds, and return the results.

    `start_method` also applies to the ranks' DataLoader workers.
    Unless a rank failed, every rank must then exit with code 0 without being killed.
    """
    context, port = multiprocessing.get_context(start_method), find_free_port()
    exit_receiver, exit_sender = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as directory:
        processes = [
            context.Process(
                target=_run_rank,
                args=(
                    function,
                    args,
                    rank,
                    world_size,
                    port,
                    directory,
                    group_timeout,
                    init_group,
                    separate_nodes,
                    exit_receiver,
                ),
            )
            for rank in range(world_size)
        ]
        result_paths = [Path(directory, f"{rank}.result") for rank in range(world_size)]
        results, deadline = {}, time.monotonic() + timeout
        try:
            for process in processes:
                process.start()
            while len(results) < world_size:
                assert time.monotonic() < deadline, f"only ranks {sorted(results)} finished within {timeout=} seconds"
                time.sleep(0.01)
                for rank, path in enumerate(result_paths):
                    if rank not in results and (not processes[rank].is_alive() or path.exists()):
                        results[rank] = pickle.loads(path.read_bytes()) if path.exists() else ProcessLookupError()
                        assert return_errors or not isinstance(results[rank], BaseException), getattr(
                            results[rank], "trace", f"rank {rank} exited without a result"
                        )
            if not any(isinstance(result, BaseException) for result in results.values()):
                exit_sender.send(None)
                for process in processes:
                    process.join(30)
                assert [process.exitcode for process in processes] == [0] * world_size
        finally:
            for process in processes:
                process.kill()
                process.join()
    return [results[rank] for rank in range(world_size)]


def _all_reduce_with_nccl(rank):
    dist.init_process_group("nccl", timeout=timedelta(seconds=30))
    dist.all_reduce(total := torch.ones(1, device="cuda"))
    world_size = int(total.item())
    dist.destroy_process_group()
    return world_size


@functools.cache
def get_nccl_world_size():
    """Return 2 if NCCL accepts two ranks on one GPU, and 1 otherwise."""
    results = run_on_ranks(
        2, _all_reduce_with_nccl, start_method="forkserver", init_group=False, return_errors=True, separate_nodes=True
    )
    if results != [2, 2]:
        warnings.warn(f"NCCL rejects two ranks on one GPU, so its tests use one rank: {results}", stacklevel=2)
    return 2 if results == [2, 2] else 1


def start_process(command, **options):
    python_path = os.pathsep.join(filter(None, [str(TESTS_DIRECTORY), os.environ.get("PYTHONPATH")]))
    env = {**os.environ, "PYTHONPATH": python_path, "OMP_NUM_THREADS": "1", **options.pop("env", {})}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, **options}
    return subprocess.Popen(list(map(str, command)), text=True, env=env, start_new_session=True, **options)


def kill_process_tree(process):
    """Kill a process and its descendants. A group signal would miss torchrun's workers, which start new sessions."""
    import psutil

    with contextlib.suppress(psutil.NoSuchProcess):
        for tree_process in [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                tree_process.send_signal(signal.SIGKILL)
    process.wait()


def run_command(command, *, code=0, timeout=200, **options):
    process = start_process(command, **options)
    try:
        output = process.communicate(timeout=timeout)[0]
    except BaseException:
        kill_process_tree(process)
        raise
    assert process.returncode == code, output
    return output


def build_torchrun_command(world_size, *args):
    address_options = ["--master-addr=127.0.0.1", f"--master-port={find_free_port()}"]
    return [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={world_size}", *address_options, *args]
