"""Programs that destroy and recreate their process group, or use a group without global rank 0."""

import os
import socket
import time
from datetime import timedelta

import pytest
import torch.distributed as dist
from distributed.training_loops import (
    assert_complete_epoch,
    build_shuffled_loader,
    format_errors,
    run_and_record,
    run_training_loop,
)
from support.processes import find_free_port

from rankwise import DataLoader


def test_destroy_process_group_closes_store_after_gather():
    """Otherwise the next init_process_group, as in k-fold validation, can connect to the old store and hang."""

    def is_store_listening(rank):
        loader = build_shuffled_loader()
        loader.gather(list(loader))
        dist.barrier()
        dist.destroy_process_group()
        time.sleep(0.5)
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", int(os.environ["MASTER_PORT"]))) == 0

    assert run_and_record(2, is_store_listening) == ([False, False], [])


def init_group_on_persistent_store(rank, port):
    """Replace the default group with one whose store outlives it, as torchrun's does. Return the store."""
    dist.destroy_process_group()
    os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"
    store = dist.TCPStore("127.0.0.1", port, 2, rank == 0, timedelta(seconds=15))
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=15))
    return store


def wait_for_other_rank(store, rank):
    store.set(f"done/{rank}", "")
    store.wait([f"done/{1 - rank}"])
    time.sleep(0.2 * (rank == 0))  # Rank 0 hosts the store.


@pytest.mark.skipif(not hasattr(dist.TCPStore, "list_keys"), reason="needs Store.list_keys")
@pytest.mark.parametrize("barrier_count", [0, 2])
def test_seed_of_destroyed_process_group_is_not_reused(barrier_count):
    """With two barriers, rank 1 first uses rankwise at the collective count at which the old group ended."""

    def read_seed(rank):
        store = init_group_on_persistent_store(rank, port)
        if rank == 0:
            next(iter(build_shuffled_loader()))
        dist.barrier()
        dist.barrier()
        dist.destroy_process_group()
        if rank == 0:  # Stale gloo addresses would make torch's second init_process_group fail.
            for key in store.list_keys():
                if "rankwise" not in key:
                    store.delete_key(key)
            store.set("is_clean", "")
        while not store.check(["is_clean"]):
            time.sleep(0.01)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
        for _ in range(barrier_count):
            dist.barrier()
        time.sleep(0.5 * (rank == 0))
        seed = build_shuffled_loader().state_dict()["seed"]
        dist.barrier()
        return seed

    port = find_free_port()
    first_seed, second_seed = run_and_record(2, read_seed)[0]
    assert isinstance(first_seed, int)
    assert first_seed == second_seed


def test_rank_that_starts_after_rank_0_destroyed_its_group_reads_the_same_seed():
    def run_rank(rank):
        store = init_group_on_persistent_store(rank, port)
        dist.barrier()
        if rank == 1:
            store.wait(["done/0"])
        samples = [index for batch in build_shuffled_loader() for index in batch.tolist()]
        dist.destroy_process_group()
        wait_for_other_rank(store, rank)
        return samples

    port = find_free_port()
    results, warning_messages = run_and_record(2, run_rank)
    assert_complete_epoch(results)
    assert not warning_messages


def test_validation_on_rank_0_after_other_rank_has_left_warns():
    def run_rank(rank):
        store = init_group_on_persistent_store(rank, port)
        run_training_loop(DataLoader(range(40), 4))
        if rank == 0:
            store.wait(["done/1"])
            list(DataLoader(range(20), 2))
        dist.destroy_process_group()
        wait_for_other_rank(store, rank)

    port = find_free_port()
    results, [warning_message] = run_and_record(2, run_rank)
    assert not format_errors(results)
    assert "rank 0 completed an iteration" in warning_message


@pytest.mark.slow
def test_group_without_global_rank_0_waits_only_for_its_first_seed():
    def run_rank(rank):
        group = dist.new_group([1, 2])
        if rank == 0:
            return None
        first_epoch = run_training_loop(build_shuffled_loader(group=group), group)
        start_time = time.monotonic()
        loader = build_shuffled_loader(group=group)
        loader.state_dict()
        return time.monotonic() - start_time, first_epoch, run_training_loop(loader, group)

    results, _ = run_and_record(3, run_rank, timeout=8)
    assert not format_errors(results)
    wait_times, first_epochs, second_epochs = zip(*results[1:], strict=True)
    assert_complete_epoch(first_epochs)
    assert_complete_epoch(second_epochs)
    assert first_epochs != second_epochs
    assert max(wait_times) < 8 / 4


@pytest.mark.slow
@pytest.mark.parametrize("has_equal_loaders", [True, False])
def test_peer_groups_have_one_seed_if_rank_0_is_late(has_equal_loaders):
    """Two pipeline stages, of which the last can have its own loader for the labels."""

    def read_seed(rank):
        group = [dist.new_group([0]), dist.new_group([1])][rank]
        if rank == 0:
            dist.distributed_c10d._get_default_store().wait(["rank_1_has_seed"], timedelta(seconds=30))
        dataset = range(40) if has_equal_loaders or rank == 0 else list(range(40))
        seed = DataLoader(dataset, 4, shuffle=True, group=group).state_dict()["seed"]
        dist.distributed_c10d._get_default_store().set("rank_1_has_seed", "")
        return seed

    first_seed, second_seed = run_and_record(2, read_seed, timeout=3)[0]
    assert isinstance(first_seed, int)
    assert first_seed == second_seed
