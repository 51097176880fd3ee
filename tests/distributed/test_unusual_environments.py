"""Process groups, stores, threads and samplers that other libraries bring."""

import multiprocessing
import random
import threading
import time
from itertools import islice

import pytest
import torch
import torch.distributed as dist
from support.fake_samplers import Shuffler
from support.prefetchers import prefetch_in_thread
from support.processes import run_on_ranks

import rankwise
from rankwise.distributed.store import RankStore, compute_poll_interval
from rankwise.rng.isolation import SAMPLER_LOCK


class PythonProcessGroup(dist.ProcessGroup):
    """Has no backend object, like XLA's."""

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)


def test_process_group_written_in_python_needs_no_collective_count():
    def read_epoch(rank):
        dist.Backend.register_backend("python", PythonProcessGroup, devices=["cpu"])
        dist.init_process_group("python")
        loader = rankwise.DataLoader(range(20), 2, sampler=Shuffler(20))
        return [index for batch in loader for index in batch.tolist()], loader.state_dict()

    (first, state), (second, other_state) = run_on_ranks(2, read_epoch, init_group=False)
    assert sorted(first + second) == list(range(20)) and state == other_state


@pytest.mark.slow
def test_broadcast_sends_views_without_their_storage():
    class SplitSampler:
        def __iter__(self):
            return iter(torch.randperm(32000).split(32))

    def count_sent_bytes(rank):
        sizes, write = [], RankStore.write
        RankStore.write = lambda store, key, value: sizes.append(len(value)) or write(store, key, value)
        loader = rankwise.DataLoader(range(32000), batch_sampler=SplitSampler(), sync="broadcast", collate_fn=len)
        return sum(loader), sum(sizes)

    (sample_count, byte_count), (other_sample_count, _) = run_on_ranks(2, count_sent_bytes)
    assert sample_count == other_sample_count == 16000 and byte_count < 1e6


@pytest.mark.slow
def test_broadcast_deletes_old_blocks_that_a_rank_never_reads():
    def count_keys(rank):
        group, counts = dist.new_group([0]), []
        if rank == 0:
            loader = rankwise.DataLoader(range(8), 2, sampler=Shuffler(8), sync="broadcast", group=group, seed=0)
        for _ in range(120):
            assert rank or len(list(loader)) == 4
            dist.barrier()
            counts.append(dist.distributed_c10d._get_default_store().num_keys())
        return counts[59], counts[-1]

    earlier_count, final_count = run_on_ranks(2, count_keys)[0]
    assert final_count == earlier_count


def test_ten_thousand_waiting_ranks_poll_less_than_2000_times_a_second():
    calls_per_poll = 2  # The key and the current attempt.
    assert all(10_000 * calls_per_poll / compute_poll_interval(seconds, 10_000) < 2000 for seconds in (1.1, 30, 600))
    assert compute_poll_interval(0, 10_000) < 0.001 and compute_poll_interval(600, 8) <= 0.5


def test_child_forked_while_a_thread_runs_a_sampler_can_use_a_loader():
    is_locked, is_forked = threading.Event(), threading.Event()

    def hold_lock():
        with SAMPLER_LOCK:
            is_locked.set()
            is_forked.wait(30)

    threading.Thread(target=hold_lock).start()
    is_locked.wait(30)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: list(rankwise.DataLoader(range(4), sampler=Shuffler(4)))
    )
    child.start()
    is_forked.set()
    child.join(20)
    exit_code = child.exitcode
    child.kill()
    assert exit_code == 0


@pytest.mark.slow
def test_slow_sampler_in_prefetch_thread_leaves_training_loop_its_own_random_values():
    class SlowSampler:
        def __iter__(self):
            for index in range(200):
                time.sleep(0.001)
                yield index

    def draw_values(rank):
        loader = rankwise.DataLoader(range(200), 2, sampler=SlowSampler())
        return [(time.sleep(0.0005), random.random())[1] for _ in islice(loader.track(prefetch_in_thread(loader)), 50)]

    first, second = run_on_ranks(2, draw_values)
    assert len(set(first) & set(second)) <= 3


def test_advice_names_only_arguments_that_the_sampler_has():
    class ImplicitRankSampler:
        """Reads its rank from the process group, like mmengine's."""

        def __init__(self, size):
            self.size, self.rank, self.world_size = size, 0, 2

        def __iter__(self):
            return iter(range(0, self.size, 2))

    with pytest.raises(ValueError, match="before init_process_group"):
        rankwise.DistributedSamplerWrapper(ImplicitRankSampler(8))
    with pytest.raises(ValueError, match="with rank=0 and num_replicas=1"):
        rankwise.DataLoader(range(8), sampler=torch.utils.data.DistributedSampler(range(8), 2, 0), seed=1)
