"""Copies of the memory that a step overwrites, kept in a temporary file.

Weights, gradients and Adam's moments are most of a step's memory. A second copy of them would not
fit on the device of a run that needs it all.
"""

import contextlib
import os
import tempfile
import threading
import weakref
from collections.abc import Iterator

import torch
from torch import Tensor

from .._core.values import is_allocated

_MOST_BYTES_IN_MEMORY = 2**20  # so a small model never touches the disk
_BLOCK_BYTES = 2**20


class Snapshots:
    """`save` memory before it is written, and `restore_all` afterwards.

    Each tensor given here is a plain one. What is copied is its *span*: all elements of its storage
    from its first to its last.
    """

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_MOST_BYTES_IN_MEMORY)  # noqa: SIM115
        self._buffer = bytearray(_BLOCK_BYTES)
        with torch.inference_mode(mode=False):
            self._buffer_tensor = torch.frombuffer(self._buffer, dtype=torch.uint8)
        self._lock = threading.RLock()  # an optimizer may step on any thread
        self._saved: list[tuple[Tensor, int]] = []  # each span, and its position in the file
        self._copied_bytes: weakref.WeakKeyDictionary[torch.UntypedStorage, list[range]]
        self._copied_bytes = weakref.WeakKeyDictionary()

    def has(self, memory: Tensor) -> bool:
        """Tell whether `memory` has been copied."""
        wanted = _byte_range(memory)
        copied = self._copied_bytes.get(memory.untyped_storage(), ())
        return any(part.start <= wanted.start and wanted.stop <= part.stop for part in copied)

    def save(self, memory: Tensor) -> None:
        """Copy `memory` for `restore_all`, unless that was done."""
        with self._lock:
            if is_allocated(memory) and not self.has(memory):
                self._saved.append((_span(memory), self.copy(memory)))

    def copy(self, memory: Tensor) -> int:
        """Copy `memory` without keeping it alive, and return the position for `load`."""
        with self._lock:
            try:
                position = self._file.seek(0, os.SEEK_END)
                for block, staged in self._blocks(memory):
                    staged.copy_(block)
                    self._file.write(memoryview(self._buffer)[: block.nbytes])
                self._file.flush()
            except OSError as error:
                raise OSError(
                    error.errno,
                    "find_nan could not copy the weights, gradients and optimizer state to a "
                    f"temporary file ({error.strerror}); set TMPDIR to a folder with room for them",
                ) from error
            self._copied_bytes.setdefault(memory.untyped_storage(), []).append(_byte_range(memory))
            return position

    def load(self, position: int, memory: Tensor) -> None:
        """Fill `memory` from the copy of a tensor of the same shape, strides and dtype."""
        with self._lock, torch.inference_mode(memory.is_inference()):
            self._file.seek(position)
            for block, staged in self._blocks(memory):
                self._file.readinto(memoryview(self._buffer)[: block.nbytes])
                # A write would make a private copy of weights that are mapped from a file.
                if not torch.equal(block.cpu().view(torch.uint8), staged.view(torch.uint8)):
                    block.copy_(staged)

    def restore_all(self) -> None:
        # Where spans overlap, the first copy has the values from before the step.
        for span, position in reversed(self._saved):
            if span.untyped_storage().nbytes() >= _byte_range(span).stop:  # or it has been freed
                self.load(position, span)

    def close(self) -> None:
        self._saved.clear()
        with contextlib.suppress(OSError):  # from a full disk, which `copy` has reported
            self._file.close()

    def _blocks(self, memory: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each block of the span of `memory`, and a view of the buffer that matches it."""
        for block in _span(memory).split(_BLOCK_BYTES // memory.element_size()):
            yield block, self._buffer_tensor[: block.nbytes].view(block.dtype)


def _span(memory: Tensor) -> Tensor:
    """Through `.data`, so that a write to it leaves the caller's graphs valid."""
    length = len(_byte_range(memory)) // memory.element_size()
    return memory.data.as_strided((length,), (1,))


def _byte_range(memory: Tensor) -> range:
    first = int(memory.storage_offset())
    sizes_and_strides = zip(memory.shape, memory.stride(), strict=True)
    last = first + sum((size - 1) * stride for size, stride in sizes_and_strides)
    return range(first * memory.element_size(), (last + 1) * memory.element_size())
