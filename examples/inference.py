"""Embed the digits with a progress bar. After a kill, a restart on any number of ranks computes only what is missing.

torchrun --standalone --nproc-per-node 2 examples/inference.py --kill-after 20
torchrun --standalone --nproc-per-node 3 examples/inference.py
"""

import argparse
import os
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist
from rich.progress import track
from sklearn.datasets import load_digits
from torch.utils.data import TensorDataset

import rankwise


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output-directory", type=Path, default=Path("embeddings"))
    parser.add_argument("--kill-after", type=int, metavar="STEPS", help="kill rank 0 after this many steps")
    args = parser.parse_args()
    dist.init_process_group("gloo")
    rank = dist.get_rank()

    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    loader = rankwise.DataLoader(TensorDataset(images.float(), labels), batch_size=16)
    torch.manual_seed(0)  # In place of loading trained weights.
    model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.ReLU(), torch.nn.Linear(256, 64)).eval()

    with torch.no_grad(), rankwise.ResultWriter(loader, args.output_directory, commit_interval_seconds=0.2) as writer:
        print(f"rank {rank} has {len(writer)} batches to compute\n", end="", flush=True)
        for step, (inputs, labels) in enumerate(track(writer, "Embedding on rank 0", disable=rank > 0), 1):
            time.sleep(0.05)  # In place of a larger model.
            writer.write({"embedding": model(inputs), "label": labels})
            if rank == 0 and step == args.kill_after:
                os.kill(os.getpid(), signal.SIGKILL)

    dist.barrier()
    if rank == 0:
        results = rankwise.read_results(args.output_directory, order="dataset")
        distances = torch.cdist(results["embedding"], results["embedding"]).fill_diagonal_(torch.inf)
        accuracy = (results["label"][distances.argmin(1)] == results["label"]).float().mean()
        print(f"{len(results['label'])} embeddings; nearest-neighbor accuracy {accuracy:.1%}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
