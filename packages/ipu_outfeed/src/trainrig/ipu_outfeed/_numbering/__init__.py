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

    An example keeps its *row* through shuffling, batching, `validation_split`,
    `steps_per_execution` and replicas. The model gets `x` as it was, and trains to the same
    weights. Without `ids`, the row is the example's position within the data that you pass:

    - In arrays, data frames or tensors, alone or in a nest: its index on the first axis.
    - In a `tf.data.Dataset`: its place before the first `shuffle`, `repeat` or `batch`. The stages
      from there on are applied again, with the same seeds. They may also be `padded_batch`, `map`,
      `filter`, `take`, `skip`, `shard`, `cache`, `prefetch` and `with_options`. A `map` after
      `batch` must keep the examples in their order, and a `cache` in a file gets a second file that
      ends in `.numbered`. A source whose tensors all have an unknown first axis is taken to yield
      batches, unless a batching stage follows; spare `ids` go unnoticed there.
    - In a `keras.utils.PyDataset`: its batch's index times the batch size, plus its place in the
      batch. The first batch is read once more in each epoch, to see whether it has been shuffled.
    - In a torch `DataLoader` or `Dataset`: its index in the data set.

    Any other source can number its own batches, by returning `(numbered(x, ids=rows), y)`. So must
    one that shuffles in a way that cannot be seen from outside, as a generator under
    `from_generator` or an `IterableDataset` may.

    Numbered inputs are a dict of `numbered_x` and `numbered_row`, which is what a later `map` of
    yours gets. Keras builds a model before it tells any callback of it. So the first call of
    `numbered` wraps the function with which Keras unpacks a batch, for the rest of the process;
    other data passes through unchanged. A `train_step` or `test_step` of your own gets the plain
    batch only in a run with one of this package's callbacks, or with `attach`.

    Args:
        x: The inputs, or a data set.
        ids: A 64-bit integer or a string for each example, to stand in for its position.

    Raises:
        TypeError: `x` is a generator, or `ids` are of another type.
        ValueError: The examples cannot be followed through the data set, or `ids` has another
            length. Where that is not known beforehand, the error comes in the first pass.

    Examples:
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
