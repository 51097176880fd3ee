"""Moves batches from a DataLoader's workers to the main process through shared buffers that are reused.

The transport is a multiprocessing context, which supplies the queues of torch's loader. So it carries whatever a worker
yields, for map-style and iterable datasets alike, and neither the dataset nor `collate_fn` needs a wrapper:

    class CollatedBatches(IterableDataset):
        def __iter__(self):
            for metadata, samples in ...:
                yield metadata, collate_fn(samples)

    torch_loader = torch.utils.data.DataLoader(
        CollatedBatches(),
        batch_size=None,
        num_workers=loader.num_workers,
        multiprocessing_context=create_worker_context(loader),
    )
    for metadata, batch in torch_loader:
        ...

In such a worker, `default_collate` stacks directly into a buffer, wherever it is called. To have `torch.stack` in
a custom `collate_fn` do so too, call `BufferedCollate(collate_fn)` in its place. That only affects speed.

Invariant: a worker writes to a buffer only while no process references a tensor or an array in it.
"""

from .collation import BufferedCollate
from .context import create_worker_context

__all__ = ["BufferedCollate", "create_worker_context"]
