"""Programs whose ranks differ. A valid program must run, and an invalid one must raise an error with the cause."""

import logging
import random
import threading
import time
from datetime import timedelta
from itertools import chain, islice, repeat

import numpy as np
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
from support import processes
from support.fake_samplers import ListSampler, Shuffler
from support.prefetchers import prefetch_in_thread
from support.simulation import flatten_batches

import rankwise.utils.wait_logging
from rankwise import DataLoader, DistributedSamplerWrapper

pytestmark = pytest.mark.slow


def test_single_batch_from_extra_loader_on_rank_0_keeps_epoch_complete():
    def run_rank(rank):
        if rank == 0:
            next(iter(build_shuffled_loader()))
        return run_training_loop(build_shuffled_loader())

    assert_complete_epoch(run_and_record(2, run_rank)[0])


def test_unused_loader_on_rank_0_keeps_epoch_complete():
    def run_rank(rank):
        _unused = DataLoader(range(50), 10, shuffle=True) if rank == 0 else None
        return run_training_loop(build_shuffled_loader())

    assert_complete_epoch(run_and_record(2, run_rank)[0])


def test_loader_on_first_tensor_parallel_rank_only_does_not_affect_later_loader():
    def run_rank(rank):
        mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        if mesh["tp"].get_local_rank() == 0:
            run_training_loop(build_shuffled_loader(group=mesh["dp"]), mesh["dp"].get_group())
        return run_training_loop(DataLoader(range(80), 4, shuffle=True, group=mesh["dp"]))

    results = run_and_record(4, run_rank, timeout=20)[0]
    assert_complete_epoch(results[::2], 80)
    assert results[::2] == results[1::2]


@pytest.mark.parametrize("extra_batch_count", [2, None])
@pytest.mark.parametrize("setup", ["gloo", None, "cpu:gloo", "gradients on another group"])
def test_ranks_in_different_epochs_raise_within_20_steps(setup, extra_batch_count):
    def run_rank(rank):
        loader, group = build_shuffled_loader(), dist.new_group() if "another" in str(setup) else None
        if rank == 0:
            flatten_batches(islice(loader, extra_batch_count))
        return run_training_loop(islice(loader, 20), group)

    results = run_and_record(2, run_rank, "gloo" if "another" in str(setup) else setup, timeout=4)[0]
    assert format_errors(results).count("RanksDisagreeError: ranks disagree on a loader with a RandomSampler") == 2


def test_prefetch_thread_causes_no_false_positive():
    def run_rank(rank):
        def delay_batches(batches):
            for batch in batches:
                time.sleep(random.SystemRandom().random() / 500)
                yield batch

        infinite_batches = chain.from_iterable(repeat(DataLoader(range(24), 4, shuffle=True)))
        return run_training_loop(islice(prefetch_in_thread(delay_batches(infinite_batches), depth=8), 600))

    results = run_and_record(2, run_rank)[0]
    assert not format_errors(results)
    assert np.bincount(results[0] + results[1]).tolist() == [200] * 24


def test_global_rng_in_prefetch_thread_keeps_ranks_independent_or_raises():
    class GlobalRNGBatchSampler:
        def __iter__(self):
            for _ in range(400):
                yield [int(np.random.choice(400, 40, replace=False)[0]) for _ in range(8)]

    def run_rank(rank):
        random_values = []
        for _ in prefetch_in_thread(DataLoader(range(400), batch_sampler=GlobalRNGBatchSampler())):
            random_values += np.random.beta(1, 1), torch.rand(1, dtype=torch.float64).item()
            all_reduce_once()
        return random_values

    results = run_and_record(2, run_rank, timeout=1)[0]
    if "thread 'prefetcher'" not in format_errors(results):
        assert not format_errors(results)
        assert not set(results[0]) & set(results[1])


class Cuts:
    def __init__(self, ids):
        self.ids = ids

    def __repr__(self):
        return f"Cuts(len={len(self.ids)})"


class SpeechDataset:
    def __getitem__(self, cuts):
        return torch.tensor(cuts.ids)


@pytest.mark.parametrize("sync", ["verify", "broadcast"])
@pytest.mark.parametrize("attribute_names", [("rank", "world_size"), ("_rank", "_world_size")])
def test_self_sharding_sampler_is_not_sharded_again(attribute_names, sync):
    class SelfShardingSampler:
        def __init__(self):
            vars(self).update(zip(attribute_names, (dist.get_rank(), dist.get_world_size()), strict=True))

        def __iter__(self):
            rank, world_size = (getattr(self, name) for name in attribute_names)
            return (Cuts([start, start + 1]) for start in range(2 * rank, 400, 2 * world_size))

    results = run_and_record(
        2,
        lambda rank: run_training_loop(DataLoader(SpeechDataset(), None, sampler=SelfShardingSampler(), sync=sync)),
        timeout=4,
    )[0]
    assert_complete_epoch(results) if sync == "verify" else None
    assert sync == "verify" or "already distributed" in format_errors(results)


def test_different_items_with_equal_repr_raise():
    class RankDependentSampler:
        def __iter__(self):
            return (Cuts([index + dist.get_rank()]) for index in range(100))

    results = run_and_record(
        2, lambda rank: run_training_loop(DataLoader(SpeechDataset(), None, sampler=RankDependentSampler())), timeout=4
    )[0]
    assert "RanksDisagreeError" in format_errors(results)


def test_one_replica_distributed_sampler_is_sharded_over_explicit_group():
    def run_rank(rank):
        sampler = torch.utils.data.DistributedSampler(range(400), 1, 0)
        return run_training_loop(DataLoader(range(400), 4, sampler=sampler, group=dist.group.WORLD))

    assert_complete_epoch(run_and_record(2, run_rank)[0])


def test_rank_dependent_random_split_raises():
    def run_rank(rank):
        train_dataset, _ = torch.utils.data.random_split(range(100), [80, 20])
        return run_training_loop(DataLoader(train_dataset, 4, shuffle=True))

    assert "RanksDisagreeError" in format_errors(run_and_record(2, run_rank, timeout=4)[0])


@pytest.mark.parametrize("is_retained", [False, True])
@pytest.mark.parametrize("use_loader", [lambda loader: None, len, lambda loader: next(iter(loader))])
@pytest.mark.parametrize("owner_rank", [0, 1])
def test_extra_equal_loader_on_one_rank_keeps_epochs_complete_and_distinct(owner_rank, use_loader, is_retained):
    def run_rank(rank):
        extra_loaders, epochs = [], []
        for _ in range(3):
            if rank == owner_rank:
                extra_loaders.append(DataLoader(range(40), 4, sampler=Shuffler(40)))
                use_loader(extra_loaders[-1] if is_retained else extra_loaders.pop())
            epochs.append(run_training_loop(DataLoader(range(40), 4, sampler=Shuffler(40))))
        return epochs

    results, warning_messages = run_and_record(2, run_rank)
    assert not format_errors(results) + "".join(warning_messages)
    assert all(sorted(chain(*epoch)) == list(range(40)) for epoch in zip(*results, strict=True))
    assert len(set(map(tuple, results[0]))) == 3


def test_equal_loaders_keep_their_saved_seeds():
    def run_rank(rank):
        loaders = [build_shuffled_loader(), build_shuffled_loader()]
        seeds = [loader.state_dict()["seed"] for loader in loaders]
        for loader in reversed(loaders):
            run_training_loop(loader)
        return seeds == [loader.state_dict()["seed"] for loader in loaders]

    assert run_and_record(2, run_rank) == ([True, True], [])


def test_loaders_built_in_different_order_yield_complete_epochs():
    def run_rank(rank):
        loaders_by_size = {size: DataLoader(range(size), 4, shuffle=True) for size in ((400, 80), (80, 400))[rank]}
        equal_loaders = [build_shuffled_loader(), build_shuffled_loader()][:: 1 - 2 * rank]
        return [run_training_loop(loader) for loader in (loaders_by_size[400], loaders_by_size[80], *equal_loaders)]

    results = run_and_record(2, run_rank)[0]
    assert not format_errors(results)
    assert [sorted(chain(*pair)) for pair in zip(*results, strict=True)] == [
        list(range(n)) for n in (400, 80, 400, 400)
    ]


@pytest.mark.parametrize(
    "build_iterable",
    [lambda size: DataLoader(range(size), 4, shuffle=True), lambda size: DistributedSamplerWrapper(Shuffler(size))],
)
@pytest.mark.parametrize("difference", [1, 200])
def test_different_lengths_raise_on_both_ranks(build_iterable, difference):
    results = run_and_record(
        2, lambda rank: [all_reduce_once() for _ in islice(build_iterable(400 - difference * rank), 20)], timeout=4
    )[0]
    assert format_errors(results).count(f"has {400 - difference} items") == 2


@pytest.mark.parametrize("divergence_position", [100, 999])
def test_sampler_that_diverges_late_raises(divergence_position):
    def run_rank(rank):
        sampler, step_count = ListSampler([index + rank * (index >= divergence_position) for index in range(1000)]), 0
        try:
            for _ in DataLoader(range(1001), 2, sampler=sampler):
                step_count += 1
                all_reduce_once()
        except rankwise.RanksDisagreeError:
            return step_count

    error_steps = [
        step_count for step_count in run_and_record(2, run_rank, timeout=1)[0] if isinstance(step_count, int)
    ]
    assert divergence_position // 4 <= min(error_steps) < min(divergence_position // 2, 250)


def test_only_complete_iteration_on_one_rank_warns_at_exit():
    def run_rank(rank):
        if rank == 0:
            list(islice(DataLoader(range(90), 10), 3))
        run_training_loop(build_shuffled_loader())
        if rank == 0:
            list(DataLoader(range(50), 10))
        dist.barrier()
        dist.destroy_process_group()

    [warning] = run_and_record(2, run_rank)[1]
    assert "rank 0 completed an iteration" in warning


def test_one_replica_sampler_is_sharded_by_loader_and_by_wrapper():
    class OneReplicaSampler(ListSampler):
        rank, world_size = 0, 1

    def run_rank(rank):
        loader = DataLoader(range(8), sampler=OneReplicaSampler(range(8)))
        assert loader.state_dict()["position"] == 0
        return flatten_batches(loader), list(DistributedSamplerWrapper(OneReplicaSampler(range(8))))

    assert run_and_record(2, run_rank) == ([(list(range(rank, 8, 2)),) * 2 for rank in range(2)], [])


def test_long_wait_is_logged_and_uses_process_group_timeout():
    def run_rank(rank):
        rankwise.utils.wait_logging.WAIT_LOG_INTERVAL_SECONDS, log_messages = 0.1, []
        logging.getLogger("rankwise").addFilter(lambda record: log_messages.append(record.getMessage()))
        dist.distributed_c10d._get_default_store().set_timeout(timedelta(seconds=0.1))
        time.sleep(0.6 * (rank == 0))
        return run_training_loop(build_shuffled_loader()), log_messages

    (first, _), (second, log_messages) = run_and_record(2, run_rank)[0]
    assert_complete_epoch([first, second])
    assert "rank 1 is still waiting for the seed of a loader with a RandomSampler" in log_messages[0]


def test_fake_backend_shards_without_communication():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def run_rank(rank):
        dist.init_process_group("fake", rank=3, world_size=8, store=FakeStore())
        return len(run_training_loop(build_shuffled_loader()))

    assert processes.run_on_ranks(1, run_rank, init_group=False) == [50]


def delay_randomly(batches):
    rng = random.SystemRandom()
    for batch in batches:
        time.sleep(0.01 * rng.random() * (rng.random() < 0.1))
        yield batch


def build_small_loader(**options):
    return DataLoader(range(48), 2, **{"sampler": Shuffler(48, "held numpy"), **options})


def rebuild_loaders_each_epoch(rank):
    for _ in range(4):
        run_training_loop(delay_randomly(build_small_loader()))
        validation_loader = DataLoader(range(30), 2)
        assert len(validation_loader.gather(list(delay_randomly(validation_loader)))) == 30


def validate_within_epoch(rank):
    train_loader, validation_loader = build_small_loader(), build_small_loader(seed=1)
    for step_index, _ in enumerate(delay_randomly(chain(train_loader, train_loader))):
        all_reduce_once()
        if step_index % 3 == 0:
            list(delay_randomly(validation_loader))


def accumulate_gradients_and_break(rank):
    loader = build_small_loader(sampler=None, shuffle=True)
    for _ in range(5):
        for step_index, _ in enumerate(islice(delay_randomly(loader), 5), 1):
            all_reduce_once() if step_index % 4 == 0 else None


def iterate_without_collectives(rank):
    time.sleep(0.2 * rank)
    loaders = [build_small_loader(), DataLoader(range(30), 2), build_small_loader(seed=2)]
    for _ in range(5):
        for loader in loaders:
            list(delay_randomly(loader))


def prefetch_many_epochs_ahead(rank):
    run_training_loop(
        islice(prefetch_in_thread(delay_randomly(chain.from_iterable(repeat(build_small_loader()))), depth=60), 120)
    )


def build_loaders_in_prefetch_thread(rank):
    run_training_loop(
        prefetch_in_thread(delay_randomly(chain.from_iterable(build_small_loader() for _ in range(8))), depth=20)
    )


def run_training_loop_in_thread(rank):
    failures, threading.excepthook = [], lambda args: failures.append(args.exc_value)
    (thread := threading.Thread(target=rebuild_loaders_each_epoch, args=(rank,))).start()
    thread.join()
    assert not failures


def zip_loaders_of_different_lengths(rank):
    long_loader, short_loader = build_small_loader(), DataLoader(range(16), 2, shuffle=True)
    for _ in range(3):
        run_training_loop(
            first
            for first, _ in zip(delay_randomly(long_loader), chain.from_iterable(repeat(short_loader)), strict=False)
        )


def read_logging_loader_on_rank_0(rank):
    loader, logging_batches = build_small_loader(), iter(DataLoader(range(999), 2, shuffle=True)) if rank == 0 else None
    for _ in range(3):
        for _ in delay_randomly(loader):
            all_reduce_once()
            next(logging_batches) if logging_batches else None


def run_pipeline_stages(rank):
    mesh = dist.init_device_mesh("cpu", (2, dist.get_world_size() // 2), mesh_dim_names=("pp", "dp"))
    loader, stage, peer_rank = build_small_loader(group=mesh["dp"]), mesh["pp"].get_local_rank(), (rank + 2) % 4
    for _ in range(2):
        for batch in delay_randomly(loader):
            buffer = batch.clone()
            (dist.recv if stage else dist.send)(buffer, peer_rank)
            assert torch.equal(buffer, batch)
            all_reduce_once(mesh["dp"].get_group())
        if stage:
            list(DataLoader(range(20), 2, group=mesh["dp"]))


def zip_equal_loaders_after_partial_iteration(rank):
    first, second = (
        DataLoader(range(96), 2, sampler=ListSampler(range(start, start + 48)), seed=0) for start in (0, 48)
    )
    for epoch in range(2):
        first.set_epoch(epoch)
        second.set_epoch(epoch)
        if rank == epoch == 0:
            list(islice(first, 3))
        for _ in delay_randomly(zip(first, second, strict=True)):
            all_reduce_once()


def run_collectives_in_background_thread(rank):
    group = dist.new_group()
    thread = threading.Thread(target=lambda: [all_reduce_once(group) for _ in delay_randomly(range(150))])
    one_step_loader, validation_loader = DataLoader(range(8), 4, shuffle=True), DataLoader(range(30), 2)
    thread.start()
    for step_index, _ in enumerate(delay_randomly(islice(chain.from_iterable(repeat(one_step_loader)), 90)), 1):
        if step_index % 3 == 0:
            all_reduce_once()
        if step_index % 30 == 0:
            list(delay_randomly(validation_loader))
    thread.join()


def log_batches_and_restart_iteration(rank):
    loader, validation_loader = build_small_loader(), DataLoader(list(range(90)), 2)
    for _ in range(4):
        if rank == 0:
            list(islice(validation_loader, 3))
        for step_index, _ in enumerate(delay_randomly(loader)):
            all_reduce_once()
            if step_index == rank:
                loader.load_state_dict(loader.state_dict())
        list(delay_randomly(validation_loader))


VALID_PROGRAMS = [
    run_collectives_in_background_thread,
    log_batches_and_restart_iteration,
    zip_equal_loaders_after_partial_iteration,
    rebuild_loaders_each_epoch,
    validate_within_epoch,
    accumulate_gradients_and_break,
    iterate_without_collectives,
    prefetch_many_epochs_ahead,
    build_loaders_in_prefetch_thread,
    run_training_loop_in_thread,
    zip_loaders_of_different_lengths,
    read_logging_loader_on_rank_0,
    run_pipeline_stages,
]


def assert_no_false_positive(program, world_size):
    def run_rank(rank):
        program(rank)
        dist.barrier()
        run_training_loop(build_shuffled_loader())  # Its checks report any iteration that is still unmatched.

    results, warning_messages = run_and_record(
        4 if program is run_pipeline_stages else world_size, run_rank, timeout=30
    )
    assert not format_errors(results) + "".join(warning_messages)


@pytest.mark.parametrize("world_size", [2, 3, 2, 4])
@pytest.mark.parametrize("program", VALID_PROGRAMS)
def test_valid_program_causes_no_false_positive(program, world_size):
    """The delays are intentionally unseeded. tests/integration/soak.py repeats these programs many times."""
    assert_no_false_positive(program, world_size)


def test_training_loop_in_separate_thread_is_checked():
    def run_rank(rank):
        def run_thread():
            loader = build_shuffled_loader()
            list(islice(loader, 2 * (rank == 0)))
            with pytest.raises(rankwise.RanksDisagreeError, match="is in epoch 1"):
                run_training_loop(islice(loader, 20))
            completed_phases.append(True)
            list(DataLoader(range(50), 10)) if rank == 0 else None
            with pytest.raises(RuntimeError, match="num_replicas=1" if rank == 0 else "(?i)timed out|closed"):
                run_training_loop(DataLoader(range(400), 4))
            completed_phases.append(True)

        completed_phases, thread = [], threading.Thread(target=run_thread)
        thread.start()
        thread.join()
        return completed_phases

    assert run_and_record(2, run_rank, timeout=2) == ([[True, True]] * 2, [])


def test_prefetch_thread_preserves_global_rng_if_sampler_uses_it_only_at_start():
    class ShuffleOnceSampler:
        def __iter__(self):
            for index in np.random.permutation(400).tolist():
                time.sleep(0.0002)  # Lets the training loop's thread run concurrently with the sampler.
                yield index

    def run_rank(rank):
        batches, random_values = (
            prefetch_in_thread(DataLoader(range(400), 2, sampler=ShuffleOnceSampler()), depth=1),
            [],
        )
        next(batches), time.sleep(0.1), np.random.seed(rank), next(batches), time.sleep(0.1)
        for _ in batches:
            random_values += [np.random.rand() for _ in range(20)]
            all_reduce_once()
        return random_values == np.random.RandomState(rank).rand(len(random_values)).tolist()

    assert run_and_record(2, run_rank)[0] == [True, True]
