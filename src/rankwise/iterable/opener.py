"""Starting the workers and the exchange for one iteration, or continuing those of a single-batch iteration."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ..distributed.topology import Topology
from ..errors import RankwiseError
from ..progress.provider import IterationRequest
from ..rng.epoch_seed import generate_seed
from ..utils.checksums import get_attributes
from ..utils.hashing import hash_values
from .batch_buffer import BatchBuffer
from .dataset_checks import BottleneckMonitor, check_first_samples
from .first_step import FirstStep
from .local_workers import WorkerPool, start_local_workers
from .logical_worker import PROBE_WORKER_ID, WorkerTask
from .options import IterableOptions, LoaderSettings, WorkerOptions
from .rendezvous import Rendezvous
from .state import EpochState
from .step_reader import StepPlan, StepReader
from .step_schedule import assign_workers

_MAX_RETAINED_FIRST_STEPS = 2


@dataclass
class LoaderResources:
    """What outlives an iteration of one loader."""

    idle_pools: list[WorkerPool] = field(default_factory=list)
    # Iterations that have not continued beyond their first step, each with the dataset's attributes at its start.
    first_steps: dict[Any, tuple[FirstStep, dict[str, Any]]] = field(default_factory=dict)
    is_dataset_compared: bool = False
    last_state: EpochState = field(default_factory=lambda: EpochState(None))  # Has the default num_logical_workers.


@dataclass(frozen=True)
class LoaderConfiguration:
    name: str  # Identifies the loader on all ranks.
    options: IterableOptions
    settings: LoaderSettings
    topology: Topology


class FirstStepOpener:
    def __init__(
        self, loader: LoaderConfiguration, resources: LoaderResources, request: IterationRequest, state: EpochState
    ) -> None:
        self._loader, self._resources, self._request, self._state = loader, resources, request, state
        self._dataset = loader.settings.source.dataset
        description = (
            f"epoch {request.start.epoch} with seed {request.seed} from position {request.start.position} "
            f"(state {hash_values(vars(state)) % 2**32:08x}), num_logical_workers={state.worker_count}, "
            f"tail={loader.options.tail!r}, shuffle_window_size={state.shuffle_window_size}, "
            f"dataset_is_sharded={loader.options.dataset_is_sharded}"
        )
        self._rendezvous = Rendezvous(loader.topology, loader.name, description)

    def open_first_step(self) -> FirstStep:
        first_steps, identity = self._resources.first_steps, self._rendezvous.identity
        attributes = {name: value for name, value in get_attributes(self._dataset).items() if name[0] != "_"}
        attributes.pop("epoch", None)
        if identity in first_steps:
            first_step, earlier_attributes = first_steps[identity]
            _require_unchanged_attributes(self._dataset, earlier_attributes, attributes)
            return first_step
        first_step = FirstStep(self._start_reader(), reads_in_process=not self._loader.settings.num_workers)
        if self._rendezvous.group.size > 1:
            first_steps[identity] = first_step, attributes
            for old_identity in list(first_steps)[:-_MAX_RETAINED_FIRST_STEPS]:
                del first_steps[old_identity]
        return first_step

    def continue_iteration(self, first_step: FirstStep) -> StepReader:
        resources = self._resources
        first_steps, resources.first_steps = resources.first_steps, {}
        reader = first_step.take_reader(self._rendezvous.commit_iteration)
        for other_first_step, _ in first_steps.values():
            other_first_step.cancel()
        resources.is_dataset_compared |= self._rendezvous.group.size > 1
        resources.last_state = self._state.to_epoch_start()
        return reader

    def _start_reader(self) -> StepReader:
        options, settings, state, start = self._loader.options, self._loader.settings, self._state, self._request.start
        exchange = self._rendezvous.create_exchange(f"epoch {start.epoch} of {type(self._dataset).__name__}")
        group, worker_ids = exchange.group, state.list_active_worker_ids()
        owner_ranks = assign_workers(worker_ids, group.size, dataset_is_sharded=options.dataset_is_sharded)
        is_shared_by_ranks = group.size > 1 and not options.dataset_is_sharded
        compares_dataset = is_shared_by_ranks and not self._resources.is_dataset_compared
        local_ids = [worker_id for worker_id in worker_ids if owner_ranks[worker_id] == group.rank]
        task = WorkerTask(
            create_worker_options(self._loader, state, self._request),
            local_ids + [PROBE_WORKER_ID] * compares_dataset,
            {worker_id: state.progress[worker_id] for worker_id in local_ids if worker_id in state.progress},
            requires_copy=is_shared_by_ranks,
        )
        plan = StepPlan(
            owner_ranks,
            options.tail,
            settings.batch_size or 1,
            skipped_batch_count=start.position - state.position,
            check_first_samples=partial(check_first_samples, self._dataset) if compares_dataset else None,
        )
        workers = start_local_workers(settings, task, self._resources.idle_pools)
        return StepReader(plan, BatchBuffer(workers, task.worker_ids), exchange)

    def create_monitor(self, reader: StepReader) -> BottleneckMonitor:
        process_count = reader.exchange.group.size * max(self._loader.settings.num_workers, 1)
        # Later in an epoch, logical workers have ended for a good reason.
        reader_count = process_count if self._request.start.position else len(reader.schedule.active_worker_ids)
        return BottleneckMonitor(type(self._dataset).__name__, reader_count, process_count, reader.buffer.wait_seconds)


def create_worker_options(loader: LoaderConfiguration, state: EpochState, request: IterationRequest) -> WorkerOptions:
    return WorkerOptions(
        request.start.epoch,
        generate_seed(request.epoch_seed.create_torch_generator(None)),
        state.worker_count or 1,
        loader.settings.batch_size,
        loader.settings.drop_last,
        fills_batches=loader.options.tail == "fill",
        shuffle_window_size=state.shuffle_window_size,
        dataset_shard_count=state.dataset_shard_count,
    )


def _require_unchanged_attributes(dataset: Any, earlier_attributes: dict[str, Any], attributes: dict[str, Any]) -> None:
    for name, earlier_value in earlier_attributes.items():
        value = attributes.get(name)
        if value is not earlier_value and not (type(value) in (int, float, str) and value == earlier_value):
            raise RankwiseError(
                f"{type(dataset).__name__}.{name} has changed since next(iter(loader)), but this iteration continues "
                "from that batch with the earlier value. Change the dataset first, or inspect the batch with a "
                "separate loader that has num_replicas=1."
            )
