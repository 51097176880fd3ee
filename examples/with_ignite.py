"""torchrun --standalone --nproc-per-node 2 examples/with_ignite.py"""

import ignite.distributed as idist
import torch
from ignite.engine import create_supervised_trainer
from long_tail import ClassBalancedSampler, build_classifier, load_datasets

import rankwise


def main(local_rank: int) -> None:
    train_set, test_set = load_datasets()
    sampler = rankwise.DistributedSamplerWrapper(ClassBalancedSampler(train_set.tensors[1]))
    model = idist.auto_model(build_classifier())
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    trainer = create_supervised_trainer(model, optimizer, torch.nn.CrossEntropyLoss(), idist.device())
    trainer.run(idist.auto_dataloader(train_set, batch_size=32, sampler=sampler), max_epochs=10)

    loader = rankwise.DataLoader(test_set, batch_size=64)
    with torch.no_grad():
        results = [model(images.to(idist.device())).argmax(1).cpu() == labels for images, labels in loader]
    is_correct = loader.gather(results)
    if idist.get_rank() == 0:
        print(f"accuracy {is_correct.float().mean():.1%} on {len(is_correct)} images")


with idist.Parallel("gloo") as parallel:
    parallel.run(main)
