"""Shards as an Arrow table, with a row for each step or for each example in each step."""

import os
from typing import Any, Literal

import numpy as np

from .._core import extras, tree
from .._core.arrays import Array
from . import shards
from .step import PER_EXAMPLE


def read_table(folder: str | os.PathLike[str], per: Literal["step", "example"] = "step") -> Any:
    """Return what `Recorder(npz=folder)` wrote as a `pyarrow.Table`, in the order it was written.

    The first columns are `phase`, `epoch`, `batch` and `number`. An array becomes a list, or lists
    of lists, but a label or prediction of one number stays a number. A value that a step lacks is
    null. The whole table is in memory. This needs the extra `arrow`, and warns and raises for
    missing and damaged shards as `read_shards` does.

    Args:
        folder: The folder of shards.
        per: `"step"` gives a row for each step, with the quantities of a whole step, such as `loss`
            and `layers/dense/grad_norm`. `"example"` gives one for each example in each step, with
            those such as `row`, `per_sample_loss` and `x/image`.

    Raises:
        ValueError: The shards do not fit one table, or have nothing for each example.
    """
    if per not in ("step", "example"):
        raise ValueError(f"per must be 'step' or 'example', got {per!r}")
    arrow = extras.require("pyarrow", extra="arrow", tool="read_table")

    tables = []
    for path in shards.find_shards(folder):
        shard = shards.load(path)
        columns = _by_step(arrow, shard) if per == "step" else _by_example(arrow, shard)
        if columns:
            tables.append(arrow.table(columns))
    if not tables:
        raise ValueError(
            f"{folder} has nothing per example; record any of {', '.join(PER_EXAMPLE)}, or pass "
            "per='step'"
        )
    try:
        # A column that some steps lack, as validation does `grad_norm`, is null there.
        return arrow.concat_tables(tables, promote_options="permissive")
    except (arrow.ArrowTypeError, arrow.ArrowInvalid) as error:
        raise ValueError(
            f"the shards in {folder} do not fit one table ({error}); give each kind of run a "
            "folder of its own, or use read_shards"
        ) from error


def _leaves(shard: shards.Shard, *, per_example: bool) -> dict[str, tuple[Array, Array]]:
    """Return the joined values and the shapes of the leaves of one kind, by column name."""
    found = {}
    for path, leaf in zip(tree.paths(shard.spec), shard.leaves, strict=True):
        _, shapes = leaf
        # A loss that reduces the batch by itself has no axis of examples.
        has_examples = path[0] in PER_EXAMPLE and shapes.shape[1] > 0
        if has_examples == per_example:
            name = "/".join(map(str, path))
            if name in found:
                raise ValueError(f"two values would both be the column {name!r}; use read_shards")
            found[name] = leaf
    return found


def _positions(arrow: Any, shard: shards.Shard, rows_by_step: Array | int) -> dict[str, Any]:
    epochs = np.repeat(shard.epochs, rows_by_step)
    return {
        "phase": arrow.repeat(shard.phase, len(epochs)),
        "epoch": arrow.array(epochs, mask=epochs <= shards.NO_EPOCH),
        "batch": np.repeat(shard.batches, rows_by_step),
        "number": np.repeat(shard.numbers, rows_by_step),
    }


def _by_step(arrow: Any, shard: shards.Shard) -> dict[str, Any]:
    columns = _positions(arrow, shard, 1)
    for name, (joined, shapes) in _leaves(shard, per_example=False).items():
        columns[name] = _column(arrow, joined, shapes)
    return columns


def _by_example(arrow: Any, shard: shards.Shard) -> dict[str, Any]:
    leaves = _leaves(shard, per_example=True)
    if not leaves:
        return {}
    first_name, (_, first_shapes) = next(iter(leaves.items()))
    batch_sizes = first_shapes[:, 0]

    columns = _positions(arrow, shard, batch_sizes)
    for name, (joined, shapes) in leaves.items():
        if not np.array_equal(shapes[:, 0], batch_sizes):
            raise ValueError(
                f"{name!r} and {first_name!r} differ in their number of examples; use read_shards"
            )
        shapes_of_examples = np.repeat(shapes[:, 1:], batch_sizes, axis=0)
        if name.partition("/")[0] != "x" and (shapes_of_examples == 1).all():
            shapes_of_examples = shapes_of_examples[:, :0]  # a label of `[batch, 1]` is one number
        columns[name] = _column(arrow, joined, shapes_of_examples)
    return columns


def _column(arrow: Any, joined: Array, shapes: Array) -> Any:
    """Return a column whose cells have these shapes, with a level of lists for each axis."""
    values = joined.ravel()
    if values.dtype == np.float16:  # which DuckDB cannot read
        values = values.astype(np.float32)
    column = arrow.array(values)
    for axis in reversed(range(shapes.shape[1])):
        lists_by_cell = shapes[:, :axis].prod(axis=1)
        lengths = np.repeat(shapes[:, axis], lists_by_cell)
        offsets = np.concatenate([[0], np.cumsum(lengths)])
        column = arrow.LargeListArray.from_arrays(offsets, column)
    return column
