"""The CUDA RNGs, with mock generators. tests/integration/test_gpu_programs.py has the same cases on a device."""

from types import SimpleNamespace

import pytest
import torch
from torch._utils import _LazySeedTracker

from rankwise import DataLoader
from rankwise.rng.epoch_seed import EpochSeed


class MockGenerator:
    def __init__(self):
        self.manual_seed(0)

    def manual_seed(self, seed):
        self.seed_value, self.offset = seed, 0

    def seed(self):
        self.manual_seed(-1)

    def initial_seed(self):
        return self.seed_value

    def get_offset(self):
        return self.offset

    def set_offset(self, offset):
        self.offset = offset


@pytest.fixture
def cuda(monkeypatch):
    """Two devices. `draw` initializes them at first use as torch does, and returns the state that it drew from."""
    generators = MockGenerator(), MockGenerator()

    def draw(device=1):
        if not torch.cuda._initialized:
            torch.cuda._initialized = True
            for seed_generators, _ in filter(None, torch.cuda._lazy_seed_tracker.get_calls()):
                seed_generators()
        generators[device].offset += 4
        return generators[device].seed_value, generators[device].offset

    replacements = {"default_generators": generators, "_lazy_seed_tracker": _LazySeedTracker(), "_initialized": False}
    for name, value in replacements.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(torch.cuda.random, "device_count", lambda: 2)
    return SimpleNamespace(draw=draw)


class SeedingSampler:
    def __iter__(self):
        torch.manual_seed(7)
        return iter(range(4))


class SeedingDataset(SeedingSampler, torch.utils.data.IterableDataset):
    pass


@pytest.mark.parametrize("is_initialized", [False, True])
@pytest.mark.parametrize("options", [{"dataset": range(4), "sampler": SeedingSampler()}, {"dataset": SeedingDataset()}])
def test_seeding_torch_leaves_cuda_rngs_of_training_loop_alone(cuda, is_initialized, options):
    torch.manual_seed(100)
    draws = [cuda.draw() for _ in range(is_initialized)] + [cuda.draw() for _ in DataLoader(**options)]
    assert draws == [(100, 4 * count) for count in range(1, 5 + is_initialized)]


@pytest.mark.parametrize("is_initialized", [False, True])
def test_sampler_draws_from_its_own_cuda_state(cuda, is_initialized):
    class DeviceSampler:
        def __iter__(self):
            for _ in range(3):
                draws.append(cuda.draw())
                yield 0

    torch.manual_seed(100)
    draws, loop_draws = [], [cuda.draw() for _ in range(is_initialized)]
    loop_draws += [cuda.draw() for _ in DataLoader(range(1), sampler=DeviceSampler(), seed=0)]
    assert draws == [(EpochSeed(0, 0).get_rng_seed(3), offset) for offset in (4, 8, 12)]
    assert loop_draws == [(100, 4 * count) for count in range(1, 4 + is_initialized)]


def test_stateful_sampler_that_starts_drawing_on_device_resumes(cuda):
    class MovingSampler:
        position = 0

        def __iter__(self):
            while self.position < 8:
                self.position += 1
                yield cuda.draw()[1] if self.position > 2 else 0

        def state_dict(self):
            return {"position": self.position}

        def load_state_dict(self, state):
            self.position = state["position"]

    loader, resumed_loader = (DataLoader(range(99), None, sampler=MovingSampler(), seed=0) for _ in range(2))
    items, states = zip(*((item, loader.state_dict()) for item in loader), strict=True)
    resumed_loader.load_state_dict(states[4])
    assert list(resumed_loader) == list(items[5:]) == [16, 20, 24]
