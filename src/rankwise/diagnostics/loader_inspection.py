"""One interface over the loader, sampler or batch sampler that the user's function returns."""

import copy
import functools
import inspect
import linecache
import os
import re
import sys
from itertools import pairwise
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset
from torch.utils.data._utils.fetch import _MapDatasetFetcher

from ..adapter_api import FrameworkHooksMixin, ShardedMixin, find_loader_handle
from ..dataloader.sampler_coverage import describe_unreachable_samples
from ..errors import RankwiseError
from ..sampler_state.introspection import find_nested_samplers, find_sharded_samplers, is_sampler
from .epoch_recorder import EpochRecorder
from .errors import CheckError
from .sample_checksums import collate_sample_ids, convert_to_sample_id
from .traces import LoaderInfo

_LIBRARY_MODULE_PREFIXES = (
    "torch.",
    "torchdata.",
    "rankwise.",
    "lightning",
    "pytorch_lightning",
    "accelerate.",
    "ignite.",
    "ray.",
)
_RNG_NAME_PATTERN = re.compile("rand|shuffle|permut|multinomial|choice|rng", re.IGNORECASE)


def patch_dataloader_to_yield_indices() -> None:
    """Make every torch DataLoader in this process yield indices instead of samples. Framework wrappers still run.

    An iterable dataset has no indices. Its loader keeps its workers, and yields a hash of each sample.
    """
    original_init, original_iter = DataLoader.__init__, DataLoader.__iter__

    @functools.wraps(original_init)
    def init_and_record_call_site(self: Any, *args: Any, **kwargs: Any) -> None:
        original_init(self, *args, **kwargs)
        self.pin_memory, self.timeout = False, 0
        if not isinstance(self.dataset, IterableDataset):
            self.num_workers = 0
        elif not type(self.dataset).__module__.startswith("rankwise."):  # rankwise's own inner loader.
            self.collate_fn = convert_to_sample_id if self.batch_size is None else collate_sample_ids
        frame: Any = sys._getframe(1)
        while frame.f_back and frame.f_globals.get("__name__", "").startswith(_LIBRARY_MODULE_PREFIXES):
            frame = frame.f_back
        vars(self)["_check_call_site"] = _format_call_site(frame.f_code.co_filename, frame.f_lineno)

    def iter_indices(self: Any) -> Any:
        return original_iter(self) if isinstance(self.dataset, IterableDataset) else iter(self._index_sampler)

    patches: list[tuple[type, str, Any]] = [
        (DataLoader, "__init__", init_and_record_call_site),
        (DataLoader, "__iter__", iter_indices),
        (_MapDatasetFetcher, "fetch", lambda self, indices: indices),  # For subclasses with their own iterator.
    ]
    for cls, method_name, replacement in patches:
        setattr(cls, method_name, replacement)


def _format_call_site(filename: str, line_number: int) -> str:
    return f"{os.path.relpath(filename)}:{line_number}: {linecache.getline(filename, line_number).strip()}"


class LoaderUnderTest:
    """Wraps `iterable`, which is a loader, a sampler or a batch sampler."""

    def __init__(self, iterable: Any) -> None:
        self._iterable = iterable
        self._is_loader = hasattr(iterable, "dataset") and hasattr(iterable, "batch_sampler")
        if not (self._is_loader or is_sampler(iterable)):
            raise CheckError(
                f"got a {type(iterable).__name__}, but the function must return a loader, sampler or batch sampler"
            )
        self.dataset = iterable.dataset if self._is_loader else None
        if self._is_loader and hasattr(iterable, "num_workers") and not isinstance(self.dataset, IterableDataset):
            vars(iterable).update(num_workers=0, timeout=0)
        self._has_batch_sampler = self._is_loader and iterable.batch_sampler is not None
        outer_sampler = iterable
        if self._is_loader:
            outer_sampler = iterable.batch_sampler if self._has_batch_sampler else iterable.sampler
        self._samplers = _find_all_samplers(outer_sampler)

    def collect_info(self, make_loader: Any) -> LoaderInfo:
        """Inspect the samplers. The call site defaults to the first line of `make_loader`."""
        library_prefixes = (*_LIBRARY_MODULE_PREFIXES, "builtins")
        custom_samplers = [
            sampler for sampler in self._samplers if not type(sampler).__module__.startswith(library_prefixes)
        ]
        has_custom_batch_sampler = self._has_batch_sampler and any(
            sampler is self._iterable.batch_sampler for sampler in custom_samplers
        )
        code = getattr(inspect.unwrap(make_loader), "__code__", None)
        default_call_site = _format_call_site(code.co_filename, code.co_firstlineno) if code else ""
        class_names = [type(sampler).__name__ for sampler in self._samplers]
        rank_and_world_size = None
        if sharded_samplers := find_sharded_samplers(self._samplers[0]):
            rank, world_size = sharded_samplers[0].rank_and_world_size
            rank_and_world_size = int(rank), int(world_size)
        return LoaderInfo(
            sampler_names=[name for name in class_names if not name.endswith(("View", "Indices"))],
            suggested_arguments=(
                "batch_sampler=batch_sampler" if has_custom_batch_sampler else "batch_size, sampler=sampler"
            ),
            call_site=getattr(self._iterable, "_check_call_site", default_call_site),
            is_sharded=rank_and_world_size is not None or "BatchSamplerShard" in class_names,
            rank_and_world_size=rank_and_world_size,
            uses_rng=any(_uses_rng(sampler) for sampler in self._samplers if not isinstance(sampler, ShardedMixin)),
            has_custom_sampler=bool(custom_samplers),
            has_grouped_batches=(
                has_custom_batch_sampler or any(getattr(sampler, "batch_size", None) for sampler in custom_samplers)
            ),
            is_rankwise_loader=isinstance(self._iterable, FrameworkHooksMixin),
            unreachable_samples_message=describe_unreachable_samples(self._samplers, self.dataset),
        )

    def find_wrapped_sampler(self) -> "LoaderUnderTest | None":
        """Return the sampler inside another library's DistributedSampler wrapper, if there is one."""
        for wrapper, inner in pairwise(self._samplers):
            if isinstance(wrapper, DistributedSampler) and not isinstance(wrapper, ShardedMixin) and is_sampler(inner):
                return LoaderUnderTest(inner)
        return None

    def start_epoch(self, epoch: int) -> EpochRecorder:
        """Call `set_epoch` on the objects that a training loop or a framework would, and start an iteration."""
        batch_sampler = getattr(self._iterable, "batch_sampler", None) if self._is_loader else None
        candidates = [self._iterable]
        if self._is_loader and not hasattr(self._iterable, "set_epoch"):
            candidates = [self._iterable.sampler, batch_sampler]
        if not any(hasattr(candidate, "set_epoch") for candidate in candidates):
            candidates = [getattr(self._iterable if batch_sampler is None else batch_sampler, "sampler", None)]
        for candidate in candidates:
            if hasattr(candidate, "set_epoch"):
                candidate.set_epoch(epoch)
        return EpochRecorder(self._iterable, self._has_batch_sampler)

    def get_state(self) -> Any:
        """Return a copy of `state_dict()`, or None if the state cannot be saved and loaded."""
        stateful = self._get_stateful_object()
        try:
            return copy.deepcopy(stateful.state_dict()) if callable(stateful.load_state_dict) else None
        except (AttributeError, RankwiseError):
            return None

    def load_state(self, state: Any) -> None:
        self._get_stateful_object().load_state_dict(state)

    def _get_stateful_object(self) -> Any:
        """Return the object that a user would checkpoint: for torch's stateless DataLoader, its rankwise sampler."""
        if type(self._iterable) is not DataLoader:
            return self._iterable
        return next((sampler for sampler in self._samplers if isinstance(sampler, ShardedMixin)), self._iterable)


def _find_all_samplers(outer_sampler: Any) -> list[Any]:
    """Extend `find_nested_samplers` with the samplers that rankwise's and Lightning's wrappers hold indirectly."""
    samplers = find_nested_samplers(outer_sampler)
    for sampler in samplers:  # Also visits the samplers that are appended below.
        wrapped = getattr(getattr(sampler, "dataset", None), "_sampler", None)  # Lightning's wrapper.
        if isinstance(sampler, ShardedMixin) and (handle := find_loader_handle(sampler)):
            wrapped = handle.sampler
        if wrapped is not None:
            samplers += [
                nested for nested in find_nested_samplers(wrapped) if all(nested is not known for known in samplers)
            ]
    return samplers


def _uses_rng(sampler: Any) -> bool:
    """Return `sampler.shuffle` if it is a bool, or else whether a method other than `__init__` refers to an RNG."""
    if isinstance(getattr(sampler, "shuffle", None), bool):
        return bool(sampler.shuffle)
    methods = [
        value for value in vars(type(sampler)).values() if inspect.isfunction(value) and value.__name__ != "__init__"
    ]
    return any(_RNG_NAME_PATTERN.search(name) for method in methods for name in method.__code__.co_names)
