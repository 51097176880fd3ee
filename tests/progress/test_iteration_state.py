"""The position of the training loop, with several open iterations and with prefetchers."""

import gc
import time
import weakref
from itertools import batched, chain, islice, repeat

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.fake_samplers import Shuffler
from support.prefetchers import MultiEpochLoader, prefetch_in_thread, prefetch_one_batch
from support.simulation import flatten_batches

from rankwise import DataLoader, DistributedSamplerWrapper, RankwiseError


def create_loader(**options):
    return DataLoader(range(40), 4, shuffle=True, seed=1, **options)


def read_after_resume(state):
    """Return the samples of the first iteration of a new loader that has loaded `state`."""
    loader = create_loader()
    loader.load_state_dict(state)
    return flatten_batches(loader)


def test_completed_epoch_stays_completed_after_resume():
    loader, resumed_loader = create_loader(), create_loader()
    loader.set_epoch(0)
    flatten_batches(loader)
    resumed_loader.load_state_dict(loader.state_dict())
    resumed_loader.set_epoch(0)
    assert flatten_batches(resumed_loader) == []
    assert read_after_resume(resumed_loader.state_dict()) == read_after_resume(loader.state_dict())


def start_iteration(loader):
    """Read one batch and return the open iterator."""
    iterator = iter(loader)
    next(iterator)
    return iterator


@pytest.mark.parametrize(
    ("iterate_again", "may_raise"),
    [(iter, False), (start_iteration, False), (lambda loader: list(islice(loader, 2)), True), (list, True)],
)
def test_state_dict_after_nested_iteration_is_correct_or_raises(iterate_again, may_raise):
    loader = create_loader()
    for step, _ in enumerate(loader):
        if step == 2:
            _keep_alive = iterate_again(loader)
            try:
                state = loader.state_dict()
            except RankwiseError:
                assert may_raise
                return
            break
    assert read_after_resume(state) == flatten_batches(create_loader())[12:]


class SlowSampleDataset:
    def __len__(self):
        return 40

    def __getitem__(self, index):
        time.sleep(0.5 * (index == 8))
        return index


def test_worker_timeout_does_not_advance_position():
    loader = DataLoader(SlowSampleDataset(), 4, num_workers=1, timeout=0.3)
    iterator, samples = iter(loader), []
    while len(samples) < 16:
        try:
            samples += next(iterator).tolist()
        except RuntimeError as error:
            assert "timed out" in str(error)
    assert loader.state_dict()["position"] == 16


def test_multi_epoch_loader_subclass_reshuffles_each_epoch():
    loader = MultiEpochLoader(range(40), batch_size=4, shuffle=True)
    assert len({tuple(flatten_batches(loader)) for _ in range(6)}) == 6
    loader, reference_loader = MultiEpochLoader(range(40), 4, True, num_workers=1, seed=1), create_loader()
    assert [flatten_batches(loader), flatten_batches(islice(loader, 9))] == [
        flatten_batches(reference_loader),
        flatten_batches(islice(reference_loader, 9)),
    ]
    assert loader.state_dict() == reference_loader.state_dict()
    loader_ref = weakref.ref(loader)
    del loader
    assert loader_ref() is None  # As in torch, the workers exit without waiting for a garbage collection.


def test_sampler_and_batch_sampler_attributes_have_torch_semantics():
    loader = DataLoader(range(1000), 32, shuffle=True, num_replicas=2, rank=0)
    assert abs(len(loader.sampler) - len(flatten_batches(loader))) <= 1  # As in total_loss / len(loader.sampler).
    assert (loader.batch_sampler.batch_size, loader.batch_sampler.drop_last) == (32, False)
    assert isinstance(next(iter(loader.sampler)), int)


@pytest.mark.parametrize("prefetch", [prefetch_one_batch, prefetch_in_thread])
def test_track_reports_training_loop_position_behind_prefetcher(prefetch):
    loader, samples = create_loader(), []
    for batch in islice(loader.track(prefetch(loader)), 3):
        samples += batch.tolist()
        time.sleep(0.05)
        assert list(loader.indices) == batch.tolist()
        state = loader.state_dict()
    assert samples + read_after_resume(state) == flatten_batches(create_loader())


def test_state_dict_behind_untracked_prefetch_thread_is_correct_or_raises():
    loader = create_loader()
    try:
        for _ in islice(prefetch_in_thread(loader), 3):
            time.sleep(0.05)
            state = loader.state_dict()
    except RankwiseError as error:
        assert "track" in str(error)
    else:
        assert read_after_resume(state) == flatten_batches(create_loader())[12:]


class RangeSampler:
    def __iter__(self):
        return iter(range(40))

    def __len__(self):
        return 40


def test_mask_behind_untracked_prefetcher_is_correct_or_raises():
    samples = []
    try:
        for rank in range(3):
            loader = DataLoader(range(40), 4, sampler=RangeSampler(), num_replicas=3, rank=rank)
            samples += flatten_batches(batch[loader.mask] for batch in prefetch_one_batch(loader))
    except RankwiseError as error:
        assert "track" in str(error)
    else:
        assert sorted(samples) == list(range(40))


@pytest.mark.slow
def test_subclass_of_accelerate_batch_sampler_shard_shards_once():
    from accelerate.data_loader import BatchSamplerShard

    class CustomShard(BatchSamplerShard):
        pass

    samples = []
    for rank in range(2):
        batch_sampler = torch.utils.data.BatchSampler(DistributedSamplerWrapper(range(40), 2, rank), 2, False)
        loader = torch.utils.data.DataLoader(range(40), batch_sampler=CustomShard(batch_sampler, 2, rank))
        samples += flatten_batches(loader)
    assert sorted(samples) == list(range(40))


@pytest.mark.parametrize("iterate_again", [list, start_iteration, lambda loader: next(iter(loader))])
@pytest.mark.parametrize("worker_options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_training_loop_continues_after_nested_iteration(iterate_again, worker_options):
    loader, reference_loader, samples = create_loader(**worker_options), create_loader(), []
    for step, batch in enumerate(loader):
        samples += batch.tolist()
        if step == 2:
            _keep_alive = iterate_again(loader)
        elif step > 2:
            assert loader.indices == batch.tolist()
            remaining_samples = read_after_resume(loader.state_dict())[: 40 - len(samples)]
            assert samples + remaining_samples == flatten_batches(create_loader())
    assert [samples, flatten_batches(loader)] == [flatten_batches(reference_loader), flatten_batches(reference_loader)]


def test_single_batch_iteration_before_break_does_not_change_position():
    loader = create_loader()
    for step, _ in enumerate(loader):
        if step == 2:
            next(iter(loader))
            break
    assert loader.state_dict()["position"] == 12


def test_state_dict_with_two_open_iterations_raises_until_one_is_deleted():
    loader = create_loader()
    older_iterator, newer_iterator = iter(loader), iter(loader)
    list(islice(older_iterator, 2)), list(islice(newer_iterator, 3))
    with pytest.raises(RankwiseError, match="not clear which is the training loop"):
        loader.state_dict()
    del older_iterator
    assert (loader.state_dict()["epoch"], loader.state_dict()["position"]) == (1, 12)


@pytest.mark.parametrize("depth", [1, 25])
def test_track_resumes_exactly_with_cross_epoch_prefetch_thread(depth):
    def create_shuffler_loader():
        return DataLoader(range(40), 4, sampler=Shuffler(40, "held numpy"), seed=1)

    loader, reference_loader = create_shuffler_loader(), create_shuffler_loader()
    expected = flatten_batches(islice(chain.from_iterable(repeat(reference_loader)), 50))
    batches = prefetch_in_thread(chain.from_iterable(repeat(loader)), depth)
    for step, batch in enumerate(islice(loader.track(batches), 24), 1):
        resumed_loader = create_shuffler_loader()
        resumed_loader.load_state_dict(loader.state_dict())
        assert loader.indices == batch.tolist() == expected[4 * step - 4 : 4 * step]
        assert flatten_batches(islice(resumed_loader, 1)) == expected[4 * step : 4 * step + 4]


@pytest.mark.parametrize("prefetch", [prefetch_one_batch, prefetch_in_thread])
def test_track_per_epoch_with_breaks_matches_loader_without_prefetcher(prefetch):
    loader, reference_loader = create_loader(), create_loader()
    for step_count in (3, None, 9, None):
        samples = flatten_batches(islice(loader.track(prefetch(loader)), step_count))
        assert samples == flatten_batches(islice(reference_loader, step_count))
        assert loader.state_dict() == reference_loader.state_dict()
        assert loader.gather([torch.tensor(batch) for batch in batched(samples, 4)]).tolist() == samples


def test_track_rejects_iterable_that_duplicates_batches():
    loader = create_loader()
    with pytest.raises(RankwiseError, match="each of this loader's batches once"):
        list(loader.track(batch for batch in loader for _ in range(2)))


@settings(max_examples=settings.default.max_examples // 3)
@given(
    st.integers(0, 60),
    st.integers(1, 5),
    st.integers(1, 7),
    st.sampled_from([{}, {"tail": "uneven"}, {"tail": "drop"}, {"drop_last": True}]),
    st.sampled_from([{}, {"layout": "contiguous"}, {"layout": "balanced", "cost": sum}, {"split_batches": True}]),
    st.booleans(),
)
def test_sampler_length_equals_sample_count_of_rank(
    dataset_size, world_size, batch_size, tail_options, layout_options, uses_torch_sampler
):
    options = layout_options if "split_batches" in layout_options else tail_options | layout_options
    for rank in range(world_size):
        sampler = None if uses_torch_sampler else Shuffler(dataset_size)
        loader = DataLoader(
            range(dataset_size), batch_size, sampler=sampler, num_replicas=world_size, rank=rank, **options
        )
        assert len(loader.sampler) == len(flatten_batches(loader)) == len(list(loader.sampler))


def test_loader_sampler_forwards_attributes_to_user_sampler():
    sampler = torch.utils.data.WeightedRandomSampler([1, 0], 4)
    loader = DataLoader(range(2), 2, sampler=sampler)
    loader.sampler.weights = loader.sampler.weights.flip(0)
    assert (sampler.weights.tolist(), flatten_batches(loader)) == ([0, 1], [1] * 4)
    assert isinstance(loader.batch_sampler, torch.utils.data.BatchSampler)
    assert loader.batch_sampler.sampler is loader.sampler


@pytest.mark.parametrize("options", [{"shuffle": True}, {"sampler": Shuffler(40)}])
def test_del_loader_mid_iteration_frees_dataset_without_gc(options):
    class ListDataset(list):
        """Supports weak references, unlike `list`."""

    gc.disable()
    try:
        dataset = ListDataset(range(40))
        loader, dataset_ref = DataLoader(dataset, 4, **options), weakref.ref(dataset)
        list(islice(loader, 3)), list(islice(loader, 3))
        iteration_ref = weakref.ref(loader._coordinator.live.epochs.get_primary_iteration())
        del loader, dataset
        assert (dataset_ref(), iteration_ref()) == (None, None)
    finally:
        gc.enable()
