"""Sampler state that is hard to detect. A resumed loader yields the same items as an uninterrupted one, or raises."""

import array
import json
import random
from itertools import batched, islice

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.processes import run_on_ranks
from support.sampler_catalog import SIZE, Hidden, HiddenRandom, InPlace, StateDictSampler, StatelessSampler
from support.simulation import flatten_batches

from rankwise import DataLoader, StateMismatchError


def create_loader(sampler, dataset=range(1000), **options):
    return DataLoader(dataset, 2, sampler=sampler, seed=0, **options)


def create_resumed_loader(state, sampler, **options):
    loader = create_loader(sampler, **options)
    loader.load_state_dict(json.loads(json.dumps(state)))
    return loader


class ArraySampler:
    def __init__(self):
        self.items = array.array("q", range(8))

    def __iter__(self):
        random.shuffle(self.items)
        return iter(self.items.tolist())


class DataFrameSampler:
    def __init__(self):
        self.rows = pytest.importorskip("pandas").DataFrame({"label": range(8)})

    def __iter__(self):
        self.rows = self.rows.sample(frac=1)
        return iter(self.rows.index.tolist())


class RNGOwner:
    def __init__(self):
        self.rng = np.random.default_rng(5)


class IndirectRNGSampler:
    def __init__(self):
        self.rng_owner = RNGOwner()

    def __iter__(self):
        return iter(self.rng_owner.rng.permutation(8).tolist())


@pytest.mark.parametrize("sampler_cls", [ArraySampler, DataFrameSampler, IndirectRNGSampler])
def test_resume_between_epochs_restores_hidden_state(sampler_cls):
    loader = create_loader(sampler_cls())
    assert flatten_batches(loader) != flatten_batches(loader)
    assert flatten_batches(create_resumed_loader(loader.state_dict(), sampler_cls())) == flatten_batches(loader)


def test_resume_raises_if_sampler_state_depends_on_earlier_training_loop_updates():
    class ContinuingSampler:
        position, size = 0, 4

        def __iter__(self):
            for _ in range(self.size):
                self.position += 1
                yield self.position

    sampler = ContinuingSampler()
    loader = create_loader(sampler)
    for sampler.size in (4, 6, 8):
        flatten_batches(loader)
    with pytest.raises(StateMismatchError, match=r"sampler\.position is not what it was"):
        flatten_batches(create_resumed_loader(loader.state_dict(), ContinuingSampler()))


class AliasingSampler:
    """Reads `weights` through a local variable, although `load_state_dict` rebinds the attribute."""

    def __init__(self):
        self.weights = np.ones(24)

    def __iter__(self):
        weights = self.weights
        for _ in range(24):
            yield int(weights.argmax())

    def state_dict(self):
        return {"weights": self.weights.tolist()}

    def load_state_dict(self, state):
        self.weights = np.array(state["weights"])


def run_training_loop(sampler, batches):
    """Lower the weights of each batch's samples, and return the samples."""
    samples = []
    for batch in batches:
        sampler.weights[batch.numpy()] *= 0.1
        samples += batch.tolist()
    return samples


def test_generator_with_local_alias_of_state_resumes_exactly():
    sampler, resumed_sampler = AliasingSampler(), AliasingSampler()
    loader = create_loader(sampler)
    iterator = iter(loader)
    run_training_loop(sampler, islice(iterator, 3))
    resumed_loader = create_resumed_loader(loader.state_dict(), resumed_sampler)
    assert run_training_loop(resumed_sampler, resumed_loader) == run_training_loop(sampler, iterator)


def test_resume_raises_if_generator_buffers_items_that_depend_on_training_loop_updates():
    class BufferingSampler(AliasingSampler):
        def __iter__(self):
            for _ in range(4):
                yield from np.argsort(-self.weights, kind="stable")[:6].tolist()

    sampler = BufferingSampler()
    loader = create_loader(sampler)
    iterator = iter(loader)
    run_training_loop(sampler, islice(iterator, 4))
    with pytest.raises(StateMismatchError, match="held values at the save"):
        flatten_batches(create_resumed_loader(loader.state_dict(), BufferingSampler()))


class ReprDataset:
    def __getitem__(self, item):
        return repr(item)


@pytest.mark.slow
@pytest.mark.parametrize(
    "create_item", [lambda i: (i, 3), lambda i: np.array([i, 3]), torch.tensor, lambda i: {7: np.int32(i)}]
)
def test_prefetched_items_keep_their_types_after_resume(create_item):
    class TypedItemSampler(AliasingSampler):
        def __iter__(self):
            for position in range(24):
                yield create_item(position + int(self.weights[0]))

    sampler, options = TypedItemSampler(), {"dataset": ReprDataset(), "num_workers": 1}
    loader = create_loader(sampler, **options)
    iterator = iter(loader)
    for _ in islice(iterator, 3):
        sampler.weights += 100
    assert list(create_resumed_loader(loader.state_dict(), TypedItemSampler(), **options)) == list(iterator)


@pytest.mark.parametrize("is_batched", [False, True])
def test_stream_of_mixed_python_and_numpy_integers_resumes(is_batched):
    class OversamplingSampler:
        def __iter__(self):
            items = [*range(30), *np.random.choice(5, 30)]
            random.shuffle(items)
            return iter([list(batch) for batch in batched(items, 2)] if is_batched else items)

    def create_oversampling_loader():
        if is_batched:
            return DataLoader(range(30), batch_sampler=OversamplingSampler(), seed=0)
        return create_loader(OversamplingSampler())

    loader, expected = create_oversampling_loader(), flatten_batches(create_oversampling_loader())
    for step, _ in enumerate(islice(loader, 20), 1):
        resumed_loader = create_oversampling_loader()
        resumed_loader.load_state_dict(loader.state_dict())
        assert flatten_batches(resumed_loader) == expected[2 * step :]


def test_assigned_epoch_attribute_applies_to_one_iteration():
    sampler, reference_loader = StatelessSampler(), create_loader(StatelessSampler(), range(SIZE))
    loader = create_loader(sampler, range(SIZE))
    sampler.epoch = 3
    for epoch in (3, 4):
        reference_loader.set_epoch(epoch)
        assert flatten_batches(loader) == flatten_batches(reference_loader)


def test_seed_attribute_that_set_epoch_overwrites_is_not_used_as_first_epoch():
    class ReseedingSampler(Hidden):
        def __init__(self):
            super().__init__()
            self.seed = 42

        def set_epoch(self, epoch):
            self.seed = epoch

    assert create_loader(ReseedingSampler()).epoch == 0


def test_infinite_sampler_advances_across_single_batch_epochs():
    class InfiniteSampler:
        position = 0

        def __iter__(self):
            while True:
                self.position += 1
                yield self.position

        def state_dict(self):
            return {"position": self.position}

        def load_state_dict(self, state):
            self.position = state["position"]

    loader, samples = create_loader(InfiniteSampler()), []
    for epoch in range(3):
        loader.set_epoch(epoch)
        samples += next(iter(loader)).tolist()
    assert samples == [1, 2, 3, 4, 5, 6]


@pytest.mark.slow
@pytest.mark.parametrize("step_count", [3, None])
@pytest.mark.parametrize("sampler_cls", [Hidden, HiddenRandom, InPlace, StateDictSampler])
def test_broadcast_loader_resumes_from_state_of_rank_0(sampler_cls, step_count, tmp_path):
    def compare_resumed_samples(rank):
        loader, resumed_loader = (create_loader(sampler_cls(), sync="broadcast") for _ in range(2))
        flatten_batches(loader)
        iterator = iter(loader)
        flatten_batches(islice(iterator, step_count))
        torch.distributed.barrier()
        planner = dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=True)
        dcp.save({"data": loader}, checkpoint_id=tmp_path, planner=planner)
        expected = flatten_batches(iterator) + flatten_batches(loader)
        dcp.load({"data": resumed_loader}, checkpoint_id=tmp_path)
        return expected == (flatten_batches(resumed_loader) if step_count else []) + flatten_batches(resumed_loader)

    assert run_on_ranks(2, compare_resumed_samples) == [True, True]
