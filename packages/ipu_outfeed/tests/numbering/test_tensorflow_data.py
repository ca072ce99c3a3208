import collections
import random

import numpy as np
import pytest
import tensorflow as tf

from trainrig.ipu_outfeed import numbered

from .sources import COUNT, NAMES, X, Y, fit

pytestmark = pytest.mark.slow


def examples():
    return tf.data.Dataset.from_tensor_slices((X, Y))


def generated_batches():
    batches = [(X[i : i + 4], Y[i : i + 4]) for i in range(0, COUNT, 4)]
    signature = (tf.TensorSpec((None, 1)),) * 2
    return tf.data.Dataset.from_generator(lambda: batches, output_signature=signature)


WAYS = {
    "first": lambda: numbered(examples(), NAMES).shuffle(COUNT).batch(4),
    "last": lambda: numbered(examples().shuffle(COUNT).batch(4).prefetch(1), NAMES),
    "as arrays": lambda: tf.data.Dataset.from_tensor_slices((numbered(X, NAMES), Y)).batch(4),
    "a generator of batches": lambda: numbered(generated_batches().shuffle(3), NAMES),
}


@pytest.mark.filterwarnings("ignore:Your input ran out of data")  # as Keras 3.12 says at the end
@pytest.mark.parametrize("make", WAYS.values(), ids=WAYS)
def test_wherever_the_data_is_numbered(make):
    fit(make(), ids=NAMES)


def with_a_branch(x, y):
    if tf.reduce_sum(x) > 3:  # which AutoGraph must convert
        x = x + 1
    return x, y


STAGES = [
    lambda data: data.shuffle(7, seed=1),
    lambda data: data.shuffle(7, reshuffle_each_iteration=False),
    lambda data: data.map(with_a_branch),
    lambda data: data.map(lambda x, y: (2 * x, y), num_parallel_calls=2),
    lambda data: data.filter(lambda x, y: tf.reduce_sum(y) != 5),
    lambda data: data.repeat(2),
    lambda data: data.cache(),
    lambda data: data.prefetch(2),
    lambda data: data.skip(1),
    lambda data: data.take(20),
    lambda data: data.shard(2, 1),
    lambda data: data.with_options(tf.data.Options()),
]
BATCHINGS = [
    lambda data: data.batch(3),
    lambda data: data.batch(3, drop_remainder=True, num_parallel_calls=2),
    lambda data: data.padded_batch(3, ([2], [1]), -1.0),
]


@pytest.mark.parametrize("seed", range(25))
def test_a_generated_pipeline_gives_the_batches_that_it_gave_and_their_rows(seed):
    rng = random.Random(seed)
    stages = [
        STAGES[0],
        *rng.choices(STAGES, k=2),
        rng.choice(BATCHINGS),
        *rng.choices(STAGES, k=1),
    ]
    tf.random.set_seed(seed)
    data = examples()
    for stage in stages:
        data = stage(data)
    for (carrier, y), (x, expected) in zip(numbered(data), data, strict=True):
        assert np.array_equal(carrier["numbered_x"], x)
        assert carrier["numbered_row"].numpy().tolist() == y.numpy().ravel().tolist()
        assert np.array_equal(y, expected)


def test_a_map_may_make_the_labels_out_of_a_single_value():
    indices = tf.data.Dataset.range(COUNT).shuffle(COUNT)
    fit(numbered(indices.map(lambda i: (tf.gather(X, i), tf.gather(Y, i))).batch(4)))


@pytest.mark.parametrize(
    "change",
    [
        lambda data: data.shuffle(4).interleave(lambda *pair: tf.data.Dataset.from_tensors(pair)),
        lambda data: data.batch(2).unbatch(),
        lambda data: tf.data.Dataset.zip(data.shuffle(4), data),
        lambda data: tf.data.Dataset.sample_from_datasets([data, data]),
        lambda data: data.bucket_by_sequence_length(lambda x, y: 1, [1], [2, 2]),
    ],
)
def test_a_stage_that_examples_cannot_be_followed_through_is_refused(change):
    with pytest.raises(ValueError, match="call numbered before that"):
        numbered(change(examples()))


def test_ids_of_another_length_are_refused():
    with pytest.raises(ValueError, match="each of the 22"):
        numbered(examples().batch(2), [1, 2])
    with pytest.raises(tf.errors.InvalidArgumentError, match="more examples than ids"):
        list(numbered(generated_batches(), [1, 2]))


def test_functions_keep_the_python_values_that_they_had_when_their_stage_was_made():
    data = examples().shuffle(COUNT, seed=1)
    for shift in (1.0, 10.0):
        data = data.filter(lambda x, y: y[0] != shift)  # noqa: B023
        data = data.map(lambda x, y: (x + shift, y))  # noqa: B023
    data = data.batch(COUNT)
    [(carrier, y)], [(x, expected)] = numbered(data), data
    assert np.array_equal(carrier["numbered_x"], x)
    assert np.array_equal(y, expected)


def test_a_map_may_use_tables_variables_random_numbers_and_any_structure():
    pair = collections.namedtuple("Pair", ["x", "y"])
    words = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a"], [2.0]), 0.0)
    scale = tf.Variable(3.0)

    def spread(example):
        return {"x": example.x, "words": tf.strings.split(["a b", "a"])}, example.y

    def join(x, y):
        found = tf.reduce_sum(words.lookup(x["words"].flat_values))
        return [x["x"] * scale + found + tf.random.uniform(()), y]

    tf.random.set_seed(1)
    data = tf.data.Dataset.from_tensor_slices(pair(X, Y)).shuffle(COUNT)
    data = data.map(spread).map(join).batch(4)
    assert numbered(data).element_spec[0]["numbered_x"] == data.element_spec[0]
    for (carrier, _), (x, _) in zip(numbered(data), data, strict=True):
        assert np.array_equal(carrier["numbered_x"], x)


def test_ids_that_a_filter_has_shifted_are_refused():
    data = examples().filter(lambda x, y: y[0] != 3).shuffle(COUNT).batch(4)
    with pytest.raises(
        tf.errors.FailedPreconditionError, match="22 elements but contained only 21"
    ):
        list(numbered(data, NAMES))
    assert len(list(numbered(data, np.delete(NAMES, 3)))) == 6
