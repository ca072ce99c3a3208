"""The exchanges between ranks. Outside a distributed run, this process is the only rank."""

from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

Item = TypeVar("Item")


class Ranks:
    """The processes of `group`, or of the default group if there is one, unless `alone`."""

    def __init__(self, group: Any = None, *, alone: bool = False) -> None:
        self._group = group
        self.is_distributed = not alone and dist.is_available() and dist.is_initialized()
        self.count = dist.get_world_size(group) if self.is_distributed else 1
        # This process's place in what `gather` returns.
        self.index = dist.get_rank(group) if self.is_distributed else 0

    def global_rank(self, index: int | None) -> int | None:
        """Return the rank that users know the process at `index` by, or None if there is none."""
        if index is None or not self.is_distributed:
            return None
        return dist.get_process_group_ranks(self._group or dist.group.WORLD)[index]

    def concatenate(self, numbers: Tensor) -> Tensor:
        """Return every rank's `numbers` in a row, without waiting for the device."""
        if self.count == 1:
            return numbers
        parts = [torch.empty_like(numbers) for _ in range(self.count)]
        dist.all_gather(parts, numbers, group=self._group)
        return torch.cat(parts)

    def gather(self, item: Item) -> list[Item]:
        """Return every rank's `item`, which must pickle."""
        items = [item] * self.count
        if self.count > 1:
            dist.all_gather_object(items, item, group=self._group)
        return items

    def first(self, item: Item | None) -> tuple[int, Item] | None:
        """Return the index and the item of the first rank that has one."""
        for index, found in enumerate(self.gather(item)):
            if found is not None:
                return index, found
        return None
