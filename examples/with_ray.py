"""python examples/with_ray.py"""

import tempfile
from pathlib import Path

import ray.train.torch
import torch
from long_tail import build_classifier, load_datasets, make_loader

import rankwise
from rankwise.ray import prepare_data_loader


def train_model() -> None:
    model = ray.train.torch.prepare_model(build_classifier())
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    loader = prepare_data_loader(make_loader())
    test_loader = prepare_data_loader(rankwise.DataLoader(load_datasets()[1], batch_size=64))
    components = {"model": model, "optimizer": optimizer, "loader": loader}
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as directory:
            for name, state in torch.load(Path(directory, "state.pt")).items():
                components[name].load_state_dict(state)

    while loader.epoch < 10:
        for images, labels in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
        with torch.no_grad():
            is_correct = test_loader.gather([model(images).argmax(1) == labels for images, labels in test_loader])
        with tempfile.TemporaryDirectory() as directory:
            torch.save(
                {name: component.state_dict() for name, component in components.items()}, Path(directory, "state.pt")
            )
            is_rank_zero = ray.train.get_context().get_world_rank() == 0
            checkpoint = ray.train.Checkpoint.from_directory(directory) if is_rank_zero else None
            ray.train.report({"accuracy": is_correct.float().mean().item()}, checkpoint)


if __name__ == "__main__":
    ray.init(num_cpus=3, include_dashboard=False)
    result = ray.train.torch.TorchTrainer(train_model, scaling_config=ray.train.ScalingConfig(num_workers=2)).fit()
    print(f"accuracy {result.metrics['accuracy']:.1%}")
