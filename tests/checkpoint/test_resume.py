"""The samples before `state_dict()` and after `load_state_dict()` equal an uninterrupted epoch, at any world size."""

import json
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.fake_samplers import ClassStateSampler, ListSampler, RaggedBatchSampler, SavedCounting, Shuffler
from support.simulation import create_rank_loaders, flatten_batches, interleave_ranks, read_unpadded_batches
from torch.utils.data import BatchSampler, RandomSampler

import rankwise
from rankwise import DataLoader, DistributedSampler, DistributedSamplerWrapper, RankwiseError, StateMismatchError

SAMPLER_OPTIONS = {
    "shuffle": lambda size: {"shuffle": True},
    "numpy": lambda size: {"sampler": Shuffler(size)},
    "seeded": lambda size: {"sampler": rankwise.ShuffleSampler(size)},
    "batches": lambda size: {"batch_sampler": RaggedBatchSampler(size, [size // 2 + 1, size // 3 + 1])},
    "tokens": lambda size: {"batch_sampler": rankwise.TokenBatchSampler(np.arange(size) % 9, 12, packed=True)},
}
# (world_size, batch_size, step_count) of one attempt. With step_count=None, it completes the epoch.
ATTEMPTS = st.tuples(st.integers(1, 4), st.integers(1, 4), st.integers(0, 9) | st.integers(60, 70) | st.none())


@given(
    st.integers(2, 40) | st.integers(200, 400),
    st.sampled_from(list(SAMPLER_OPTIONS)),
    st.sampled_from([{}, {"tail": "uneven"}, {"split_batches": True}, {"layout": "balanced"}]),
    st.lists(ATTEMPTS, min_size=1, max_size=7),
    st.booleans(),
)
@pytest.mark.slow
def test_any_sequence_of_resumes_yields_each_sample_once(dataset_size, sampler_name, options, attempts, sets_epoch):
    options = {**options, "cost": np.arange(dataset_size) * 7 % 11} if "layout" in options else options
    state, samples_by_epoch = None, {}
    for world_size, batch_size, step_count in [*attempts, (2, 2, None)]:
        sampler_options = SAMPLER_OPTIONS[sampler_name](dataset_size)
        if "batch_sampler" not in sampler_options:
            sampler_options["batch_size"] = batch_size
        loaders = create_rank_loaders(dataset_size, world_size, **options, **sampler_options)
        for loader in loaders:
            if state:
                loader.load_state_dict(json.loads(json.dumps(state)))
                assert loader.state_dict() == state
            if sets_epoch:
                loader.set_epoch(loader.epoch)
        epoch = loaders[0].epoch
        samples_by_epoch.setdefault(epoch, []).extend(
            flatten_batches(interleave_ranks([read_unpadded_batches(loader, step_count) for loader in loaders]))
        )
        state = loaders[0].state_dict()
        assert "tail" in options or all(loader.state_dict() == state for loader in loaders)
    assert list(samples_by_epoch) == list(range(len(samples_by_epoch)))
    [uninterrupted_loader] = create_rank_loaders(dataset_size, 1, **SAMPLER_OPTIONS[sampler_name](dataset_size))
    for samples in samples_by_epoch.values():
        assert sorted(samples) == list(range(dataset_size))
        assert "layout" in options or samples == flatten_batches(uninterrupted_loader)


@pytest.mark.slow
@given(st.integers(8, 60), st.integers(1, 4), st.integers(1, 4), st.integers(0, 12), st.data())
def test_every_layout_resumes_at_same_world_size(dataset_size, world_size, batch_size, step_count, data):
    options = data.draw(
        st.sampled_from([{"layout": "contiguous"}, {"layout": "node_local"}, {"layout": "balanced", "cost": len}, {}])
    )
    options |= data.draw(st.sampled_from([{}, {"tail": "drop"}, {"tail": "uneven"}, {"drop_last": True}]))
    options |= SAMPLER_OPTIONS[data.draw(st.sampled_from(["shuffle", "numpy"]))](dataset_size)
    uninterrupted_loaders, loaders, resumed_loaders = (
        create_rank_loaders(dataset_size, world_size, batch_size=batch_size, **options) for _ in range(3)
    )
    consumed_by_rank = [list(islice(loader, step_count)) for loader in loaders]
    for uninterrupted_loader, consumed_batches, resumed_loader in zip(
        uninterrupted_loaders, consumed_by_rank, resumed_loaders, strict=True
    ):
        resumed_loader.load_state_dict(loaders[0].state_dict())
        resumed_loader.set_epoch(0)
        assert len(resumed_loader) == len(uninterrupted_loader)
        assert consumed_batches + list(resumed_loader) == list(uninterrupted_loader)


def create_torchdata_loader(*args, **kwargs):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(*args, **kwargs)


def create_pipeline(loader_type, num_workers, world_size=2, rank=1):
    """Return a loader, the object to call `state_dict` on, and the object to call `set_epoch` on."""
    options = {"num_workers": num_workers, "collate_fn": list}
    if loader_type == "rankwise":
        loader = DataLoader(range(20), 2, sampler=Shuffler(20), num_replicas=world_size, rank=rank, **options)
        return loader, loader, loader
    is_batched, is_torchdata = "batches" in loader_type, "torchdata" in loader_type
    user_sampler = BatchSampler(Shuffler(20), 2, False) if is_batched else Shuffler(20)
    sampler = DistributedSamplerWrapper(user_sampler, world_size, rank)
    options |= {"batch_sampler": sampler} if is_batched else {"sampler": sampler, "batch_size": 2}
    loader = (create_torchdata_loader if is_torchdata else torch.utils.data.DataLoader)(range(20), **options)
    return loader, loader if is_torchdata else sampler, sampler


@pytest.mark.parametrize("num_workers", [0, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("sets_epoch", [False, True])
@pytest.mark.parametrize("loader_type", ["rankwise", "torch", "torch batches", "torchdata", "torchdata batches"])
@pytest.mark.slow
def test_state_saved_after_any_step_resumes_exactly(loader_type, sets_epoch, num_workers):
    def iter_steps(loader, epoch_owner, epochs):
        """Yield (epoch, batch) for each step, and (next epoch, None) after each epoch."""
        for epoch in epochs:
            if sets_epoch:
                epoch_owner.set_epoch(epoch)
            for batch in loader:
                yield epoch, batch
            yield epoch + 1, None

    loader, state_owner, epoch_owner = create_pipeline(loader_type, num_workers)
    history = [(epoch, batch, state_owner.state_dict()) for epoch, batch in iter_steps(loader, epoch_owner, range(3))]
    for save_index in range(5, 12):
        saved_epoch, _, state = history[save_index]
        loader, state_owner, epoch_owner = create_pipeline(loader_type, num_workers)
        state_owner.load_state_dict(state)
        expected = [batch for _, batch, _ in history[save_index + 1 :] if batch]
        resumed_batches = (batch for _, batch in iter_steps(loader, epoch_owner, range(saved_epoch, 3)) if batch)
        assert list(islice(resumed_batches, len(expected))) == expected


@pytest.mark.slow
@pytest.mark.parametrize("num_workers", [0, 1])
def test_torchdata_loader_resumes_at_different_world_size(num_workers):
    loaders = [create_pipeline("torchdata batches", num_workers, 2, rank)[0] for rank in range(2)]
    consumed_batches = interleave_ranks([list(islice(loader, 2)) for loader in loaders])
    resumed_loaders = [create_pipeline("torchdata batches", num_workers, 3, rank)[0] for rank in range(3)]
    for loader in resumed_loaders:
        loader.load_state_dict(loaders[0].state_dict())
    remaining_batches = interleave_ranks([list(loader) for loader in resumed_loaders])
    assert consumed_batches + remaining_batches == list(create_pipeline("rankwise", 0, 1, 0)[0])


def test_torchdata_resumes_sampler_subclass_that_overrides_iter():
    class StridedSampler(DistributedSampler):
        def __iter__(self):
            return iter(range(self.rank, len(self.dataset), self.num_replicas))

    loader, resumed_loader = (
        create_torchdata_loader(range(8), sampler=StridedSampler(range(8), 2, 1)) for _ in range(2)
    )
    consumed_samples = flatten_batches(islice(loader, 2))
    resumed_loader.load_state_dict(loader.state_dict())
    assert consumed_samples + flatten_batches(resumed_loader) == [1, 3, 5, 7]


def test_state_dict_raises_mid_iteration_under_unknown_batch_sampler():
    class CustomBatchSampler(BatchSampler):
        pass

    sampler = DistributedSampler(40)
    iterator = iter(torch.utils.data.DataLoader(range(40), batch_sampler=CustomBatchSampler(sampler, 2, False)))
    next(iterator)
    with pytest.raises(RankwiseError, match="CustomBatchSampler reads ahead"):
        sampler.state_dict()
    list(iterator)
    assert sampler.state_dict()["done"]


def test_state_of_one_rank_resumes_on_two_ranks():
    [loader], resumed_loaders = create_rank_loaders(16, 1, batch_size=4), create_rank_loaders(16, 2, batch_size=4)
    next(iter(loader))
    for resumed_loader in resumed_loaders:
        resumed_loader.load_state_dict(loader.state_dict())
    assert [next(iter(resumed_loader)) for resumed_loader in resumed_loaders] == [[4, 5, 6, 7], [8, 9, 10, 11]]


def test_resume_does_not_load_skipped_samples():
    class RecordingDataset(list):
        def __getitem__(self, index):
            loaded_indices.append(index)
            return index

    loaded_indices = []
    loader = DataLoader(range(10_010), shuffle=True, collate_fn=list)
    consumed_samples = flatten_batches(islice(loader, 10_000))
    resumed_loader = DataLoader(RecordingDataset(range(10_010)), shuffle=True)
    resumed_loader.load_state_dict(loader.state_dict())
    assert flatten_batches(resumed_loader) == loaded_indices
    assert sorted(consumed_samples + loaded_indices) == list(range(10_010))


def create_state(sampler, epoch_count, step_count):
    """Return the state of a loader after `epoch_count` epochs and `step_count` steps."""
    loader = DataLoader(range(99), 2, sampler=sampler)
    for _ in range(epoch_count):
        list(loader)
    read_unpadded_batches(loader, step_count)
    return loader.state_dict()


@pytest.mark.parametrize(
    ("step_count", "epoch", "first_index"), [(0, None, 16), (1, None, 18), (4, None, 24), (2, 3, 24)]
)
def test_resume_restores_state_dict_of_user_sampler(step_count, epoch, first_index):
    loader = DataLoader(range(99), 2, sampler=SavedCounting())
    loader.load_state_dict(create_state(SavedCounting(), 2, step_count))
    if epoch:
        loader.set_epoch(epoch)
    next(iter(loader))
    next_epoch_first_index = first_index // 8 * 8 + 8
    assert flatten_batches(loader) == list(range(first_index, next_epoch_first_index))
    assert flatten_batches(loader)[0] == next_epoch_first_index


def test_resume_raises_if_sampler_state_is_in_class_attribute():
    loader = DataLoader(range(99), 2, sampler=ClassStateSampler())
    initial_state = loader.state_dict()
    loader.load_state_dict(create_state(ClassStateSampler(), 2, 1))
    with pytest.raises(StateMismatchError, match="needs state_dict and load_state_dict"):
        list(loader)
    assert loader.state_dict() == initial_state


@pytest.mark.parametrize(("explicit_epoch", "expected_cursor"), [(None, (2, 6)), (0, (2, 6)), (2, (2, 6)), (3, (3, 0))])
@pytest.mark.parametrize("sets_epoch_first", [True, False])
def test_set_epoch_overrides_loaded_state_only_with_later_epoch(explicit_epoch, expected_cursor, sets_epoch_first):
    loader = DataLoader(range(99), 2, sampler=Shuffler(20))
    calls = [
        lambda: explicit_epoch is None or loader.set_epoch(explicit_epoch),
        lambda: loader.load_state_dict(create_state(Shuffler(20), 2, 3)),
    ]
    for call in calls if sets_epoch_first else reversed(calls):
        call()
    assert (loader.epoch, 20 - len(flatten_batches(loader))) == expected_cursor


def test_loading_earlier_state_into_same_loader_rolls_back_epoch():
    loader = DataLoader(range(20), 2, shuffle=True)
    loader.set_epoch(1)
    iterator = iter(loader)
    next(iterator)
    state, expected = loader.state_dict(), flatten_batches(iterator)
    loader.set_epoch(2)
    list(loader)
    loader.load_state_dict(state)
    assert flatten_batches(loader) == expected


def test_resumed_iteration_does_not_advance_global_rng():
    loader, resumed_loader = (DataLoader(range(20), 2, shuffle=True) for _ in range(2))
    next(iter(loader))
    resumed_loader.load_state_dict(loader.state_dict())
    rng_state = torch.get_rng_state()
    list(resumed_loader)
    assert torch.equal(rng_state, torch.get_rng_state())


@pytest.mark.parametrize("layout", ["contiguous", "node_local"])
def test_fixed_layouts_change_world_size_only_between_epochs(layout):
    loader, resumed_loader = (
        create_rank_loaders(24, world_size, shuffle=True, layout=layout)[0] for world_size in (2, 3)
    )
    iterator = iter(loader)
    next(iterator)
    resumed_loader.load_state_dict(loader.state_dict())
    with pytest.raises(StateMismatchError, match="cannot be resized within an epoch"):
        list(resumed_loader)
    list(iterator)
    resumed_loader.load_state_dict(loader.state_dict())
    assert (resumed_loader.epoch, len(list(resumed_loader))) == (1, 8)


def test_resume_raises_if_index_stream_changed():
    weights = torch.ones(1000, dtype=torch.float64)
    changed_weights = weights.clone()
    changed_weights[-1] = 1.001
    sampler_pairs = [
        [torch.utils.data.WeightedRandomSampler(values, 50) for values in (weights, changed_weights)],
        [RandomSampler(range(50), num_samples=num_samples) for num_samples in (50, 40)],
        [ListSampler(range(size), reported_length=50) for size in (50, 20)],
    ]
    for sampler, changed_sampler in sampler_pairs:
        wrapper, resumed_wrapper = DistributedSamplerWrapper(sampler), DistributedSamplerWrapper(changed_sampler)
        list(islice(wrapper, 30))
        resumed_wrapper.load_state_dict(wrapper.state_dict())
        with pytest.raises(StateMismatchError, match="as the saving run did"):
            list(resumed_wrapper)


def test_sampler_whose_state_dict_copies_all_attributes_resumes():
    class StateDictBatchSampler(RaggedBatchSampler):
        def state_dict(self):
            return dict(vars(self))

        def load_state_dict(self, state):
            vars(self).update(state)

    loader, resumed_loader = (
        DataLoader(range(20), batch_sampler=StateDictBatchSampler(20, [5, 7, 4])) for _ in range(2)
    )
    read_unpadded_batches(loader, 2)
    resumed_loader.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    assert [len(read_unpadded_batches(resumed_loader)) for _ in range(3)] == [3, 7, 4]


def test_len_with_node_local_layout_does_not_change_saved_sampler_state():
    loader = DataLoader(range(99), sampler=SavedCounting(), layout="node_local")
    len(loader)
    assert loader.state_dict()["sampler_states"] == [{"passes": 0}]
