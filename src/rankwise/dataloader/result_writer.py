"""ResultWriter, which runs a loader over the samples that have no result yet, and commits their results to files."""

import os
from collections.abc import Generator, Iterator
from contextlib import ExitStack, suppress
from itertools import chain
from numbers import Real
from typing import Any, Self

from torch.utils.data import IterableDataset

from ..coordinator.batch_results import BatchResults, require_group
from ..coordinator.call_stack import ShardedMixin
from ..coordinator.planned_iteration import create_plan_coordinator, get_next_epoch_seed, iter_epoch_blocks
from ..distributed.dataset_check import compute_dataset_fingerprint
from ..errors import RankwiseError
from ..results.batch_plan import BatchPlan, PlannedLayout
from ..results.committer import Committer
from ..results.job_startup import JobStartup
from ..results.manifest import Manifest
from ..results.result_directory import ResultDirectory
from ..rng.epoch_seed import EpochSeed
from ..sampler_state.introspection import get_reported_length
from .dataloader import DataLoader
from .torch_internals import override_attributes


class ResultWriter:
    """Resumable inference. After a crash, the same program on any number of ranks computes what is missing.

        with ResultWriter(loader, output_directory) as writer:
            for batch in writer:
                writer.write(model(batch))

    Every rank must enter the block. After that, no rank waits for another. docs/inference.md describes the options.
    """

    def __init__(
        self,
        loader: DataLoader[Any],
        output_directory: str | os.PathLike[str],
        commit_interval_seconds: float = 30,
        *,
        retry_failed: bool = False,
        verify_dataset: bool = True,
    ) -> None:
        _validate_loader(loader)
        self._loader, self._directory = loader, ResultDirectory(output_directory)
        self._commit_interval_seconds = _validate_interval(commit_interval_seconds)
        self._retry_failed, self._verify_dataset = bool(retry_failed), bool(verify_dataset)
        self._exit_stack: ExitStack | None = None  # Set inside the `with` block.
        # The index, the dataset keys and the first position of the batch that awaits its result.
        self._current_batch: tuple[int, Any, int] | None = None

    def __enter__(self) -> Self:
        loader, options = self._loader, self._loader._sharding_options
        if isinstance(options.layout, PlannedLayout):
            raise RankwiseError("another ResultWriter is using this loader; write all results of a batch in one dict")
        coordinator = loader._required_coordinator
        with ExitStack() as exit_stack:
            self._plan = BatchPlan(
                *coordinator.topology.get_rank_and_world_size(),
                is_batched=loader.batch_sampler is not None,
                split_batches=options.split_batches,
            )
            exit_stack.callback(self._plan.close)
            epoch_seed = self._start_job()
            exit_stack.callback(self._committer.close)
            plan_coordinator, plan_options = create_plan_coordinator(
                self._plan, options, epoch_seed, is_random=coordinator.is_random
            )
            # The loader itself loads the plan, so that `indices`, `mask` and its other options keep working.
            overrides = {"_coordinator": plan_coordinator, "_sharding_options": plan_options}
            exit_stack.enter_context(override_attributes(loader, overrides))
            self._batches, self._current_batch = self._iter_batches(), None
            exit_stack.callback(self._batches.close)
            self._exit_stack = exit_stack.pop_all()
        return self

    def _start_job(self) -> EpochSeed:
        """Fill the plan. Return the job's seed and epoch."""
        loader, plan, coordinator = self._loader, self._plan, self._loader._required_coordinator
        startup = JobStartup(self._directory, require_group(coordinator.topology, "ResultWriter"))
        epoch_seed, saved_manifest = get_next_epoch_seed(coordinator), startup.read_manifest()
        if saved_manifest and not coordinator.seed_sync.has_explicit_seed:
            epoch_seed = epoch_seed._replace(seed=saved_manifest.seed)
        committed_ranges, tree_spec = startup.find_committed_results(saved_manifest, retry_failed=self._retry_failed)

        def describe_job() -> Manifest:
            for block in iter_epoch_blocks(coordinator, loader._sharding_options, epoch_seed):
                plan.add_block(block, committed_ranges)
            seed, epoch = epoch_seed if coordinator.is_random else (0, 0)
            dataset_size, fingerprint = get_reported_length(loader.dataset), compute_dataset_fingerprint(loader.dataset)
            return Manifest(plan.sample_count, plan.checksum, seed, epoch, dataset_size, fingerprint)

        manifest = startup.claim_directory(
            describe_job, saved_manifest, loader.dataset, verify_dataset=self._verify_dataset
        )
        self._committer = Committer(self._directory, manifest.job_id, tree_spec, self._commit_interval_seconds)
        return epoch_seed

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        """Commit the results that were written, also after an error."""
        exit_stack, self._exit_stack = self._require_open(), None
        with exit_stack, suppress(*([RankwiseError] if exception_type else [])):  # Do not hide the first error.
            self._committer.commit_results()

    def _require_open(self) -> ExitStack:
        if self._exit_stack is None:
            raise RankwiseError("the ResultWriter is not open; use it inside `with ResultWriter(...) as writer:`")
        return self._exit_stack

    def __len__(self) -> int:
        """The number of batches that this rank had left to compute when the `with` block began."""
        self._require_open()
        return self._plan.batch_count

    def __iter__(self) -> Iterator[Any]:
        """A second loop continues where the first one stopped."""
        self._require_open()
        return chain(self._batches)  # A wrapper that closes its iterator, as `yield from` does, must not close ours.

    def _iter_batches(self) -> Generator[Any]:
        batches = iter(self._loader) if self._plan.batch_count else iter(())
        for batch_index, (indices, first_position) in enumerate(self._plan.iter_batches()):
            try:
                batch = next(batches)
            except StopIteration:
                raise RankwiseError(
                    f"{type(self._loader).__name__} yielded {batch_index} of {self._plan.batch_count} batches, so "
                    f"results may belong to other samples. Delete {self._directory.path}, and use a loader that "
                    "yields one batch for each batch of its sampler."
                ) from None
            self._current_batch = batch_index, indices, first_position
            yield batch
            if self._current_batch:
                raise RankwiseError(
                    "the next batch was requested before the result of the current one was written. Call writer.write "
                    "once for each batch, and do not prefetch from the writer; the loader's workers may prefetch."
                )
        next(batches, None)  # Ends the iteration, and its workers.
        self._committer.commit_results()

    def write(self, result: Any) -> None:
        """Record the result of the current batch, in a form that `DataLoader.gather` accepts as an entry."""
        self._require_open()
        if self._current_batch is None:
            raise RankwiseError("no batch awaits a result; call write once for each batch of `for batch in writer`")
        batch_index, indices, first_position = self._current_batch
        loader_batch_index, is_collated = BatchResults(self._loader._required_coordinator).describe_result(result)
        if loader_batch_index != batch_index:
            raise RankwiseError(
                f"the writer is at batch {batch_index}, but the loader is at batch {loader_batch_index}, so the result "
                "could belong to other samples. Use a loader that neither skips batches nor reads ahead in __iter__."
            )
        mask = self._loader.mask.numpy()
        self._committer.buffer.add_batch(result, first_position, indices, mask, is_collated=is_collated)
        self._current_batch = None
        self._committer.commit_if_due()


def _validate_interval(seconds: Any) -> float:
    if not isinstance(seconds, Real):
        raise TypeError(f"commit_interval_seconds must be a number, but got {seconds!r}")
    if not float(seconds) >= 0:
        raise ValueError(f"commit_interval_seconds must be at least 0, but got {seconds}")
    return float(seconds)


def _validate_loader(loader: Any) -> None:
    if not isinstance(loader, DataLoader):
        raise TypeError(
            f"loader must be a rankwise.DataLoader, but got a {type(loader).__name__}; "
            "convert one of torch's with rankwise.distribute(loader)"
        )
    if isinstance(loader.dataset, IterableDataset):
        raise TypeError(
            "ResultWriter needs a map-style dataset, but got an IterableDataset, which cannot load only the samples "
            "that have no result; use a dataset with __getitem__"
        )
    _ = loader._required_coordinator  # Raises for a sampler that does its own sharding.
    if not isinstance(loader._outer_sampler, ShardedMixin):
        raise ValueError(
            f"the loader's batch sampler is wrapped in a {type(loader._outer_sampler).__name__}, so ResultWriter "
            "cannot select its batches; pass a loader without that wrapper"
        )
    if loader._sharding_options.layout.is_node_local:
        raise ValueError(
            "ResultWriter assigns any missing sample to any rank, so it is incompatible with layout='node_local'; "
            "omit layout"
        )
