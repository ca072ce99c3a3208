"""Turns what the hooks sent in a block of steps into each quantity's value in each step."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._core import arrays, rows, tree
from ..._core.arrays import Array
from ..._core.block import Block, Column
from ..._core.routes import Sink
from ..parts import MAIN_OPTIMIZER
from .losses import NO_OUTPUT
from .names import LOGS, MARGINS, METRICS, OF_OPTIMIZERS, SINKS, SOURCES, UNDONE, MarginRequest

# One value for each step of a block.
ByStep = list[Any]


def is_present(name: str, block: Block) -> bool:
    """Whether the steps computed this quantity. This does not wait for the device."""
    if name == "row":
        return any(column.route.spec != tree.NONE for column in _columns(block, SINKS[name]))
    if name in SOURCES and _columns(block, SINKS[name]):
        return True
    return (name == "loss" or name not in SOURCES) and bool(_metric_columns(name, block))


def metric_names(block: Block) -> list[str]:
    """Return the names of the metrics that the steps updated, and the keys of their logs."""
    names: list[str] = []
    for column in _columns(block, METRICS) + _columns(block, LOGS):
        names += _keys(column)
    return list(dict.fromkeys(names))


def values_of(name: str, block: Block, output_names: Sequence[str]) -> ByStep:
    """Return a quantity's value in each step. A step that computes it twice has a list of two."""
    if name == "row":
        found = rows_of(block)
        return [None] * block.steps if found is None else arrays.unstack(found)
    if name == "per_sample_loss":
        return _per_sample_losses(block, output_names)
    if name == "layers":
        return _layers(block)
    if name in OF_OPTIMIZERS:
        return _of_optimizers(name, block)

    if name in SOURCES and (columns := _columns(block, SINKS[name])):
        calls = [per_step(column, block.steps, shared=name == "loss") for column in columns]
    else:
        calls = [_metric(column, block.steps) for column in _metric_columns(name, block)]
    return _one_or_list(calls)


def rows_of(block: Block) -> Array | None:
    """Return the rows as `[steps, examples]`, or None if the data was not numbered."""
    (column,) = _columns(block, SINKS["row"])
    if column.route.spec == tree.NONE:
        return None
    return rows.decode(_stacked(column, shared=False)[0])


def has_margins(block: Block) -> bool:
    """Whether the steps computed the loss of any output that a ranking is about."""
    return bool(_columns(block, MARGINS))


def margins_of(request: MarginRequest, block: Block) -> list[tuple[str, Column]]:
    """Return the task and the column for each time that a step computed the output's loss."""
    found = []
    for key, of_request in _items(block, MARGINS):
        if key == request.key:
            found += _split(of_request)
    return found


def ends_undone(blocks: Sequence[Block]) -> bool:
    """On TensorFlow, whether the guard undid the last of these steps."""
    if not blocks:
        return False
    (column,) = _columns(blocks[-1], UNDONE)
    return bool(_stacked(column, shared=True)[0][-1])


def whole_batches(column: Column) -> Array:
    """Return the only leaf of a column, as `[steps, examples, ...]`."""
    return _stacked(column, shared=False)[0]


def per_step(column: Column, steps: int, *, shared: bool) -> ByStep:
    """Fetch a column, and return each step's value, nested as it was sent.

    A `shared` value is the same on all replicas. Of any other, each has its part of the batch.
    """
    steps_by_leaf = list(map(arrays.unstack, _stacked(column, shared=shared)))
    spec = column.route.spec
    if spec == tree.LEAF:  # the usual case, with nothing to nest
        return steps_by_leaf[0]
    values = []
    for step in range(steps):
        values.append(tree.unflatten(spec, [by_step[step] for by_step in steps_by_leaf]))
    return values


def _stacked(column: Column, *, shared: bool) -> list[Array]:
    """Fetch a column, and return each leaf with the steps on its first axis."""
    shards_by_leaf = zip(*arrays.fetch(column.replicas), strict=True)
    return [shards[0] if shared else arrays.whole_batches(shards) for shards in shards_by_leaf]


def _one_or_list(calls: Sequence[ByStep]) -> ByStep:
    if len(calls) == 1:
        return calls[0]
    return list(map(list, zip(*calls, strict=True)))


def dict_per_step(by_key: dict[Any, ByStep], steps: int) -> list[dict[Any, Any]]:
    """Turn a list of steps for each key into a dict for each step."""
    dicts: list[dict[Any, Any]] = [{} for _ in range(steps)]
    for key, by_step in by_key.items():
        for of_step, value in zip(dicts, by_step, strict=True):
            of_step[key] = value
    return dicts


# Most hooks send a dict, whose keys say what the value is of.


def _columns(block: Block, sink: Sink) -> list[Column]:
    return [column for column in block.columns if column.route.sink is sink]


def _keys(column: Column) -> tuple[Any, ...]:
    _, keys, _ = column.route.spec
    return tuple(keys)


def _split(column: Column) -> list[tuple[Any, Column]]:
    """Return the keys of a column of dicts, each with the column of its values."""
    _, keys, children = column.route.spec
    items = []
    start = 0
    for key, child in zip(keys, children, strict=True):
        stop = start + len(tree.paths(child))
        replicas = [leaves[start:stop] for leaves in column.replicas]
        items.append((key, Column(column.route._replace(spec=child), replicas)))
        start = stop
    return items


def _items(block: Block, sink: Sink) -> list[tuple[Any, Column]]:
    return [item for column in _columns(block, sink) for item in _split(column)]


def _calls_by_key(block: Block, sink: Sink, *, shared: bool) -> dict[Any, list[ByStep]]:
    found: dict[Any, list[ByStep]] = {}
    for key, column in _items(block, sink):
        found.setdefault(key, []).append(per_step(column, block.steps, shared=shared))
    return found


def _per_sample_losses(block: Block, output_names: Sequence[str]) -> ByStep:
    """With several outputs, give a dict by their names. One whose loss skips `call` has None."""
    sink = SINKS["per_sample_loss"]
    calls = _calls_by_key(block, sink, shared=False)
    has_named_outputs = len(set(output_names)) == len(output_names) > 1
    if not has_named_outputs or set(calls) == {NO_OUTPUT}:
        columns = [column for _, column in _items(block, sink)]
        return _one_or_list([per_step(column, block.steps, shared=False) for column in columns])

    by_name = {}
    for index, name in enumerate(output_names):
        by_name[name] = _one_or_list(calls[index]) if index in calls else [None] * block.steps
    return dict_per_step(by_name, block.steps)


def _of_optimizers(name: str, block: Block) -> ByStep:
    """Give the value of the optimizer from `compile`; or if the step uses others, a dict."""
    calls = _calls_by_key(block, SINKS[name], shared=True)
    if MAIN_OPTIMIZER in calls:
        return _one_or_list(calls[MAIN_OPTIMIZER])
    if len(calls) == 1:
        return _one_or_list(*calls.values())
    return dict_per_step({key: _one_or_list(each) for key, each in calls.items()}, block.steps)


def _layers(block: Block) -> ByStep:
    """Give `{layer: {"grad_norm": ..., "weight_norm": ..., "update_ratio": ...}}`."""
    calls: dict[str, list[Array]] = {}
    for layers, column in _items(block, SINKS["layers"]):
        norms, *loss_scale = _stacked(column, shared=True)
        # A copy, as `[layers, figures, steps]`, so that each figure is one array.
        figures = norms.reshape(block.steps, -1, len(layers)).T.copy()
        gradients, weights, changes = figures.swapaxes(0, 1)
        with np.errstate(all="ignore"):  # weights that start at zero have an infinite ratio
            if loss_scale:
                gradients /= loss_scale[0]
            np.divide(changes, weights, out=changes, where=changes != 0)
        for layer, of_layer in zip(layers, figures, strict=True):
            calls.setdefault(layer, []).append(of_layer)

    steps: ByStep = [{} for _ in range(block.steps)]
    for layer, of_calls in calls.items():
        # A layer that is updated twice in a step has arrays of two.
        figures = of_calls[0] if len(of_calls) == 1 else np.stack(of_calls, axis=-1)
        for step, gradient, weight, ratio in zip(steps, *map(arrays.unstack, figures), strict=True):
            step[layer] = {"grad_norm": gradient, "weight_norm": weight, "update_ratio": ratio}
    return steps


def _metric_columns(name: str, block: Block) -> list[Column]:
    """Return a column for each update of the metric that `name` means, or else that of its log."""
    logged = dict(_items(block, LOGS)).get(name)
    if logged is not None and logged.route.spec == tree.NONE:
        logged = None
    is_alias = logged is not None and logged.route.spec[0] is dict
    if logged is not None and is_alias:
        (name,) = _keys(logged)

    updates = [column for key, column in _items(block, METRICS) if key == name]
    if updates or logged is None or is_alias:
        return updates
    return [logged]


def _metric(column: Column, steps: int) -> ByStep:
    if column.route.sink is METRICS:
        return per_step(column, steps, shared=True)
    # A log is sent as a list of its leaves. Each replica has its own, and Keras shows their mean.
    leaves = []
    for shards in zip(*arrays.fetch(column.replicas), strict=True):
        leaves.append(arrays.unstack(shards[0] if len(shards) == 1 else np.mean(shards, axis=0)))
    return _one_or_list(leaves)
