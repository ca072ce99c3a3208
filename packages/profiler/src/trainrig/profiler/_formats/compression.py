"""Open a file whether or not it is gzipped."""

import contextlib
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path

# What reading from a gzipped file raises if it is cut off or damaged.
DAMAGED = (EOFError, zlib.error, gzip.BadGzipFile)

_GZIP_MAGIC = b"\x1f\x8b"


@contextlib.contextmanager
def open_unpacked(path: Path) -> Iterator[io.BufferedIOBase]:
    """Yield a file of the unpacked bytes. The content decides, since traces get renamed."""
    with path.open("rb") as file:
        if file.peek(len(_GZIP_MAGIC)).startswith(_GZIP_MAGIC):
            with gzip.open(file) as unpacked:
                yield unpacked
        else:
            yield file
