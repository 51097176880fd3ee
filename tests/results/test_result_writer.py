"""ResultWriter commits exactly one result for each sample, across interruptions and world sizes."""

import contextlib
import math
import os
import resource
import signal
import time
import tracemalloc
from itertools import count, islice

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support.fake_samplers import ListSampler, RaggedBatchSampler, Shuffler, UnsizedSampler
from support.processes import run_on_ranks
from support.simulation import flatten_batches
from torch.utils.data import IterableDataset, Subset, SubsetRandomSampler, TensorDataset, WeightedRandomSampler

import rankwise.coordinator.planned_iteration
import rankwise.results.batch_plan
import rankwise.results.result_buffer
from rankwise import DataLoader, RanksDisagreeError, RankwiseError, ResultReader, ResultWriter, read_results


def run_job(loader, directory, step_limit=None, **options):
    """Write each batch as its own result, and return the samples that were computed."""
    samples = []
    with ResultWriter(loader, directory, **options) as writer:
        for batch in islice(writer, step_limit):
            writer.write(batch)
            samples += batch.tolist()
        assert step_limit is not None or bool(len(writer)) == bool(samples)
    return samples


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_inference_resumes_after_ranks_stop_at_different_steps(tmp_path):
    """The first ranks never close the writer."""
    exit_stack = contextlib.ExitStack()

    def run_inference(rank, step_limit=None):
        loader, sample_count = DataLoader(range(401), 4, shuffle=True), 0
        writer = exit_stack.enter_context(ResultWriter(loader, tmp_path, commit_interval_seconds=0))
        for batch in islice(writer, step_limit):
            writer.write({"square": batch**2, "name": list(map(str, batch.tolist()))})
            sample_count += len(batch)
        if step_limit is None:
            exit_stack.close()
        return sample_count

    assert run_on_ranks(2, lambda rank: run_inference(rank, [20, 12][rank])) == [80, 48]
    with pytest.raises(RankwiseError, match="incomplete: 273 of 401 samples have no result, at positions 100 to 103"):
        read_results(tmp_path)
    assert run_on_ranks(3, run_inference) == [92, 92, 89]
    files = read_files(tmp_path)
    assert run_on_ranks(2, run_inference) == [0, 0]
    assert read_files(tmp_path) == files
    results = read_results(tmp_path, order="dataset")
    assert results["square"].tolist() == [index**2 for index in range(401)]
    assert results["name"] == list(map(str, range(401)))


class RotatingSampler:
    """Iteration mutates it."""

    def __init__(self):
        self.indices = list(range(41))

    def __iter__(self):
        self.indices.append(self.indices.pop(0))
        yield from self.indices


LOADER_OPTIONS = {
    "sequential": lambda: {"batch_size": 3},
    "custom": lambda: {"batch_size": 3, "sampler": Shuffler(41)},
    "stateful": lambda: {"batch_size": 3, "sampler": RotatingSampler()},
    "unsized": lambda: {"batch_size": 3, "sampler": UnsizedSampler(Shuffler(41))},
    "wrong length": lambda: {"batch_size": 3, "sampler": ListSampler(range(41), reported_length=7)},
    "replacement": lambda: {"batch_size": 3, "sampler": WeightedRandomSampler(torch.ones(41), 50)},
    "tensor indices": lambda: {"batch_size": 3, "sampler": SubsetRandomSampler(torch.arange(5, 41))},
    "ragged": lambda: {"batch_sampler": RaggedBatchSampler(41, [9])},
    "tensor batches": lambda: {"batch_sampler": list(torch.arange(41).flip(0).split(4))},
    "tokens": lambda: {"batch_sampler": rankwise.TokenBatchSampler(np.arange(41) % 5, 9)},
    "unbatched": lambda: {"batch_size": None, "sampler": RaggedBatchSampler(41, [9])},
    "drop_last": lambda: {"batch_size": 3, "shuffle": True, "drop_last": True},
    "drop": lambda: {"batch_size": 3, "shuffle": True, "tail": "drop"},
    "split": lambda: {"batch_size": 8, "shuffle": True, "split_batches": True},
    "contiguous": lambda: {"batch_size": 3, "shuffle": True, "layout": "contiguous"},
    "broadcast": lambda: {"batch_size": 3, "sampler": Shuffler(41), "sync": "broadcast"},
}


@pytest.mark.slow
def test_any_sampler_gives_stream_of_one_process_after_resizes(tmp_path):
    def create_loader(name, **options):
        return DataLoader(torch.arange(41), seed=1, **LOADER_OPTIONS[name](), **options)

    def run_rank(rank, step_limit):
        limit = None if step_limit is None else step_limit + rank
        return {name: run_job(create_loader(name), tmp_path / name, limit) for name in LOADER_OPTIONS}

    runs = run_on_ranks(2, run_rank, 1) + run_on_ranks(1, run_rank, 2) + run_on_ranks(3, run_rank, None)
    for name in LOADER_OPTIONS:
        stream = flatten_batches(create_loader(name))
        assert sorted(sample for run in runs for sample in run[name]) == sorted(stream), name
        assert read_results(tmp_path / name).tolist() == stream, name
        assert read_results(tmp_path / name, order="dataset").tolist() == sorted(stream), name


def test_batch_size_and_generated_seed_may_change_at_resume(tmp_path):
    first_samples = run_job(DataLoader(range(50), 7, sampler=Shuffler(50)), tmp_path, 3)
    loader = DataLoader(range(50), 4, sampler=Shuffler(50))
    next(iter(loader))
    second_samples = run_job(loader, tmp_path)
    assert read_results(tmp_path).tolist() == first_samples + second_samples
    assert sorted(first_samples + second_samples) == list(range(50))


def test_loader_is_unchanged_after_the_block(tmp_path):
    loader = DataLoader(range(20), 4, sampler=Shuffler(20), seed=1)
    samples = run_job(loader, tmp_path, 2) + run_job(loader, tmp_path)
    assert loader.epoch == 0
    assert loader.gather(list(loader)).tolist() == samples


def test_loader_with_distributed_sampler_is_accepted(tmp_path):
    run_job(DataLoader(range(11), 2, sampler=rankwise.DistributedSampler(11)), tmp_path)
    assert read_results(tmp_path).tolist() == list(torch.utils.data.DistributedSampler(range(11), 1, 0))


class NoisyDataset:
    def __len__(self):
        return 20

    def __getitem__(self, index):
        return torch.rand(())


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 3, "shuffle": True},
        {"batch_sampler": RaggedBatchSampler(20, [5])},
        pytest.param({"batch_size": 3, "num_workers": 1, "persistent_workers": True}, marks=pytest.mark.slow),
    ],
)
def test_seeded_samples_equal_those_of_plain_loop(options, tmp_path):
    loader = DataLoader(NoisyDataset(), seed=1, seed_samples=True, **options)
    run_job(loader, tmp_path, 2), run_job(loader, tmp_path)
    assert torch.equal(read_results(tmp_path), torch.cat(list(loader)))


def test_indices_and_mask_follow_the_writer_and_gather_raises(tmp_path):
    loader = DataLoader(range(10), 4, shuffle=True)
    run_job(loader, tmp_path, 1)
    with ResultWriter(loader, tmp_path) as writer:
        assert len(writer) == 2
        for batch in writer:
            assert loader.indices == batch.tolist()
            assert loader.mask.all()
            with pytest.raises(RankwiseError, match="cannot gather while a ResultWriter"):
                loader.gather_step(batch)
            writer.write(batch)
        assert len(read_results(tmp_path)) == 10


@pytest.mark.slow
def test_split_batches_keeps_global_batch_size(tmp_path):
    def list_batch_sizes(rank):
        with ResultWriter(DataLoader(range(17), 8, split_batches=True), tmp_path) as writer:
            return [writer.write(batch) or len(batch) for batch in writer]

    assert run_on_ranks(2, list_batch_sizes) == [[4, 4, 1], [4, 4]]


@pytest.mark.slow
@pytest.mark.parametrize("stopped_rank", [0, 1])
def test_rank_finishes_while_another_is_stopped(stopped_rank, tmp_path):
    """Rank 0 serves the store, so any store call would block while it is stopped."""

    def run_rank(rank):
        process_ids = [None, None]
        dist.all_gather_object(process_ids, os.getpid())
        with ResultWriter(DataLoader(range(2000), 2, sampler=Shuffler(2000)), tmp_path) as writer:
            dist.barrier()
            if rank != stopped_rank:
                os.kill(process_ids[stopped_rank], signal.SIGSTOP)
            batch_count = sum(writer.write(batch) or 1 for batch in writer)
        os.kill(process_ids[stopped_rank], signal.SIGCONT) if rank != stopped_rank else None
        return batch_count

    assert run_on_ranks(2, run_rank, timeout=30) == [500, 500]
    assert read_results(tmp_path, order="dataset").tolist() == list(range(2000))


def test_results_are_committed_at_each_interval_and_after_an_error(tmp_path, monkeypatch):
    now, file_counts = [0.0], []
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    with pytest.raises(KeyboardInterrupt), ResultWriter(DataLoader(range(20), 2), tmp_path) as writer:
        for batch in writer:
            now[0] += 10
            writer.write(batch)
            file_counts.append(len(list(tmp_path.glob("*.safetensors"))))
            if len(file_counts) == 7:
                raise KeyboardInterrupt
    assert file_counts == [0, 0, 1, 1, 1, 2, 2]
    assert run_job(DataLoader(range(20), 2), tmp_path) == list(range(14, 20))


@pytest.mark.slow
def test_memory_is_bounded_by_uncommitted_results(tmp_path, monkeypatch):
    monkeypatch.setattr(rankwise.results.result_buffer, "_MAX_BUFFERED_BYTES", 1 << 20)
    monkeypatch.setattr(rankwise.results.batch_plan, "_MAX_IN_MEMORY_BYTES", 100)
    tracemalloc.start()
    try:
        with ResultWriter(DataLoader(range(4096), 32), tmp_path, commit_interval_seconds=math.inf) as writer:
            for batch in writer:
                writer.write(np.ones((32, 1024)) * batch.numpy()[:, None])
        row_sums = [rows.sum() for rows in ResultReader(tmp_path).iter_batches(100)]
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert sum(row_sums) == 1024 * sum(range(4096))
    assert peak_bytes < 10 << 20  # For 32 MiB of results.


def test_batches_of_growing_size_are_committed_by_size(tmp_path, monkeypatch):
    monkeypatch.setattr(rankwise.results.result_buffer, "_MAX_BUFFERED_BYTES", 400)
    run_job(DataLoader(range(30), batch_sampler=[[0], [1, 2], range(3, 20), [20], range(21, 30)]), tmp_path)
    assert len(list(tmp_path.glob("*.safetensors"))) == 2
    assert read_results(tmp_path).tolist() == list(range(30))


def test_written_result_may_be_overwritten(tmp_path):
    tensor, array, rows = torch.zeros(2), np.zeros(2), [[0], [0]]
    with ResultWriter(DataLoader(range(6), 2), tmp_path) as writer:
        for batch in writer:
            tensor[:] = batch
            array[:] = rows[0][0], rows[1][0] = batch.tolist()
            writer.write((tensor, array, rows))
    tensor, array, rows = read_results(tmp_path)
    assert tensor.tolist() == array.tolist() == [row[0] for row in rows] == list(range(6))


class CorruptFiles:
    def __init__(self, corrupt_indices):
        self.corrupt_indices = set(corrupt_indices)

    def __len__(self):
        return 16

    def __getitem__(self, index):
        if index in self.corrupt_indices:
            raise OSError(f"cannot decode the sample at index={index}")
        return index


def test_failed_samples_get_no_result_until_they_are_retried(tmp_path):
    """Indices 4 and 5 are a whole batch."""

    def run_inference(corrupt_indices, **options):
        loader = DataLoader(CorruptFiles(corrupt_indices), 2, max_failed_samples=3)
        with ResultWriter(loader, tmp_path, commit_interval_seconds=0, **options) as writer:
            for batch in writer:
                writer.write(
                    {"index": batch, "name": list(map(str, batch.tolist())), "text": batch.numpy().astype(str)}
                )
            return len(writer)

    assert [run_inference([4, 5, 11]), run_inference([])] == [8, 0]
    with pytest.raises(RankwiseError, match=r"3 of 16 samples failed to load, at indices 4, 5, 11\. Pass skip_failed"):
        read_results(tmp_path)
    assert run_inference([5], retry_failed=True) == 2
    reader, expected = ResultReader(tmp_path, skip_failed=True), [index for index in range(16) if index != 5]
    assert reader.failed_indices.tolist() == [5]
    assert reader.indices.tolist() == reader[:]["index"].tolist() == expected
    assert reader[:]["name"] == reader[:]["text"].tolist() == list(map(str, expected))
    assert run_inference([], retry_failed=True) == 1
    assert read_results(tmp_path)["index"].tolist() == list(range(16))


def create_job_loader(dataset=None, epoch=0, **options):
    dataset = TensorDataset(torch.arange(40.0)) if dataset is None else dataset
    loader = DataLoader(dataset, 4, **{"shuffle": True, "seed": 1, **options})
    loader.set_epoch(epoch)
    return loader


def write_first_column(loader, directory, step_limit=None, **options):
    with ResultWriter(loader, directory, **options) as writer:
        for batch in islice(writer, step_limit):
            writer.write(batch[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dataset": TensorDataset(torch.arange(41.0))}, r"len\(dataset\) was 40, but here it is 41"),
        ({"dataset": TensorDataset(torch.arange(40.0) + 100)}, r"dataset.tensors\[0\] .* verify_dataset=False"),
        ({"seed": 2}, "seed was 1, but here it is 2"),
        ({"epoch": 1}, r"set_epoch\(0\)"),
        ({"shuffle": None, "sampler": Shuffler(40)}, "checksum of the sampler's indices"),
        ({"shuffle": None, "sampler": range(39)}, "number of samples in the epoch was 40, but here it is 39"),
    ],
)
def test_directory_of_another_job_raises_and_is_unchanged(options, message, tmp_path):
    write_first_column(create_job_loader(), tmp_path, 3)
    files = read_files(tmp_path)
    with pytest.raises(RankwiseError, match=f"written by another job: .*{message}"):
        write_first_column(create_job_loader(**options), tmp_path)
    assert read_files(tmp_path) == files


def test_dataset_with_other_values_resumes_without_verify_dataset(tmp_path):
    write_first_column(create_job_loader(), tmp_path, 3)
    write_first_column(create_job_loader(TensorDataset(-torch.arange(40.0))), tmp_path, verify_dataset=False)
    assert read_results(tmp_path, order="dataset").abs().tolist() == list(range(40))


@pytest.mark.slow
def test_start_up_errors_raise_on_all_ranks(tmp_path):
    run_job(DataLoader(range(9), 2), tmp_path / "other")

    def run_rank(rank):
        with pytest.raises(RankwiseError, match="another job"):
            run_job(DataLoader(range(8), 2), tmp_path / "other")
        with pytest.raises(RankwiseError, match="rank 1 does not see"):
            run_job(DataLoader(range(8), 2), tmp_path / f"node{rank}")
        with pytest.raises(RanksDisagreeError, match="checksum of the sampler's indices"):
            run_job(DataLoader(range(8), 2, sampler=[0, 1, 2, 3 + rank]), tmp_path / "new")
        with pytest.raises(RanksDisagreeError, match=r"dataset\.indices"):
            run_job(DataLoader(Subset(range(8), [0, 1, 2, 3 + rank]), 2), tmp_path / "new")
        with pytest.raises(RankwiseError, match="ResultWriter needs the process group"):
            run_job(DataLoader(range(8), 2, num_replicas=3, rank=rank), tmp_path / "new")
        return (tmp_path / "new").exists()

    assert run_on_ranks(2, run_rank, group_timeout=10) == [False, False]


@pytest.mark.slow
def test_tensor_parallel_peers_get_equal_batches_and_one_result_is_read(tmp_path):
    def run_rank(rank, step_limit):
        group = [dist.new_group([0]), dist.new_group([1])][rank]
        with ResultWriter(DataLoader(range(20), 2, shuffle=True, group=group), tmp_path) as writer:
            for batch in islice(writer, step_limit):
                dist.all_reduce(batch)
                writer.write(batch)
        return len(batch)

    assert run_on_ranks(2, run_rank, 3) == run_on_ranks(2, run_rank, None) == [2, 2]
    assert read_results(tmp_path, order="dataset").tolist() == list(range(0, 40, 2))


@pytest.mark.parametrize("interval", [0, math.inf], ids=["by time", "by size"])
def test_full_disk_raises_and_keeps_committed_results(interval, tmp_path, monkeypatch):
    """A write beyond RLIMIT_FSIZE fails part-way, as on a full disk."""
    monkeypatch.setattr(rankwise.results.result_buffer, "_MAX_BUFFERED_BYTES", 1)

    def write_rows(step_limit=None):
        with ResultWriter(DataLoader(range(8), 2), tmp_path, interval) as writer:
            for batch in islice(writer, step_limit):
                writer.write(batch[:, None].expand(2, 4096))
            return len(writer)

    def write_to_full_disk(rank):
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        write_rows()

    write_rows(2)
    [error] = run_on_ranks(1, write_to_full_disk, return_errors=True)
    assert isinstance(error, RankwiseError)
    assert "cannot write to output_directory" in str(error)
    assert sorted(path.suffix for path in read_files(tmp_path)) == [".json", ".safetensors", ".safetensors"]
    assert write_rows() == 2
    assert read_results(tmp_path)[:, -1].tolist() == list(range(8))


def test_files_of_a_killed_commit_are_deleted_and_unrelated_files_are_kept(tmp_path):
    (tmp_path / "job.log").touch()
    run_job(DataLoader(range(8), 2), tmp_path, 1)
    (staged_path := tmp_path / ".rankwise-staging" / "partial.tmp").touch()
    run_job(DataLoader(range(8), 2), tmp_path)
    assert not staged_path.exists()
    assert {path.stat().st_mode for path in read_files(tmp_path)} == {(tmp_path / "job.log").stat().st_mode}


def test_invalid_result_raises_and_can_be_corrected(tmp_path):
    invalid_results = {
        "the batch had 2 samples, but result has 1 rows": torch.zeros(1),
        "one row for each sample": torch.zeros(()),
        "contains a range, which cannot be stored without pickle": [range(1)] * 2,
        "same structure, dtypes and row shapes": torch.zeros(2),
    }
    run_job(DataLoader(range(4), 2), tmp_path, 1)
    with ResultWriter(DataLoader(range(4), 2), tmp_path) as writer:
        for batch in writer:
            for message, result in invalid_results.items():
                with pytest.raises(ValueError, match=message):
                    writer.write(result)
            writer.write(batch)
    assert read_results(tmp_path).tolist() == list(range(4))


def test_each_batch_needs_exactly_one_write_inside_the_block(tmp_path):
    loader = DataLoader(range(8), 2)
    with pytest.raises(RankwiseError, match="not open"):
        iter(ResultWriter(loader, tmp_path))
    with ResultWriter(loader, tmp_path) as writer:
        writer.write(batch := next(iter(writer)))
        with pytest.raises(RankwiseError, match="no batch awaits a result"):
            writer.write(batch)
        with pytest.raises(RankwiseError, match="another ResultWriter"):
            run_job(loader, tmp_path / "nested")
        with pytest.raises(RankwiseError, match="requested before the result of the current one"):
            list(writer)
    assert run_job(loader, tmp_path) == list(range(2, 8))


def test_subclass_that_skips_a_batch_raises(tmp_path):
    class SkippingLoader(DataLoader):
        def __iter__(self):
            return (batch for batch in super().__iter__() if 2 not in batch)

    with pytest.raises(RankwiseError, match="the writer is at batch 1, but the loader is at batch 2"):
        run_job(SkippingLoader(range(8), 2), tmp_path)
    assert run_job(DataLoader(range(8), 2), tmp_path) == list(range(2, 8))


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(8))


def test_unsupported_arguments_raise_before_anything_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr(rankwise.coordinator.planned_iteration, "MAX_UNREPORTED_SAMPLES", 1000)
    resumed_loader, directory = DataLoader(range(8), 2), tmp_path / "results"
    list(islice(resumed_loader, 2))
    resumed_loader.load_state_dict(resumed_loader.state_dict())
    sharded_sampler = torch.utils.data.DistributedSampler(range(8), 2, 0)
    cases = [
        (TypeError, "IterableDataset", lambda: DataLoader(Stream())),
        (TypeError, "rankwise.distribute", lambda: torch.utils.data.DataLoader(range(8))),
        (RankwiseError, "its own sharding", lambda: DataLoader(range(8), sampler=sharded_sampler)),
        (ValueError, "node_local", lambda: DataLoader(range(8), layout="node_local")),
        (ValueError, "finite epoch", lambda: DataLoader(range(8), 2, sampler=count())),
        (ValueError, "do not call load_state_dict", lambda: resumed_loader),
    ]
    for error_type, message, create_loader in cases:
        with pytest.raises(error_type, match=message):
            run_job(create_loader(), directory)
    for error_type, interval in ((ValueError, -1), (ValueError, math.nan), (TypeError, "30")):
        with pytest.raises(error_type, match="commit_interval_seconds"):
            ResultWriter(DataLoader(range(8)), directory, interval)
    with pytest.raises(ValueError, match="mounted file system"):
        ResultWriter(DataLoader(range(8)), "s3://bucket/results")
    assert not directory.exists()
