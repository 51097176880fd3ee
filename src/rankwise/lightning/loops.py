"""Read access to the Trainer's loops."""

from typing import Any

from ..adapter_api import FrameworkHooksMixin, LoaderHandle, find_loader_handle, get_reported_length


def get_evaluation_loop(trainer: Any) -> Any:
    return trainer.fit_loop.epoch_loop.val_loop if trainer.state.fn == "fit" else trainer._active_loop


def get_trainer_epoch(trainer: Any) -> int:
    """Return the epoch that the Trainer passes to `set_epoch`. `current_epoch` is lower after some resumes."""
    return int(trainer.fit_loop.epoch_progress.current.processed)


def get_loaders(loop: Any) -> list[Any]:
    return list(getattr(getattr(loop, "_combined_loader", None), "flattened", []))


def find_loader_handles(loop: Any) -> dict[int, LoaderHandle]:
    """Return the handles of the loaders of `loop`, by loader index."""
    handles = map(find_loader_handle, get_loaders(loop))
    return {index: handle for index, handle in enumerate(handles) if handle is not None}


def count_limited_batches(loader: Any, limit: int | float) -> int | float:
    """Return the batch count of `loader` under `limit`, the value of a `limit_*_batches` argument."""
    length = get_reported_length(loader)
    if length is None:
        return limit if isinstance(limit, int) else float("inf")
    return min(length, limit) if isinstance(limit, int) else max(int(length * limit), min(length, 1))


def get_batch_limit(trainer: Any) -> int | float:
    """Return the maximum batch count that `limit_train_batches` allows in this epoch."""
    limit = trainer.limit_train_batches
    if isinstance(limit, int):
        return limit
    return float("inf") if limit == 1 else trainer.fit_loop._combined_loader.limits[0]


def uses_dataloader_iter(loop: Any) -> bool:
    """Return whether the module's step takes `dataloader_iter`, so that the hooks run before the batch is fetched."""
    return hasattr(loop._data_fetcher, "iterator_wrapper")


def can_replace_prefetching(combined_loader: Any) -> bool:
    """Return whether a fetcher for `combined_loader` has a rankwise loader, and need not prefetch a batch.

    It prefetches only to find the last batch. Evaluation does not need that, and a rankwise loader can tell.
    """
    loaders = getattr(combined_loader, "flattened", ())
    are_rankwise = [isinstance(loader, FrameworkHooksMixin) and bool(find_loader_handle(loader)) for loader in loaders]
    other_loaders = (loader for loader, is_rankwise in zip(loaders, are_rankwise, strict=True) if not is_rankwise)
    return any(are_rankwise) and (
        combined_loader._mode == "sequential" or None not in map(get_reported_length, other_loaders)
    )


def has_next_batch(loop: Any, handle: LoaderHandle, *, read_ahead: bool) -> bool | None:
    """Return whether a batch follows the current batch of a `loop` that has a length, or None if that is unknown.

    With `read_ahead`, the sampler may be advanced one step early.
    """
    if loop._data_fetcher.length is None or uses_dataloader_iter(loop):
        return None
    return handle.has_next(read_ahead=read_ahead)
