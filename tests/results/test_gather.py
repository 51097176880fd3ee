"""`mask` and `gather` on gloo ranks."""

import resource
import sys
from collections import namedtuple
from itertools import islice, product

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support.fake_samplers import ListSampler, RaggedBatchSampler, Shuffler
from support.processes import build_torchrun_command, run_command, run_on_ranks
from support.simulation import flatten_batches

import rankwise.results.batch_log
import rankwise.results.collectives
from rankwise import DataLoader, DistributedSampler, RankwiseError, TokenBatchSampler

Pair = namedtuple("Pair", "left right")


def build_results(batch):
    """Return results of every supported type, each of which identifies its sample."""
    return {
        "tensor": torch.stack([batch, -batch], dim=1).to(torch.bfloat16).requires_grad_(),
        "more": (
            batch % 2 == 0,
            Pair(batch.numpy()[:, None] * np.ones(3, np.float32), np.array(list(map(str, batch.tolist())))),
        ),
        "objects": [[int(i)] * 2 for i in batch],
        "empty": torch.zeros(len(batch), 0),
    }


def assert_results_equal(gathered, stream):
    expected = build_results(torch.tensor(stream))
    torch.testing.assert_close(gathered["tensor"], expected["tensor"].detach())
    assert torch.equal(gathered["more"][0], expected["more"][0])
    assert type(gathered["more"][1]) is Pair
    for actual_array, expected_array in zip(gathered["more"][1], expected["more"][1], strict=True):
        np.testing.assert_array_equal(actual_array, expected_array, strict=True)
    assert gathered["objects"] == expected["objects"]
    assert gathered["empty"].shape == (len(stream), 0)


@pytest.mark.parametrize("world_size", [1, 2, 3])
@pytest.mark.slow
def test_gather_returns_one_result_per_sample_in_stream_order(world_size):
    def run_rank(rank):
        for size, options in product(
            [1, 2, 7, 12, 101],
            [
                {},
                {"tail": "uneven"},
                {"split_batches": True},
                {"layout": "contiguous"},
                {"layout": "balanced", "cost": sum},
            ],
        ):
            for sampler_options in (
                {"batch_size": 3, "shuffle": True},
                {"batch_size": 3, "sampler": Shuffler(size)},
                {"batch_sampler": RaggedBatchSampler(size, [size // 3 + 1])},
                {"batch_sampler": TokenBatchSampler(np.arange(size) % 5, 9)},
            ):
                loader = DataLoader(range(size), seed=1, **sampler_options, **options)
                stream = flatten_batches(DataLoader(range(size), seed=1, num_replicas=1, **sampler_options))
                assert_results_equal(loader.gather([build_results(batch) for batch in loader]), stream)
        node_local_loader = DataLoader(range(50), 4, sampler=[*range(50), 3, 3, 6], layout="node_local", num_workers=1)
        assert node_local_loader.gather(list(node_local_loader)).tolist() == [*range(50), 3, 3, 6]
        distributed_sampler_loader = DataLoader(range(11), 2, sampler=DistributedSampler(11, shuffle=False))
        assert distributed_sampler_loader.gather(list(distributed_sampler_loader)).tolist() == list(range(11))
        subset_loader = DataLoader(
            range(2000), 16, sampler=torch.utils.data.RandomSampler(range(2000), num_samples=1001)
        )
        empty_loader = DataLoader([])
        return len(subset_loader.gather(list(subset_loader)).unique()), empty_loader.gather(list(empty_loader))

    assert run_on_ranks(world_size, run_rank) == [(1001, [])] * world_size


@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_metric_is_independent_of_world_size(world_size):
    def run_rank(rank):
        loader, totals = DataLoader(range(5), 2), torch.zeros(2)
        for batch in loader:
            step_totals = torch.tensor([(batch == 0)[loader.mask].sum(), loader.mask.sum()])
            dist.all_reduce(step_totals)
            totals += step_totals
        return totals.tolist(), loader.gather([batch == 0 for batch in loader]).double().mean().item()

    assert run_on_ranks(world_size, run_rank) == [([1, 5], 0.2)] * world_size


def test_gather_covers_partial_and_resumed_iterations():
    def run_rank(rank):
        loader = DataLoader(range(20), 2, num_workers=1)
        first_results = loader.gather(list(islice(loader, 2)))
        loader.load_state_dict(loader.state_dict())
        return first_results.tolist(), loader.gather(list(loader)).tolist()

    assert run_on_ranks(2, run_rank) == [(list(range(8)), list(range(8, 20)))] * 2


def test_invalid_results_on_one_rank_raise_on_all_ranks():
    corruptions = {
        "yielded 2 batches, but got 1 entries": lambda results: results[:1],
        "but got a Tensor": torch.cat,
        "batch 1 had 2 samples": lambda results: [results[0], results[1][:1]],
        "one row for each sample": lambda results: [batch.sum() for batch in results],
        "same type in every batch": lambda results: [results[0], results[1].tolist()],
        "same keys": lambda results: [{"a": results[0]}, {"b": results[1]}],
        "unequal shape pass lists": lambda results: [torch.zeros(2, 3), torch.zeros(2, 4)],
        "same structure, dtypes": lambda results: [batch.float() for batch in results],
        "plain dense tensor": lambda results: [batch.to_sparse() for batch in results],
        "pickle|local object": lambda results: [[lambda: 0] * 2] * 2,
    }

    def run_rank(rank):
        loader = DataLoader(range(8), 2)
        with pytest.raises(RankwiseError, match="not been iterated"):
            loader.gather([])
        results = list(loader)
        for message_pattern, corrupt_results in corruptions.items():
            with pytest.raises(RankwiseError, match=message_pattern):
                loader.gather(corrupt_results(results) if rank else results)
        return loader.gather(results).tolist()

    assert run_on_ranks(2, run_rank, group_timeout=10) == [list(range(8))] * 2


@pytest.mark.slow
def test_gather_times_out_if_one_rank_does_not_call_it():
    def run_rank(rank):
        loader = DataLoader(range(8), 2)
        results = list(loader)
        return None if rank else loader.gather(results)

    assert "did not receive the other ranks' results" in str(
        run_on_ranks(2, run_rank, group_timeout=1.5, return_errors=True)[0]
    )


def test_simulated_ranks_cannot_gather():
    loader = DataLoader(range(4), num_replicas=2, rank=0)
    with pytest.raises(RankwiseError, match="needs the process group"):
        loader.gather(list(loader))


def test_iteration_over_log_limit_keeps_mask_and_gather_raises(monkeypatch):
    monkeypatch.setattr(rankwise.results.batch_log, "_MAX_PACKED_BYTES", 1000)
    monkeypatch.setattr(rankwise.results.batch_log, "_MAX_UNPACKED_SAMPLES", 1000)
    loader = DataLoader(range(3), sampler=ListSampler([0, 1, 2] * 400))
    assert all(loader.mask.all() for _ in loader)
    with pytest.raises(RankwiseError, match="exceed the limit of 1,000 bytes"):
        loader.gather([])


@pytest.mark.parametrize("batch_size", [2, 3])
def test_gather_accepts_collated_batches(batch_size):
    loader = DataLoader([(index, f"{index}.png") for index in range(8)], batch_size)
    numbers, names = loader.gather(list(loader))
    assert numbers.tolist() == list(range(8))
    assert list(names) == [f"{index}.png" for index in range(8)]


def test_gather_does_not_send_base_storage_of_row_views():
    def run_rank(rank):
        loader = DataLoader(range(1024), 128)
        results = [list(torch.zeros(len(batch), 2048)[:, :100]) for batch in loader]
        initial_peak_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        loader.gather(results)
        return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - initial_peak_kib) / 1024

    assert max(run_on_ranks(2, run_rank)) < 50  # MiB, for 0.4 MiB of rows.


def test_dataset_order_sorts_results_by_index():
    loader = DataLoader(range(41), batch_sampler=TokenBatchSampler(np.arange(41) % 9 + 1, 20))
    assert loader.gather(list(loader), order="dataset").tolist() == list(range(41))


def test_per_batch_gathers_results_with_any_row_count():
    def run_rank(rank):
        loader = DataLoader(range(13), batch_sampler=[[0, 1, 2], [3], [4, 5], [6, 7, 8], [9, 10, 11, 12]])
        return loader.gather([[index for index in batch.tolist() if index != 7] for batch in loader], per="batch")

    assert run_on_ranks(2, run_rank) == [[[0, 1, 2], [3], [4, 5], [6, 8], [9, 10, 11, 12]]] * 2


def test_gather_step_returns_results_of_all_ranks():
    def run_rank(rank):
        loader = DataLoader(range(9), 2)
        return [loader.gather_step(batch * 10).tolist() for batch in loader]

    assert run_on_ranks(2, run_rank) == [[[0, 10, 20, 30], [40, 50, 60, 70], [80]]] * 2


def test_collated_batches_with_nested_lists_gather_as_columns_and_lists_of_rows_do_not():
    def run_rank(rank):
        loader = DataLoader([{"pair": [index, -index], "name": str(index)} for index in range(7)], 2)
        batches = list(loader)
        columns, rows = loader.gather(batches), loader.gather([list(batch["pair"][0]) for batch in batches])
        return [column.tolist() for column in columns["pair"]], columns["name"], list(map(int, rows))

    expected = [list(range(7)), [-index for index in range(7)]], list("0123456"), list(range(7))
    assert run_on_ranks(2, run_rank) == [expected] * 2


def test_dataset_order_holds_across_ranks_and_packed_batches(monkeypatch):
    monkeypatch.setattr(rankwise.results.batch_log, "_MAX_UNPACKED_SAMPLES", 300)
    monkeypatch.setattr(rankwise.results.collectives, "_MAX_STAGED_BYTES", 1000)

    def run_rank(rank):
        for options in ({"shuffle": True}, {"sampler": Shuffler(1001)}, {"shuffle": True, "layout": "node_local"}):
            loader = DataLoader(range(1001), 3, **options)
            assert loader.gather(list(loader), order="dataset").tolist() == list(range(1001))
        string_key_loader = DataLoader({"a": 1, "b": 2}, sampler=["b", "a"])
        with pytest.raises(RankwiseError, match="needs integer indices"):
            string_key_loader.gather(list(string_key_loader), order="dataset")
        return True

    assert run_on_ranks(3, run_rank) == [True] * 3


def test_gather_to_one_rank(monkeypatch):
    monkeypatch.setattr(rankwise.results.collectives, "_MAX_STAGED_BYTES", 9000)

    def run_rank(rank):
        for size, dst, options in ((11, 0, {}), (11, 2, {"shuffle": True}), (1, 1, {"tail": "uneven"})):
            loader = DataLoader(range(size), 2, **options)
            gathered = loader.gather([build_results(batch) for batch in loader], order="dataset", dst=dst)
            assert (gathered is None) == (rank != dst)
            if rank == dst:
                assert_results_equal(gathered, list(range(size)))
        loader = DataLoader(range(5), 2)  # Each of these rows is sent in two chunks.
        gathered = loader.gather([batch[:, None] * torch.arange(500) for batch in loader], dst=1)
        assert rank != 1 or torch.equal(gathered, torch.arange(5)[:, None] * torch.arange(500))
        loader, empty_loader = DataLoader(range(5), 2, sampler=[0, 1, 2, 3, 4]), DataLoader([])
        results = [batch.sum().item() for batch in loader]
        for dst, message in ((3, "from 0 to 2, but got 3"), ("0", "dst must be an integer"), (rank, "same values")):
            with pytest.raises(RankwiseError, match=message):
                loader.gather(results, per="batch", dst=dst)
        return loader.gather(results, per="batch", dst=0), empty_loader.gather(list(empty_loader), dst=1)

    assert run_on_ranks(3, run_rank, group_timeout=10) == [([1, 5, 4], None), (None, []), (None, None)]


def test_dst_is_a_rank_of_the_loader_group():
    def run_rank(rank):
        group = dist.new_group([1, 2])
        loader = DataLoader(range(5), 2, group=group) if rank else DataLoader(range(3), 2, num_replicas=1)
        gathered = loader.gather(list(loader), dst=0)
        return None if gathered is None else gathered.tolist()

    assert run_on_ranks(3, run_rank) == [[0, 1, 2], [0, 1, 2, 3, 4], None]


@pytest.mark.slow
def test_gather_to_one_rank_copies_only_local_results_on_the_others_and_frees_its_buffers():
    def run_rank(rank):
        loader = DataLoader(range(1024), 16)
        results = [torch.ones(len(batch), 1 << 14) for batch in loader]
        buffers, run_gather = [], dist.gather

        def record_buffers(tensor, receive_buffers, **options):
            buffers.extend([tensor, *(receive_buffers or [])])
            return run_gather(tensor, receive_buffers, **options)

        dist.gather = record_buffers
        initial_peak_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        loader.gather(results, dst=0)
        assert {buffer.untyped_storage().nbytes() for buffer in buffers} == {0}
        return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - initial_peak_kib) / 1024

    peaks_mib = run_on_ranks(4, run_rank)  # For 64 MiB of results.
    assert peaks_mib[0] < 128
    assert max(peaks_mib[1:]) < 40


@pytest.mark.slow
def test_process_exits_cleanly_right_after_gather():
    """A long switch interval keeps gloo's threads from acquiring the GIL until the interpreter is exiting."""
    for _ in range(3):
        run_command(build_torchrun_command(2, __file__))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    sys.setswitchinterval(1)
    exit_loader = DataLoader(range(64), 4)
    exit_loader.gather([(batch, batch.tolist()) for batch in exit_loader])
