"""skip_steps and num_remaining_steps. The reference is a loop that reads the skipped batches and ignores them."""

import pickle
from itertools import chain, islice, repeat

import pytest
import torch
import torch.distributed as dist
from hypothesis import assume, given
from hypothesis import strategies as st
from support import sampler_catalog
from support.fake_samplers import ListSampler, Shuffler, UnsizedSampler
from support.prefetchers import MultiEpochLoader, prefetch_in_thread, prefetch_one_batch
from support.processes import run_on_ranks
from support.sampler_catalog import SIZE
from support.simulation import flatten_batches

from rankwise import DataLoader, RanksDisagreeError, RankwiseError, StateMismatchError, WeightedSampler
from rankwise.dataloader import step_skipping


class CountingDataset:
    def __init__(self, size):
        self.size, self.load_count = size, 0

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.load_count += 1
        return index


class RandomValueDataset(CountingDataset):
    def __getitem__(self, index):
        return int(torch.randint(1 << 30, ()))


@pytest.mark.parametrize("options", [{"shuffle": True}, {"sampler": Shuffler(100)}])
def test_skipped_samples_are_not_loaded(options):
    def create_loader(dataset):
        return DataLoader(dataset, 5, seed=1, num_replicas=2, rank=1, **options)

    expected, actual = [batch.tolist() for batch in create_loader(range(100))], []
    loader = create_loader(CountingDataset(100))
    for batch in loader:
        actual.append(batch.tolist())
        if len(actual) == 2:
            loader.skip_steps(5)
            assert (loader.num_remaining_steps, loader.state_dict()["position"]) == (3, 70)
    assert (actual, loader.dataset.load_count) == (expected[:2] + expected[7:], 25)


SAMPLER_FACTORIES = [
    *(cls for cls in sampler_catalog.DETERMINISTIC_SAMPLERS if cls not in sampler_catalog.INFINITE_SAMPLERS),
    *sampler_catalog.RANDOM_SAMPLERS,
    sampler_catalog.Milestone,
    sampler_catalog.Offset,
    lambda: torch.utils.data.RandomSampler(range(SIZE)),
    lambda: WeightedSampler(range(1, SIZE + 1)),
]
LOADER_OPTIONS = [
    {},
    {"tail": "drop"},
    {"tail": "uneven"},
    {"split_batches": True},
    {"layout": "balanced", "cost": range(SIZE)},
    {"layout": "node_local"},
]


def read_step(loader, batch):
    return batch, loader.indices, loader.mask.tolist()


@pytest.mark.slow
@given(
    create_sampler=st.sampled_from(SAMPLER_FACTORIES),
    options=st.sampled_from(LOADER_OPTIONS),
    rank=st.integers(0, 2),
    # By the number of batches that the loop has received in the first epoch: the arguments of the calls.
    skips=st.dictionaries(st.integers(0, 4), st.lists(st.integers(0, 6), min_size=1, max_size=2), min_size=1),
    sets_epoch=st.booleans(),
)
def test_skip_equals_ignoring_batches_and_its_state_resumes(create_sampler, options, rank, skips, sets_epoch):
    def create_loader():
        sampler = create_sampler()
        return DataLoader(range(SIZE), 2, sampler=sampler, num_replicas=3, rank=rank, collate_fn=list, **options)

    def read_epoch(loader, epoch):
        if sets_epoch:
            loader.set_epoch(epoch)
        return [read_step(loader, batch) for batch in loader]

    def apply_skips(batch_count):
        for step_count in skips.get(batch_count, ()):
            loader.skip_steps(step_count)
            del remaining[:step_count]
            assert loader.num_remaining_steps in (len(remaining), None)
            checkpoints.append((loader.state_dict(), remaining.copy()))

    is_node_local = options.get("layout") == "node_local"
    assume(not is_node_local or create_sampler is not sampler_catalog.LossDrivenSampler)  # It omits a local rank.
    reference, loader, checkpoints = create_loader(), create_loader(), []
    remaining, next_epoch = read_epoch(reference, 0), read_epoch(reference, 1)
    if is_node_local:  # It needs `len` after set_epoch, to count a stateful sampler's steps during the iteration.
        loader.set_epoch(0) if sets_epoch else None
        assert loader.num_remaining_steps is None or len(loader) == len(remaining)
    apply_skips(0)
    if sets_epoch and not is_node_local:
        loader.set_epoch(0)
    for batch_count, batch in enumerate(loader, 1):
        assert read_step(loader, batch) == remaining.pop(0)
        apply_skips(batch_count)
    assert not remaining
    checkpoints.append((loader.state_dict(), []))
    assert read_epoch(loader, 1) == next_epoch
    for state, expected in checkpoints[-2:]:
        loader = create_loader()
        loader.load_state_dict(state)
        assert (read_epoch(loader, 0) if loader.epoch == 0 else []) == expected
        assert read_epoch(loader, 1) == next_epoch


@pytest.mark.parametrize("cls", sampler_catalog.INFINITE_SAMPLERS)
def test_skip_continues_sampler_that_cannot_be_rewound(cls):
    expected = flatten_batches(islice(DataLoader(range(SIZE), sampler=cls()), 1003))[1000:]
    loader = DataLoader(range(SIZE), sampler=cls())
    loader.skip_steps(1000)
    assert loader.num_remaining_steps is None
    assert flatten_batches(islice(loader, 3)) == expected


@pytest.mark.parametrize("cls", [sampler_catalog.Hidden, sampler_catalog.StatelessSampler])
def test_skip_after_load_applies_to_loop_that_sets_epoch(cls):
    reference, loader = (DataLoader(range(SIZE), 4, sampler=cls()) for _ in range(2))
    list(reference)
    batches = iter(reference)
    list(islice(batches, 3))
    loader.load_state_dict(reference.state_dict())
    assert loader.num_remaining_steps in (9, None)
    loader.skip_steps(4)
    loader.set_epoch(loader.epoch)
    assert flatten_batches(loader) == flatten_batches(batches)[16:]


def test_training_loop_update_after_skip_is_saved():
    def create_loader():
        return DataLoader(range(SIZE), 4, sampler=sampler_catalog.LossDrivenSampler())

    loader, resumed = create_loader(), create_loader()
    batch = next(batches := iter(loader))
    loader.skip_steps(2)
    loader.sampler.update(batch.tolist())
    resumed.load_state_dict(loader.state_dict())
    assert flatten_batches(resumed) == flatten_batches(batches)


@pytest.mark.filterwarnings("ignore:batch_size=6 applies")
def test_skip_survives_single_batch_iteration_pickling_and_new_batch_size():
    loader = DataLoader(range(20), 2, sampler=ListSampler(range(20)))
    loader.skip_steps(3)
    assert flatten_batches(pickle.loads(pickle.dumps(loader))) == list(range(6, 20))
    assert next(iter(loader)).tolist() == [6, 7]
    loader.skip_steps(1)
    loader.batch_sampler.batch_size = 6
    assert [batch.tolist() for batch in loader] == [[*range(8, 14)], [*range(14, 20)]]


@pytest.mark.filterwarnings("error")
def test_skip_applies_to_training_loop_that_also_takes_single_batches():
    loader, actual = DataLoader(range(20), sampler=ListSampler(range(20))), []
    for batch in loader:
        actual += batch.tolist()
        next(iter(loader))
        assert loader.num_remaining_steps == 19 - actual[-1]
        loader.skip_steps(2)
    assert (actual, loader.epoch) == (list(range(0, 20, 3)), 1)


def test_single_batch_iteration_after_skip_of_stateful_sampler_raises():
    loader = DataLoader(range(SIZE), 2, sampler=sampler_catalog.Hidden())
    loader.skip_steps(3)
    next(iter(loader))
    with pytest.raises(StateMismatchError):
        list(loader)


def test_later_epoch_or_loaded_state_discards_skip():
    loader = DataLoader(range(4))
    state = loader.state_dict()
    for discard_skip in (lambda: loader.load_state_dict(state), lambda: loader.set_epoch(5)):
        loader.skip_steps(3)
        discard_skip()
        assert loader.num_remaining_steps == 4
        assert flatten_batches(loader) == [0, 1, 2, 3]


def test_skip_in_completed_epoch_has_no_effect():
    loader = DataLoader(range(4))
    list(loader)
    loader.load_state_dict(loader.state_dict())
    loader.set_epoch(0)
    loader.skip_steps(1)
    assert (loader.num_remaining_steps, list(loader)) == (0, [])


def test_skip_after_failed_batch_counts_that_batch_as_consumed():
    loader = DataLoader({index: index for index in range(8) if index != 1}, sampler=range(8))
    next(batches := iter(loader))
    with pytest.raises(KeyError):
        next(batches)
    loader.skip_steps(3)
    assert flatten_batches(batches) == [5, 6, 7]


@pytest.mark.slow
@pytest.mark.parametrize("persistent_workers", [False, True])
def test_skip_with_workers_keeps_sample_seeds(persistent_workers):
    def create_loader(**options):
        return DataLoader(RandomValueDataset(20), sampler=Shuffler(20), seed=0, seed_samples=True, **options)

    expected, actual = flatten_batches(create_loader()), []
    loader = create_loader(num_workers=1, prefetch_factor=3, persistent_workers=persistent_workers)
    for batch in loader:
        actual += batch.tolist()
        loader.skip_steps({2: 1, 4: 6}.get(len(actual), 0))  # Fewer and more steps than the worker has prefetched.
    assert actual == expected[:2] + expected[3:5] + expected[11:]


@pytest.mark.parametrize("prefetch", [prefetch_one_batch, prefetch_in_thread])
@pytest.mark.parametrize(("index", "step_count"), [(1, 1), (1, 4), (6, 1), (6, 9), (7, 1), (8, 1)])
def test_skip_discards_batches_of_prefetcher(prefetch, index, step_count):
    loader = DataLoader(range(9), sampler=UnsizedSampler(range(9)))
    actual = []
    for batch in loader.track(prefetch(chain.from_iterable(repeat(loader, 2)))):
        actual += batch.tolist()
        assert loader.indices == batch.tolist()
        if len(actual) == index + 1:
            loader.skip_steps(step_count)
    assert actual == [*range(index + 1), *range(index + 1 + step_count, 9), *range(9)]


def test_skip_reopens_or_reads_provider_that_loads_its_own_batches(monkeypatch):
    """The provider of iterable datasets is such a provider."""
    monkeypatch.setattr(step_skipping, "IterableDataset", range)
    loader, actual = DataLoader(range(12), 2), []
    loader.skip_steps(1)
    for batch in loader:
        actual += batch.tolist()
        loader.skip_steps(2 if len(actual) == 2 else 0)
    assert actual == [2, 3, 8, 9, 10, 11]


@pytest.mark.slow
def test_ranks_that_skip_together_save_one_state_and_others_raise():
    def run_rank(rank):
        loader, states, samples = DataLoader(range(80), 2, sampler=Shuffler(80)), [], []
        loader.skip_steps(2)
        states.append(loader.state_dict())
        for batch_count, batch in enumerate(loader, 1):
            dist.all_reduce(torch.zeros(1))
            samples += batch.tolist()
            if batch_count in (5, 10):
                loader.skip_steps(batch_count)
                states.append(loader.state_dict())
        states.append(loader.state_dict())
        loader.skip_steps(1 + rank)
        with pytest.raises(RanksDisagreeError, match="position"):
            for _ in islice(loader, 10):
                dist.all_reduce(torch.zeros(1))
        return states, samples

    (states, samples), (other_states, other_samples) = run_on_ranks(2, run_rank)
    assert states == other_states
    assert [(state["position"], state["done"]) for state in states] == [(8, False), (48, False), (0, True), (0, True)]
    assert len({*samples, *other_samples}) == 40


def test_unsupported_skip_raises():
    loader = DataLoader(range(9))
    with pytest.raises(ValueError, match="num_steps must be at least 0"):
        loader.skip_steps(-1)
    with pytest.raises(RankwiseError, match="RepeatingSampler"):
        MultiEpochLoader(range(9)).skip_steps(1)
    with pytest.raises(RankwiseError, match="before the iteration"):
        for _ in torch.utils.data.DataLoader(range(9), batch_sampler=loader.batch_sampler):
            loader.skip_steps(1)
