"""One sampler for each way of keeping state. The equivalence tests combine each with every form of training loop.

For a sampler that uses no RNG, torch's loader defines the expected result.
Saved states contain the class names and attribute names of `Hidden`, `HiddenRandom`, `InPlace`, `ListeningRandom`,
`Milestone` and `Offset`, so those must not change.
"""

import itertools

import numpy as np
import torch

SIZE = 47


def permute_indices(salt):
    return [(index * 13 + salt * 7) % SIZE for index in range(SIZE)]


class StatelessSampler:
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        yield from permute_indices(self.epoch)

    def __len__(self):
        return SIZE


class Hidden:
    """Mutates itself before the first item, at each item and after the last item, and has no `state_dict`."""

    def __init__(self):
        self.passes = self.items = self.ends = 0

    def __iter__(self):
        self.passes += 1
        for index in permute_indices(self.passes + self.items + 5 * self.ends):
            self.items += 1
            yield index
        self.ends += 1


class InPlace:
    """Permutes `order` in place in each iteration."""

    def __init__(self):
        self.order = list(range(SIZE))

    def __iter__(self):
        self.order[:] = [self.order[index] for index in permute_indices(1)]
        return iter(self.order)

    def __len__(self):
        return SIZE


class Milestone:
    """`set_epoch(0)` changes `salt` permanently."""

    salt = 0

    def set_epoch(self, epoch):
        self.epoch = epoch
        if epoch == 0:
            self.salt = 5

    def __iter__(self):
        return iter(permute_indices(self.salt + self.epoch))

    def __len__(self):
        return SIZE


class Offset:
    """`set_epoch(epoch)` sets the epoch of the nested sampler to `2 * epoch + 1`."""

    def __init__(self):
        self.inner = StatelessSampler()

    def set_epoch(self, epoch):
        self.inner.set_epoch(2 * epoch + 1)

    def __iter__(self):
        return iter(self.inner)


class StateDictSampler(Hidden):
    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


class LossDrivenSampler:
    """Yields indices at or just after the highest loss. The training loop lowers the losses with `update`."""

    def __init__(self):
        self.losses = [float(index) for index in range(SIZE)]

    def __iter__(self):
        for position in range(SIZE):
            yield (int(np.argmax(self.losses)) + position % 3) % SIZE

    def update(self, indices):
        for index in indices:
            self.losses[index] /= 2

    def state_dict(self):
        return {"losses": list(self.losses)}

    def load_state_dict(self, state):
        self.losses = list(state["losses"])


class InfiniteGeneratorSampler:
    """Stores its position in a generator."""

    def __init__(self):
        self.indices = (index % SIZE for index in itertools.count(0, 5))

    def __iter__(self):
        yield from iter(self.indices.__next__, None)


class PersistentIteratorSampler:
    """Stores its position in a list iterator."""

    def __init__(self):
        self.indices = iter([index % SIZE for index in range(0, 50_000, 5)])

    def __iter__(self):
        return self.indices


class SelfIteratingSampler:
    def __iter__(self):
        self.position = 0
        return self

    def __next__(self):
        if self.position == SIZE:
            raise StopIteration
        self.position += 1
        return self.position * 3 % SIZE


class HiddenRandom:
    """Shuffles `groups` in place with NumPy's global RNG, and has no `state_dict`."""

    def __init__(self):
        self.groups = {name: np.arange(start, SIZE, 2) for start, name in enumerate("ab")}

    def __iter__(self):
        for group in self.groups.values():
            np.random.shuffle(group)
            yield from group.tolist()


class ListeningRandom(LossDrivenSampler):
    """Selects indices in proportion to `losses`, with its own RNG and two global RNGs."""

    def __init__(self):
        super().__init__()
        self.rng = np.random.default_rng()

    def __iter__(self):
        for _ in range(SIZE):
            index = torch.multinomial(torch.tensor(self.losses) + 1, 1).item()
            yield int(index + self.rng.integers(2) + (np.random.randn() > 0)) % SIZE


INFINITE_SAMPLERS = (InfiniteGeneratorSampler, PersistentIteratorSampler)
DETERMINISTIC_SAMPLERS = (
    StatelessSampler,
    Hidden,
    InPlace,
    StateDictSampler,
    LossDrivenSampler,
    InfiniteGeneratorSampler,
    PersistentIteratorSampler,
    SelfIteratingSampler,
)
RANDOM_SAMPLERS = (HiddenRandom, ListeningRandom)
