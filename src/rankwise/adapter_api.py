"""The names that framework adapters may use."""

from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from .checkpoint.safe_globals import allow_numpy_unpickling
from .coordinator.adapter_activation import activate_adapters, wrap_function
from .coordinator.batch_results import BatchResults
from .coordinator.call_stack import ShardedMixin, find_caller_instance
from .coordinator.coordinator import LoaderCoordinator
from .coordinator.framework_hooks import FrameworkHooks, FrameworkHooksMixin, install_hooks
from .coordinator.framework_versions import require_supported_version
from .dataloader.distribute import distribute
from .sampler_state.introspection import find_nested_samplers, find_sharded_samplers, get_reported_length

__all__ = [
    "FrameworkHooks",
    "FrameworkHooksMixin",
    "LoaderHandle",
    "ShardedMixin",
    "activate_adapters",
    "allow_numpy_unpickling",
    "distribute",
    "find_caller_instance",
    "find_loader_handle",
    "get_reported_length",
    "install_hooks",
    "is_sharded",
    "require_supported_version",
    "wrap_function",
]


class LoaderHandle:
    """What a framework needs to know about a rankwise loader or distributed sampler, and to tell it."""

    def __init__(self, owner: ShardedMixin) -> None:
        self._coordinator: LoaderCoordinator = owner._coordinator
        self._options = owner._sharding_options
        # False for a subclass of a distributed sampler that has its own __iter__, which the cursor does not follow.
        self.is_resumable = callable(getattr(owner, "state_dict", None))
        self.is_iterable = isinstance(owner, DataLoader) and isinstance(owner.dataset, IterableDataset)

    def use_framework_ranks(self, ranks: Any) -> None:
        """Use a group, a mesh or (rank, world_size), unless `group`, `num_replicas` or `rank` was passed."""
        self._coordinator.topology.use_framework_ranks(ranks)

    @property
    def uses_framework_ranks(self) -> bool:
        return self._coordinator.topology.is_default

    @property
    def world_size(self) -> int:
        return self._coordinator.topology.get_rank_and_world_size()[1]

    @property
    def splits_batches(self) -> bool:
        return self._options.split_batches

    @property
    def seed(self) -> int:
        return self._coordinator.seed_sync.get_seed()

    @property
    def sampler(self) -> Any:
        """The user's sampler."""
        return getattr(self._coordinator.live.provider, "sampler", None)

    @property
    def sampler_has_set_epoch(self) -> bool:
        return self._coordinator.live.provider.has_set_epoch

    def set_epoch(self, epoch: int) -> None:
        self._coordinator.set_epoch(epoch)

    @property
    def epoch(self) -> int:
        """The epoch of the running iteration, or else of the next one."""
        return self._coordinator.get_epoch()

    @property
    def next_epoch(self) -> int:
        """The epoch of an iteration that starts now."""
        return self._coordinator.get_next_epoch()

    @property
    def last_epoch(self) -> int:
        """The epoch of the primary iteration, even if that has ended."""
        iteration = self._coordinator.live.epochs.get_primary_iteration()
        return iteration.start.epoch if iteration else self.epoch

    @property
    def has_started(self) -> bool:
        """Whether an iteration has started since the loader was built or a state was loaded."""
        return self._coordinator.live.epochs.get_primary_iteration() is not None

    def has_next(self, *, read_ahead: bool = True, innermost: bool = False) -> bool | None:
        """Return whether a batch follows the current one, if known. `read_ahead` may run the sampler a step early.

        The batch is that of the primary iteration or, with `innermost`, of the iteration that was read last.
        """
        epochs = self._coordinator.live.epochs
        iteration = next(iter(epochs.list_iterations()), None) if innermost else epochs.get_primary_iteration()
        if iteration is None or iteration.consumer.batch_size is None or iteration.consumer.drop_last:
            return None
        return iteration.has_next(read_ahead=read_ahead)

    def mark_training_iteration(self) -> None:
        """Make the trainer's own iteration the primary one, whatever its hooks have read since."""
        self._coordinator.live.epochs.discard_all_but_trainer_iteration()

    def count_steps(self, *, remaining: bool = False) -> int:
        """Return this rank's steps in the current epoch or, with `remaining`, those that the next iteration has."""
        return self._coordinator.count(self._options, "remaining_steps" if remaining else "steps")

    def get_mask(self) -> torch.Tensor:
        return BatchResults(self._coordinator).get_mask()

    @property
    def mask_read_count(self) -> int:
        """How often `mask` has been read, which shows whether a step accounts for padding."""
        return self._coordinator.live.mask_read_count

    def state_dict(self, unprocessed_batch_count: int = 0) -> dict[str, Any]:
        return self._coordinator.state_dict(self._options, unprocessed_batch_count)

    def load_state_dict(self, state: Any) -> None:
        self._coordinator.load_state_dict(self._options, state)


def _get_index_sampler(loader: Any) -> Any:
    batch_sampler = getattr(loader, "batch_sampler", None)
    return getattr(loader, "sampler", None) if batch_sampler is None else batch_sampler


def is_sharded(loader: Any) -> bool:
    """Return whether the loader's sampler, from rankwise or not, has a rank of its own."""
    return bool(find_sharded_samplers(_get_index_sampler(loader)))


def find_loader_handle(loader: Any) -> LoaderHandle | None:
    """Return the handle of a rankwise loader or sampler, or of a rankwise sampler that is nested in any loader."""
    samplers = [loader] if isinstance(loader, ShardedMixin) else find_nested_samplers(_get_index_sampler(loader))
    owner = next((sampler for sampler in samplers if isinstance(sampler, ShardedMixin)), None)
    return None if owner is None or owner._coordinator is None else LoaderHandle(owner)
