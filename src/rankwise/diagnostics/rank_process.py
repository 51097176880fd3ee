"""The entry point of each child process: build the loader, record its indices, and send the trace to the launcher.

`rank=None` denotes the reference process.
"""

import importlib
import importlib.machinery
import importlib.util
import os
import random
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch.utils.data import IterableDataset

from ..errors import RanksDisagreeError, StateMismatchError
from ..utils.hashing import hash_values, to_plain_data
from .config import CheckConfig
from .epoch_recorder import EpochRecorder
from .errors import CheckError
from .iterable_inspection import IterableLoaderUnderTest
from .loader_inspection import LoaderUnderTest, patch_dataloader_to_yield_indices
from .sample_checksums import compute_sample_checksums
from .traces import INITIAL_STATUS, EpochTrace, RankDisagreement, RankTrace

_MAX_COMPARED_STEPS = 1000  # After a resume from the end of an epoch, and after a change of seed.
_MAX_SAVE_STEP = 1000  # The latest step at which the mid-epoch state is saved.
_POLL_INTERVAL_SECONDS = 0.1


def main(config: CheckConfig, rank: int | None, store_directory: str, pipe_descriptor: int, parent_pid: int) -> None:
    """Send the status periodically, then the result. Kill this OS process group when the parent exits."""
    connection, send_lock = Connection(pipe_descriptor, readable=False), threading.Lock()
    tracer = _RankTracer(config, rank)
    os.set_inheritable(pipe_descriptor, False)

    def send_status_updates() -> None:
        try:
            while os.getppid() == parent_pid:
                with send_lock:
                    connection.send(tracer.get_status())
                time.sleep(_POLL_INTERVAL_SECONDS)
        finally:
            os.killpg(0, signal.SIGKILL)

    threading.Thread(target=send_status_updates, daemon=True).start()
    result: RankTrace | RankDisagreement | CheckError
    try:
        result = tracer.record_trace(store_directory)
    except CheckError as error:
        result = error
    except RanksDisagreeError as error:
        result = RankDisagreement(str(error))
    except BaseException as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not _is_internal_file(frame.filename)]
        stack_trace = "".join(traceback.format_list(frames[-4:]))
        result = CheckError(f"failed while {tracer.get_status()}\n{stack_trace}{type(error).__name__}: {error}")
    with send_lock:
        connection.send(result)
        while os.getppid() == parent_pid:  # Other ranks may still use their connections to this one.
            time.sleep(_POLL_INTERVAL_SECONDS)
        os.killpg(0, signal.SIGKILL)


def _is_internal_file(filename: str) -> bool:
    return filename.startswith((str(Path(__file__).parent), "<frozen"))


class _RankTracer:
    """Records the `RankTrace` of this process. Another thread polls `get_status`."""

    def __init__(self, config: CheckConfig, rank: int | None) -> None:
        self._config, self._rank = config, rank
        self._activity = INITIAL_STATUS
        self._recorder: EpochRecorder | None = None
        self._max_steps = config.max_steps
        if config.max_steps and rank is None:  # The reference process reads the steps of all ranks.
            self._max_steps = config.max_steps * config.world_size

    def get_status(self) -> str:
        recorder = self._recorder
        return f"{self._activity}, at step {recorder.step_count:,}" if recorder else self._activity

    def record_trace(self, store_directory: str) -> RankTrace:
        torch.set_num_threads(1)
        self._init_process_group(store_directory)
        patch_dataloader_to_yield_indices()
        self._activity = f"importing {self._config.target_name}"
        _seed_global_rngs(self._rank or 0)
        self._make_loader = _import_target(self._config.target)
        loader = self._build_loader(self._rank or 0)
        trace = RankTrace(loader.collect_info(self._make_loader), _compute_rng_checksums(), [])
        if self._rank is None and isinstance(loader, IterableLoaderUnderTest):
            self._record_epochs(loader.create_single_worker_loader(), trace)
            recorder = self._start_epoch(loader, 0, "reading with the loader's workers")
            trace.all_workers_epoch = recorder.read_steps(self._max_steps).build_trace()
            return trace
        saved_states = self._record_epochs(loader, trace)
        if self._rank is None:
            trace.fixed_order = self._find_fixed_order(loader, trace)
            return trace
        epoch, epoch_trace = len(trace.epochs) - 1, trace.epochs[-1]
        for state, step in saved_states:
            if state is None or step >= epoch_trace.step_count:
                continue
            if mismatch := self._find_resume_mismatch(state, epoch, step, epoch_trace):
                save_point = f"after step {step:,} of epoch {epoch}" if step else f"at the end of epoch {epoch - 1}"
                trace.resume_error = f"with a state saved {save_point}, {mismatch}"
        del trace.epochs[self._config.epochs :]
        if loader.dataset is not None and not isinstance(loader, IterableLoaderUnderTest):
            self._activity, self._recorder = "loading samples", None
            timeout = self._config.timeout / 2
            trace.sample_checksums = compute_sample_checksums(loader.dataset, _seed_global_rngs, timeout)
        return trace

    def _init_process_group(self, store_directory: str) -> None:
        world_size = 1 if self._rank is None else self._config.world_size
        store_uri = Path(store_directory, "reference" if self._rank is None else "ranks").as_uri()
        dist.init_process_group("gloo", init_method=store_uri, rank=self._rank or 0, world_size=world_size)
        # The user's function may call it again, possibly with another backend.
        setattr(dist, "init_process_group", lambda *args, **kwargs: None)  # noqa: B010

    def _build_loader(self, seed_offset: int) -> LoaderUnderTest:
        self._activity, self._recorder = f"calling {self._config.target_name}", None
        _seed_global_rngs(seed_offset)
        loader = self._make_loader()
        if isinstance(loader, IterableDataset):
            raise CheckError(f"got a {type(loader).__name__}, but the function must return a loader over that dataset")
        is_iterable = isinstance(getattr(loader, "dataset", None), IterableDataset)
        return IterableLoaderUnderTest(loader) if is_iterable else LoaderUnderTest(loader)

    def _start_epoch(self, loader: LoaderUnderTest, epoch: int, activity: str) -> EpochRecorder:
        self._activity, self._recorder = activity, None
        self._recorder = loader.start_epoch(epoch)
        return self._recorder

    def _record_epochs(self, loader: LoaderUnderTest, trace: RankTrace) -> list[tuple[Any, int]]:
        """Append to `trace.epochs`. Return the (state, step) pairs that a rank saves before and in the last epoch.

        At least two epochs are recorded: the reference process compares them to detect a random order, and a rank
        tests a resume in an epoch other than the first.
        """
        last_epoch = max(self._config.epochs, 2) - 1
        saved_states = []
        for epoch in range(last_epoch + 1):
            should_save = self._rank is not None and epoch == last_epoch
            if should_save and not trace.epochs[-1].is_truncated:
                saved_states.append((loader.get_state(), 0))
            recorder = self._start_epoch(loader, epoch, f"reading epoch {epoch}")
            if should_save:
                middle_step = max(1, (recorder.reported_length or 6) // 2)
                recorder.read_steps(min(middle_step, self._max_steps or _MAX_SAVE_STEP, _MAX_SAVE_STEP))
                saved_states.append((loader.get_state(), recorder.step_count))
            trace.epochs.append(recorder.read_steps(self._max_steps).build_trace())
            trace.epochs[-1].rng_checksums = _compute_rng_checksums()
        return saved_states

    def _find_fixed_order(self, loader: LoaderUnderTest, trace: RankTrace) -> NDArray[Any] | None:
        """Return the indices of the user's sampler, if they are the same with another seed and in another epoch."""
        wrapped_sampler = loader.find_wrapped_sampler()
        if wrapped_sampler is None:
            order = trace.epochs[0].indices
            if not np.array_equal(order, trace.epochs[1].indices):
                return None
        else:
            recorder = self._start_epoch(wrapped_sampler, 0, "reading the wrapped sampler")
            order = recorder.read_steps(self._max_steps).build_trace().indices
        reseeded = self._build_loader(1)
        recorder = self._start_epoch(reseeded.find_wrapped_sampler() or reseeded, 1, "reading with another seed")
        prefix = recorder.read_steps(_MAX_COMPARED_STEPS).build_trace().indices
        return order if np.array_equal(order[: len(prefix)], prefix[: len(order)]) else None

    def _find_resume_mismatch(self, state: Any, epoch: int, step: int, uninterrupted: EpochTrace) -> str | None:
        """Load `state` into a new loader, and describe how its output differs from `uninterrupted` after `step`."""
        loader = self._build_loader(self._rank or 0)
        if step:
            # One extra step detects a resumed epoch that is too long.
            max_steps = uninterrupted.step_count - step + (not uninterrupted.is_truncated)
            expected = uninterrupted.indices[uninterrupted.batch_sizes[:step].sum() :]
        else:
            max_steps = min(_MAX_COMPARED_STEPS, uninterrupted.step_count)
            expected = uninterrupted.indices[: uninterrupted.batch_sizes[:_MAX_COMPARED_STEPS].sum()]
        try:
            loader.load_state(state)
            actual = self._start_epoch(loader, epoch, "resuming").read_steps(max_steps).build_trace().indices
        except StateMismatchError:
            return "a new loader has a different index stream and raises StateMismatchError"
        if np.array_equal(actual, expected):
            return None
        if missed_count := len(set(expected.tolist()) - set(actual.tolist())):
            return f"a new loader misses {missed_count:,} of the {len(expected):,} remaining samples"
        return "a new loader yields a different sequence for the rest of the epoch"


def _seed_global_rngs(seed_offset: int) -> None:
    torch.manual_seed(1000 + seed_offset)
    np.random.seed(1000 + seed_offset)
    random.seed(1000 + seed_offset)


def _compute_rng_checksums() -> dict[str, int]:
    numpy_state: Any = np.random.get_state(legacy=False)
    states = {"torch": torch.get_rng_state(), "NumPy": numpy_state, "Python": random.getstate()}
    return {library: hash_values(to_plain_data(state)) for library, state in states.items()}


def _import_target(target: Callable[[], Any] | str) -> Any:
    """Resolve "file.py:function" or "module:function". Return a callable unchanged."""
    if not isinstance(target, str):
        return target
    location, _, function_name = target.rpartition(":")
    sys.argv = [location]
    if os.path.isfile(location):
        path = Path(location).resolve()
        sys.path.insert(0, str(path.parent))
        module_loader = importlib.machinery.SourceFileLoader(path.stem, str(path))
        spec = importlib.util.spec_from_loader(path.stem, module_loader)
        assert spec is not None
        module = importlib.util.module_from_spec(spec)
        sys.modules.setdefault(path.stem, module)
        module_loader.exec_module(module)
    else:
        sys.path.insert(0, os.getcwd())
        module = importlib.import_module(location)
    function: Any = module
    for attribute_name in function_name.split("."):
        function = getattr(function, attribute_name, None)
    if not callable(function):
        raise CheckError(f"found no function {function_name!r} in {location}")
    return function
