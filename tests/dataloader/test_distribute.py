"""`distribute` converts an existing torch loader to a rankwise loader."""

import pickle
from itertools import islice

import pytest
import torch
from support.fake_samplers import Shuffler
from support.prefetchers import prefetch_in_thread
from support.processes import run_on_ranks
from support.simulation import flatten_batches, interleave_ranks
from torchdata.stateful_dataloader import StatefulDataLoader

import rankwise
from rankwise import RankwiseError, distribute

TorchLoader = torch.utils.data.DataLoader


class ScalingLoader(TorchLoader):
    """Has its own constructor signature, and multiplies each batch by `factor`."""

    def __init__(self, size, factor, **options):
        super().__init__(range(size), 4, **options)
        self.factor = factor

    def __iter__(self):
        for batch in super().__iter__():
            yield batch * self.factor


class PrefetchingLoader(TorchLoader):
    def __iter__(self):
        yield from prefetch_in_thread(super().__iter__())


LOADER_FACTORIES = {
    "torch": lambda: TorchLoader(range(41), 4, shuffle=True),
    "custom constructor": lambda: ScalingLoader(41, 1, sampler=Shuffler(41)),
    "prefetch thread": lambda: PrefetchingLoader(range(41), 4, sampler=Shuffler(41, "held numpy")),
    "torchdata": lambda: StatefulDataLoader(range(41), 4, shuffle=True, num_workers=1),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LOADER_FACTORIES)
def test_distributed_loader_shards_resumes_gathers_and_pickles(name):
    def exercise_loader(rank):
        torch_loader = LOADER_FACTORIES[name]()
        loader, initial_attributes = distribute(torch_loader), dict(vars(torch_loader))
        assert isinstance(loader, type(torch_loader)) and isinstance(loader, rankwise.DataLoader)
        gathered_samples = loader.gather(list(loader)).tolist()
        consumed_samples = [index for batch in islice(loader, 2) for index in loader.indices]
        loader_copy, resumed_loader = pickle.loads(pickle.dumps(loader)), distribute(LOADER_FACTORIES[name]())
        assert (type(loader_copy), loader_copy.state_dict()) == (type(loader), loader.state_dict())
        assert vars(torch_loader) == initial_attributes
        resumed_loader.load_state_dict(loader.state_dict())
        shard = consumed_samples + flatten_batches(batch[resumed_loader.mask] for batch in resumed_loader)
        return sorted(gathered_samples), shard, len(list(torch_loader))

    results = run_on_ranks(2, exercise_loader)
    assert [(samples, batch_count) for samples, _, batch_count in results] == [(list(range(41)), 11)] * 2
    assert sorted(results[0][1] + results[1][1]) == list(range(41))


def test_options_and_subclass_iter_both_apply():
    shards = [list(distribute(ScalingLoader(8, 2), num_replicas=2, rank=rank, split_batches=True)) for rank in range(2)]
    assert flatten_batches(interleave_ranks(shards)) == list(range(0, 16, 2))


def test_state_dict_raises_if_subclass_skips_batches():
    class SkippingLoader(TorchLoader):
        def __iter__(self):
            return (batch for batch in super().__iter__() if batch % 2)

    loader = distribute(SkippingLoader(range(8)))
    assert flatten_batches(loader) == [1, 3, 5, 7]
    with pytest.raises(RankwiseError, match="SkippingLoader"):
        loader.state_dict()


def test_subclass_that_creates_iterator_in_constructor_raises():
    class EagerIteratorLoader(TorchLoader):
        def __init__(self):
            super().__init__(range(8))
            self.iterator = super().__iter__()

        def __iter__(self):
            return self.iterator

    with pytest.raises(RankwiseError, match="every rank would get all the data"):
        next(iter(distribute(EagerIteratorLoader())))


@pytest.mark.parametrize(
    ("loader", "options", "error", "message"),
    [
        (range(4), {}, TypeError, "takes a torch DataLoader"),
        (rankwise.DataLoader(range(4)), {}, ValueError, "a rankwise loader already"),
        (TorchLoader(range(4)), {"batch_size": 2}, TypeError, "batch_size"),
    ],
)
def test_invalid_arguments_raise(loader, options, error, message):
    with pytest.raises(error, match=message):
        distribute(loader, **options)
