"""Which frameworks are reading a sampler or loader. This is the only module that inspects the call stack.

No framework tells a sampler that it reads ahead, shards again or counts epochs, so the stack is the only evidence.
This module names the frameworks' private classes for that purpose, and imports none. tests/frameworks covers each.
"""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from types import FrameType
from typing import Any
from weakref import ref

from torch.utils.data import BatchSampler, DistributedSampler

from ..errors import RankwiseError
from ..progress.consumer_info import ConsumerInfo
from ..sharding.options import ShardingOptions
from .framework_versions import require_supported_version

_FRAMEWORK_PACKAGES = {"torch", "torchdata", "lightning", "pytorch_lightning", "lightning_fabric"}
_FRAMEWORK_PACKAGES |= {"accelerate", "transformers", "ray", "ignite", "timm"}
_EPOCH_COUNTING_CLASSES = {"_FabricDataLoader", "DataLoaderShard", "DataLoaderDispatcher"}
_VERSION_CHECKED_CLASSES = {"Trainer", *_EPOCH_COUNTING_CLASSES}


class ShardedMixin:
    """The base of rankwise's distributed samplers and its loader."""

    _coordinator: Any
    _sharding_options: ShardingOptions


@dataclass
class CallStackInfo:
    """What the frameworks on the call stack are going to do with an iteration."""

    consumer: ConsumerInfo = field(default_factory=ConsumerInfo)
    batch_size: int = 1  # How many items torch reads for one batch, even if the training loop's batches are unknown.
    counts_epochs: bool = False  # The framework would set a new epoch for each iteration.
    accelerate_loader: Any = None
    accelerate_world_size: int = 1  # Above 1 if Accelerate shards the batches itself.
    skips_batches: bool = False  # Accelerate skips batches by count.
    trainer_step_count: int | None = None  # The Hugging Face Trainer stops the epoch after this many.
    lacks_lightning_callback: bool = False
    lightning_fetcher: Any = None
    buffers_one_batch: bool = False  # A prefetcher buffers one batch until the iteration is exhausted.


def _iter_frames() -> Iterator[tuple[str, FrameType]]:
    """Yield each frame with the name of its top-level package, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame.f_globals.get("__name__", "").partition(".")[0], frame
        frame = frame.f_back


@cache
def _get_framework_bases(cls: type) -> dict[str, str]:
    """Return the package of each class in the MRO of `cls` that belongs to a framework, by class name."""
    packages = ((base.__name__, base.__module__.partition(".")[0]) for base in cls.__mro__)
    return {name: package for name, package in packages if package in _FRAMEWORK_PACKAGES}


def _iter_calling_objects() -> Iterator[tuple[dict[str, str], Any, FrameType]]:
    """Yield the framework objects whose methods are executing, each with its framework bases, innermost first."""
    for package, frame in _iter_frames():
        code = frame.f_code
        is_iteration = package != "rankwise" and code.co_name in ("__iter__", "__next__")
        if (package in _FRAMEWORK_PACKAGES or is_iteration) and code.co_varnames[:1] == ("self",):
            instance = frame.f_locals.get("self")
            yield _get_framework_bases(type(instance)), instance, frame  # type: ignore[arg-type]


def find_caller_instance(class_name: str) -> Any:
    """Return the innermost caller that is an instance of the framework class `class_name`, or None."""
    return next((instance for bases, instance, _ in _iter_calling_objects() if class_name in bases), None)


def is_framework_counting() -> bool:
    """Return whether a framework is passing its own iteration count, which restarts at 0 on a resume, as the epoch."""
    callers = _iter_calling_objects()
    return any(
        frame.f_code.co_name == "__iter__" and bases.keys() & _EPOCH_COUNTING_CLASSES for bases, _, frame in callers
    )


def is_torchdata_snapshot() -> bool:
    """Return whether torchdata is saving a state, which it publishes only when the training loop gets that far."""
    return any(package == "torchdata" for package, _ in _iter_frames())


def is_accelerate_skipping_batches() -> bool:
    """Return whether Accelerate's `skip_first_batches` is copying a loader."""
    frames = _iter_frames()
    return any(package == "accelerate" and frame.f_code.co_name == "skip_first_batches" for package, frame in frames)


def inspect_call_stack(sampler: Any) -> CallStackInfo:
    """`sampler` is the one that is being read, or None for a rankwise loader."""
    stack = CallStackInfo(ConsumerInfo(batch_size=1 if sampler is None else None))
    visited_types = set()
    for bases, instance, frame in _iter_calling_objects():
        if frame.f_code.co_name == "get_batch_samples" and frame.f_back:
            stack.trainer_step_count = frame.f_back.f_locals.get("steps_in_epoch")
            stack.consumer.is_trainer = True
        if type(instance) not in visited_types:
            visited_types.add(type(instance))
            for class_name in bases.keys() & _VERSION_CHECKED_CLASSES:
                require_supported_version(bases[class_name])
            _record_caller(stack, bases, instance, sampler)
    return stack


def _record_caller(stack: CallStackInfo, bases: dict[str, str], instance: Any, sampler: Any) -> None:
    consumer = stack.consumer
    stack.counts_epochs |= bool(bases.keys() & _EPOCH_COUNTING_CLASSES)
    if "_BaseDataLoaderIter" in bases:
        if sampler is not None:
            _record_torch_loader(stack, instance, sampler)
    elif "_WrappedDataLoader" in bases:  # Ray's.
        consumer.buffer_counters.append(lambda: int(instance.next_batch is not None))
    elif "PrefetchLoader" in bases:  # timm's, which keeps its batch in a local variable.
        stack.buffers_one_batch = True
    elif "_PrefetchDataFetcher" in bases:
        stack.lightning_fetcher = instance
        consumer.buffer_counters.append(getattr(instance, "batches", []).__len__)
    elif "_FitLoop" in bases:
        fetcher = stack.lightning_fetcher
        consumer.is_trainer = fetcher is not None and fetcher is getattr(instance, "_data_fetcher", None)
        # The list of callbacks is no evidence, since Lightning's Tuner empties it for its trials.
        stack.lacks_lightning_callback = "_rankwise_hooks" not in vars(instance.trainer)
    elif "SkipBatchSampler" in bases:
        stack.skips_batches = instance.skip_batches > 0
    elif "BatchSamplerShard" in bases:
        stack.accelerate_world_size = instance.num_processes
    elif "DataLoaderShard" in bases or "DataLoaderDispatcher" in bases:
        stack.accelerate_loader, consumer.unknown_buffer_name = instance, "Accelerate's loader"
        consumer.has_batches_left = lambda: not instance.end_of_dataloader
        if "DataLoaderDispatcher" in bases:
            stack.accelerate_world_size = instance.state.num_processes
    elif (
        "BatchSampler" in bases and getattr(instance, "sampler", None) is sampler and _is_torch_batch_sampler(instance)
    ):
        stack.batch_size = instance.batch_size
    elif (
        isinstance(instance, DistributedSampler)
        and not isinstance(instance, ShardedMixin)
        and vars(instance).get("num_replicas", 1) > 1
    ):
        raise RankwiseError(
            f"{type(instance).__name__} would shard a rankwise sampler a second time, and lose data; "
            "pass the rankwise sampler itself to the loader, or use rankwise.DataLoader"
        )


def _is_torch_batch_sampler(batch_sampler: Any) -> bool:
    is_library_class = type(batch_sampler).__module__.startswith(("torch.", "torchdata."))
    return isinstance(batch_sampler, BatchSampler) and is_library_class


def _record_torch_loader(stack: CallStackInfo, iterator: Any, sampler: Any) -> None:
    index_sampler, consumer = iterator._index_sampler, stack.consumer
    if index_sampler is sampler:
        consumer.batch_size = 1
    elif _is_torch_batch_sampler(index_sampler) and index_sampler.sampler is sampler:
        consumer.batch_size = stack.batch_size = index_sampler.batch_size
        consumer.drop_last = index_sampler.drop_last
    else:
        consumer.unknown_buffer_name = type(index_sampler).__name__
        consumer.has_batches_left = partial(_has_batches_left, ref(iterator))
    if iterator._num_workers and hasattr(iterator, "_task_info"):
        tasks, get_iterator = iterator._task_info, ref(iterator)  # A strong reference would keep the workers alive.
        consumer.buffer_counters.append(tasks.__len__)
        consumer.is_attached = lambda: getattr(get_iterator(), "_task_info", None) is tasks
        if not iterator._in_order:
            consumer.unknown_buffer_name = "a loader with in_order=False"


def _has_batches_left(get_iterator: Callable[[], Any]) -> bool:
    """A batch sampler may list the whole epoch before it yields its first batch."""
    iterator = get_iterator()
    is_sized = iterator is not None and hasattr(iterator._index_sampler, "__len__")
    return is_sized and iterator._num_yielded < len(iterator)
