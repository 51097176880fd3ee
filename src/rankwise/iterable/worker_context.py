"""The worker info and the RNG seeds that torch would give a worker process.

torch has no public interface for either, so this module uses two private names, which tests/iterable covers.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch.utils.data._utils import worker as torch_worker

from ..rng.isolation import IsolatedRNG


class WorkerSeed(NamedTuple):
    base_seed: int
    worker_id: int

    def get_rng_seed(self, rng_index: int) -> int:
        """Indices 0, 1 and 2 are the global RNGs of torch, NumPy and Python."""
        seed: Any = torch_worker._generate_state(*self) if rng_index == 1 else sum(self)
        return seed  # type: ignore[no-any-return]


class TrackedWorkerInfo:
    """What get_worker_info() returns in a logical worker. It records which fields are read."""

    def __init__(self, **fields: Any) -> None:
        self._info = torch_worker.WorkerInfo(**fields)
        self._fields = fields
        self.read_names: set[str] = set()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self.read_names.add(name)
        return self._fields[name] if name in self._fields else getattr(self._info, name)

    def set_only_worker(self) -> None:
        """A later member of a chained dataset may shard itself by worker, and must then yield everything."""
        self._fields["num_workers"] = 1


class WorkerContext:
    def __init__(self, seed: WorkerSeed, info: TrackedWorkerInfo) -> None:
        self.info, self._rng = info, IsolatedRNG(seed, [])

    def call[T](self, function: Callable[..., T], *args: Any) -> T:
        """Call `function` as if in this worker's process."""
        result: T = self._rng.call(self._call_with_info, function, args)
        return result

    def _call_with_info[T](self, function: Callable[..., T], args: tuple[Any, ...]) -> T:
        previous_info, torch_worker._worker_info = torch_worker._worker_info, self.info  # type: ignore[assignment]
        try:
            return function(*args)
        finally:
            torch_worker._worker_info = previous_info
