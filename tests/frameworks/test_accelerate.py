"""Accelerate behavior that contract.py does not cover."""

import multiprocessing
from contextlib import nullcontext
from functools import partial
from itertools import islice
from types import SimpleNamespace

import accelerate
import pytest
import torch
from accelerate import Accelerator, skip_first_batches
from contract import ArrayStateSampler, create_loader
from drivers import ACCELERATE_REQUIRES_BATCH_SIZE
from support.fake_samplers import RaggedBatchSampler, UnsizedSampler
from support.iterable_datasets import FileDataset, RangeDataset
from support.processes import run_on_ranks
from support.simulation import flatten_batches
from torch.distributed import init_device_mesh
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import IterableDataset, RandomSampler

from rankwise import DataLoader, DistributedSampler, DistributedSamplerWrapper, RankwiseError

pytestmark = pytest.mark.slow
TorchLoader = torch.utils.data.DataLoader


def test_prepare_shards_once():
    def read_loaders(rank):
        loaders = DataLoader(range(16)), TorchLoader(range(16), sampler=DistributedSampler(16, shuffle=False))
        return [(len(loader), flatten_batches(loader)) for loader in Accelerator(cpu=True).prepare(*loaders)]

    assert run_on_ranks(2, read_loaders) == [[(8, list(range(rank, 16, 2)))] * 2 for rank in range(2)]


def test_prepared_loader_moves_batches_to_device():
    def get_batch_device(rank):
        accelerator = Accelerator(cpu=True)
        accelerator.state.device = torch.device("meta")
        return next(iter(accelerator.prepare(DataLoader([{"x": 1}] * 4))))["x"].device.type

    assert run_on_ranks(1, get_batch_device) == ["meta"]


def test_gradient_accumulation_syncs_on_last_batch():
    def record_sync_flags(rank):
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3)
        model, loader = accelerator.prepare(torch.nn.Linear(1, 1), DataLoader(range(15), 2, num_workers=1))
        sync_flags = []
        for _ in range(2):
            for _ in loader:
                with accelerator.accumulate(model):
                    sync_flags.append(accelerator.sync_gradients)
        return sync_flags

    assert run_on_ranks(2, record_sync_flags) == [[False, False, True, True] * 2] * 2


def test_gather_for_metrics_returns_each_sample_once():
    loader_count = 3 if ACCELERATE_REQUIRES_BATCH_SIZE else 4

    def count_gathered_samples(rank):
        accelerator, sampler = Accelerator(cpu=True), RandomSampler(range(2000), num_samples=1001)
        loaders = [
            DataLoader(range(2000), 16, sampler=sampler),
            DataLoader(range(1001), batch_sampler=RaggedBatchSampler(1001, [37])),
            TorchLoader(range(2000), 16, sampler=DistributedSamplerWrapper(sampler)),
            TorchLoader(range(2000), batch_sampler=DistributedSamplerWrapper(RaggedBatchSampler(1001, [13]))),
        ][:loader_count]
        sample_counts = []
        for loader in accelerator.prepare(*loaders):
            samples = []
            for batch in loader:
                values, doubled_values = accelerator.gather_for_metrics([batch, 2 * batch])
                strings = accelerator.gather_for_metrics(list(map(str, batch.tolist())))
                assert (doubled_values.tolist(), strings) == ((2 * values).tolist(), list(map(str, values.tolist())))
                outputs = accelerator.gather_for_metrics({"rows": batch, "loss": batch.sum()})
                assert (outputs["rows"].tolist(), len(outputs["loss"])) == (values.tolist(), 2)
                samples += values.tolist()
            sample_counts.append((len(samples), len(set(samples))))
        return sample_counts

    assert run_on_ranks(2, count_gathered_samples) == [[(1001, 1001)] * loader_count] * 2


@pytest.mark.parametrize("loader_type", ["rankwise", "torch"])
def test_epoch_advances_after_break_and_set_epoch_repeats_order(loader_type):
    def check_orders(rank):
        loader = Accelerator(cpu=True).prepare(create_loader(loader_type, "custom_sampler"))
        with pytest.warns(UserWarning) if loader_type == "torch" else nullcontext():
            prefixes = [flatten_batches(islice(loader, 2)) for _ in range(4)]
        orders = []
        for _ in range(2):
            loader.set_epoch(9)
            orders.append(flatten_batches(loader))
        return len(set(map(tuple, prefixes))) >= 3 and orders[0] == orders[1]

    assert run_on_ranks(2, check_orders) == [True, True]


def test_usage_that_would_drop_samples_raises():
    def check_errors(rank):
        accelerator = Accelerator(cpu=True)
        loader = accelerator.prepare(create_loader("rankwise", "custom_sampler"))
        list(islice(loader, 2))
        loader.load_state_dict(loader.state_dict())
        with pytest.raises(RankwiseError, match="leave out skip_first_batches"):
            list(skip_first_batches(loader, 2))
        sampler = DistributedSampler(40)
        iterator = iter(accelerator.prepare(TorchLoader(range(40), sampler=sampler)))
        next(iterator)
        with pytest.raises(RankwiseError, match="reads ahead"):
            sampler.state_dict()
        with pytest.raises(RankwiseError, match="knows nothing of layout"):
            list(accelerator.prepare(TorchLoader(range(8), sampler=DistributedSampler(8, layout="contiguous"))))
        accelerator.dataloader_config.split_batches = True
        with pytest.raises(RankwiseError, match="Pass split_batches=True to the loader"):
            accelerator.prepare(DataLoader(range(8)))

    assert run_on_ranks(2, check_errors) == [None, None]


def test_prepared_loader_has_attributes_of_accelerate_loader():
    def read_attributes(rank):
        accelerator = Accelerator(cpu=True)
        model, *loaders = accelerator.prepare(torch.nn.Linear(1, 1), DataLoader(range(9), 2), TorchLoader(range(9), 2))
        type(accelerator).multi_device = True  # Otherwise `join_uneven_inputs` is a no-op on the CPU.
        with accelerator.join_uneven_inputs([model], even_batches=True):
            step_count = len(list(loaders[0]))
        return step_count, [(loader.total_batch_size, loader.total_dataset_length) for loader in loaders]

    assert run_on_ranks(2, read_attributes) == [(3, [(4, 9)] * 2)] * 2


def test_gradient_accumulation_ignores_open_iterator_of_another_loader():
    def record_sync_steps(rank):
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=4)
        model, loader, other_loader = accelerator.prepare(
            torch.nn.Linear(1, 1), DataLoader(range(10)), DataLoader(range(2))
        )
        other_batches, sync_steps = (batch for _ in range(9) for batch in other_loader), []
        for step, _ in enumerate(loader, 1):
            with accelerator.accumulate(model):
                if accelerator.sync_gradients:
                    sync_steps.append(step)
            next(other_batches)
        return sync_steps

    assert run_on_ranks(1, record_sync_steps) == [[4, 8, 10]]


def test_gather_for_metrics_warns_when_loss_includes_padding():
    def count_warnings(rank):
        accelerator = Accelerator(cpu=True)
        with pytest.warns(UserWarning, match="result includes the padding") as warning_records:
            for batch in accelerator.prepare(DataLoader(range(9), 4)):
                accelerator.gather_for_metrics(batch.sum())
        return len(warning_records)

    assert run_on_ranks(2, count_warnings) == [1, 1]


def test_data_is_sharded_over_data_parallel_dimensions_of_mesh():
    """Accelerate and DeepSpeed build a mesh only on GPUs, so this test sets their attributes."""

    def read_loaders(rank):
        accelerator, shards = Accelerator(cpu=True), {}

        def read_loader(dataset):
            loader = accelerator.prepare(DataLoader(dataset))
            batches = list(loader)
            assert loader.gather(batches).tolist() == list(range(8))
            return flatten_batches(batches)

        mesh = init_device_mesh("cpu", (2, 2, 2), mesh_dim_names=("dp_replicate", "dp_shard", "tp"))
        accelerator.state.device_mesh = mesh
        shards["hybrid"], shards["iterable"] = read_loader(range(8)), read_loader(RangeDataset(8))
        with pytest.raises(RankwiseError, match=r"has 4 data-parallel ranks, but .* gives 2"):
            accelerator.prepare(DataLoader(range(8), group=mesh["dp_shard"]))
        accelerator = Accelerator(cpu=True)
        accelerator.state.device_mesh = init_device_mesh("cpu", (8,), mesh_dim_names=("tp",))
        shards["tensor_parallel"] = read_loader(range(8))
        accelerator.state.ds_device_mesh = SimpleNamespace(mesh_dim_names=("tp",), shape=(4,))
        shards["deepspeed"] = read_loader(range(8))
        return shards

    for rank, shards in enumerate(run_on_ranks(8, read_loaders)):
        assert shards["hybrid"] == shards["iterable"] == list(range(rank // 2, 8, 4))
        assert (shards["tensor_parallel"], shards["deepspeed"]) == (list(range(8)), list(range(rank // 4, 8, 2)))


def test_unsized_self_sharding_sampler_is_not_sharded_again():
    def read_loader(rank):
        sampler = UnsizedSampler(torch.utils.data.DistributedSampler(range(8), shuffle=False))
        loader = DataLoader(range(8), sampler=sampler)
        return flatten_batches(Accelerator(cpu=True).prepare(loader))

    assert run_on_ranks(2, read_loader) == [[0, 2, 4, 6], [1, 3, 5, 7]]


def test_unsupported_version_raises_only_for_rankwise_loaders_and_samplers():
    def check_errors(rank):
        accelerate.__version__, accelerator = "1.9.0", Accelerator(cpu=True)
        assert len(list(accelerator.prepare(TorchLoader(range(4))))) == 4
        for loader in (DataLoader(range(4)), TorchLoader(range(4), sampler=DistributedSampler(4))):
            with pytest.raises(RankwiseError, match=r"requires accelerate>=1\.10, but 1\.9\.0"):
                list(accelerator.prepare(loader))
        return True

    assert run_on_ranks(1, check_errors) == [True]


class EpochDataset:
    """Every sample is the epoch that was last passed to `set_epoch`."""

    epoch = None

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.epoch


def test_dataset_receives_same_epochs_as_with_accelerate_loader():
    def read_epochs(rank, loader_class):
        loader = Accelerator(cpu=True).prepare(loader_class(EpochDataset(), num_workers=1))
        epochs = [flatten_batches(loader), flatten_batches(loader)]
        loader.set_epoch(5)
        return [*epochs, flatten_batches(loader)]

    expected = [[[0, 0], [1, 1], [5, 5]]] * 2
    assert run_on_ranks(2, read_epochs, DataLoader) == run_on_ranks(2, read_epochs, TorchLoader) == expected


def test_dataset_receives_epoch_of_resumed_iteration():
    def read_resumed_epochs(rank):
        loader, resumed_loader = Accelerator(cpu=True).prepare(DataLoader(EpochDataset()), DataLoader(EpochDataset()))
        flatten_batches(loader)
        flatten_batches(islice(loader, 3))
        resumed_loader.load_state_dict(loader.state_dict())
        return flatten_batches(resumed_loader), flatten_batches(resumed_loader)

    assert run_on_ranks(1, read_resumed_epochs) == [([1], [2, 2, 2, 2])]


def test_dataset_epoch_reaches_persistent_workers():
    def read_epochs(rank):
        loader = Accelerator(cpu=True).prepare(DataLoader(EpochDataset(), num_workers=1, persistent_workers=True))
        return [flatten_batches(loader) for _ in range(3)], len(multiprocessing.active_children())

    assert run_on_ranks(1, read_epochs) == [([[epoch] * 4 for epoch in range(3)], 1)]


def test_gather_accepts_unequal_batch_sizes():
    def gather_samples(rank):
        accelerator = Accelerator(cpu=True)
        batches = list(accelerator.prepare(DataLoader(range(21), 4)))
        steps = [accelerator.gather({"rows": batch[:, None], "size": torch.tensor(len(batch))}) for batch in batches]
        assert sorted(accelerator.gather(torch.cat(batches)).tolist()) == list(range(21))
        return torch.cat([step["rows"] for step in steps]).flatten().tolist(), steps[-1]["size"].tolist()

    assert run_on_ranks(2, gather_samples) == [(list(range(21)), [3, 2])] * 2


def test_load_state_accepts_numpy_values_in_sampler_state(tmp_path):
    def resume_loader(rank):
        accelerator = Accelerator(cpu=True)
        loader = accelerator.prepare(DataLoader(range(8), sampler=ArrayStateSampler()))
        list(loader)
        accelerator.save_state(tmp_path)
        expected = flatten_batches(loader)
        accelerator.load_state(tmp_path)
        return flatten_batches(loader), expected

    assert run_on_ranks(1, resume_loader) == [([6, 7, 0, 1, 2, 3, 4, 5],) * 2]


class SequenceDataset(IterableDataset):
    def __iter__(self):
        return (torch.ones(length) for length in range(1, 13))


def test_iterable_dataset_has_equal_steps_exact_metrics_and_a_marked_last_batch():
    def check_loaders(rank):
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3)
        model = accelerator.prepare(torch.nn.Linear(1, 1))
        loader = accelerator.prepare(
            DataLoader(SequenceDataset(), 2, collate_fn=partial(pad_sequence, batch_first=True))
        )
        lengths = [accelerator.gather_for_metrics(batch.sum(1)).tolist() for batch in loader]
        assert lengths == [[1, 2, 3, 4], [5, 6, 7, 8], [9, 10, 11, 12]]
        for file_sizes, expected_flags in [((11, 2), [False, False, True, True]), ((1, 1), [True])]:
            loader, samples, sync_flags = accelerator.prepare(DataLoader(FileDataset(*file_sizes), 2)), [], []
            if rank == 0:
                next(iter(loader))
            for batch in loader:
                with accelerator.accumulate(model):
                    sync_flags.append(accelerator.sync_gradients)
                samples += accelerator.gather_for_metrics(batch).tolist()
            assert (sorted(samples), sync_flags) == (list(range(sum(file_sizes))), expected_flags)
        with pytest.raises(RankwiseError, match="leave out skip_first_batches"):
            skip_first_batches(loader, 1)
        return True

    assert run_on_ranks(2, check_loaders, group_timeout=20) == [True, True]
