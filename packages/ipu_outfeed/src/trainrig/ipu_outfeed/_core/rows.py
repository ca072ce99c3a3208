"""How the identity of each example rides in a batch, and comes out of it again.

`numbered` puts a *carrier* in the place of the model's input `x`: a plain dict of `x` and the rows,
which every data pipeline can slice, shuffle and batch. The step takes it apart before the model
sees it. Rows travel in one of three forms, which all back ends keep exactly:

    int32 [examples]          positions
    int32 [examples, 2]       the user's integers, in two halves, as JAX would cut them to 32 bits
    uint8 [examples, width]   the user's strings, in UTF-8
"""

from typing import Any

import numpy as np

from .arrays import Array

X = "numbered_x"
ROW = "numbered_row"

# Strings are padded to a multiple of this, so that the batches of a data set agree in shape.
_TEXT_WIDTH = 64


def carrier(x: Any, rows: Any) -> dict[str, Any]:
    """Return what stands for the input `x`, whose examples have these encoded `rows`."""
    return {X: x, ROW: rows}


def is_carrier(value: Any) -> bool:
    """Whether `value` came from `numbered`."""
    return isinstance(value, dict) and ROW in value


def refuse_if_numbered(data: Any) -> None:
    """Raise if a batch or example has its rows already."""
    _, rows = take(data)
    if rows is not None:
        raise ValueError("these examples are numbered already; call numbered only once")


def add(data: Any, rows: Any) -> Any:
    """Number a batch or an example, which is `x`, `(x,)`, `(x, y)` or `(x, y, sample_weight)`."""
    refuse_if_numbered(data)
    if isinstance(data, (tuple, list)):
        return (carrier(data[0], rows), *data[1:])
    return carrier(data, rows)


def take(data: Any) -> tuple[Any, Any]:
    """Return a batch as it would be without `numbered`, and its rows or None."""
    if is_carrier(data):
        x = data[X]
        # Keras wraps a lone input that is a sequence, lest it be taken for `(x, y)`.
        return ((x,) if isinstance(x, (tuple, list)) else x), data[ROW]
    if isinstance(data, (tuple, list)) and data and is_carrier(data[0]):
        plain = [data[0][X], *data[1:]]
        return (plain if isinstance(data, list) else tuple(plain)), data[0][ROW]
    return data, None


def encode(ids: Any, count: int | None = None) -> Array:
    """Return the user's ids in the form in which they travel. There must be `count` of them."""
    ids = np.asarray(ids)
    if ids.ndim != 1 or (count is not None and len(ids) != count):
        expected = "" if count is None else f" of the {count}"
        raise ValueError(f"ids must have one item for each{expected} examples, got {ids.shape}")
    if ids.dtype.kind in "OT":  # as from pandas
        ids = _from_objects(ids.tolist())

    if ids.dtype.kind in "iu" and ids.max(initial=0) <= np.iinfo(np.int64).max:
        wide: Array = ids.astype("<i8")
        return wide.view("<i4").reshape(-1, 2)
    if ids.dtype.kind == "U":
        text = np.strings.encode(ids, "utf-8", "surrogateescape")  # as in file names
        width = -(-max(1, text.itemsize) // _TEXT_WIDTH) * _TEXT_WIDTH
        return text.astype(f"S{width}").view(np.uint8).reshape(-1, width)
    raise TypeError(f"ids must be all strings or all integers that fit int64, got {ids.dtype}")


def _from_objects(items: list[Any]) -> Array:
    """NumPy would turn a mix of numbers and strings into strings, a missing value included."""
    if len({isinstance(item, str) for item in items}) > 1:
        return np.array(items, object)
    return np.array(items)


def decode(rows: Array) -> Array:
    """Undo `encode` on the rows of several steps, which are `[steps, examples, ...]`."""
    if rows.dtype == np.uint8 and rows.ndim == 3:
        width = rows.shape[-1]
        text = np.ascontiguousarray(rows).view(f"S{width}")[..., 0]
        return np.strings.decode(text, "utf-8", "surrogateescape").astype(f"U{width}")
    if rows.ndim == 2:
        return rows.astype(np.int64)
    if rows.ndim == 3 and rows.shape[-1] == 2:
        return np.ascontiguousarray(rows, "<i4").view("<i8")[..., 0]
    raise ValueError(
        f"a batch has row numbers of shape {rows.shape[1:]}, and not one for each example. Pass "
        "numbered a data set of single examples, or one whose batches come from its batch method"
    )
