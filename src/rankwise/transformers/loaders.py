"""Replaces the loaders that the base class builds with rankwise loaders, before Accelerate can shard them."""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import transformers
from torch.utils.data import DataLoader, IterableDataset

from ..adapter_api import FrameworkHooksMixin, distribute, find_loader_handle, is_sharded
from .resume import has_loader_state

_TORCH_LOADER_PARAMETERS = tuple(inspect.signature(DataLoader).parameters)
_BATCHING_PARAMETERS = frozenset({"batch_size", "shuffle", "sampler", "batch_sampler", "drop_last"})


class LoaderMixin(transformers.Trainer):  # type: ignore[misc]
    _train_loader_options: dict[str, Any]
    _eval_loader_options: dict[str, Any]
    _resumes_by_step_count = False  # The checkpoint has no loader state, so only the base class's order fits it.

    def get_train_dataloader(self) -> Any:
        with self._convert_prepared_loaders(self._distribute_train_loader):
            loader = super().get_train_dataloader()
        if not issubclass(type(loader), DataLoader) or loader in self.accelerator._dataloaders:
            return loader
        # A trainer bypasses Accelerate for an iterable dataset if that shards itself by rank.
        if self._train_loader_options or not isinstance(loader.dataset, IterableDataset):
            loader = self._distribute_train_loader(loader)
        return self.accelerator.prepare(loader) if isinstance(loader, FrameworkHooksMixin) else loader

    def get_eval_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        return self._create_eval_loader(partial(super().get_eval_dataloader, *args, **kwargs))

    def get_test_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        return self._create_eval_loader(partial(super().get_test_dataloader, *args, **kwargs))

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        checkpoint = None if self.args.ignore_data_skip else kwargs.get("resume_from_checkpoint")
        self._resumes_by_step_count = checkpoint is not None and not has_loader_state(checkpoint)
        return super()._inner_training_loop(*args, **kwargs)

    @contextmanager
    def _convert_prepared_loaders(self, convert_loader: Callable[[Any], Any]) -> Iterator[None]:
        prepare_data_loader = self.accelerator.prepare_data_loader

        def prepare_converted_loader(loader: Any, *args: Any, **kwargs: Any) -> Any:
            return prepare_data_loader(convert_loader(loader), *args, **kwargs)

        with patch.object(self.accelerator, "prepare_data_loader", prepare_converted_loader):
            yield

    def _create_eval_loader(self, create_base_loader: Callable[[], Any]) -> Any:
        # TRL's GRPOTrainer has its own sampler, whose groups span the ranks and require Accelerate's even batches.
        if super()._get_eval_sampler.__func__ is not transformers.Trainer._get_eval_sampler:
            if self._eval_loader_options:
                raise ValueError(
                    "eval_loader_options has no effect, because this trainer's base class overrides _get_eval_sampler "
                    "and so keeps its own evaluation loader. Omit eval_loader_options."
                )
            return create_base_loader()
        with self._convert_prepared_loaders(self._distribute_eval_loader):
            loader = create_base_loader()
        if isinstance(loader, FrameworkHooksMixin):  # The base class bound this method before `prepare` replaced it.
            self.gather_function = partial(
                self.accelerator.gather_for_metrics, use_gather_object=self.args.eval_use_gather_object
            )
        return loader

    def _distribute_train_loader(self, loader: Any) -> Any:
        if isinstance(loader, FrameworkHooksMixin) and not self._train_loader_options:
            return loader
        loader, options = _apply_torch_options(loader, self._train_loader_options)
        is_iterable = isinstance(loader.dataset, IterableDataset)
        if not options and (self._is_sharded_by_base_class(loader) or (is_iterable and self._resumes_by_step_count)):
            return loader
        if not loader.in_order and loader.num_workers:
            raise ValueError(
                f"with dataloader_in_order=False and {loader.num_workers} workers, the trained batches are not a "
                "prefix of the epoch, so a resume could not be exact. Set dataloader_in_order=True."
            )
        # One logical worker gives an exact length, which num_train_epochs requires. It also preserves the order of a
        # stream that the base class has derived from train_dataset, such as GRPOTrainer's repeated prompts.
        requires_one_reader = self.args.max_steps < 0 or loader.dataset is not self.train_dataset
        if is_iterable and requires_one_reader and not options.get("dataset_is_sharded"):
            options.setdefault("num_logical_workers", 1)
        return self._distribute_loader(loader, options)

    def _distribute_eval_loader(self, loader: Any) -> Any:
        if isinstance(loader, FrameworkHooksMixin) and not self._eval_loader_options:
            return loader
        loader, options = _apply_torch_options(loader, self._eval_loader_options)
        if not options and self._is_sharded_by_base_class(loader):
            return loader
        return self._distribute_loader(loader, options)

    def _is_sharded_by_base_class(self, loader: Any) -> bool:
        """Return whether the sampler shards itself, or the user has chosen how Accelerate divides a stream."""
        if isinstance(loader.dataset, IterableDataset):
            return bool(self.accelerator.dispatch_batches or self.accelerator.split_batches)
        return is_sharded(loader) and not find_loader_handle(loader)

    def _distribute_loader(self, loader: Any, options: dict[str, Any]) -> Any:
        if not loader.in_order:
            loader = copy.copy(loader)
            loader.in_order = True
        if not is_sharded(loader):
            seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
            options = {"seed": seed, "split_batches": self.accelerator.split_batches, **options}
        return distribute(loader, **options)


def _apply_torch_options(loader: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Return a loader with those `options` that are arguments of torch's DataLoader, and the remaining options."""
    options = dict(options)
    overrides = {name: options.pop(name) for name in _TORCH_LOADER_PARAMETERS if name in options}
    return _copy_loader(loader, overrides) if overrides else loader, options


def _copy_loader(loader: Any, overrides: dict[str, Any]) -> Any:
    """Return a copy of `loader`, of the same class, with the torch DataLoader arguments in `overrides` replaced."""
    arguments = {name: getattr(loader, name) for name in _TORCH_LOADER_PARAMETERS if name not in _BATCHING_PARAMETERS}
    if overrides.get("num_workers") == 0:
        arguments |= {"prefetch_factor": None, "persistent_workers": False, "multiprocessing_context": None}
    has_custom_batch_sampler = loader.batch_size is None and loader.batch_sampler is not None
    if "batch_sampler" not in overrides:
        if has_custom_batch_sampler:
            if conflicting_names := sorted(overrides.keys() & _BATCHING_PARAMETERS):
                raise ValueError(
                    f"this trainer builds its own batch_sampler, a {type(loader.batch_sampler).__name__}, which the "
                    f"arguments {conflicting_names} would discard. Remove those arguments or pass batch_sampler."
                )
            arguments["batch_sampler"] = loader.batch_sampler
        else:
            arguments |= {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
            if "shuffle" not in overrides and not isinstance(loader.dataset, IterableDataset):
                arguments["sampler"] = loader.sampler
    loader_copy = copy.copy(loader)
    vars(loader_copy).update(vars(DataLoader(**arguments | overrides)))
    return loader_copy
