"""Train on long-tailed digits with DistributedDataParallel, without and with a class-balancing sampler.

The images are randomly augmented. The global batch does not depend on the world size. Neither do the final weights,
within floating-point tolerance, even if training is stopped and then resumed with a different world size.

torchrun --standalone --nproc-per-node 2 examples/digits.py --stop-after 50
torchrun --standalone --nproc-per-node 3 examples/digits.py --resume
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from long_tail import AugmentedDataset, ClassBalancedSampler, build_classifier, load_datasets
from sklearn.metrics import balanced_accuracy_score
from torch.nn.parallel import DistributedDataParallel

import rankwise

NUM_MICROBATCHES = 2
MICROBATCH_SIZE = 16  # Of all ranks together.


def log_message(message: str) -> None:
    if dist.get_rank() == 0:
        print(message, flush=True)


def train_model(
    loader: rankwise.DataLoader, checkpoint_path: Path, device: torch.device, args: argparse.Namespace
) -> torch.nn.Module:
    torch.manual_seed(dist.get_rank())
    model = build_classifier().to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    components = {"model": model, "optimizer": optimizer, "loader": loader}
    if args.resume:
        checkpoint = torch.load(checkpoint_path, map_location=device)
        for name, component in components.items():
            component.load_state_dict(checkpoint[name])
        log_message(f"  resuming in epoch {loader.epoch + 1}, after {checkpoint['loader']['position']} of its samples")

    def save_checkpoint() -> None:
        checkpoint = {name: component.state_dict() for name, component in components.items()}
        if dist.get_rank() == 0:  # The loader's state is the same on every rank.
            torch.save(checkpoint, checkpoint_path.with_suffix(".tmp"))
            checkpoint_path.with_suffix(".tmp").replace(checkpoint_path)

    ddp_model = DistributedDataParallel(model)
    step_count, label_counts = 0, torch.zeros(10, dtype=torch.int64)
    for epoch in range(loader.epoch, args.epochs):
        loader.set_epoch(epoch)
        for optimizer_step in loader.iter_optimizer_steps(NUM_MICROBATCHES, ddp_model):
            loss = torch.zeros((), device=device)
            for images, labels in optimizer_step:
                logits = ddp_model(images.to(device))
                losses = torch.nn.functional.cross_entropy(logits, labels.to(device), reduction="none")
                # This omits padding, and gives each sample the same weight although the ranks' batches differ in size.
                microbatch_loss = optimizer_step.reduce_loss(losses)
                microbatch_loss.backward()
                loss += microbatch_loss.detach()
                label_counts += labels.bincount(minlength=10)
            optimizer.step()
            optimizer.zero_grad()
            step_count += 1
            if step_count == args.stop_after:
                break
        save_checkpoint()
        if step_count == args.stop_after:
            log_message(f"  stopped after {step_count} steps; continue with --resume, with any world size")
            break
        if (epoch + 1) % 5 == 0:
            log_message(f"  epoch {epoch + 1:2}/{args.epochs}  loss {loss.item():.3f}")
    label_counts_by_rank = [label_counts] * dist.get_world_size()
    dist.all_gather_object(label_counts_by_rank, label_counts)
    log_message(f"  sum of the squared weights: {sum(weight.square().sum() for weight in model.parameters()):.3f}")
    log_message("  samples by digit" + "".join(f"{digit:6}" for digit in range(10)))
    for rank, counts in enumerate(label_counts_by_rank):
        log_message(f"  rank {rank:<11}" + "".join(f"{count:6}" for count in counts.tolist()))
    return model


@torch.no_grad()
def evaluate_model(model: torch.nn.Module, loader: rankwise.DataLoader, device: torch.device) -> str:
    results = [(model(images.to(device)).argmax(1).cpu(), labels) for images, labels in loader]
    predictions, labels = loader.gather(results)
    return f"{balanced_accuracy_score(labels, predictions):.1%} on {len(labels)} images"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument(
        "--stop-after", type=int, metavar="STEPS", help="stop training each model after this many optimizer steps"
    )
    parser.add_argument("--resume", action="store_true", help="resume from the checkpoints")
    parser.add_argument("--checkpoints", type=Path, default=Path("checkpoints"), metavar="DIRECTORY")
    args = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("launch this script with torchrun; see --help")
    if args.resume and not (args.checkpoints / "balanced.pt").exists():
        parser.error(f"{args.checkpoints} has no checkpoints to resume from")
    args.checkpoints.mkdir(exist_ok=True)

    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    torch.manual_seed(dist.get_rank())  # A different seed per rank, as in most training scripts.

    train_set, test_set = load_datasets()
    options = {"batch_size": MICROBATCH_SIZE, "split_batches": True, "seed_samples": True}
    loaders = {
        "shuffled": rankwise.DataLoader(AugmentedDataset(train_set), shuffle=True, **options),
        "balanced": rankwise.DataLoader(
            AugmentedDataset(train_set), sampler=ClassBalancedSampler(train_set.tensors[1]), **options
        ),
    }
    test_loader, accuracies = rankwise.DataLoader(test_set, batch_size=64), {}
    for name, loader in loaders.items():
        log_message(f"{name}: {len(train_set)} images, {dist.get_world_size()} ranks, {len(loader)} batches per epoch")
        model = train_model(loader, args.checkpoints / f"{name}.pt", device, args)
        accuracies[name] = evaluate_model(model, test_loader, device)
    log_message(f"balanced accuracy without the sampler: {accuracies['shuffled']}")
    log_message(f"balanced accuracy with the sampler:    {accuracies['balanced']}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
