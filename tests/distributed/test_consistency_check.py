"""Ranks that diverge in a way that the metadata of one iteration does not show, and valid programs that resemble it."""

import random
import threading
import time
from itertools import chain, count, islice, repeat

import pytest
import torch
import torch.distributed as dist
from distributed.training_loops import (
    all_reduce_once,
    assert_complete_epoch,
    build_shuffled_loader,
    format_errors,
    run_and_record,
    run_training_loop,
)
from support.fake_samplers import Shuffler
from support.prefetchers import prefetch_in_thread
from torch.utils.data import RandomSampler

from rankwise import DataLoader, DistributedSampler

pytestmark = pytest.mark.slow


def assert_raises_on_some_rank(run_rank, message_fragment, world_size=2):
    message = format_errors(run_and_record(world_size, run_rank, timeout=2)[0])
    assert "RanksDisagreeError" in message
    assert message_fragment in message


def assert_no_errors_or_warnings(run_rank, world_size=2):
    results, warning_messages = run_and_record(world_size, run_rank, timeout=20)
    assert not format_errors(results)
    assert not warning_messages
    return results


def cycle_epochs(loader):
    return chain.from_iterable(repeat(loader))


def test_partial_iteration_of_stateful_sampler_on_rank_0_raises():
    class InPlaceShuffleSampler:
        def __init__(self):
            self.indices = list(range(96))

        def __iter__(self):
            random.shuffle(self.indices)
            yield from self.indices

    def run_rank(rank):
        loader = DataLoader(range(96), 4, sampler=InPlaceShuffleSampler())
        loader.set_epoch(0)
        if rank == 0:
            list(islice(loader, 3))
        run_training_loop(loader)

    assert_raises_on_some_rank(run_rank, "checksum")


def test_loading_earlier_epoch_on_one_rank_raises():
    def run_rank(rank):
        loader = DataLoader(range(96), 4, shuffle=True)
        run_training_loop(loader)
        state = loader.state_dict()
        run_training_loop(loader)
        if rank == 0:
            loader.load_state_dict(state)
        run_training_loop(loader)

    assert_raises_on_some_rank(run_rank, "is in epoch 2")


def test_loading_state_on_one_rank_raises_after_single_batch_iteration_on_all():
    def run_rank(rank):
        saved_loader, loader = build_shuffled_loader(seed=0, num_replicas=1), build_shuffled_loader(seed=0)
        list(islice(saved_loader, 10))
        next(iter(loader))
        if rank == 0:
            loader.load_state_dict(saved_loader.state_dict())
        run_training_loop(islice(loader, 20))

    assert_raises_on_some_rank(run_rank, "starts at position 40")


@pytest.mark.parametrize(("world_size", "restart_step"), [(2, None), (3, None), (2, 100)])
def test_divergence_after_520_steps_raises_within_300_steps(world_size, restart_step):
    def run_rank(rank):
        class InfiniteSampler:
            def __iter__(self):
                return (position % 50 if position < world_size * 520 else int(rank == 1) for position in count())

        loader = DataLoader(range(50), 1, sampler=InfiniteSampler())
        iterator = iter(loader)
        for step in range(820):
            if (rank, step) == (1, restart_step):
                loader.load_state_dict(loader.state_dict())
                iterator = iter(loader)
            next(iterator)
            all_reduce_once()

    assert_raises_on_some_rank(run_rank, f"up to position {768 * world_size}", world_size)


@pytest.mark.parametrize("world_size", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_same_rank_argument_on_two_ranks_raises(world_size):
    """On 4 ranks this is the local rank on two nodes, so the duplicates are not neighbors."""

    def run_rank(rank):
        run_training_loop(DataLoader(range(96), 2, num_replicas=world_size, rank=rank % (world_size // 2)))

    assert_raises_on_some_rank(run_rank, "both have rank=", world_size)


def test_permuted_rank_arguments_are_valid():
    results = assert_no_errors_or_warnings(
        lambda rank: run_training_loop(build_shuffled_loader(num_replicas=2, rank=1 - rank))
    )
    assert_complete_epoch(results)


@pytest.mark.parametrize("loader_type", ["rankwise", "torch", "one step"])
@pytest.mark.parametrize("shuffle", [False, True])
def test_validation_on_rank_0_only_raises_within_next_epoch(shuffle, loader_type):
    def run_rank(rank):
        train_loader = DataLoader(range(96), 4, shuffle=shuffle)
        validation_loader = DataLoader(range(20), 10 if loader_type == "one step" else 2)
        if loader_type == "torch":
            validation_loader = torch.utils.data.DataLoader(range(20), 2, sampler=DistributedSampler(20, shuffle=False))
        run_training_loop(train_loader)
        if rank == 0:
            list(validation_loader)
        dist.barrier()
        run_training_loop(train_loader)

    assert_raises_on_some_rank(run_rank, "num_replicas=1")


def test_validation_on_rank_0_only_raises_within_long_iteration():
    def run_rank(rank):
        for step, _ in enumerate(DataLoader(range(4000), 2)):
            all_reduce_once()
            if (rank, step) == (0, 300):
                list(DataLoader(range(20), 2))

    assert_raises_on_some_rank(run_rank, "num_replicas=1")


def test_validation_on_rank_0_with_one_replica_reads_all_samples():
    def run_rank(rank):
        train_loader, validation_loader = DataLoader(range(96), 4), DataLoader(range(20), 2, num_replicas=1)
        for _ in range(2):
            run_training_loop(train_loader)
            assert rank or torch.cat(list(validation_loader)).tolist() == list(range(20))
            dist.barrier()

    assert_no_errors_or_warnings(run_rank)


def test_new_loader_at_each_step_gives_new_batches():
    def run_rank(rank):
        batches = []
        for _ in range(30):
            batches.append(tuple(next(iter(DataLoader(range(1000), 10, shuffle=True))).tolist()))
            all_reduce_once()
        return batches

    results = assert_no_errors_or_warnings(run_rank)
    assert [len(set(batches[2:])) for batches in results] == [28, 28]
    assert all(len(set(first + second)) == 20 for first, second in zip(*results, strict=True))


class PositionSampler:
    """Resumes within an epoch from its own state, so the skipped items are never generated."""

    position = 0

    def __iter__(self):
        while self.position < 48:
            self.position += 1
            yield self.position * 5 % 48
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


@pytest.mark.parametrize("has_collectives", [True, False])
@pytest.mark.parametrize("restart_steps", [[1], [5], [1, 2, 11]])
@pytest.mark.parametrize("sampler_type", ["torch", "custom", "state_dict"])
def test_one_rank_may_restart_its_iteration_from_its_own_state(sampler_type, restart_steps, has_collectives):
    """A program does this after a worker timeout."""

    def run_rank(rank):
        sampler = {"torch": RandomSampler(range(48)), "custom": Shuffler(48), "state_dict": PositionSampler()}
        loader = DataLoader(range(48), 2, sampler=sampler[sampler_type])
        iterator, samples = iter(loader), []
        for step in range(12):
            if rank == 1 and step in restart_steps:
                state = loader.state_dict()
                del iterator
                loader.load_state_dict(state)
                iterator = iter(loader)
            samples += next(iterator).tolist()
            if has_collectives:
                all_reduce_once()
        assert not list(iterator)
        run_training_loop(loader)
        return samples

    assert_complete_epoch(assert_no_errors_or_warnings(run_rank), 48)


def test_all_ranks_may_roll_back_to_state_saved_by_rank_0():
    def run_rank(rank):
        loader, states = DataLoader(range(96), 2, sampler=Shuffler(96)), [None]
        for step, _ in enumerate(islice(loader, 12)):
            all_reduce_once()
            if (rank, step) == (0, 5):
                states = [loader.state_dict()]
        dist.broadcast_object_list(states)
        loader.load_state_dict(states[0])
        return len(run_training_loop(loader)), len(run_training_loop(loader))

    assert assert_no_errors_or_warnings(run_rank) == [(36, 48)] * 2


@pytest.mark.parametrize("trains_first", [False, True])
@pytest.mark.parametrize("late_rank", [0, 1])
def test_late_rank_without_collectives_causes_no_warning(late_rank, trains_first):
    def run_rank(rank):
        if trains_first:
            run_training_loop(build_shuffled_loader())
        loader = DataLoader(range(40), 4, tail="uneven")
        time.sleep(rank == late_rank)
        batch_count = len(list(loader))
        dist.destroy_process_group()
        return batch_count

    assert assert_no_errors_or_warnings(run_rank) == [5, 5]


def start_background_collectives(collective_count, interval_seconds):
    group = dist.new_group()

    def run_collectives():
        for _ in range(collective_count):
            time.sleep(interval_seconds)
            all_reduce_once(group)

    thread = threading.Thread(target=run_collectives)
    thread.start()
    return thread


@pytest.mark.parametrize("slow_rank", [0, 1])
def test_background_collectives_during_slow_validation_cause_no_false_positive(slow_rank):
    def run_rank(rank):
        train_loader, validation_loader = DataLoader(range(96), 4, shuffle=True), DataLoader(range(64), 4)
        thread = start_background_collectives(100, 0.02)
        for _ in range(25):
            run_training_loop(train_loader)
            for _ in validation_loader:
                time.sleep(0.005 * (rank == slow_rank))
        thread.join()

    assert_no_errors_or_warnings(run_rank)


@pytest.mark.parametrize("batches_per_step", [1, 4])
@pytest.mark.parametrize("shuffle", [False, True])
def test_background_collectives_beside_cycled_one_step_loader_cause_no_false_positive(shuffle, batches_per_step):
    def run_rank(rank):
        batches, rng = cycle_epochs(DataLoader(range(8), 4, shuffle=shuffle)), random.SystemRandom()
        thread = start_background_collectives(200, 0.003)
        for _ in range(400 // batches_per_step):
            for _ in islice(batches, batches_per_step):
                time.sleep(rng.random() / 300)
            all_reduce_once()
        thread.join()

    assert_no_errors_or_warnings(run_rank)


def test_async_save_beside_cycled_one_step_loader_causes_no_false_positive(tmp_path):
    import torch.distributed.checkpoint as dcp

    def run_rank(rank):
        loader, group, future = DataLoader(range(8), 4, shuffle=True), dist.new_group(), None
        for step, _ in enumerate(islice(cycle_epochs(loader), 200)):
            all_reduce_once()
            if step % 40 == 0:
                if future:
                    future.result()
                state = {"loader": loader, "weights": torch.ones(100)}
                future = dcp.async_save(state, checkpoint_id=tmp_path / str(step), process_group=group)
        future.result()

    results, warning_messages = run_and_record(2, run_rank, timeout=20)
    assert not format_errors(results)
    assert not [message for message in warning_messages if "rank" in message]


def test_unequal_batch_counts_per_step_cause_no_false_positive():
    def run_rank(rank):
        batches = cycle_epochs(DataLoader(range(96), 4, shuffle=True))
        for step in range(400):
            list(islice(batches, 2 if rank == 0 and step % 10 == 5 else 1))
            all_reduce_once()

    assert_no_errors_or_warnings(run_rank)


def test_send_recv_and_monitored_barrier_cause_no_false_positive():
    """With gloo, these operations advance the collective sequence number by a different amount on each rank."""

    def run_rank(rank):
        loader = DataLoader(range(96), 4, shuffle=True)
        for _ in range(20):
            run_training_loop(loader)
            for source_rank in (1, 2):
                if rank == 0:
                    dist.recv(torch.zeros(1), source_rank)
                elif rank == source_rank:
                    dist.send(torch.zeros(1), 0)
            dist.monitored_barrier()

    assert_no_errors_or_warnings(run_rank, 3)


@pytest.mark.parametrize("logged_loader", ["train", "validation"])
@pytest.mark.parametrize("prefetches", [False, True])
def test_rank_0_logging_batches_in_each_epoch_causes_no_false_positive(prefetches, logged_loader):
    def run_rank(rank):
        loaders = {"train": DataLoader(range(96), 2, sampler=Shuffler(96)), "validation": DataLoader(range(40), 2)}
        for epoch in range(6):
            loaders["train"].set_epoch(epoch)
            if rank == 0:
                list(islice(loaders[logged_loader], 3))
            for step, _ in enumerate(prefetch_in_thread(loaders["train"]) if prefetches else loaders["train"], 1):
                if step % 8 == 0:
                    all_reduce_once()
            time.sleep(0.03 * (rank == 0))
            list(loaders["validation"])

    assert_no_errors_or_warnings(run_rank)
