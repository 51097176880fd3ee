"""Finding the current batch or the last iteration, for mask, indices and gather."""

from typing import Any

import torch

from ..distributed.topology import Topology
from ..errors import RankwiseError
from ..results.batch_log import BatchLog
from ..results.batch_plan import PlannedLayout
from ..results.gather import GatherBatches, gather_results
from . import usage_checks
from .coordinator import LoaderCoordinator
from .loader_iteration import LoaderIteration


class BatchResults:
    def __init__(self, coordinator: LoaderCoordinator) -> None:
        self._coordinator, self._epochs = coordinator, coordinator.live.epochs

    def get_mask(self) -> torch.Tensor:
        self._coordinator.live.mask_read_count += 1
        _, batch_log, batch_index = self._find_current_batch()
        return torch.from_numpy(batch_log.get_mask(batch_index))

    def get_indices(self) -> Any:
        _, batch_log, batch_index = self._find_current_batch()
        return batch_log.get_batch(batch_index).items[0]

    def gather(self, results: Any, order: str, per: str, dst: int | None = None) -> Any:
        def find_batches() -> GatherBatches:
            latest = (iteration for iteration in self._epochs.list_iterations()[:1] if iteration.is_beyond_first_batch)
            iteration, batch_log = self._require_batch_log(next(latest, None))
            positions = batch_log.get_leading_positions(iteration.count_consumed(), with_indices=order == "dataset")
            is_collated = isinstance(results, list) and batch_log.are_collated(results, 0)
            return GatherBatches(positions, self._describe_stream(iteration), is_collated)

        return gather_results(results, find_batches, self._get_group(), order, per, dst)

    def gather_step(self, result: Any) -> Any:
        def find_batches() -> GatherBatches:
            iteration, batch_log, batch_index = self._find_current_batch()
            description = f"{self._describe_stream(iteration)}, at batch {batch_index}"
            is_collated = batch_log.are_collated([result], batch_index)
            return GatherBatches(batch_log.get_batch_positions(batch_index), description, is_collated)

        return gather_results([result], find_batches, self._get_group(), "stream", "sample")

    def describe_result(self, result: Any) -> tuple[int, bool]:
        """Return the index of the current batch, and whether `result` is that batch itself."""
        _, batch_log, batch_index = self._find_current_batch()
        return batch_index, type(result) is not torch.Tensor and batch_log.are_collated([result], batch_index)

    def _find_current_batch(self) -> tuple[LoaderIteration, BatchLog, int]:
        """Return the batch that the innermost loop is processing, or that has just raised."""
        iterations = (it for it in self._epochs.list_iterations() if it.is_open and it.count_consumed())
        iteration, batch_log = self._require_batch_log(next(iterations, None))
        usage_checks.require_known_progress(iteration)
        batch_count = iteration.count_consumed() + iteration.failed_batch_count
        if not batch_count or (iteration.is_exhausted and not iteration.is_open):
            raise RankwiseError(f"the iteration has ended, so there is no current batch. {usage_checks.TRACK_ADVICE}")
        return iteration, batch_log, batch_count - 1

    def _require_batch_log(self, iteration: LoaderIteration | None) -> tuple[LoaderIteration, BatchLog]:
        iteration = iteration or self._epochs.get_primary_iteration()
        if iteration is None or iteration.batch_log is None:
            raise RankwiseError("the loader has not been iterated since it was built or a state was loaded")
        return iteration, iteration.batch_log

    def _describe_stream(self, iteration: LoaderIteration) -> str:
        if iteration.source is None:
            return "empty"
        (seed, epoch), metadata = iteration.epoch_seed, iteration.source.metadata
        order = f"epoch {epoch} with seed {seed}, " if self._coordinator.is_random else ""
        return f"{order}of {metadata['length']} items {metadata['items'] or ''}".strip()

    def _get_group(self) -> Any:
        iteration = self._epochs.get_primary_iteration()
        if iteration and isinstance(iteration.sharder.options.layout, PlannedLayout):
            raise RankwiseError(
                "cannot gather while a ResultWriter uses the loader, because the ranks run different numbers of steps; "
                "write the values with the results, and call read_results"
            )
        return require_group(self._coordinator.topology, "gather")


def require_group(topology: Topology, operation_name: str) -> Any:
    """Return the process group of the data-parallel ranks, or None if there is only one."""
    if topology.get_rank_and_world_size()[1] == 1:
        return None
    if (group := topology.get_group()) is None:
        raise RankwiseError(
            f"{operation_name} needs the process group of these ranks; pass group=, not num_replicas and rank"
        )
    return group
