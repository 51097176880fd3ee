"""Training with killed ranks, restarts and node failures."""

import json
import random
import re
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import training_job
from support.processes import (
    TESTS_DIRECTORY,
    build_torchrun_command,
    kill_process_tree,
    run_command,
    run_on_ranks,
    start_process,
)

from rankwise.distributed.store import RankStore

TRAINING_SCRIPT = TESTS_DIRECTORY / "support" / "training_job.py"


@pytest.mark.slow
def test_split_batches_gives_same_weights_at_any_world_size(tmp_path_factory):
    def train_model(rank, output_directory):
        return training_job.train_model(output_directory, batch_size=8, split_batches=True)

    weights = [run_on_ranks(world_size, train_model, tmp_path_factory.mktemp("output"))[0] for world_size in (1, 2, 4)]
    assert weights[1] == pytest.approx(weights[0], abs=1e-5)
    assert weights[2] == pytest.approx(weights[0], abs=1e-5)


@pytest.mark.slow
def test_killed_and_restarted_job_ends_with_same_weights(tmp_path_factory):
    uninterrupted_directory, restarted_directory = map(tmp_path_factory.mktemp, ("uninterrupted", "restarted"))
    run_on_ranks(2, lambda rank: training_job.train_model(uninterrupted_directory))
    # A fork server, the default from Python 3.14 on, would outlive the killed rank and keep its output open.
    options = {"kill_at": [1, random.Random(7).randrange(25, 70)], "num_workers": 1, "multiprocessing_context": "fork"}
    run_command(
        build_torchrun_command(2, "--max-restarts=5", TRAINING_SCRIPT, restarted_directory, json.dumps(options))
    )
    assert (restarted_directory / "killed").exists()
    directories = restarted_directory, uninterrupted_directory
    step_log, expected_step_log = map(training_job.assert_each_sample_once, directories)
    assert step_log == expected_step_log
    weights, expected_weights = (torch.load(directory / "checkpoint.pt")["model"] for directory in directories)
    torch.testing.assert_close(weights, expected_weights, rtol=0, atol=0)


@pytest.mark.parametrize("first_rank", [0, 1])
def test_store_keys_of_earlier_attempt_are_ignored(first_rank, monkeypatch):
    """Only rank 0 opens the store in the first attempt. In later attempts, either rank may open it first."""
    store = dist.HashStore()

    def open_rank_store(rank, world_size, restart_count):
        monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", str(restart_count))
        return RankStore(store, rank, world_size, outlives_job=True)

    earlier_store = open_rank_store(0, 2, 0)
    for world_size, restart_count in [(2, 1), (2, 1), (4, 1)]:
        earlier_store.write("record", b"old")
        earlier_store.write_once("seed", b"old")
        stores = {rank: open_rank_store(rank, world_size, restart_count) for rank in (first_rank, 1 - first_rank)}
        assert [rank_store.read("record") for rank_store in stores.values()] == [None, None]
        assert stores[0].write_once("seed", b"new") == stores[1].wait("seed", "", "", 1) == b"new"
        earlier_store = stores[0]


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["interleaved", "node_local"])
def test_each_sample_is_yielded_once_when_node_fails_and_rejoins(layout, isolated, tmp_path):
    run_command([*isolated, sys.executable, __file__, tmp_path, layout], timeout=230)
    step_log = training_job.assert_each_sample_once(tmp_path)
    world_size_changes = [
        (previous, current) for previous, current in pairwise(step_log) if len(previous[1]) != len(current[1])
    ]
    assert [len(samples_by_rank) for _, (_, samples_by_rank) in world_size_changes][-2:] == [2, 4]
    assert re.search(r"rank 0 of 2 finds [1-9]\d* keys", (tmp_path / "node1.log").read_text())
    if layout == "node_local":
        for _, samples_by_rank in step_log:
            assert all(sample % 2 == rank % 2 for rank, samples in enumerate(samples_by_rank) for sample in samples)
    else:
        (epoch_before_failure, _), (epoch_after_failure, _) = world_size_changes[-2]
        assert epoch_before_failure == epoch_after_failure, "node 2 was killed between epochs, not mid-epoch"


def run_two_node_job(output_directory, layout):
    """Train on two nodes, kill node 2 and restart it.

    This must run inside tests/support/run-isolated. Each node is a network namespace, and a veth pair connects them.
    """
    commands = ["mount -t tmpfs tmpfs /run", "ip netns add node1", "ip netns add node2"]
    commands += ["ip link add veth0 netns node1 type veth peer name veth0 netns node2"]
    for node in (1, 2):
        commands += [
            f"ip -n node{node} {arguments}"
            for arguments in (f"address add 10.0.0.{node}/24 dev veth0", "link set veth0 up", "link set lo up")
        ]
    for command in commands:
        subprocess.run(command.split(), check=True)

    def launch_node(node):
        torchrun_options = [
            "--nnodes=1:2",
            "--nproc-per-node=2",
            "--max-restarts=20",
            f"--local-addr=10.0.0.{node}",
            "--rdzv-backend=c10d",
            "--rdzv-endpoint=10.0.0.1:29400",
            "--rdzv-id=job",
            f"--rdzv-conf=is_host={int(node == 1)},last_call_timeout=2,keep_alive_interval=1",
        ]
        options = {"epoch_count": None, "batch_size": 1, "step_delay_seconds": 0.03, "seed": None, "layout": layout}
        command = ["ip", "netns", "exec", f"node{node}", sys.executable, "-m", "torch.distributed.run"]
        command += [*torchrun_options, TRAINING_SCRIPT, output_directory, json.dumps(options)]
        env = {
            "GLOO_SOCKET_IFNAME": "veth0",
            "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
            "PERSISTENT_STORE_ADDRESS": "10.0.0.1",
        }
        log_file = (output_directory / f"node{node}.log").open("a")
        return start_process(command, env=env, stdout=log_file)

    def wait_for_world_size(expected_world_size, after_epoch):
        """Wait until `expected_world_size` ranks are early in an epoch after `after_epoch`, and return that epoch."""
        progress_path, deadline = output_directory / "progress.json", time.monotonic() + 100
        while True:
            world_size, epoch, position = json.loads(progress_path.read_text()) if progress_path.exists() else [0, 0, 0]
            if world_size == expected_world_size and epoch > after_epoch and 12 <= position <= 40:
                return epoch
            assert time.monotonic() < deadline, (output_directory / "node1.log").read_text()[-6000:]
            time.sleep(0.01)

    first_node, second_node = launch_node(1), launch_node(2)
    epoch = wait_for_world_size(4, 0)
    kill_process_tree(second_node)
    epoch = wait_for_world_size(2, epoch)
    second_node = launch_node(2)
    wait_for_world_size(4, epoch)
    (output_directory / "stop").touch()
    assert [first_node.wait(60), second_node.wait(60)] == [0, 0]
    for node in (1, 2):
        output = (output_directory / f"node{node}.log").read_text()
        error_names = "RanksDisagreeError", "RankwiseError", "StateMismatch", "AssertionError"
        assert not any(name in output for name in error_names), output


if __name__ == "__main__":
    run_two_node_job(Path(sys.argv[1]), sys.argv[2])
