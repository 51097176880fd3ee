"""pytorch-metric-learning 2, whose `MPerClassSampler` shuffles its `labels` in place and has no `state_dict`."""

import json
from collections import Counter
from itertools import chain, islice

import numpy as np
import pytest
from support.processes import run_on_ranks

import rankwise

pytestmark = pytest.mark.legacy
LABELS = np.repeat(range(16), 8)


def make_loader():
    from pytorch_metric_learning.samplers import MPerClassSampler

    sampler = MPerClassSampler(LABELS, m=4, batch_size=16, length_before_new_iter=192)
    return rankwise.DataLoader(range(128), 16, sampler=sampler, collate_fn=list, seed=5)


def interleave_batches(rank_batches):
    return list(chain.from_iterable(zip(*rank_batches, strict=True)))


def test_batches_are_sharded_whole_after_single_batch_iteration_on_rank_0():
    def read_epochs(rank):
        loader, epochs = make_loader(), []
        for _ in range(2):
            if rank == 0:
                next(iter(loader))  # A second call of `__iter__` would shuffle `labels` again on rank 0 only.
            epochs.append(list(loader))
        return epochs

    epochs = [interleave_batches(rank_batches) for rank_batches in zip(*run_on_ranks(2, read_epochs), strict=True)]
    reference_loader = make_loader()
    assert epochs == [list(reference_loader), list(reference_loader)]
    assert all(list(Counter(LABELS[batch]).values()) == [4] * 4 for batch in chain(*epochs))


@pytest.mark.parametrize("step_count", [0, 4])
def test_sampler_resumes_in_later_epoch_on_more_ranks(step_count):
    loader = make_loader()
    for _ in range(2):
        list(loader)
    iterator = iter(loader)
    list(islice(iterator, step_count))
    state = json.loads(json.dumps(loader.state_dict()))
    expected = list(iterator) + list(loader)

    def resume_loader(rank):
        resumed_loader = make_loader()
        resumed_loader.load_state_dict(state)
        return list(resumed_loader) + list(resumed_loader)

    assert interleave_batches(run_on_ranks(2, resume_loader)) == expected
