"""iter_optimizer_steps gives the gradients of one process, and keeps the loader's progress exact."""

import pickle
from itertools import batched

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support.fake_samplers import ListSampler, UnsizedSampler
from support.prefetchers import MultiEpochLoader
from support.processes import run_on_ranks
from support.simulation import flatten_batches
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import TensorDataset

from rankwise import DataLoader, DistributedSampler, RankwiseError
from rankwise.distributed.process_groups import count_collectives

DATASET = TensorDataset(torch.linspace(-1, 1, 45)[:, None], torch.arange(45) % 5 + 1)  # (input, token count)
ORDER = np.random.default_rng(0).permutation(45).tolist()
BATCHES = [indices.tolist() for indices in np.array_split(ORDER, 13)]
BATCHES_PER_STEP = 6  # Over all ranks.


def group_batches(batches):
    return [flatten_batches(step_batches) for step_batches in batched(batches, BATCHES_PER_STEP)]


# By name: a function that returns the loader's options, and the indices of each optimizer step.
CASES = {
    "padded batches": (lambda: {"batch_sampler": BATCHES}, group_batches(BATCHES)),
    "unknown length": (lambda: {"batch_sampler": UnsizedSampler(BATCHES)}, group_batches(BATCHES)),
    "dropped tail": (lambda: {"batch_sampler": BATCHES[:11], "tail": "drop"}, group_batches(BATCHES[:6])),
    "drop_last": (lambda: {"batch_size": 2, "drop_last": True}, list(batched(range(36), 12))),
    "split last step": (lambda: {"batch_size": 2}, list(batched(range(45), 12))),
    "partly padded batch": (
        lambda: {"batch_size": 2, "sampler": DistributedSampler(45, shuffle=False)},
        list(batched(range(45), 12)),
    ),
    "workers": (
        lambda: {"batch_sampler": BATCHES, "num_workers": 1, "multiprocessing_context": "fork"},
        group_batches(BATCHES),
    ),
}


def create_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(1, 3), torch.nn.Tanh(), torch.nn.Linear(3, 1))


def compute_losses(model, batch):
    inputs, token_counts = batch
    return (model(inputs)[:, 0] - token_counts) ** 2 * token_counts


def get_token_counts(batch):
    return batch[1]


def list_parameters(model):
    tensors = (getattr(parameter, "full_tensor", parameter.detach)() for parameter in model.parameters())
    return [value for tensor in tensors for value in tensor.flatten().tolist()]


def train_reference_model(step_indices):
    """Train for two epochs in one process, without gradient accumulation."""
    model = create_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for indices in step_indices * 2:
        batch = DATASET[list(indices)]
        (compute_losses(model, batch).sum() / get_token_counts(batch).sum()).backward()
        optimizer.step()
        optimizer.zero_grad()
    return pytest.approx(list_parameters(model), abs=1e-5)


def train_model(loader, model, *, passes_model=True):
    """Train until the end of the second epoch. Return the parameters and the loader's state after each step."""
    optimizer, checkpoints = torch.optim.SGD(model.parameters(), lr=0.1), []
    microbatch_count = BATCHES_PER_STEP // dist.get_world_size()
    for _ in range(loader.epoch, 2):
        for step in loader.iter_optimizer_steps(microbatch_count, model if passes_model else None, get_token_counts):
            for batch in step:
                step.reduce_loss(compute_losses(model, batch)).backward()
            optimizer.step()
            optimizer.zero_grad()
            checkpoints.append((list_parameters(model), loader.state_dict()))
    return checkpoints


def train_all_cases(rank, saved_checkpoints):
    """Return each case's checkpoints, and its final parameters after a resume from each of `saved_checkpoints`."""
    checkpoints, resumed_parameters = {}, {}
    for name, (get_options, _) in CASES.items():
        model = DistributedDataParallel(create_model())
        checkpoints[name], resumed_parameters[name] = train_model(DataLoader(DATASET, **get_options()), model), []
        for parameters, state in saved_checkpoints.get(name, [])[: 1 if name == "workers" else -1]:
            torch.nn.utils.vector_to_parameters(torch.tensor(parameters), model.parameters())
            loader = DataLoader(DATASET, **get_options())
            loader.load_state_dict(state)
            resumed_parameters[name].append(train_model(loader, model)[-1][0])
    return checkpoints, resumed_parameters


@pytest.mark.slow
def test_parameters_match_one_process_at_any_world_size_and_after_resume_at_any_step():
    checkpoints = {}
    for world_size in (2, 3, 1):
        results = run_on_ranks(world_size, train_all_cases, checkpoints)
        for rank_checkpoints, resumed_parameters in results:
            for name, (_, step_indices) in CASES.items():
                expected = train_reference_model(step_indices)
                assert rank_checkpoints[name][-1][0] == expected, (name, world_size)
                assert bool(resumed_parameters[name]) == bool(checkpoints)
                assert all(parameters == expected for parameters in resumed_parameters[name]), (name, world_size)
        checkpoints = results[0][0]


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", ["ddp", "static graph", "compiled ddp", "fsdp"])
def test_gradients_are_synchronized_only_on_last_microbatch(wrapper):
    def run_rank(rank):
        model, sync_counts = create_model(), []
        if wrapper == "fsdp":
            from torch.distributed.fsdp import fully_shard

            mesh = dist.init_device_mesh("cpu", (2,))
            fully_shard(model[0], mesh=mesh)
            fully_shard(model, mesh=mesh)
        else:
            model = DistributedDataParallel(model, static_graph=wrapper == "static graph")
        if wrapper == "compiled ddp":
            torch.compiler.set_stance("force_eager")  # Only the wrapper matters, and tracing takes seconds.
            model = torch.compile(model, backend="eager")
        parameters = train_model(DataLoader(DATASET, batch_sampler=BATCHES), model)[-1][0]
        for step in DataLoader(DATASET, 3).iter_optimizer_steps(3, model):
            for batch in step:
                loss = step.reduce_loss(compute_losses(model, batch))
                before = count_collectives(dist.group.WORLD)
                loss.backward()
                sync_counts.append(count_collectives(dist.group.WORLD) - before)
        return parameters, sync_counts

    for parameters, sync_counts in run_on_ranks(2, run_rank):
        assert parameters == train_reference_model(group_batches(BATCHES))
        # FSDP also gathers parameters in each backward pass.
        assert [count > sync_counts[0] for count in sync_counts] == [False, False, True] * 2 + [False, True]
        assert wrapper == "fsdp" or sync_counts[0] == 0


def test_each_optimizer_step_runs_one_collective_and_misuse_on_ranks_raises():
    def run_rank(rank):
        loader, before = DataLoader(range(19), 2, sampler=ListSampler(range(17))), count_collectives(dist.group.WORLD)
        steps = [(step.total_loss_weight.item(), len(list(step))) for step in loader.iter_optimizer_steps(2)]
        assert steps == [(8, 2), (8, 2), (1, 1)]
        assert count_collectives(dist.group.WORLD) - before == 3

        model = DistributedDataParallel(create_model())
        with pytest.raises(RankwiseError, match="after 1 of its 2 microbatches"):
            for step in loader.iter_optimizer_steps(2, model):
                next(iter(step))
        assert model.require_backward_grad_sync
        with pytest.raises(ValueError, match="model is a Sequential"):
            loader.iter_optimizer_steps(2, model.module)
        with pytest.raises(ValueError, match="tail='uneven'"):
            DataLoader(range(9), tail="uneven").iter_optimizer_steps(2)

        rank_local_loader = DataLoader(range(3 + rank), 2, num_replicas=1)
        assert next(rank_local_loader.iter_optimizer_steps(2, model)).total_loss_weight == 7
        return train_model(DataLoader(DATASET, batch_sampler=BATCHES), model, passes_model=False)[-1][0]

    assert run_on_ranks(2, run_rank) == [train_reference_model(group_batches(BATCHES))] * 2


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"num_workers": 1, "persistent_workers": True}, marks=pytest.mark.slow),
        {"sampler": UnsizedSampler(range(13))},
    ],
)
def test_mask_indices_and_state_follow_current_batch(options):
    loader = DataLoader(range(13), 2, **options)
    for epoch in range(2):
        batches = []
        for step in loader.iter_optimizer_steps(3):
            assert loader.state_dict()["position"] == 2 * len(batches)
            for batch in step:
                batches.append(batch)
                assert (loader.indices, loader.mask.tolist()) == (batch.tolist(), [True] * len(batch))
                assert loader.epoch == epoch
        assert loader.gather(batches).tolist() == list(range(13))
        assert loader.state_dict()["done"]


def test_loader_that_reads_all_epochs_from_one_iterator_yields_each_epoch():
    loader = MultiEpochLoader(range(10), 2)
    for _ in range(3):
        assert [flatten_batches(step) for step in loader.iter_optimizer_steps(3)] == [[*range(6)], [*range(6, 10)]]


@pytest.mark.parametrize("rollback_step_index", [1, 2])
def test_state_loaded_between_optimizer_steps_applies_to_the_next_one(rollback_step_index):
    loader, steps = DataLoader(range(7)), []
    for step_index, step in enumerate(loader.iter_optimizer_steps(3)):
        steps.append(flatten_batches(step))
        if step_index == 0:
            state = loader.state_dict()
        if step_index == rollback_step_index:
            loader.load_state_dict(state)
    epoch_steps = [[0, 1, 2], [3, 4, 5], [6]]
    assert steps == epoch_steps[: rollback_step_index + 1] + epoch_steps[1:]


@pytest.mark.parametrize("is_iterated", [False, True])
def test_steps_skipped_between_optimizer_steps_are_not_yielded(is_iterated):
    loader, steps = DataLoader(range(14)), []
    for step_index, step in enumerate(loader.iter_optimizer_steps(3)):
        steps += [flatten_batches(step)] if is_iterated or step_index != 1 else []
        if step_index == 1:
            loader.skip_steps(3)
    assert steps == [[0, 1, 2], [3, 4, 5] if is_iterated else [6, 7, 8], [9, 10, 11], [12, 13]]


def test_optimizer_step_that_is_not_iterated_counts_as_consumed():
    loader = DataLoader(range(7))
    steps = [flatten_batches(step) for index, step in enumerate(loader.iter_optimizer_steps(3)) if index == 1]
    assert (steps, loader.epoch) == ([[3, 4, 5]], 1)


def test_retained_optimizer_step_does_not_keep_iteration_open():
    loader = DataLoader(range(12))
    for index, step in enumerate(loader.iter_optimizer_steps(2)):  # noqa: B007
        if index == 2:
            break
    pickle.dumps(step)  # A worker's collate_fn may reference it.
    assert loader.epoch == 1
    assert flatten_batches(step) == [4, 5]


@pytest.mark.parametrize(
    "convert", [torch.tensor, np.array, list, lambda weights: np.arange(3) < np.array(weights)[:, None]]
)
def test_loss_weights_may_be_tensors_arrays_lists_or_token_masks(convert):
    step = next(DataLoader(range(4), 2).iter_optimizer_steps(2, loss_weight_fn=lambda _: convert([1, 3])))
    assert (step.total_loss_weight, step.loss_multiplier) == (8, 1 / 8)


def test_zero_total_weight_gives_zero_gradient():
    parameter = torch.ones(2, requires_grad=True)
    for step in DataLoader(range(2), 2).iter_optimizer_steps(1, loss_weight_fn=torch.zeros_like):
        for _ in step:
            (loss := step.reduce_loss(parameter)).backward()
    assert (loss.item(), parameter.grad.tolist()) == (0, [0, 0])


def test_half_precision_losses_do_not_overflow():
    step = next(DataLoader(range(4), 4).iter_optimizer_steps(1))
    [loss] = [step.reduce_loss(torch.full((4,), 2.0**15, dtype=torch.float16)) for _ in step]
    assert (loss.dtype, loss.item()) == (torch.float32, 2**15)


@pytest.mark.parametrize(
    ("arguments", "error_type", "message"),
    [
        ((0,), ValueError, "num_microbatches must be at least 1"),
        ((1.5,), TypeError, "num_microbatches must be an integer"),
        ((1, len), TypeError, "model must be a torch.nn.Module"),
        ((1, None, "token_count"), TypeError, "loss_weight_fn must be a function"),
        ((1, None, torch.sum), ValueError, "is a single number"),
        ((1, None, torch.neg), ValueError, "non-negative"),
        ((1, None, lambda batch: batch / 0), ValueError, "finite"),
        ((1, None, lambda batch: None), TypeError, "a number for each sample"),
    ],
)
def test_invalid_argument_raises(arguments, error_type, message):
    with pytest.raises(error_type, match=message):
        next(DataLoader(range(4), 2).iter_optimizer_steps(*arguments))


def test_simulated_ranks_without_process_group_raise():
    with pytest.raises(RankwiseError, match="group="):
        DataLoader(range(4), num_replicas=2, rank=0).iter_optimizer_steps(1)


def test_misuse_of_optimizer_step_raises():
    loader = DataLoader(range(12), 2)
    steps, state = loader.iter_optimizer_steps(2), loader.state_dict()
    for _ in (step := next(steps)):
        with pytest.raises(ValueError, match="reduction='none'"):
            step.reduce_loss(torch.ones(()))
        with pytest.raises(ValueError, match=r"shape \(3,\), but the batch has 2 samples"):
            step.reduce_loss(torch.ones(3))
    with pytest.raises(RankwiseError, match="no current batch"):
        step.reduce_loss(torch.ones(2))
    with pytest.raises(RankwiseError, match="has yielded all of its batches"):
        list(step)
    with pytest.raises(RankwiseError, match=r"after optimizer\.step"):
        for _ in next(steps):
            loader.load_state_dict(state)
