"""When one of torch's names moves, checkpointing stays exact or says so."""

import re

import pytest
import torch
import torch.utils.checkpoint as checkpointing
from numpy.testing import assert_array_equal

from trainrig.ipu_outfeed._keras import tensors

from ..moving import rename

each_kind = pytest.mark.parametrize("reentrant", [False, True])


def refused(tool, name):
    version = re.escape(torch.__version__)
    return pytest.raises(RuntimeError, match=f"torch {version} is not supported by {tool}.*{name}")


def differentiate_a_checkpoint(queue, reentrant):
    """Enqueue 2 in the forward pass, and a gradient of 2 from a hook."""
    # The reentrant kind runs the hook in an inner backward pass, called by checkpointing's code.
    weight = torch.tensor(3.0, requires_grad=True)
    weight.register_hook(queue.enqueue)
    x = torch.tensor(2.0, requires_grad=True)
    product = checkpointing.checkpoint(
        lambda x: queue.enqueue(x) or x * weight, x, use_reentrant=reentrant
    )
    product.backward()


@each_kind
def test_the_names_of_torchs_functions_and_classes_do_not_matter(queue, moved, reentrant):
    rename(moved, torch.autograd.graph, "_engine_run_backward")
    rename(moved, torch.autograd, "_engine_run_backward")
    for name in ("_checkpoint_hook", "CheckpointFunction", "unpack_hook"):
        rename(moved, checkpointing, name)
    differentiate_a_checkpoint(queue, reentrant)
    assert_array_equal(queue.dequeue(), [2, 2])


@each_kind
def test_without_the_id_of_the_backward_pass_only_checkpointing_is_refused(queue, moved, reentrant):
    moved.delattr(torch._C, "_current_graph_task_id")
    with refused("enqueue with activation checkpointing", "_current_graph_task_id"):
        differentiate_a_checkpoint(queue, reentrant)
    queue.enqueue(torch.tensor(1))
    assert_array_equal(queue.dequeue(), [1])


def test_without_the_operations_on_lists_the_check_for_nan_is_refused(moved):
    moved.delattr(torch, "_foreach_norm")
    with refused("StopOnNaN", "_foreach_norm"):
        tensors.all_finite("torch", [torch.ones(1)])


def test_checkpointing_that_works_in_another_way_is_refused(queue, moved):
    moved.delattr(checkpointing, "CheckpointFunction")
    with refused("enqueue during a backward pass", "subclass of Function"):
        differentiate_a_checkpoint(queue, reentrant=False)
    assert_array_equal(queue.dequeue(), [2])
