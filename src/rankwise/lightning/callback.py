"""The callback that every Trainer gets. It forwards to hooks that exist only if the Trainer has a rankwise loader."""

import sys
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any, Self
from weakref import WeakKeyDictionary

CHECKPOINT_KEY = "rankwise"
HOOKS_ATTRIBUTE = "_rankwise_hooks"  # Of the Trainer.

# Lightning's Tuner empties `trainer.callbacks` for its trials, and the list may have several rankwise callbacks.
callback_by_trainer: WeakKeyDictionary[Any, "CallbackMixin"] = WeakKeyDictionary()


def get_hooks(trainer: Any) -> Any:
    return vars(trainer).get(HOOKS_ATTRIBUTE)


def is_rankwise_used() -> bool:
    """Return whether the program has imported a rankwise loader or distributed sampler."""
    return "rankwise.coordinator" in sys.modules


def activate_if_used() -> None:
    if is_rankwise_used():
        from ..adapter_api import activate_adapters

        activate_adapters()


def _forward_hook(name: str) -> Callable[..., None]:
    def call_hook(self: Any, trainer: Any, pl_module: Any, *args: Any, **kwargs: Any) -> None:
        if (hooks := get_hooks(trainer)) and callback_by_trainer.get(trainer, self) is self:
            getattr(hooks, name)(trainer, *args, **kwargs)

    return call_hook


class CallbackMixin:
    is_from_entry_point = False

    def __init__(self) -> None:
        self.checkpoint_states: dict[int, Any] = {}  # By loader index, until training starts.

    def __init_subclass__(cls) -> None:
        """A process that multiprocessing starts, as under ddp_spawn, may be the first to build a rankwise loader."""
        super().__init_subclass__()
        ForkingPickler.register(cls, cls._reduce_unchanged)

    def _reduce_unchanged(self) -> tuple[Any, ...]:
        return type(self), (), vars(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """In a program that does not use rankwise, become Lightning's base class, which unpickles without rankwise."""
        if self.is_from_entry_point and not is_rankwise_used():
            return type(self).__bases__[-1], ()
        return self._reduce_unchanged()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        callback = type(self)()
        vars(callback).update(vars(self))
        return callback

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        callback_by_trainer[trainer], self.checkpoint_states = self, {}
        vars(trainer).pop(HOOKS_ATTRIBUTE, None)
        activate_if_used()

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        self.checkpoint_states = checkpoint.get(CHECKPOINT_KEY, {}) if trainer.state.fn == "fit" else {}

    on_save_checkpoint = _forward_hook("on_save_checkpoint")
    on_train_start = _forward_hook("on_train_start")
    on_train_epoch_start = _forward_hook("on_train_epoch_start")
    on_train_batch_start = _forward_hook("on_train_batch_start")
    on_validation_start = _forward_hook("on_validation_start")
    on_test_start = _forward_hook("on_evaluation_start")
    on_predict_start = _forward_hook("on_predict_start")
    on_predict_end = _forward_hook("on_predict_end")
    on_validation_batch_start = _forward_hook("on_evaluation_batch_start")
    on_test_batch_start = _forward_hook("on_evaluation_batch_start")
    on_predict_batch_start = _forward_hook("on_evaluation_batch_start")
