"""Hugging Face `datasets` streams and webdataset files on real ranks."""

import warnings
from itertools import islice

import datasets
import pytest
import torch.distributed as dist
import webdataset
from support.processes import run_on_ranks

import rankwise

FILE_SIZES = 40, 3, 29, 24
SAMPLE_COUNT = sum(FILE_SIZES)


def iter_file_ranges():
    starts = [sum(FILE_SIZES[:index]) for index in range(len(FILE_SIZES))]
    return (range(start, start + size) for start, size in zip(starts, FILE_SIZES, strict=True))


def load_stream(directory, is_shuffled):
    files = sorted(map(str, directory.glob("*.parquet")))
    stream = datasets.load_dataset("parquet", data_files=files, split="train", streaming=True)
    return stream.shuffle(seed=0, buffer_size=16) if is_shuffled else stream


def read_ids(loader, max_steps=None):
    return [loader.gather_step(batch["id"]).tolist() for batch in islice(loader, max_steps)]


def save_stream_state(rank, directory, is_shuffled):
    loader = rankwise.DataLoader(load_stream(directory, is_shuffled), 4, num_workers=1)
    steps, state = read_ids(loader, 5), loader.state_dict()
    dist.barrier()
    return steps, state


def resume_stream(rank, directory, is_shuffled, state):
    loader = rankwise.DataLoader(load_stream(directory, is_shuffled), 4, num_workers=1, persistent_workers=True)
    loader.load_state_dict(state)
    return [[index for step in read_ids(loader) for index in step] for _ in range(3)]


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_parquet_stream_resumes_on_another_world_size_and_reshuffles(tmp_path, is_shuffled):
    for index, ids in enumerate(iter_file_ranges()):
        datasets.Dataset.from_dict({"id": ids}).to_parquet(tmp_path / f"{index}.parquet")
    steps, state = run_on_ranks(2, save_stream_state, tmp_path, is_shuffled, start_method="forkserver")[0]
    rest, second, third = run_on_ranks(3, resume_stream, tmp_path, is_shuffled, state, start_method="forkserver")[0]
    first = [index for step in steps for index in step] + rest
    assert sorted(first) == sorted(second) == sorted(third) == list(range(SAMPLE_COUNT))
    assert second != third  # set_epoch also reorders the files of a stream that is not shuffled.


def test_parquet_stream_resumes_from_its_own_state(tmp_path, caplog):
    for index in range(2):
        datasets.Dataset.from_dict({"id": range(5000 * index, 5000 * (index + 1))}).to_parquet(
            tmp_path / f"{index}.parquet"
        )
    loader, resumed_loader = (
        rankwise.DataLoader(load_stream(tmp_path, False), 50, num_logical_workers=2) for _ in range(2)
    )
    iterator = iter(loader)
    list(islice(iterator, 170))
    resumed_loader.load_state_dict(state := loader.state_dict())
    assert read_ids(resumed_loader) == [batch["id"].tolist() for batch in iterator]
    assert "shard_idx" in state["sampler_states"][0] and "samples again" not in caplog.text


@pytest.fixture
def tar_paths(tmp_path):
    for index, ids in enumerate(iter_file_ranges()):
        with webdataset.TarWriter(str(tmp_path / f"{index}.tar")) as writer:
            for sample_id in ids:
                writer.write({"__key__": f"{sample_id:03}", "id": sample_id})
    return sorted(map(str, tmp_path.glob("*.tar")))


def read_tar_files(rank, paths, nodesplitter, buffer_size, options):
    dataset = webdataset.WebDataset(paths, nodesplitter=nodesplitter, shardshuffle=False, empty_check=False)
    with warnings.catch_warnings(action="ignore"):
        loader = rankwise.DataLoader(dataset.shuffle(buffer_size).decode(), 4, num_workers=2, **options)
        return sorted(index for step in read_ids(loader) for index in step)


@pytest.mark.parametrize(
    ("nodesplitter", "buffer_size", "options"),
    [
        (None, 0, {"shuffle_window_size": 16}),
        (None, 30, {}),
        (webdataset.split_by_node, 30, {"dataset_is_sharded": True}),
    ],
)
def test_webdataset_yields_each_sample_once(tar_paths, nodesplitter, buffer_size, options):
    results = run_on_ranks(3, read_tar_files, tar_paths, nodesplitter, buffer_size, options, start_method="forkserver")
    assert results == [list(range(SAMPLE_COUNT))] * 3


@pytest.mark.parametrize("buffer_size", [0, 30])
def test_webdataset_that_splits_by_node_raises(tar_paths, buffer_size):
    errors = run_on_ranks(2, read_tar_files, tar_paths, webdataset.split_by_node, buffer_size, {}, return_errors=True)
    assert all("nodesplitter=None" in str(error) for error in errors)
