"""Seeds, disagreement, timeouts and process groups, on gloo ranks with different global RNG seeds."""

import contextlib
import json
import os
import pickle
import random
import time
import weakref
from itertools import islice

import psutil
import pytest
import torch
import torch.distributed as dist
from support.fake_samplers import CountingSampler, ListSampler, Shuffler, UnsizedSampler
from support.processes import build_torchrun_command, run_command, run_on_ranks
from support.rng import seed_all
from support.simulation import flatten_batches, interleave_ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import RandomSampler, WeightedRandomSampler

from rankwise import DataLoader, DistributedSampler, DistributedSamplerWrapper, RanksDisagreeError, RankwiseError

pytestmark = pytest.mark.slow


class CustomIterSampler(DistributedSampler):
    def __iter__(self):
        return iter(range(self.rank, self.total_size, self.num_replicas))


def build_samplers():
    samplers = [RandomSampler(range(60)), *(Shuffler(60, rng_name) for rng_name in Shuffler.RNG_NAMES)]
    return [*map(DistributedSamplerWrapper, samplers), DistributedSampler(60)], CustomIterSampler(range(6))


def read_epochs(rank, prebuilt_samplers=None):
    """Read three epochs of samplers built before the process group, and of samplers built after it."""
    samplers, custom_sampler = prebuilt_samplers or build_samplers()
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    samplers = samplers + build_samplers()[0]
    output = {
        "epochs": [[list(sampler) for _ in range(3)] for sampler in samplers],
        "custom_items": list(custom_sampler),
    }
    output["random_value"] = torch.rand(1).item()
    try:
        list(DistributedSamplerWrapper(range(1000 - rank)))
    except RanksDisagreeError as error:
        output["error"] = str(error)
    dist.barrier()
    return output


def assert_valid_outputs(outputs):
    for rank_epochs in zip(*(output["epochs"] for output in outputs), strict=True):
        orders = [interleave_ranks(epoch) for epoch in zip(*rank_epochs, strict=True)]
        assert all(sorted(order) == list(range(60)) for order in orders)
        assert len(set(map(tuple, orders))) == 3
    assert [output["custom_items"] for output in outputs] == [[0, 2, 4], [1, 3, 5]]
    assert outputs[0]["random_value"] != outputs[1]["random_value"]
    [error] = [output["error"] for output in outputs if "error" in output]
    assert all(
        message_fragment in error
        for message_fragment in ("rank 0 has 1000 items", "rank 1 has 999 items", "same dataset")
    )


@pytest.mark.parametrize("start_method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
@pytest.mark.parametrize("build_process", ["parent", "rank"])
def test_ranks_with_different_global_seeds_read_one_index_stream(start_method, build_process):
    prebuilt_samplers = pickle.dumps(build_samplers()) if build_process == "parent" else None
    assert_valid_outputs(
        run_on_ranks(
            2, read_epochs_from_pickled_samplers, prebuilt_samplers, start_method=start_method, init_group=False
        )
    )


def read_epochs_from_pickled_samplers(rank, prebuilt_samplers):
    return read_epochs(rank, prebuilt_samplers and pickle.loads(prebuilt_samplers))


def test_ranks_read_one_index_stream_under_torchrun(tmp_path):
    run_command(build_torchrun_command(2, __file__, tmp_path))
    assert_valid_outputs([json.loads((tmp_path / str(rank)).read_text()) for rank in range(2)])


def test_two_ranks_equal_one_process_with_seed_of_rank_0():
    def run_rank(rank):
        return list(DistributedSamplerWrapper(Shuffler(60)))

    seed_all(100)
    assert run_rank(0) == interleave_ranks(run_on_ranks(2, run_rank))


class UnseedableSampler:
    def __iter__(self):
        return iter(random.SystemRandom().sample(range(5000), 5000))


def set_sampler_epoch(sampler, epoch):
    sampler.set_epoch(epoch)
    return sampler


def load_state_on_rank_0(rank):
    sampler, reference_sampler = (
        DistributedSamplerWrapper(Shuffler(99)),
        DistributedSamplerWrapper(Shuffler(99), 1, seed=0),
    )
    list(islice(reference_sampler, 10))
    if rank == 0:
        sampler.load_state_dict(reference_sampler.state_dict())
    return sampler


@pytest.mark.parametrize(
    ("build_iterable", "step_count", "message_fragment"),
    [
        (lambda rank: DataLoader(range(1000 - rank), 4, sampler=range(900)), 5, "dataset of 999"),
        (lambda rank: DataLoader(range(1000), 4 + rank), 5, "batch_size=5"),
        (lambda rank: DistributedSampler(99, seed=rank), 5, "has seed 1"),
        (lambda rank: set_sampler_epoch(DistributedSampler(99), rank), 5, "is in epoch 1"),
        (lambda rank: DistributedSamplerWrapper(UnseedableSampler()), 5, "sync='broadcast'"),
        (
            lambda rank: DistributedSamplerWrapper(WeightedRandomSampler([1.0] * 999 + [1 + rank / 1e6], 99)),
            5,
            "checksum",
        ),
        (
            lambda rank: DistributedSamplerWrapper(range(999), layout="balanced", cost=lambda i: abs(i - 999 * rank)),
            5,
            "cost=",
        ),
        (load_state_on_rank_0, 5, "same state on every rank"),
        (lambda rank: DistributedSamplerWrapper(UnsizedSampler(range(1000 - rank))), None, "read 999 items"),
        (lambda rank: DistributedSamplerWrapper(ListSampler([*range(50_000), rank])), None, "checksum"),
        (lambda rank: DataLoader(range(40), 4, shuffle=True, seed=rank), None, "has seed 1"),
    ],
)
def test_disagreeing_ranks_raise_error_that_names_cause(build_iterable, step_count, message_fragment):
    """With collectives, both ranks raise. Without them, the rank that finishes later raises."""
    results = run_on_ranks(
        2,
        lambda rank: [step_count and dist.barrier() for _ in islice(build_iterable(rank), step_count)],
        return_errors=True,
    )
    errors = [result for result in results if isinstance(result, Exception)]
    assert len(errors) >= (2 if step_count else 1)
    assert all(isinstance(error, RanksDisagreeError) and message_fragment in str(error) for error in errors)


def sample_keys_from_set(rank):
    keys = {f"key {index}" for index in range(50)}
    objects = [(key, frozenset(keys), object()) for key in sorted(keys)]
    assert len(list(DistributedSamplerWrapper(objects))) == 25
    return list(DistributedSamplerWrapper(keys))


def test_string_items_match_across_processes_but_set_order_raises(monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    results = run_on_ranks(2, sample_keys_from_set, start_method="spawn", return_errors=True)
    assert any(isinstance(result, RanksDisagreeError) and "with a set" in str(result) for result in results)


def test_extra_epoch_on_one_rank_raises():
    def run_rank(rank):
        loader = DataLoader(range(40), 2, shuffle=True)
        if rank == 0:
            list(loader)
        for _ in loader:
            if not loader.state_dict()["done"] and loader.state_dict()["position"] < 20:
                dist.barrier()

    assert any("is in epoch 1" in str(result) for result in run_on_ranks(2, run_rank, return_errors=True))


@pytest.mark.parametrize(
    ("batch_size", "extra_batch_count", "step_count"), [(32, 1, None), (2, 2, 4), (2, 2, "gather")]
)
def test_partial_iteration_that_advances_epoch_on_one_rank_raises(batch_size, extra_batch_count, step_count):
    def run_rank(rank):
        loader = DataLoader(range(40), batch_size, shuffle=True)
        if rank == 0:
            list(islice(loader, extra_batch_count))
        if step_count == "gather":
            return loader.gather(list(loader))
        return [dist.barrier() for _ in range(3) for _ in islice(loader, step_count)]

    assert any(
        isinstance(result, RanksDisagreeError)
        for result in run_on_ranks(2, run_rank, return_errors=True, group_timeout=2)
    )


def test_inspecting_loaders_on_rank_0_causes_no_false_positive():
    def run_rank(rank):
        weighted_sampler = WeightedRandomSampler([1] * 40, 40)
        loaders = [
            DataLoader(range(999), sampler=sampler) for sampler in (weighted_sampler, Shuffler(40), CountingSampler())
        ]
        if rank == 0:
            list(DataLoader(range(7), shuffle=True, num_replicas=1))
            for loader in loaders:
                len(loader), loader.state_dict(), next(iter(loader)), next(iter(loader))
        weighted_sampler.weights[:10] = 0
        inspected_sampler = DistributedSampler(40)
        if rank == 0:
            list(set_sampler_epoch(inspected_sampler, 0))
        dist.barrier()
        list(set_sampler_epoch(inspected_sampler, 5))
        epochs = []
        for epoch in (0, 0, 6, 0, *range(7, 30)):
            for loader in loaders:
                loader.set_epoch(epoch)
                epochs.append(flatten_batches(islice(loader, 3 if epoch == 6 else None)))
        rank_local_sampler = DistributedSampler(10 + rank, num_replicas=2, rank=rank % 2)
        return epochs, list(rank_local_sampler)

    results = run_on_ranks(4, run_rank)
    assert sorted(flatten_batches(epochs[1] for epochs, _ in results)) == list(range(40))


def test_rank_0_never_waits_for_other_ranks():
    def run_rank(rank):
        for sync in ("verify", "broadcast"):
            loader = DataLoader(range(40), 2, sampler=Shuffler(40), sync=sync)
            if rank == 0:
                assert (len(loader), loader.state_dict()["epoch"], len(next(iter(loader)))) == (10, 0, 2)
        seeded_loader = DataLoader(range(40), 2, sampler=Shuffler(40), seed=3)
        return len(list(seeded_loader)) if rank == 1 else None

    assert run_on_ranks(2, run_rank, group_timeout=5) == [None, 10]


def test_broadcast_shards_unseedable_sampler():
    def run_rank(rank):
        loader = DataLoader(range(5000), 10, sampler=UnseedableSampler(), sync="broadcast")
        if rank == 0:
            next(iter(loader))
        large_item_sampler = DistributedSamplerWrapper([str(rank) * 3_000_000] * 4, sync="broadcast")
        return [flatten_batches(loader) for _ in range(2)], {item[0] for item in large_item_sampler}

    results = run_on_ranks(2, run_rank)
    assert all(
        sorted(flatten_batches(epochs[epoch] for epochs, _ in results)) == list(range(5000)) for epoch in range(2)
    )
    assert [letters for _, letters in results] == [{"0"}, {"0"}]


def test_exception_in_broadcast_sampler_is_raised_on_every_rank():
    results = run_on_ranks(
        2,
        lambda rank: list(
            DistributedSamplerWrapper(UnsizedSampler(1 // (50 - i) for i in range(99)), sync="broadcast")
        ),
        return_errors=True,
    )
    assert isinstance(results[0], ZeroDivisionError)
    assert "failed on rank 0: ZeroDivisionError" in str(results[1])


@pytest.mark.parametrize("rank_0_failure", ["exit", "stall", "no loader"])
@pytest.mark.parametrize(
    ("options", "description"), [({}, "the seed of"), ({"sync": "broadcast", "seed": 1}, "the items of")]
)
def test_wait_for_failed_rank_0_raises_error_that_names_value(rank_0_failure, options, description):
    def run_rank(rank):
        dist.barrier()
        if rank or rank_0_failure != "no loader":
            sampler = DistributedSamplerWrapper(Shuffler(10), **options)
        if rank:
            return list(sampler)
        time.sleep(0.2)
        return os._exit(1) if rank_0_failure == "exit" else None

    error = run_on_ranks(2, run_rank, group_timeout=1.5, return_errors=True)[1]
    assert isinstance(error, RankwiseError)
    assert f"rank 1 did not receive {description}" in str(error)
    assert "num_replicas=1" in str(error)


def test_rank_finishes_iteration_after_rank_0_exits():
    def run_rank(rank):
        sampler, pids = DistributedSampler(100), [None, None]
        items = iter(sampler)
        first_items = [next(items)]
        dist.all_gather_object(pids, os.getpid())
        dist.barrier()
        if rank == 0:
            os._exit(0)
        with contextlib.suppress(psutil.NoSuchProcess):
            while psutil.Process(pids[0]).status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.01)
        with pytest.raises(dist.DistError):
            while True:
                dist.distributed_c10d._get_default_store().num_keys()
        return len(first_items + list(items)), len(list(sampler))

    assert run_on_ranks(2, run_rank, return_errors=True)[1] == (50, 50)


@pytest.mark.parametrize("is_sized", [True, False])
def test_items_that_diverge_mid_epoch_raise_before_end(is_sized):
    def run_rank(rank):
        sampler = ListSampler([*range(2000), *range(rank, 10**6 + rank)])
        for _ in islice(DataLoader(range(10**7), 500, sampler=sampler if is_sized else UnsizedSampler(sampler)), 40):
            dist.barrier()

    errors = run_on_ranks(2, run_rank, return_errors=True, group_timeout=2)
    assert any(isinstance(error, RanksDisagreeError) and "checksum" in str(error) for error in errors)


@pytest.mark.parametrize("group_argument", ["group", "mesh", "function", "numbers"])
def test_tensor_parallel_peers_get_the_same_batches(group_argument):
    def run_rank(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        group = {"group": mesh["dp"].get_group(), "mesh": mesh["dp"], "function": lambda: mesh["dp"]}.get(
            group_argument
        )
        options = {"num_replicas": 2, "rank": rank // 2} if group_argument == "numbers" else {"group": group}
        loader = DataLoader(range(40), 2, sampler=Shuffler(40), **options)
        loader = loader if group_argument == "function" else pickle.loads(pickle.dumps(loader))
        local_batches = list(loader)
        assert group_argument == "numbers" or sorted(loader.gather(local_batches).tolist()) == list(range(40))
        return flatten_batches(local_batches)

    outputs = run_on_ranks(4, run_rank)
    assert (outputs[0], outputs[2]) == (outputs[1], outputs[3])
    assert sorted(outputs[0] + outputs[2]) == list(range(40))


def test_rank_outside_group_or_out_of_range_raises():
    def run_rank(rank):
        group, mesh = dist.new_group([0]), init_device_mesh("cpu", (2, 1))
        with pytest.raises(ValueError, match="mesh of 2 dimensions"):
            DistributedSamplerWrapper(range(4), group=mesh)
        with pytest.raises(ValueError, match="Invalid rank 2"):
            DistributedSamplerWrapper(range(4), rank=2)
        return list(DistributedSamplerWrapper(range(4), group=group))

    member_result, non_member_result = run_on_ranks(2, run_rank, return_errors=True)
    assert member_result == [0, 1, 2, 3]
    assert isinstance(non_member_result, ValueError)
    assert "rank 1 is not in group" in str(non_member_result)


def test_sampler_does_not_keep_destroyed_group_alive():
    def run_rank(rank):
        items, group = iter(DistributedSamplerWrapper(Shuffler(999))), weakref.ref(dist.group.WORLD)
        first_items = list(islice(items, 5))
        dist.barrier()
        dist.destroy_process_group()
        return group() is None, len(first_items + list(items))

    assert run_on_ranks(2, run_rank) == [(True, 500)] * 2


def test_store_key_count_is_bounded():
    def run_rank(rank):
        store, persistent_loader, key_counts = (
            dist.distributed_c10d._get_default_store(),
            DataLoader(range(40), 5, sampler=Shuffler(40)),
            [],
        )
        for _ in range(60):
            for sync in ("verify", "broadcast"):
                list(DataLoader(range(40), 5, sampler=Shuffler(40), sync=sync))
            list(persistent_loader)
            dist.barrier()
            key_counts.append(store.num_keys())
            dist.barrier()
        return key_counts

    key_counts = run_on_ranks(2, run_rank)[0]
    assert key_counts[20] == key_counts[-1] < 60


if __name__ == "__main__":
    import sys
    from pathlib import Path

    seed_all(int(os.environ["RANK"]))
    Path(sys.argv[1], os.environ["RANK"]).write_text(json.dumps(read_epochs(int(os.environ["RANK"]))))
