"""Adapter for Ignite, which makes each epoch of an engine one iteration over a rankwise loader.

An engine measures `epoch_length` once, and derives the epoch of a checkpoint from it. A loader's step count changes
with the world size and can change by epoch, so the engine would stop early or start another repetition.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from .adapter_api import FrameworkHooksMixin, LoaderHandle, find_loader_handle, get_reported_length, wrap_function

_ALIGNER_ATTRIBUTE = "_rankwise_epoch_aligner"  # Of the engine.
_CHECKPOINT_KEY = "rankwise_completed_epochs"


def patch_package(package: str) -> None:
    wrap_function(f"{package}.engine", "Engine._get_data_length", _get_data_length)
    wrap_function(f"{package}.engine", "Engine.state_dict", _save_engine_state)
    wrap_function(f"{package}.engine", "Engine.load_state_dict", _load_engine_state)


class _EpochAligner:
    """The event handlers of one engine."""

    def __init__(self, engine: Any) -> None:
        self.is_requested = False  # From the call of `run` until the run has started.
        self.is_active = False
        self.completed_epoch_count = 0
        self._handle: LoaderHandle | None = None
        self._start_iteration = 0
        events = import_module("ignite.engine").Events
        engine.add_event_handler(events.STARTED, self._start_run)
        engine.add_event_handler(events.EPOCH_STARTED, self._start_epoch)
        engine.add_event_handler(events.GET_BATCH_COMPLETED, self._start_step)
        engine.add_event_handler(events.ITERATION_COMPLETED, self._end_step)
        engine.add_event_handler(events.EPOCH_COMPLETED, self._end_epoch)

    def _start_run(self, engine: Any) -> None:
        continues_run = self.is_active and engine.state.iteration > 0
        self.is_active, self.is_requested = self.is_requested or continues_run, False
        self._end_epoch(engine)

    def _start_epoch(self, engine: Any) -> None:
        state = engine.state
        self._handle = _find_handle(state.dataloader) if self.is_active else None
        if self._handle:
            state.epoch_length = length = get_reported_length(state.dataloader)
            # The step count at which a resumed epoch starts.
            engine._init_iter = 0 if length is None else length - self._handle.count_steps(remaining=True)
            self._start_iteration = state.iteration - engine._init_iter
            engine.set_data(state.dataloader)

    def _start_step(self, engine: Any) -> None:
        """A sampler is read ahead only at its reported end, since the step may still update it."""
        if self._handle:
            step_count = engine.state.iteration + 1 - self._start_iteration
            is_reported_end = step_count == engine.state.epoch_length
            self._correct_epoch_length(engine.state, step_count, read_ahead=self._handle.is_iterable or is_reported_end)

    def _end_step(self, engine: Any) -> None:
        if self._handle:
            state = engine.state
            if self.completed_epoch_count < state.epoch:
                self._correct_epoch_length(state, state.iteration - self._start_iteration, read_ahead=True)
            if self.completed_epoch_count == state.epoch:
                # The engine would leave the iterator open while a handler evaluates on the same loader.
                next(engine._dataloader_iter, None)

    def _correct_epoch_length(self, state: Any, step_count: int, *, read_ahead: bool) -> None:
        """The engine ends the epoch after the step whose `step_count` equals `epoch_length`."""
        assert self._handle is not None
        if self._handle.has_next(read_ahead=read_ahead, innermost=True) is False:
            state.epoch_length, self.completed_epoch_count = step_count, state.epoch
        elif state.epoch_length is not None:
            state.epoch_length = max(state.epoch_length, step_count + 1)

    def _end_epoch(self, engine: Any) -> None:
        """Prevent the engine from stopping early, as it does after `epoch_length * max_epochs` iterations."""
        state = engine.state
        self.completed_epoch_count = state.epoch
        if self.is_active and state.epoch_length is not None and state.epoch < (state.max_epochs or 0):
            state.epoch_length = max(state.epoch_length, state.iteration // state.max_epochs + 1)


def _find_handle(data: Any) -> LoaderHandle | None:
    return find_loader_handle(data) if isinstance(data, FrameworkHooksMixin) else None


def _get_data_length(get_length: Callable[..., Any], engine: Any, data: Any) -> Any:
    """`run` calls this unless the user has chosen `epoch_length`, by an argument or in a checkpoint."""
    if _find_handle(data):
        if _ALIGNER_ATTRIBUTE not in vars(engine):
            setattr(engine, _ALIGNER_ATTRIBUTE, _EpochAligner(engine))
        getattr(engine, _ALIGNER_ATTRIBUTE).is_requested = True
    return get_length(engine, data)


def _save_engine_state(get_state: Callable[..., Any], engine: Any) -> Any:
    state_dict, aligner = get_state(engine), getattr(engine, _ALIGNER_ATTRIBUTE, None)
    if aligner and aligner.is_active:
        state_dict[_CHECKPOINT_KEY] = aligner.completed_epoch_count
        # Ignite refuses None, and a value from which it derives an epoch above max_epochs.
        state_dict["epoch_length"] = engine.state.iteration // (aligner.completed_epoch_count + 1) + 1
    return state_dict


def _load_engine_state(load_state: Callable[..., Any], engine: Any, state_dict: Any) -> None:
    load_state(engine, state_dict)
    if _CHECKPOINT_KEY in state_dict:
        engine.state.epoch, engine.state.epoch_length = state_dict[_CHECKPOINT_KEY], None
    if aligner := getattr(engine, _ALIGNER_ATTRIBUTE, None):
        aligner.is_active = False
