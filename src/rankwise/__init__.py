"""Any PyTorch sampler, in distributed training.

Names are imported on first use, so that the `rankwise` command starts without loading torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import RanksDisagreeError, RankwiseError, StateMismatchError

if TYPE_CHECKING:
    from .dataloader import DataLoader, distribute
    from .dataloader.result_writer import ResultWriter
    from .diagnostics import Report, check
    from .distributed_sampler import DistributedSampler, DistributedSamplerWrapper
    from .results.reader import ResultReader, read_results
    from .samplers import MixtureSampler, ShuffleSampler, TokenBatchSampler, WeightedSampler

__version__ = "0.3.0"
__all__ = [
    "DataLoader",
    "DistributedSampler",
    "DistributedSamplerWrapper",
    "MixtureSampler",
    "RanksDisagreeError",
    "RankwiseError",
    "Report",
    "ResultReader",
    "ResultWriter",
    "ShuffleSampler",
    "StateMismatchError",
    "TokenBatchSampler",
    "WeightedSampler",
    "check",
    "distribute",
    "read_results",
]

_EXPORTS_BY_MODULE = {
    "diagnostics": ("Report", "check"),
    "dataloader": ("DataLoader", "distribute"),
    "distributed_sampler": ("DistributedSampler", "DistributedSamplerWrapper"),
    "dataloader.result_writer": ("ResultWriter",),
    "results.reader": ("ResultReader", "read_results"),
    "samplers": ("MixtureSampler", "ShuffleSampler", "TokenBatchSampler", "WeightedSampler"),
}

if not TYPE_CHECKING:  # With a visible __getattr__, type checkers would accept any attribute name.

    def __getattr__(name: str) -> Any:
        if name in ("accelerate", "lightning", "ray", "transformers"):
            return import_module(f".{name}", __name__)
        for module, names in _EXPORTS_BY_MODULE.items():
            if name in names:
                globals()[name] = getattr(import_module(f".{module}", __name__), name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
