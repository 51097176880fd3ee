"""Whole programs on CUDA and NCCL: `scripts/test -m gpu`. All but the frameworks also run on the CPU with gloo."""

import copy
import gc
from datetime import timedelta
from itertools import chain, islice

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support.fake_samplers import Shuffler
from support.iterable_datasets import FileDataset
from support.processes import get_nccl_world_size, run_on_ranks
from test_gpu import GPU_MARKS
from torch.utils.data import TensorDataset, WeightedRandomSampler

from rankwise import DataLoader

DEVICES = [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=GPU_MARKS)]
ROWS = TensorDataset(torch.arange(45.0)[:, None], torch.arange(45))


class SeedingSampler:
    def __iter__(self):
        torch.manual_seed(0)
        return iter(torch.randperm(16).tolist())


class DeviceSampler:
    def __init__(self, device):
        self.device = device

    def __iter__(self):
        return iter(torch.randperm(44, device=self.device).tolist())


class ScoreSampler:
    def __init__(self):
        self.scores = torch.ones(40)

    def __iter__(self):
        for _ in range(10):
            yield torch.multinomial(self.scores, 4).tolist()

    def state_dict(self):
        return {"scores": self.scores}

    def load_state_dict(self, state):
        self.scores = state["scores"]


def gather_objects(value):
    dist.all_gather_object(values := [None] * dist.get_world_size(), value)
    return values


def assert_sampler_draws_one_order_from_device_rng(device):
    loader = DataLoader(range(44), 2, sampler=DeviceSampler(device))
    assert sorted(loader.gather(list(loader)).tolist()) == list(range(44))


def assert_sampler_that_seeds_torch_leaves_dropout_different_by_rank(device):
    loader = DataLoader(range(16), 4, sampler=SeedingSampler())
    masks = [torch.nn.functional.dropout(torch.ones(32, device=device)).tolist() for _ in loader]
    assert len(set(map(str, gather_objects(masks)))) == dist.get_world_size()


def assert_training_with_workers_gathers_each_sample_once(device):
    loader = DataLoader(ROWS, 4, sampler=Shuffler(45), num_workers=1, pin_memory=device == "cuda")
    model, results = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).to(device)), []
    for inputs, indices in loader:
        assert device == "cpu" or inputs.is_pinned()
        model(inputs.to(device, non_blocking=True))[loader.mask].sum().backward()
        results.append({"device": indices.to(device), "names": list(map(str, indices.tolist()))})
    gathered = loader.gather(results, order="dataset")
    assert gathered["device"].tolist() == list(map(int, gathered["names"])) == list(range(45))


def assert_transferred_batches_are_pinned_and_complete(device):
    for num_workers in (0, 1):
        loader, batches = DataLoader(FileDataset(37, 4), 4, num_workers=num_workers, pin_memory=device == "cuda"), []
        for batch in loader:
            assert device == "cpu" or batch.is_pinned()
            batches.append(batch.to(device, non_blocking=True))
            dist.all_reduce(torch.zeros(1, device=device))
        assert sorted(loader.gather(batches).tolist()) == list(range(41))


def assert_gather_frees_its_device_buffers(device):
    loader = DataLoader(range(64), 8)
    results = [torch.ones(8, 1 << 16, device=device) for _ in loader]
    allocated_bytes = torch.cuda.memory_allocated()
    assert len(loader.gather(results)) == 64
    dist.barrier()
    gc.collect()
    assert torch.cuda.memory_allocated() - allocated_bytes <= 1 << 20


def assert_resumes(create_loader, update_sampler=lambda batch: None):
    loader, expected = create_loader(), []
    for step, batch in enumerate(loader, 1):
        update_sampler(batch)
        expected.append(batch.tolist())
        if step == 3:
            state = copy.deepcopy(loader.state_dict())
    (resumed_loader := create_loader()).load_state_dict(state)
    assert [update_sampler(batch) or batch.tolist() for batch in resumed_loader] == expected[3:]


def assert_resumes_with_device_tensors(device):
    def create_score_loader():
        samplers.append(ScoreSampler())
        return DataLoader(range(40), batch_sampler=samplers[-1], **options)

    def update_scores(batch):
        samplers[-1].scores = samplers[-1].scores.to(device)
        samplers[-1].scores[batch] = 0.1

    samplers, weights, options = [], torch.rand(40, device=device), {"seed": 1, "num_replicas": 1}
    assert_resumes(lambda: DataLoader(range(40), 4, sampler=WeightedRandomSampler(weights, 40), **options))
    assert_resumes(create_score_loader, update_scores)
    with torch.device(device):
        assert_resumes(lambda: DataLoader(range(40), 4, shuffle=True, generator=torch.Generator(device), **options))
        assert_resumes(lambda: DataLoader(FileDataset(40), 4, **options))


def init_process_group(device):
    dist.init_process_group("nccl" if device == "cuda" else "gloo", timeout=timedelta(seconds=60))


def run_programs(rank, device):
    init_process_group(device)
    assert_sampler_draws_one_order_from_device_rng(device)  # First, so that the sampler initializes CUDA.
    assert_sampler_that_seeds_torch_leaves_dropout_different_by_rank(device)
    assert_training_with_workers_gathers_each_sample_once(device)
    assert_transferred_batches_are_pinned_and_complete(device)
    if device == "cuda":
        assert_gather_frees_its_device_buffers(device)
    assert_resumes_with_device_tensors(device)
    return rank


def run_on_device(device, function, *args, world_size=2):
    world_size = world_size if device == "cpu" or get_nccl_world_size() > 1 else 1
    start_method = "fork" if device == "cpu" else "forkserver"
    options = {"start_method": start_method, "init_group": False, "separate_nodes": True}
    return run_on_ranks(world_size, function, *args, **options)


@pytest.mark.parametrize("device", DEVICES)
def test_programs_run_on_each_rank(device):
    ranks = run_on_device(device, run_programs, device)
    assert ranks == list(range(len(ranks)))


def save_fsdp_checkpoint(rank, device, directory):
    from torch.distributed.fsdp import fully_shard

    init_process_group(device)
    model = fully_shard(torch.nn.Linear(1, 4).to(device))
    loader, indices = DataLoader(ROWS, 2, sampler=Shuffler(45)), []
    for inputs, batch_indices in islice(loader, 4):
        model(inputs.to(device)).sum().backward()
        indices += batch_indices.tolist()
    dcp.save({"model": model, "loader": loader}, checkpoint_id=directory)
    return indices


def load_fsdp_checkpoint(rank, device, directory):
    init_process_group(device)
    loader = DataLoader(ROWS, 2, sampler=Shuffler(45))
    dcp.load({"loader": loader}, checkpoint_id=directory)
    return [index for _, indices in loader for index in indices[loader.mask].tolist()]


@pytest.mark.parametrize("device", DEVICES)
def test_fsdp_checkpoint_resumes_on_three_ranks(device, tmp_path):
    saved = run_on_device(device, save_fsdp_checkpoint, device, tmp_path)
    resumed = run_on_device(device, load_fsdp_checkpoint, device, tmp_path, world_size=3)
    assert sorted(chain(*saved, *resumed)) == list(range(45))


def fit_with_lightning(rank, world_size):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.indices = torch.nn.Linear(1, 1), []

        def training_step(self, batch):
            self.indices += batch[1][self.trainer.train_dataloader.mask].tolist()
            return self.layer(batch[0]).sum()

        def validation_step(self, batch):
            self.log("mean", batch[0].mean(), sync_dist=True)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1e-4)

    options = {"strategy": "ddp", "max_epochs": 1, "logger": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cuda", devices=1, num_nodes=world_size, **options)
    trainer.fit(module := Module(), DataLoader(ROWS, 4, sampler=Shuffler(45)), DataLoader(ROWS, 4))
    assert trainer.callback_metrics["mean"].item() == pytest.approx(22.0)
    return sorted(chain(*gather_objects(module.indices)))


def evaluate_with_accelerate(rank, world_size):
    import accelerate

    accelerator = accelerate.Accelerator()
    loader = accelerator.prepare(DataLoader(ROWS, 4, sampler=Shuffler(45)))
    gathered = torch.cat([accelerator.gather_for_metrics(indices) for _, indices in loader])
    assert gathered.is_cuda
    return sorted(gathered.tolist())


def predict_with_trainer(rank, world_size):
    import transformers

    from rankwise.transformers import Trainer

    class Model(torch.nn.Linear):
        def forward(self, inputs, labels):
            return {"loss": super().forward(inputs).mean(), "logits": inputs}

    rows = [{"inputs": torch.tensor([float(index)]), "labels": index} for index in range(45)]
    arguments = transformers.TrainingArguments("output", num_train_epochs=1, report_to=[])
    trainer = Trainer(Model(1, 1), arguments, train_dataset=rows, sampler=Shuffler(45))
    trainer.train()
    return trainer.predict(rows).label_ids.tolist()


@pytest.mark.parametrize(
    ("package", "function"),
    [
        pytest.param("lightning", fit_with_lightning, marks=GPU_MARKS),
        pytest.param("accelerate", evaluate_with_accelerate, marks=GPU_MARKS),
        pytest.param("transformers", predict_with_trainer, marks=GPU_MARKS),
    ],
)
def test_framework_yields_each_sample_once_under_nccl(package, function):
    pytest.importorskip(package)
    world_size = get_nccl_world_size()
    assert run_on_device("cuda", function, world_size) == [list(range(45))] * world_size
