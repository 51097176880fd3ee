"""Stream uneven data files, stop, and resume on another number of ranks.

python examples/streaming.py
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset, get_worker_info

import rankwise

FILE_SIZES = 900, 40, 0, 510, 233


class JsonLinesDataset(IterableDataset):
    """Written for one process: it knows its workers, and nothing about ranks."""

    def __init__(self, paths: list[Path]) -> None:
        self.paths = paths

    def __iter__(self) -> Iterator[dict]:
        info = get_worker_info()
        for path in self.paths[info.id :: info.num_workers] if info else self.paths:
            with path.open() as file:
                yield from map(json.loads, file)


def train_model(directory: Path, max_steps: int | None) -> None:
    dist.init_process_group("gloo")
    dataset = JsonLinesDataset(sorted(directory.glob("*.jsonl")))
    loader = rankwise.DataLoader(dataset, batch_size=16, shuffle_window_size=100)
    model, checkpoint_path, sample_ids = torch.nn.Linear(1, 1), directory / "checkpoint.pt", []
    if checkpoint_path.exists():
        checkpoint = torch.load(checkpoint_path)
        model.load_state_dict(checkpoint["model"])
        loader.load_state_dict(checkpoint["loader"])
        sample_ids = checkpoint["sample_ids"]
    ddp_model, optimizer = torch.nn.parallel.DistributedDataParallel(model), torch.optim.SGD(model.parameters(), 0.3)

    for step, batch in enumerate(loader, 1):
        losses = (ddp_model(batch["x"].float()[:, None])[:, 0] - batch["y"].float()) ** 2
        optimizer.zero_grad()
        (losses * loader.mask).mean().backward()  # Only the last step has padding.
        optimizer.step()
        sample_ids += loader.gather_step(batch["id"]).tolist()
        if step == max_steps:
            break

    if dist.get_rank() == 0:
        checkpoint = {"model": model.state_dict(), "loader": loader.state_dict(), "sample_ids": sample_ids}
        torch.save(checkpoint, checkpoint_path)
        print(
            f"{dist.get_world_size()} ranks, {step} steps: {len(sample_ids)} samples so far, {len(set(sample_ids))} of "
            f"{sum(FILE_SIZES)} distinct, weight {model.weight.item():.2f}"
        )
    dist.barrier()
    dist.destroy_process_group()


def write_data_files(directory: Path) -> None:
    for index, sample_ids in enumerate(torch.arange(sum(FILE_SIZES)).split(FILE_SIZES)):
        rows = zip(sample_ids.tolist(), torch.randn(len(sample_ids)).tolist(), strict=True)
        lines = (json.dumps({"id": sample_id, "x": x, "y": 3 * x}) + "\n" for sample_id, x in rows)
        (directory / f"{index}.jsonl").write_text("".join(lines))


def launch_ranks(world_size: int, *arguments: str) -> None:
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    subprocess.run([*torchrun, f"--nproc-per-node={world_size}", __file__, *arguments], env=environment, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, metavar="DIRECTORY", help="under torchrun, train on this directory")
    parser.add_argument("--stop-after", type=int, metavar="STEPS")
    args = parser.parse_args()
    if args.data:
        train_model(args.data, args.stop_after)
        return
    with tempfile.TemporaryDirectory() as directory:
        write_data_files(Path(directory))
        launch_ranks(2, "--data", directory, "--stop-after", "20")
        launch_ranks(3, "--data", directory)


if __name__ == "__main__":
    main()
