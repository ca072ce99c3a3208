"""What release 0.1.0 stored of the NumPy functions and the graph nodes still holds."""

import numpy as np
import pytest

from trainrig import gpu_ops
from trainrig.gpu_ops import graph

from . import write
from .stored import assert_names_resolve, read_json, unpickle


def test_masks(cpu_kernel):
    assert write.numpy_masks() == read_json("numpy_masks.json")


def test_masks_drawn_by_graph_nodes():
    assert write.graph_masks() == read_json("graph_masks.json")


@pytest.mark.parametrize(("file", "module"), [("numpy", gpu_ops), ("graph", graph)])
def test_pickled_functions_and_classes(file, module):
    assert_names_resolve(f"{file}_names.pickle", module)


def test_graph_nodes_replay_their_mask_and_go_on_training():
    nodes = unpickle("graph_nodes.pickle")
    forward, gradient = nodes["forward"], nodes["gradient"]
    assert (forward.keep_prob, forward.ctx, forward.inputs[0].name) == (0.75, "cpu", "x")
    ones = np.ones((4, 10, 1, 2))
    y, dx = np.empty_like(ones), np.empty_like(ones)
    gradient.compute([ones], dx)
    assert write.as_hex(dx) == nodes["mask"]

    np.random.seed(1)
    forward.compute([ones], y)
    (second_order,) = gradient.gradient(gradient.inputs[0])
    assert write.as_hex(y) != nodes["mask"]
    for node in (gradient, second_order):
        node.compute([ones], dx)
        assert np.array_equal(dx, y)
