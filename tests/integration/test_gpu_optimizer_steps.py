"""iter_optimizer_steps under CUDA and NCCL: `scripts/test -m gpu`.

The same checks also run on the CPU, so that a machine without a GPU detects errors in the test itself.
"""

from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from support.processes import get_nccl_world_size, run_on_ranks
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import TensorDataset

from rankwise import DataLoader

GPU_MARKS = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
DATASET = TensorDataset(torch.linspace(-1, 1, 17)[:, None], torch.arange(17) % 5 + 1)  # (input, token count)


def create_model():
    torch.manual_seed(0)
    return torch.nn.Linear(1, 2)


def compute_losses(model, inputs, token_counts):
    return (model(inputs) - token_counts[:, None]) ** 2 * token_counts[:, None]


@contextmanager
def forbid_synchronization(device):
    """Raise if the CPU waits for the GPU."""
    set_mode = torch.cuda.set_sync_debug_mode if device.type == "cuda" else str
    set_mode("error")
    try:
        yield
    finally:
        set_mode("default")


def compute_gradient(model, device, weight_device):
    """The whole dataset is one optimizer step. On two ranks, its last batch on rank 1 is padding."""
    loader = DataLoader(DATASET, 2, sampler=list(range(17)), pin_memory=device.type == "cuda")
    steps = loader.iter_optimizer_steps(9, model, lambda batch: batch[1].to(weight_device, non_blocking=True))
    with forbid_synchronization(device):
        step = next(steps)
    for batch in step:
        losses = compute_losses(model, *(tensor.to(device) for tensor in batch))
        with forbid_synchronization(device):
            loss = step.reduce_loss(losses)
        loss.backward()
    assert step.total_loss_weight.item() == DATASET.tensors[1].sum()
    gradient = next(model.parameters()).grad
    return getattr(gradient, "full_tensor", gradient.detach)().flatten().tolist()


def compute_all_gradients(rank, backend, device_type):
    device = torch.device("cpu")
    if device_type == "cuda":
        torch.cuda.set_device(device := torch.device("cuda", rank % torch.cuda.device_count()))
    dist.init_process_group(backend)
    mesh, gradients = dist.init_device_mesh(device_type, (dist.get_world_size(),)), []
    for weight_device in (torch.device("cpu"), device):
        for wrap_model in (DistributedDataParallel, lambda model: fully_shard(model, mesh=mesh)):
            gradients.append(compute_gradient(wrap_model(create_model().to(device)), device, weight_device))
    dist.barrier()
    dist.destroy_process_group()
    return gradients


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "device_type"),
    [("gloo", "cpu"), *(pytest.param(backend, "cuda", marks=GPU_MARKS) for backend in ("nccl", "cpu:gloo,cuda:nccl"))],
)
def test_gradient_matches_one_process_and_cpu_does_not_wait_for_gpu(backend, device_type):
    model = create_model()
    (compute_losses(model, *DATASET.tensors).sum() / DATASET.tensors[1].sum()).backward()
    world_size = get_nccl_world_size() if "nccl" in backend else 2
    options = {"start_method": "forkserver", "init_group": False, "separate_nodes": True}
    for gradients in run_on_ranks(world_size, compute_all_gradients, backend, device_type, **options):
        assert gradients == [pytest.approx(model.weight.grad.flatten().tolist(), abs=1e-5)] * 4
