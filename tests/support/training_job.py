"""A training job that saves a checkpoint at every step and resumes automatically, for tests that kill and resize it."""

import json
import os
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import rankwise
from support.fake_samplers import Shuffler

DATASET_SIZE = 96


def train_model(output_directory, epoch_count=3, batch_size=2, kill_at=None, step_delay_seconds=0, seed=0, **options):
    """Train a linear model and return its weights.

    `kill_at` is [rank, step]: that rank kills itself at that step, unless `output_directory` has a file named "killed".
    With `epoch_count=None`, training continues until `output_directory` has a file named "stop".
    """
    output_directory, rank, world_size = Path(output_directory), dist.get_rank(), dist.get_world_size()
    checkpoint_path = output_directory / "checkpoint.pt"
    torch.manual_seed(0)
    model, inputs = torch.nn.Linear(4, 1), torch.randn(DATASET_SIZE, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    if seed is None:
        torch.seed()
    else:
        torch.manual_seed(rank + seed)
    loader = rankwise.DataLoader(range(DATASET_SIZE), batch_size, sampler=Shuffler(DATASET_SIZE), **options)
    unsaved_loader = rankwise.DataLoader(range(DATASET_SIZE), 8, shuffle=True)  # Each attempt generates a new seed.
    components, step_log = {"model": model, "optimizer": optimizer, "loader": loader}, []
    if checkpoint_path.exists():
        checkpoint = torch.load(checkpoint_path)
        step_log = checkpoint["step_log"]
        for name, component in components.items():
            component.load_state_dict(checkpoint[name])
    ddp_model = torch.nn.parallel.DistributedDataParallel(model)
    assert sorted(unsaved_loader.gather(list(unsaved_loader)).tolist()) == list(range(DATASET_SIZE))

    while loader.epoch < (epoch_count or 10**9):
        epoch = loader.epoch
        for batch in loader:
            optimizer.zero_grad()
            (ddp_model(inputs[batch]) - 1).square().mean().backward()
            optimizer.step()
            samples_by_rank = [None] * world_size
            dist.all_gather_object(samples_by_rank, batch[loader.mask].tolist())
            step_log.append((epoch, samples_by_rank))
            if kill_at == [rank, len(step_log)] and not (output_directory / "killed").exists():
                (output_directory / "killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            state = {name: component.state_dict() for name, component in components.items()}
            if rank == 0 and (state["loader"]["done"] or options.get("layout") != "node_local"):
                torch.save({**state, "step_log": step_log}, output_directory / "checkpoint.tmp")
                (output_directory / "checkpoint.tmp").replace(checkpoint_path)
            if rank == 0:
                progress = [world_size, epoch, state["loader"]["position"]]
                (output_directory / "progress.tmp").write_text(json.dumps(progress))
                (output_directory / "progress.tmp").replace(output_directory / "progress.json")
            time.sleep(step_delay_seconds)
        should_stop = torch.tensor(int((output_directory / "stop").exists()))
        dist.all_reduce(should_stop)
        if should_stop:
            break
    return torch.nn.utils.parameters_to_vector(model.parameters()).tolist()


def assert_each_sample_once(output_directory):
    """Assert that each epoch of the step log contains each sample once, and return the step log.

    The log comes from the checkpoint, so it excludes the steps that a restart discarded.
    """
    step_log, samples_by_epoch = torch.load(Path(output_directory, "checkpoint.pt"))["step_log"], {}
    for epoch, samples_by_rank in step_log:
        samples_by_epoch.setdefault(epoch, []).extend(sample for samples in samples_by_rank for sample in samples)
    assert list(samples_by_epoch) == list(range(len(samples_by_epoch)))
    assert all(sorted(samples) == list(range(DATASET_SIZE)) for samples in samples_by_epoch.values())
    return step_log


def init_group_on_persistent_store():
    """Initialize the process group on a store that retains rankwise's keys from earlier attempts, but not gloo's.

    With its old keys, gloo would connect to the addresses of dead ranks. A node cannot rejoin a rendezvous that shares
    its store with the workers, so a multi-node job disables that sharing and sets PERSISTENT_STORE_ADDRESS.
    """
    store, rank, world_size = next(dist.rendezvous("env://", timeout=timedelta(seconds=30)))
    persistent_store, ready_key = store, f"ready/{os.environ['TORCHELASTIC_RESTART_COUNT']}"
    if address := os.environ.get("PERSISTENT_STORE_ADDRESS"):
        persistent_store, ready_key = dist.TCPStore(address, 29400, timeout=timedelta(seconds=30)), "ready"
        os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"
    if rank == 0:
        for key in persistent_store.list_keys():
            if key.lstrip("/").startswith("job/") and "rankwise" not in key:
                persistent_store.delete_key(key)
        store.set(ready_key, "")
    store.wait([ready_key])
    dist.init_process_group(
        "gloo", store=dist.PrefixStore("job", persistent_store), rank=rank, world_size=world_size, timeout=store.timeout
    )
    key_count = sum("rankwise" in key for key in persistent_store.list_keys())
    print(f"rank {rank} of {world_size} finds {key_count} keys", flush=True)


if __name__ == "__main__":
    init_group_on_persistent_store()
    train_model(sys.argv[1], **json.loads(sys.argv[2]))
    dist.barrier()
    os._exit(0)  # gloo's threads sometimes abort an interpreter that is shutting down.
