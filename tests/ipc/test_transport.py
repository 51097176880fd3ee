"""Batches from workers equal torch's, are never overwritten, and occupy a bounded amount of shared memory."""

import collections
import dataclasses
import errno
import multiprocessing
import os
import resource
import signal
import sys
import threading
from itertools import islice

import numpy as np
import psutil
import pytest
import torch
from support.prefetchers import prefetch_in_thread
from support.processes import run_on_ranks
from torch.utils.data import DistributedSampler, IterableDataset, default_collate, get_worker_info

import rankwise
from rankwise.ipc import create_worker_context

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems use torch's transport")
Sample = collections.namedtuple("Sample", ["image", "label"])
WIDTH = 20_000  # A batch of two such rows is large enough to be returned as a view of a buffer.
MAX_BUFFERS_PER_WORKER = 8  # 2 * prefetch_factor + 4


class ConstantRows(torch.utils.data.Dataset):
    def __init__(self, row_count, width=WIDTH):
        self.row_count, self.width = row_count, width

    def __len__(self):
        return self.row_count

    def __getitem__(self, index):
        return Sample(torch.full((self.width,), float(index)), index)


def create_loader(row_count, **options):
    options = {"batch_size": 2, "num_workers": 1, "multiprocessing_context": "fork", "timeout": 60, **options}
    return rankwise.DataLoader(ConstantRows(row_count), **options)


def list_buffer_sizes(pid="self"):
    """Return the size of each unnamed file in /dev/shm that a process maps, by inode."""
    with open(f"/proc/{pid}/maps") as file:
        mappings = [line.split() for line in file if "/dev/shm/#" in line or "/dev/shm/tmp" in line]
    return {fields[4]: int(fields[0].split("-")[1], 16) - int(fields[0].split("-")[0], 16) for fields in mappings}


@pytest.fixture
def count_new_buffers():
    initial_inodes = set(list_buffer_sizes())
    return lambda pid="self": len(set(list_buffer_sizes(pid)) - initial_inodes)


def assert_rows_match_labels(batches):
    assert all((batch.image == batch.label[:, None]).all() for batch in batches)


@dataclasses.dataclass
class Batch:
    tensors: dict


class ImageTensor(torch.Tensor):
    pass


def collate_unusual_tensors(samples):
    images = torch.stack([sample.image for sample in samples])
    subclass_tensor = images.clone().as_subclass(ImageTensor)
    subclass_tensor.unit = "kelvin"
    tensors = {
        "images": images,
        "alias": images,
        "shifted": images[:, 1:],
        "transposed": images.t(),
        "expanded": images[:1].expand(3, -1),
        "bytes": images.view(torch.uint8)[0, 3:],
        "bfloat16": images.bfloat16(),
        "channels_last": images.view(len(samples), 2, -1, 2).contiguous(memory_format=torch.channels_last),
        "scalar": images.sum(),
        "empty": images[:0],
        "bool": images > 1,
        "sparse": images[:, :2].to_sparse(),
        "meta": images.to("meta"),
        "requires_grad": images.clone().requires_grad_(),
        "parameter": torch.nn.Parameter(images.clone()),
        "subclass": subclass_tensor,
        "mixed_dtypes": default_collate([images[0], images[1].half()]),
        "column": torch.arange(2**21, dtype=torch.int32).view(4, -1)[:, 5],
    }
    return Batch(tensors)


@pytest.mark.parametrize(
    ("start_method", "width"),
    [("fork", 8), ("forkserver", 100_000), pytest.param("spawn", 100_000, marks=pytest.mark.slow)],
)
def test_batches_equal_those_of_torch(start_method, width):
    dataset, options = (
        ConstantRows(8, width),
        {"batch_size": 2, "num_workers": 1, "collate_fn": collate_unusual_tensors},
    )
    expected_batches = list(torch.utils.data.DataLoader(dataset, multiprocessing_context="fork", **options))
    loader = rankwise.DataLoader(dataset, multiprocessing_context=start_method, **options)
    for batch, expected_batch in zip(loader, expected_batches, strict=True):
        actual, expected = batch.tensors, expected_batch.tensors
        assert [(type(each), each.requires_grad) for each in actual.values()] == [
            (type(each), each.requires_grad) for each in expected.values()
        ]
        assert actual["subclass"].unit == "kelvin"
        for tensors in (actual, expected):
            tensors["images"] += 1  # Its views must change too.
        torch.testing.assert_close(actual, expected, check_stride=True, rtol=0, atol=0)
    assert loader.multiprocessing_context is multiprocessing.get_context(start_method)


def collate_with_stack(samples):
    """The first stack is large enough that the calls of every batch are intercepted."""
    rows = [sample.image for sample in samples]
    planes = [row.view(100, 100, 2).permute(2, 0, 1) for row in rows] * 2
    leaves = [row.clone().requires_grad_() for row in rows] * 2
    stacked = torch.stack(rows * 80, dim=0)
    is_in_buffer = not stacked.untyped_storage().resizable()
    others = torch.stack(planes), torch.stack([*rows * 2, rows[0].double()]), torch.stack(rows * 2, 1)
    return (stacked, *others, torch.stack(leaves).detach()), is_in_buffer


def test_stack_in_custom_collate_fn_writes_into_buffer_and_equals_that_of_torch():
    dataset, flags = ConstantRows(20), []
    for step, (tensors, is_in_buffer) in enumerate(create_loader(20, collate_fn=collate_with_stack)):
        expected = collate_with_stack([dataset[2 * step], dataset[2 * step + 1]])[0]
        assert [(each.dtype, each.stride()) for each in tensors] == [(each.dtype, each.stride()) for each in expected]
        assert all(map(torch.equal, tensors, expected))
        flags.append(is_in_buffer)
    assert any(flags)


def test_retained_view_is_never_overwritten():
    loader = create_loader(60, num_workers=2, persistent_workers=True)
    views = [batch.image[1, :3].numpy() for _ in range(2) for batch in loader]
    del loader
    assert [view.tolist() for view in views] == [[float(index)] * 3 for index in range(1, 60, 2)] * 2


def test_array_survives_sending_its_tensor_to_another_process():
    iterator = iter(create_loader(40))
    image = next(iterator).image
    array = image.numpy()
    image.share_memory_()
    collections.deque(iterator, maxlen=0)
    assert array[:, 0].tolist() == image[:, 0].tolist() == [0.0, 1.0]


def test_batches_in_prefetch_thread_are_never_overwritten():
    loader = create_loader(200, num_workers=2)
    assert_rows_match_labels(loader.track(prefetch_in_thread(loader, 12)))


def test_forked_child_does_not_release_batch_of_parent():
    iterator = iter(create_loader(40))
    batches = [next(iterator)]
    child = multiprocessing.get_context("fork").Process(target=batches.clear)
    child.start()
    child.join(60)
    collections.deque(iterator, maxlen=0)
    assert batches[0].image[:, 0].tolist() == [0.0, 1.0]


def test_parent_does_not_release_batch_of_forked_child(count_new_buffers):
    context, iterator = multiprocessing.get_context("fork"), iter(create_loader(40))
    batches, (connection, child_connection) = list(islice(iterator, 3))[:1], context.Pipe()

    def send_values():
        child_connection.recv()
        child_connection.send((batches[0].image[:, 0].tolist(), count_new_buffers()))

    child = context.Process(target=send_values)
    child.start()
    batches.clear()
    assert_rows_match_labels(iterator)
    connection.send(None)
    assert connection.poll(60) and connection.recv() == ([0.0, 1.0], 1)
    child.join(60)


class RetainingCollate:
    """Retains every batch in the worker, and returns an earlier one with each."""

    def __init__(self):
        self.batches = []

    def __call__(self, samples):
        self.batches.append(default_collate(samples))
        assert_rows_match_labels(self.batches)
        return self.batches[-1], self.batches[len(self.batches) // 2], len(list_buffer_sizes())


def test_batches_that_collate_fn_retains_are_never_overwritten():
    initial_count = len(list_buffer_sizes())
    for batch, earlier_batch, buffer_count in create_loader(60, collate_fn=RetainingCollate()):
        assert_rows_match_labels([batch, earlier_batch])
        assert buffer_count - initial_count <= MAX_BUFFERS_PER_WORKER + 3


@pytest.mark.slow
@pytest.mark.parametrize("width", [1, WIDTH])
def test_retaining_every_batch_stays_under_file_descriptor_limit(width):
    def gather_labels(rank):
        resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 100,) * 2)
        loader = rankwise.DataLoader(ConstantRows(1201, width), 2, num_workers=1, timeout=60)
        return loader.gather([batch.label for batch in list(loader)]).tolist()

    assert run_on_ranks(2, gather_labels) == [list(range(1201))] * 2


def test_retained_batches_of_all_epochs_occupy_bounded_shared_memory(count_new_buffers):
    loader = create_loader(24)
    batches = [batch for _ in range(4) for batch in loader]
    assert count_new_buffers() == 4
    assert_rows_match_labels(batches)
    del batches
    assert count_new_buffers() == 0


def test_retaining_batches_of_each_worker_in_turn_does_not_add_buffers(count_new_buffers):
    loader = create_loader(160, num_workers=4, persistent_workers=True)
    for worker_id in range(4):
        assert_rows_match_labels(list(islice(loader, worker_id, None, 4)))
    assert count_new_buffers() <= 4 * MAX_BUFFERS_PER_WORKER


def collate_growing_batch(samples):
    return torch.zeros(WIDTH + 500 * samples[0].label), os.getpid()


def test_buffer_count_is_bounded_with_variable_lengths_and_discarded_batches(count_new_buffers):
    loader = create_loader(200, collate_fn=collate_growing_batch, persistent_workers=True)
    for step_count in [2] * 10 + [100]:
        for _, pid in islice(loader, step_count):
            assert count_new_buffers() <= MAX_BUFFERS_PER_WORKER and count_new_buffers(pid) <= MAX_BUFFERS_PER_WORKER


def test_exhausted_iterator_holds_no_buffer(count_new_buffers):
    iterator = iter(create_loader(20))
    assert max(count_new_buffers() for _ in iterator) > 0
    assert count_new_buffers() == 0


@pytest.mark.slow
def test_killed_worker_raises_and_its_buffers_are_released(count_new_buffers):
    options = {"collate_fn": collate_growing_batch, "multiprocessing_context": "forkserver", "timeout": 0}
    iterator = iter(create_loader(2000, **options))
    worker = psutil.Process(next(iterator)[1])
    worker.send_signal(signal.SIGKILL)
    worker.wait(60)
    with pytest.raises(RuntimeError, match="exited unexpectedly"):
        collections.deque(iterator, maxlen=0)
    assert count_new_buffers() == 0


def test_full_shared_memory_raises_clear_error(monkeypatch):
    def fail_to_allocate(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "posix_fallocate", fail_to_allocate)
    with pytest.raises(rankwise.RankwiseError, match=r"cannot allocate [\d,]+ bytes .* /dev/shm.*--shm-size"):
        next(iter(create_loader(8)))


def collate_with_lock(samples):
    return default_collate(samples), threading.Lock() if samples[0].label == 2 else None


def test_unpicklable_batch_raises_and_iteration_continues():
    iterator = iter(create_loader(6, collate_fn=collate_with_lock))
    assert next(iterator)[0].label.tolist() == [0, 1]
    with pytest.raises(rankwise.RankwiseError, match=r"cannot pickle a batch.*lock"):
        next(iterator)
    assert next(iterator)[0].label.tolist() == [4, 5]


def test_messages_larger_than_pipe_do_not_block():
    """Index lists fill the workers' pipes, and results that nobody reads fill the main process's."""
    options = {"num_workers": 2, "multiprocessing_context": "fork", "collate_fn": list, "timeout": 60}
    batches = list(rankwise.DataLoader(range(300_000), 50_000, **options))
    assert [index for batch in batches for index in batch] == list(range(300_000))
    loader = rankwise.DataLoader(range(100_000), 500, prefetch_factor=50, persistent_workers=True, **options)
    assert next(iter(loader)) == list(range(500))
    assert [index for batch in loader for index in batch] == list(range(100_000))


class SubclassLoader(torch.utils.data.DataLoader):
    def __iter__(self):
        yield from super().__iter__()


@pytest.mark.parametrize(
    "create_other_loader",
    [
        lambda dataset, **options: rankwise.distribute(torch.utils.data.DataLoader(dataset, **options)),
        lambda dataset, **options: rankwise.distribute(SubclassLoader(dataset, **options)),
        lambda dataset, **options: rankwise.DataLoader(dataset, sampler=DistributedSampler(dataset, 2, 0), **options),
    ],
    ids=["distribute", "subclass", "sharded sampler"],
)
def test_every_kind_of_loader_uses_transport(create_other_loader):
    batches = list(create_other_loader(ConstantRows(12), batch_size=2, num_workers=1, multiprocessing_context="fork"))
    assert_rows_match_labels(batches)
    assert not any(batch.image.is_shared() for batch in batches)


class CollatedBatches(IterableDataset):
    def __iter__(self):
        worker_id, rows = get_worker_info().id, ConstantRows(100)
        for index in range(worker_id, 10 + 30 * worker_id, 2):
            yield {"index": index}, default_collate([rows[index], rows[index + 1]])


def test_context_carries_batches_of_iterable_dataset(count_new_buffers):
    context = create_worker_context(create_loader(1, num_workers=2, multiprocessing_context="forkserver"))
    results = list(torch.utils.data.DataLoader(CollatedBatches(), None, num_workers=2, multiprocessing_context=context))
    assert sorted(metadata["index"] for metadata, _ in results) == sorted([*range(0, 10, 2), *range(1, 40, 2)])
    assert_rows_match_labels(batch for _, batch in results)
    assert 0 < count_new_buffers() <= 8


class CustomContext(multiprocessing.context.ForkContext):
    pass


def test_custom_context_is_used_unchanged():
    assert all(batch.image.is_shared() for batch in create_loader(4, multiprocessing_context=CustomContext()))


def collate_overlapping_arrays(samples):
    array = default_collate(samples).image.numpy().reshape(-1)
    return array[:-1], array[1:], torch.from_numpy(array[:-1]), torch.from_numpy(array[1:])


def test_objects_that_torch_would_separate_share_no_memory():
    for batch in create_loader(12, collate_fn=collate_overlapping_arrays):
        arrays = list(map(np.asarray, batch))
        assert not any(np.shares_memory(array, other) for index, array in enumerate(arrays) for other in arrays[:index])


def test_view_of_dataset_transfers_only_its_own_bytes():
    initial_inodes, table = set(list_buffer_sizes()), torch.arange(2_000_000).view(-1, 10)
    loader = rankwise.DataLoader(table, 2, collate_fn=list, num_workers=1, multiprocessing_context="fork")
    for step, rows in enumerate(islice(loader, 3)):
        assert torch.stack(rows).equal(table[2 * step : 2 * step + 2])
        assert max(size for inode, size in list_buffer_sizes().items() if inode not in initial_inodes) <= 1 << 16
