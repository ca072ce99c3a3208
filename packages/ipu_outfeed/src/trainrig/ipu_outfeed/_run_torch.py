"""Keras on torch: its loop is Python, so each step is collected as it runs."""

from collections.abc import Iterator, Sequence
from typing import Any

from . import _staging
from ._block import Block
from ._runner import Runner


class TorchRunner(Runner):
    def run(self, args: Sequence[Any], blocks: list[Block]) -> Any:
        (batches,) = args
        if len(batches) == 1:  # before Keras 3.16, the function takes nothing but a list of one
            with _staging.collecting() as entries:
                result = self.plain(batches)
            blocks.append(Block.of_one_step(entries))
            return result

        def one_by_one(entries: _staging.Entries) -> Iterator[Any]:
            for batch in batches:
                yield batch
                blocks.append(Block.of_one_step(entries))
                entries.clear()

        with _staging.collecting() as entries:
            return self.plain(one_by_one(entries))
