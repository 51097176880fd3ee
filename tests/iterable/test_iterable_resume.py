"""Saving and resuming an iterable dataset in one process."""

import json
import random
from itertools import chain, islice

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st
from support.iterable_datasets import FileDataset, SeekableDataset, ShuffleBufferDataset, run_training_loop
from support.prefetchers import prefetch_in_thread
from support.processes import TESTS_DIRECTORY

from rankwise import DataLoader, StateMismatchError


class AugmentedDataset(SeekableDataset):
    def __iter__(self):
        return (sample + torch.rand(()).item() + random.random() for sample in super().__iter__())


class LossySnapshotDataset(SeekableDataset):
    """Its state omits its buffer, as that of a shuffled Hugging Face stream does."""

    def __iter__(self):
        buffer = []
        for sample in super().__iter__():
            buffer.append(sample)
            if len(buffer) == 50:
                yield buffer.pop(sample % 50)
        yield from buffer


class UnseededDataset(FileDataset):
    def __iter__(self):
        return iter(random.SystemRandom().sample(range(1000), 1000))


class FileShufflingDataset(FileDataset):
    """Shuffles its files with a global RNG, and saves its position in that order."""

    position = 0

    def __iter__(self):
        random.shuffle(self.files)
        return SeekableDataset.__iter__(self)

    def state_dict(self):
        return {"position": self.position, "opaque": b"\xff"}

    load_state_dict = SeekableDataset.load_state_dict


class ArgumentStateDataset(SeekableDataset):
    def state_dict(self, num_samples_yielded):
        """Like litdata's."""


def save_after(loader, step_count):
    batches = run_training_loop(loader, step_count)
    return batches, json.loads(json.dumps(loader.state_dict()))


def resume(loader, state):
    loader.load_state_dict(state)
    return loader


@settings(max_examples=40)
@given(
    st.lists(st.integers(0, 30), min_size=1, max_size=5),
    st.integers(1, 4),
    st.sampled_from([None, 7]),
    st.lists(st.integers(1, 9), min_size=1, max_size=3),
    st.booleans(),
)
def test_repeated_resumes_equal_uninterrupted_epochs(file_sizes, worker_count, window_size, step_counts, drop_last):
    dataset, options = (
        ShuffleBufferDataset(*file_sizes, 3),
        {"shuffle_window_size": window_size, "drop_last": drop_last},
    )
    loader = DataLoader(dataset, 3, num_logical_workers=worker_count, seed=1, **options)
    expected = [batch for _ in range(len(step_counts) + 1) for batch in run_training_loop(loader)]
    loader, actual = DataLoader(dataset, 3, num_logical_workers=worker_count, seed=1, **options), []
    for step_count in step_counts:
        batches, state = save_after(loader, step_count)
        loader, actual = resume(DataLoader(dataset, 3, **options), state), actual + batches
    actual += run_training_loop(loader)
    assert actual == expected[: len(actual)] and len(actual) >= len(expected) / (len(step_counts) + 1)


@pytest.mark.parametrize(
    ("dataset_class", "window_size", "max_replayed_count"),
    [(SeekableDataset, None, 6000), (SeekableDataset, 500, 6000), (AugmentedDataset, None, 6000)],
)
def test_stateful_dataset_resumes_without_reading_epoch_again(dataset_class, window_size, max_replayed_count):
    def create_loader():
        return DataLoader(
            dataset_class(9000, 9000), 100, num_logical_workers=2, shuffle_window_size=window_size, seed=3
        )

    expected, (_, state) = run_training_loop(create_loader()), save_after(create_loader(), 171)
    SeekableDataset.read_count = 0
    assert run_training_loop(resume(create_loader(), state)) == expected[171:]
    assert SeekableDataset.read_count < 900 + max_replayed_count


def test_snapshot_that_omits_buffer_falls_back_to_replay(caplog):
    expected = run_training_loop(DataLoader(LossySnapshotDataset(6000), 100))
    _, state = save_after(DataLoader(LossySnapshotDataset(6000), 100), 55)
    assert run_training_loop(resume(DataLoader(LossySnapshotDataset(6000), 100), state)) == expected[55:]
    assert "reads its first 5500 samples again" in caplog.text


@pytest.mark.parametrize("seed", range(6))
def test_files_shuffled_with_global_rng_resume_in_same_order_from_snapshot(seed, caplog):
    def create_loader():
        return DataLoader(FileShufflingDataset(4000, 4000, 4000), 500, seed=seed)

    expected, (_, state) = run_training_loop(create_loader()), save_after(create_loader(), 5)
    assert run_training_loop(resume(create_loader(), state)) == expected[5:]
    assert "samples again" not in caplog.text


def test_state_dict_that_raises_falls_back_to_replay():
    with pytest.warns(UserWarning, match="a resume will read the epoch again"):
        _, state = save_after(DataLoader(ArgumentStateDataset(3000), 500), 5)
        assert run_training_loop(resume(DataLoader(ArgumentStateDataset(3000), 500), state)) == [[*range(2500, 3000)]]


def test_batch_size_may_change_at_resume():
    first, state = save_after(DataLoader(ShuffleBufferDataset(31, 20), 4, num_logical_workers=2), 5)
    second = run_training_loop(resume(DataLoader(ShuffleBufferDataset(31, 20), 7), state))
    assert sorted(chain(*first, *second)) == list(range(51)) and len(second[0]) == 7


def test_explicit_worker_count_applies_from_next_epoch():
    _, state = save_after(DataLoader(FileDataset(2, 2), 1, num_logical_workers=2), 2)
    loader = resume(DataLoader(FileDataset(2, 2), 1, num_logical_workers=1), state)
    assert [run_training_loop(loader), run_training_loop(loader)] == [[[1], [3]], [[0], [1], [2], [3]]]


@pytest.mark.parametrize(
    ("dataset", "new_dataset", "options", "message"),
    [
        (UnseededDataset(), UnseededDataset(), {}, "now yields other samples"),
        (FileDataset(20, 20), FileDataset(9, 20), {}, "now yields other samples"),
        (FileDataset(20, 20), FileDataset(20, 20), {"shuffle_window_size": 4}, "shuffle_window_size=None, but got 4"),
    ],
)
def test_resume_raises_if_data_cannot_be_reproduced(dataset, new_dataset, options, message):
    _, state = save_after(DataLoader(dataset, 2, num_logical_workers=2), 5)
    loader = resume(DataLoader(new_dataset, 2, **options), state)
    with pytest.raises(StateMismatchError, match=message):
        run_training_loop(loader)
    loader.set_epoch(1)
    assert run_training_loop(loader)


def test_damaged_or_map_style_state_is_refused():
    loader = DataLoader(FileDataset(20), 2)
    _, state = save_after(loader, 5)
    damaged_state = state | {"sampler_states": [state["sampler_states"][0].replace("10", "12")]}
    for other_state in (damaged_state, DataLoader(range(20), 2).state_dict()):
        with pytest.raises(StateMismatchError):
            loader.load_state_dict(other_state)


def test_load_inside_loop_continues_from_state():
    loader, batches, state = DataLoader(FileDataset(6), None), [], None
    for batch in loader:
        batches.append(batch)
        state = loader.state_dict() if batch == 1 else state
        if len(batches) == 4:
            loader.load_state_dict(state)
    assert batches == [0, 1, 2, 3, 2, 3, 4, 5]


def test_state_follows_tracked_prefetcher():
    loader = DataLoader(SeekableDataset(3000, 2000), 50, num_workers=2, multiprocessing_context="fork")
    batches, states = [], []
    for batch in loader.track(prefetch_in_thread(loader, 20)):
        batches.append(batch.tolist())
        states.append(loader.state_dict())
    for step_count in (1, 2, 47, 85, 100):
        resumed_loader = resume(DataLoader(SeekableDataset(3000, 2000), 50), states[step_count - 1])
        resumed_loader.set_epoch(0)
        assert run_training_loop(resumed_loader) == batches[step_count:]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_state_survives_distributed_checkpoint(tmp_path):
    loader = DataLoader(SeekableDataset(3000, 2000), 100, num_logical_workers=2)
    iterator = iter(loader)
    list(islice(iterator, 45))
    dcp.save({"loader": loader}, checkpoint_id=tmp_path)
    resumed_loader = DataLoader(SeekableDataset(3000, 2000), 100)
    dcp.load({"loader": resumed_loader}, checkpoint_id=tmp_path)
    assert run_training_loop(resumed_loader) == [batch.tolist() for batch in iterator]


def create_pinned_loader():
    return DataLoader(AugmentedDataset(2600, 2400), 100, num_logical_workers=2, shuffle_window_size=250, seed=5)


def test_pinned_state_resumes_same_samples_from_its_snapshots():
    pinned = json.loads((TESTS_DIRECTORY / "data" / "iterable_state_format_3.json").read_text())
    SeekableDataset.read_count = 0
    batches = run_training_loop(resume(create_pinned_loader(), pinned["state"]))
    assert [batch[0] for batch in batches] == pinned["first_samples"]
    assert SeekableDataset.read_count < 4000
