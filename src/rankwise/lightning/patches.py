"""The functions of Lightning that rankwise wraps, because no callback runs at those points.

Each wrapper only calls the original unless a rankwise loader or sampler is involved. tests/frameworks covers each.
"""

from collections.abc import Callable
from typing import Any

from torch.utils.data import DistributedSampler

from ..adapter_api import FrameworkHooksMixin, find_loader_handle, wrap_function
from ..errors import RankwiseError
from .callback import HOOKS_ATTRIBUTE, callback_by_trainer, get_hooks
from .evaluation import EvaluationHooks
from .fabric import load_fabric_checkpoint, set_up_fabric_loader
from .injection import add_index_recorder, configure_loader
from .loops import can_replace_prefetching
from .training import TrainingHooks

type Function = Callable[..., Any]


class TrainerHooks(TrainingHooks, EvaluationHooks):
    """Created when a Trainer prepares its first rankwise loader or sampler."""


def patch_package(package: str) -> None:
    if package.endswith("fabric"):
        wrap_function(f"{package}.fabric", "Fabric._setup_dataloader", set_up_fabric_loader)
        wrap_function(f"{package}.fabric", "Fabric.load", load_fabric_checkpoint)
        return
    for module, name, wrapper in (
        ("trainer.connectors.data_connector", "_DataConnector._prepare_dataloader", _prepare_loader),
        ("loops.fetchers", "_PrefetchDataFetcher.setup", _set_up_fetcher),
        ("loops.fit_loop", "_FitLoop._load_combined_loader_states", _load_loader_states),
        ("loops.fit_loop", "_resolve_overfit_batches", _resolve_overfit_batches),
        ("loops.evaluation_loop", "_resolve_overfit_batches", _resolve_overfit_batches),
        ("loops.evaluation_loop", "_EvaluationLoop._evaluation_step", _run_evaluation_step),
        ("loops.training_epoch_loop", "_TrainingEpochLoop.on_advance_end", _end_training_step),
    ):
        wrap_function(f"{package}.{module}", name, wrapper)


def _prepare_loader(prepare: Function, connector: Any, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
    """Lightning recognizes a DistributedSampler only at `loader.sampler`, and discards one in a batch sampler."""
    trainer = connector.trainer
    if configure_loader(dataloader, trainer):
        if trainer in callback_by_trainer and not get_hooks(trainer):
            setattr(trainer, HOOKS_ATTRIBUTE, TrainerHooks())
        if isinstance(dataloader, FrameworkHooksMixin):
            return add_index_recorder(dataloader, connector) if trainer.predicting else dataloader
        if not isinstance(dataloader.sampler, DistributedSampler):
            return dataloader
    return prepare(connector, dataloader, *args, **kwargs)


def _set_up_fetcher(set_up: Function, fetcher: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
    """Without a length, Lightning prefetches a batch, and so ends the iteration before its last batch is processed."""
    set_up(fetcher, loader, *args, **kwargs)
    if can_replace_prefetching(loader):
        fetcher.prefetch_batches = 0


def _load_loader_states(load_states: Function, loop: Any) -> None:
    hooks = get_hooks(loop.trainer)
    if hooks is None or hooks.on_train_loaders_prepared(loop.trainer):
        load_states(loop)


def _resolve_overfit_batches(resolve: Function, combined_loader: Any, *args: Any, **kwargs: Any) -> None:
    for loader in getattr(combined_loader, "flattened", ()):
        if isinstance(loader, FrameworkHooksMixin) and find_loader_handle(loader):
            raise RankwiseError(
                "overfit_batches rebuilds each loader with another sampler, which would discard the options and the "
                "state of a rankwise.DataLoader. To train on the same batches in each epoch, pass limit_train_batches "
                "and limit_val_batches instead, with a loader that does not shuffle."
            )
    resolve(combined_loader, *args, **kwargs)


def _run_evaluation_step(run_step: Function, loop: Any, *args: Any, **kwargs: Any) -> Any:
    """A callback's hooks do not enclose the module's, which may also log and update metrics."""
    if hooks := get_hooks(loop.trainer):
        with hooks.exclude_padding(loop.trainer, loader_index=args[2]):
            return run_step(loop, *args, **kwargs)
    return run_step(loop, *args, **kwargs)


def _end_training_step(run_validation: Function, loop: Any, *args: Any, **kwargs: Any) -> None:
    if hooks := get_hooks(loop.trainer):
        hooks.end_epoch_if_exhausted(loop.trainer)
    run_validation(loop, *args, **kwargs)
    if hooks:
        hooks.start_repetitions(loop.trainer)
