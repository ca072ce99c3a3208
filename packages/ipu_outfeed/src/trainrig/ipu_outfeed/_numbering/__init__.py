"""`numbered`: gives each example a row number that follows it through Keras's data pipeline.

`_core.rows` says how the numbers ride in a batch. Arrays are numbered here, and each kind of data
set in a module of its own: `tf_data`, `py_dataset` and `torch_data`.
"""

import operator
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._backends import keras_private
from .._core import rows
from .._keras import support
from .batches import count_examples


def numbered(x: Any, ids: Any = None) -> Any:
    """Return `x` with the identity of each example attached, to be passed to `fit` in its place.

    `x` is an array or a nest of them, a `tf.data.Dataset`, a `keras.utils.PyDataset`, or a torch
    `DataLoader` or `Dataset`. An example's *row* is its position before any shuffling, or its item
    of `ids`, which are integers or strings. The model gets `x` as it was.

    >>> import keras
    >>> from trainrig.ipu_outfeed import Recorder
    >>> model = keras.Sequential([keras.layers.Dense(1)])
    >>> model.compile(loss="mse")
    >>> x, recorder = numbered(np.ones((2, 1)), ids=["cat.png", "dog.png"]), Recorder("row")
    >>> _ = model.evaluate(x, np.ones(2), callbacks=[recorder], verbose=0)
    >>> recorder.validation["row"][0].tolist()
    ['cat.png', 'dog.png']
    """
    keras = support.load()
    support.check_version()
    keras_private.hide_rows_from_models()

    if isinstance(x, keras.utils.PyDataset):
        from .py_dataset import NumberedBatches

        return NumberedBatches(x, ids)
    if _is_instance(x, "tensorflow", "data.Dataset"):
        from .tf_data import number_dataset

        return number_dataset(x, ids)
    if _is_instance(x, "torch", "utils.data.DataLoader", "utils.data.Dataset"):
        from .torch_data import number_data

        return number_data(x, ids)
    if isinstance(x, Iterator):
        raise TypeError(
            "cannot number a generator, which does not say which examples it yields; have it "
            "yield (numbered(x, ids=rows), y) for each batch"
        )
    return _number_arrays(x, ids)


def _is_instance(value: Any, package: str, *class_paths: str) -> bool:
    """Whether `value` is of one of a framework's classes. This never imports the framework."""
    module = sys.modules.get(package)
    if module is None:
        return False
    return any(isinstance(value, operator.attrgetter(path)(module)) for path in class_paths)


def _number_arrays(x: Any, ids: Any) -> Any:
    rows.refuse_if_numbered(x)
    count = count_examples(x)
    if ids is None:
        return rows.carrier(x, np.arange(count, dtype=np.int32))
    return rows.carrier(x, rows.encode(ids, count))
