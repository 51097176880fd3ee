"""torchrun --standalone --nproc-per-node 2 examples/with_accelerate.py"""

import torch
from accelerate import Accelerator
from long_tail import build_classifier, load_datasets, make_loader

import rankwise

accelerator = Accelerator(cpu=not torch.cuda.is_available(), gradient_accumulation_steps=2)
model = build_classifier()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
test_loader = rankwise.DataLoader(load_datasets()[1], batch_size=64)
model, optimizer, loader, test_loader = accelerator.prepare(model, optimizer, make_loader(), test_loader)
for _ in range(10):
    for images, labels in loader:
        with accelerator.accumulate(model):
            accelerator.backward(torch.nn.functional.cross_entropy(model(images), labels))
            optimizer.step()
            optimizer.zero_grad()

with torch.no_grad():
    results = [accelerator.gather_for_metrics(model(images).argmax(1) == labels) for images, labels in test_loader]
is_correct = torch.cat(results)
accelerator.print(f"accuracy {is_correct.float().mean():.1%} on {len(is_correct)} images")
accelerator.end_training()
