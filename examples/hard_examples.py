"""Train with a sampler that prefers samples with a high loss. After a kill, a restart resumes exactly.

torchrun --standalone --nproc-per-node 2 examples/hard_examples.py --kill-after 100
torchrun --standalone --nproc-per-node 2 examples/hard_examples.py
"""

import argparse
import hashlib
import os
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from long_tail import build_classifier, load_datasets
from sklearn.metrics import balanced_accuracy_score
from torch.nn.parallel import DistributedDataParallel

import rankwise


class HardExampleSampler:
    """Selects samples with probability proportional to their latest loss. It has no rank parameter."""

    def __init__(self, num_samples: int, batch_size: int) -> None:
        self.losses, self.batch_size = torch.ones(num_samples), batch_size

    def __len__(self) -> int:
        return len(self.losses) // self.batch_size

    def __iter__(self) -> Iterator[list[int]]:
        for _ in range(len(self)):
            yield torch.multinomial(self.losses + 0.01, self.batch_size).tolist()

    def update_losses(self, indices: torch.Tensor, losses: torch.Tensor) -> None:
        self.losses[indices] = losses

    def state_dict(self) -> dict[str, Any]:
        return {"losses": self.losses}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.losses = state["losses"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--kill-after", type=int, metavar="STEPS", help="kill rank 0 after this many steps")
    parser.add_argument("--checkpoint", type=Path, default=Path("hard_examples.pt"), help="resume from it if it exists")
    args = parser.parse_args()
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())

    train_set, test_set = load_datasets()
    sampler, model = HardExampleSampler(len(train_set), 16), build_classifier()
    loader = rankwise.DataLoader(train_set, batch_sampler=sampler)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    # The loader's state includes the sampler's.
    components = {"model": model, "optimizer": optimizer, "loader": loader}
    if args.checkpoint.exists():
        checkpoint = torch.load(args.checkpoint)
        for name, component in components.items():
            component.load_state_dict(checkpoint[name])

    ddp_model, step_count = DistributedDataParallel(model), 0
    for _ in range(loader.epoch, args.epochs):
        for images, labels in loader:
            losses = torch.nn.functional.cross_entropy(ddp_model(images), labels, reduction="none")
            optimizer.zero_grad()
            losses.mean().backward()
            optimizer.step()
            # Every rank applies the same update, with the losses of all ranks.
            sampler.update_losses(*loader.gather_step((torch.tensor(loader.indices), losses)))
            step_count += 1
            if dist.get_rank() == 0 and step_count % 7 == 0:
                temporary_path = args.checkpoint.with_suffix(".tmp")
                torch.save({name: component.state_dict() for name, component in components.items()}, temporary_path)
                temporary_path.replace(args.checkpoint)
            if dist.get_rank() == 0 and step_count == args.kill_after:
                os.kill(os.getpid(), signal.SIGKILL)

    test_loader = rankwise.DataLoader(test_set, batch_size=64)
    predictions, labels = test_loader.gather([(model(images).argmax(1), labels) for images, labels in test_loader])
    if dist.get_rank() == 0:
        weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
        print(f"trained for {step_count} steps; balanced accuracy {balanced_accuracy_score(labels, predictions):.1%}")
        print(f"checksum of the weights: {hashlib.sha256(weights.tobytes()).hexdigest()[:16]}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
