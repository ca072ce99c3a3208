"""What release 0.1.0 stored of the JAX functions still holds."""

import pytest

from trainrig.gpu_ops import jax as ours

from . import write
from .stored import assert_names_resolve, read_json


@pytest.mark.slow
def test_masks():
    assert write.jax_masks() == read_json("jax_masks.json")


def test_pickled_functions():
    assert_names_resolve("jax_names.pickle", ours)
