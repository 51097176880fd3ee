"""A loader that silently misses samples: rankwise check examples/faulty.py:make_loader --world-size 4"""

from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from torch.utils.data import DataLoader, SubsetRandomSampler


def make_loader() -> DataLoader:
    sampler = DistributedSamplerWrapper(SubsetRandomSampler(range(160)))
    return DataLoader(range(200), sampler=sampler)
