"""The items that pad the last step."""

from collections.abc import Iterator
from itertools import cycle, islice
from typing import Any

from ..index_stream import Block, IndexStream, chunk_list, materialize_block
from .spec import ShardSpec


class PaddingSupplier:
    """Supplies padding items. Read the stream through `iter_blocks`, which retains the items of the first step."""

    def __init__(self, stream: IndexStream, spec: ShardSpec) -> None:
        self._stream, self._spec = stream, spec
        self._first_step_blocks: list[Block] = []
        self.item_count = 0

    def iter_blocks(self) -> Iterator[Block]:
        for block in self._stream.blocks:
            if self.item_count < self._spec.items_per_step:
                self._first_step_blocks.append(block[: self._spec.items_per_step - self.item_count])
            self.item_count += len(block)
            yield block

    def get_items(self, start: int, stop: int) -> list[Any]:
        """Return the padding items (or batches) with indices from `start` to `stop`.

        They repeat the start of the stream, unless the sampler defines its own, as by sampling with replacement.
        """
        spec = self._spec
        batch_size = 1 if spec.splits_last_step else spec.items_per_rank
        if self._stream.generate_extra_items:
            items = self._stream.generate_extra_items(stop * batch_size)
        else:
            items = [item for block in self._first_step_blocks for item in materialize_block(block)]
        if spec.batch_size:
            items = [batch for batch in chunk_list(items, batch_size) if len(batch) == batch_size or not spec.drop_last]
        return list(islice(cycle(items), start, stop))
