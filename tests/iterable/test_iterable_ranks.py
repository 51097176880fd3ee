"""Iterable datasets on real ranks."""

import json
import time
from itertools import chain, islice

import pytest
import torch
import torch.distributed as dist
from support.iterable_datasets import (
    FileDataset,
    InfiniteDataset,
    RangeDataset,
    SeekableDataset,
    ShuffleBufferDataset,
    group_into_steps,
    list_reference_batches,
    merge_into_steps,
    run_training_loop,
)
from support.processes import run_on_ranks

from rankwise import DataLoader
from rankwise.iterable import first_step

UNEVEN_CASES = [  # File sizes, num_workers and num_logical_workers.
    ((8, 8, 3), 0, None),
    ((12, 12), 2, None),
    ((31, 9, 24, 0, 18, 12), 1, 4),
    ((0, 11), 0, 2),
    ((1,), 0, None),
    ((0,), 0, None),
]


@pytest.mark.parametrize("world_size", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_steps_are_consecutive_batches_of_one_process(world_size):
    def run_cases(rank):
        return [
            run_training_loop(DataLoader(FileDataset(*sizes), 2, num_workers=workers, num_logical_workers=count))
            for sizes, workers, count in UNEVEN_CASES
        ]

    for (sizes, workers, count), *batches in zip(UNEVEN_CASES, *run_on_ranks(world_size, run_cases), strict=True):
        expected = list_reference_batches(FileDataset(*sizes), 2, count or world_size * max(workers, 1))
        assert merge_into_steps(batches) == group_into_steps(expected, world_size)


def read_two_epochs(rank):
    loader = DataLoader(ShuffleBufferDataset(24, 5, 24), 2, num_workers=1, persistent_workers=True)
    return [run_training_loop(loader) for _ in range(2)]


@pytest.mark.slow
def test_ranks_with_forkserver_workers_advance_epoch():
    epochs = list(map(merge_into_steps, zip(*run_on_ranks(2, read_two_epochs, start_method="forkserver"), strict=True)))
    reference = DataLoader(ShuffleBufferDataset(24, 5, 24), 2, num_logical_workers=2)
    assert epochs == [group_into_steps(run_training_loop(reference), 2) for _ in range(2)]


@pytest.mark.slow
def test_tails_and_gather():
    dataset = FileDataset(9, 3, 1)

    def run_rank(rank):
        results = {}
        for name, options in {tail: {"tail": tail} for tail in ("pad", "fill", "drop", "uneven")}.items():
            loader = DataLoader(dataset, 2, **options)
            batches = list(loader)
            results[name] = list(map(len, batches)), loader.gather(batches).tolist()
        loader = DataLoader(dataset, 2, drop_last=True)
        return results, [loader.gather_step(batch).tolist() for batch in loader]

    expected = list(chain(*list_reference_batches(dataset, 2, 3)))
    rank_results = run_on_ranks(3, run_rank)
    for results, steps in rank_results:
        assert [results[tail][1] for tail in ("pad", "fill", "uneven")] == [expected] * 3
        assert (results["drop"][1], results["fill"][0], len(results["pad"][0])) == (expected[:10], [2, 2, 2], 3)
        assert steps == [[0, 1, 9, 10, 2, 3]]
    assert sorted(len(results["uneven"][0]) for results, _ in rank_results) == [2, 3, 3]


def test_transfer_preserves_shapes_and_types_from_single_reader():
    class VariableDataset(RangeDataset):
        def __iter__(self):
            return (torch.arange(2.0 * size).to(torch.bfloat16)[::2] for size in range(self.size))

    def collate(samples):
        return {"padded": torch.nn.utils.rnn.pad_sequence(samples), "array": samples[0].float().numpy(), "name": "x"}

    def describe_batches(loader):
        return [(batch["padded"].dtype, batch["padded"].tolist(), batch["array"].tolist()) for batch in loader]

    first, second = run_on_ranks(
        2, lambda rank: describe_batches(DataLoader(VariableDataset(12), 2, collate_fn=collate))
    )
    expected = describe_batches(torch.utils.data.DataLoader(VariableDataset(12), 2, collate_fn=collate))
    assert (first, second) == (expected[::2], expected[1::2])


@pytest.mark.slow
@pytest.mark.parametrize(("world_size", "num_workers"), [(3, 0), (1, 1), (5, 0)])
def test_states_are_equal_and_resume_on_any_world_size(world_size, num_workers):
    dataset = ShuffleBufferDataset(30, 7, 24, 18)

    def save_states(rank):
        loader = DataLoader(dataset, 2, num_workers=2)
        return [dist.barrier() or json.dumps(loader.state_dict()) for _ in loader]

    def resume_states(rank):
        loader = DataLoader(dataset, 2, num_workers=num_workers)
        return [loader.load_state_dict(json.loads(states[count - 1])) or run_training_loop(loader) for count in counts]

    (states, other_states), counts = run_on_ranks(2, save_states), (1, 5, 17)
    assert states == other_states and json.loads(states[-1])["done"]
    expected = run_training_loop(DataLoader(dataset, 2, num_logical_workers=4))
    for count, *batches in zip(counts, *run_on_ranks(world_size, resume_states), strict=True):
        assert merge_into_steps(batches) == group_into_steps(expected[2 * count :], world_size)


@pytest.mark.slow
@pytest.mark.parametrize("dataset", [FileDataset(9, 20), RangeDataset(29)], ids=["sharded", "single_reader"])
@pytest.mark.parametrize("peeking_ranks", [(0,), (0, 1)])
def test_single_batch_iteration_does_not_affect_any_epoch(dataset, peeking_ranks, monkeypatch):
    def run_rank(rank):
        loader, other_loader = DataLoader(dataset, 2), DataLoader(dataset, 2)
        if rank in peeking_ranks:
            next(iter(other_loader)).zero_()
            next(iter(loader)).zero_()
        dist.barrier()
        first_epoch = run_training_loop(loader)
        other_loader.set_epoch(4)
        return first_epoch, run_training_loop(other_loader), loader.epoch

    monkeypatch.setattr(first_step, "_ARRIVAL_WAIT_SECONDS", 0.1)
    *epochs, next_epochs = zip(*run_on_ranks(2, run_rank, group_timeout=20), strict=True)
    assert next_epochs == (1, 1)
    assert [sorted(chain(*chain(*batches))) for batches in epochs] == [list(range(29))] * 2


@pytest.mark.slow
def test_late_rank_receives_first_batch_while_other_rank_is_in_collective(monkeypatch):
    def run_rank(rank):
        loader = DataLoader(RangeDataset(12), 2, seed=0)
        time.sleep(0.5 * rank)
        return [(dist.barrier(), batch.tolist(), loader.state_dict())[1:] for batch in loader]

    monkeypatch.setattr(first_step, "_ARRIVAL_WAIT_SECONDS", 0.05)
    first, second = run_on_ranks(2, run_rank, group_timeout=20)
    assert [batch[0] for batch, _ in first + second] == [0, 4, 8, 2, 6, 10]
    assert [state for _, state in first] == [state for _, state in second]


@pytest.mark.slow
def test_dataset_sharded_by_rank_has_equal_steps_and_resumes():
    def create_loader(rank):
        dataset = SeekableDataset(13, 6, 9, 4)
        dataset.files = dataset.files[rank::2]
        return DataLoader(dataset, 2, dataset_is_sharded=True, num_logical_workers=4)

    def run_rank(rank):
        loader, resumed_loader = create_loader(rank), create_loader(rank)
        batches = run_training_loop(loader, 3)
        resumed_loader.load_state_dict(loader.state_dict())
        return batches + run_training_loop(resumed_loader)

    assert sorted(chain(*chain(*merge_into_steps(run_on_ranks(2, run_rank))))) == list(range(32))


@pytest.mark.slow
def test_data_parallel_groups_read_the_same_steps():
    def run_rank(rank):
        group = [dist.new_group([0, 2]), dist.new_group([1, 3])][rank % 2]
        return run_training_loop(DataLoader(FileDataset(17, 2), 2, group=group, shuffle_window_size=8), group=group)

    results = run_on_ranks(4, run_rank)
    assert results[0] == results[1] and results[2] == results[3]
    assert sorted(chain(*results[0], *results[2])) == list(range(19))


@pytest.mark.slow
def test_infinite_dataset_has_bounded_keys_and_leaves_none():
    def count_keys():
        dist.barrier()
        key_count = dist.distributed_c10d._get_default_store().num_keys()
        dist.barrier()
        return key_count

    def run_rank(rank):
        initial_count, loader, counts = (
            count_keys(),
            DataLoader(InfiniteDataset(), 50, num_logical_workers=3, seed=0),
            [],
        )
        for _ in range(3):
            counts += [count_keys() for step, _ in enumerate(islice(loader, 1200)) if step % 400 == 399]
        del loader, _
        return max(counts) - initial_count, count_keys() - initial_count

    for max_key_count, final_key_count in run_on_ranks(2, run_rank):
        assert max_key_count < 45 and final_key_count == 0


@pytest.mark.slow
@pytest.mark.parametrize("tail", ["pad", "fill"])
def test_optimizer_steps_give_gradients_of_one_process(tail):
    dataset = FileDataset(23, 4, 9)

    def compute_gradients(rank):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        loader, gradients = DataLoader(dataset, 2, num_logical_workers=3, tail=tail), []
        for optimizer_step in loader.iter_optimizer_steps(3, model, loss_weight_fn=lambda batch: batch % 3):
            for batch in optimizer_step:
                optimizer_step.reduce_loss(model(batch[:, None].float())[:, 0] * (batch % 3)).backward()
            gradients.append((model.module.weight.grad.item(), loader.state_dict()["position"]))
            model.zero_grad()
        return gradients

    steps = [list(chain(*step)) for step in group_into_steps(list_reference_batches(dataset, 2, 3), 6)]
    expected = [sum(sample * (sample % 3) for sample in step) / sum(sample % 3 for sample in step) for step in steps]
    for gradients in run_on_ranks(2, compute_gradients):
        assert gradients == list(zip(map(pytest.approx, expected), [6, 12, 18, 0], strict=True))


@pytest.mark.slow
def test_skipped_steps_are_discarded_and_recorded_in_state():
    dataset = FileDataset(40, 7)

    def run_rank(rank):
        loader, resumed_loader, batches = DataLoader(dataset, 2), DataLoader(dataset, 2), []
        loader.skip_steps(2)
        for batch in islice(loader, 2):
            dist.barrier()
            batches.append(batch.tolist())
            loader.skip_steps(3)
        resumed_loader.load_state_dict(loader.state_dict())
        return batches + run_training_loop(resumed_loader)

    steps = group_into_steps(list_reference_batches(dataset, 2, 2), 2)
    assert merge_into_steps(run_on_ranks(2, run_rank)) == [steps[2], steps[6], *steps[10:]]
