"""Counts and sums over the replicas: the devices or processes that each take a part of a batch.

`backend` is the name of the framework that runs the step, which the caller has already loaded.
"""

import sys
from collections.abc import Sequence
from typing import Any

from .._backends.tensorflow.private import graphcore


def _keras_distribution() -> Any:
    return sys.modules["keras"].distribution.distribution()


def _torch_group() -> Any:
    """Return the processes that share a batch, or None for all of them."""
    distribution = _keras_distribution()
    if distribution is None:
        return None
    return distribution.device_mesh.backend_mesh.get_group(distribution.batch_dim_name)


def count(backend: str) -> int:
    """Return the number of replicas among which a batch is split."""
    if backend == "tensorflow":
        return int(sys.modules["tensorflow"].distribute.get_strategy().num_replicas_in_sync)

    if backend == "torch":
        distributed = sys.modules["torch"].distributed
        if distributed.is_available() and distributed.is_initialized():
            return int(distributed.get_world_size(_torch_group()))
        return 1

    distribution = _keras_distribution()
    if distribution is None:
        return 1
    mesh = distribution.device_mesh
    batch_axis = list(mesh.axis_names).index(distribution.batch_dim_name)
    return int(mesh.shape[batch_axis])


def check_count(backend: str, expected: int) -> None:
    """Raise `ValueError` unless the step runs on as many replicas as the user said."""
    if graphcore() is not None:  # its replicas are invisible to tf.distribute
        return
    if count(backend) != expected:
        raise ValueError(
            f"num_replicas is {expected}, but the step runs on {count(backend)}; pass the real "
            "number, and build the model inside the distribution's scope"
        )


def total(backend: str, tensors: Sequence[Any]) -> list[Any]:
    """Return each tensor's sum over the replicas, all of which must make the same call."""
    ipu = graphcore()
    if backend == "tensorflow" and ipu is not None:
        return [ipu.cross_replica_ops.cross_replica_sum(tensor) for tensor in tensors]
    if backend == "jax" or count(backend) == 1:  # JAX's arrays span all replicas already
        return list(tensors)

    if backend == "tensorflow":
        tf = sys.modules["tensorflow"]
        constants = [tf.stop_gradient(tensor) for tensor in tensors]
        return list(tf.distribute.get_replica_context().all_reduce("SUM", constants))

    sums = []
    for tensor in tensors:
        copy = tensor.detach().clone()  # torch reduces in place
        sys.modules["torch"].distributed.all_reduce(copy, group=_torch_group())
        sums.append(copy)
    return sums


def worker_name(backend: str, model: Any) -> str | None:
    """Return a name such as "worker1" for this process; None if it is the only one or the chief."""
    if backend == "tensorflow":
        strategy = model.distribute_strategy
        resolver = strategy.cluster_resolver
        in_cluster = resolver is not None and resolver.task_type
        # The chief is the one process that TensorFlow has write checkpoints.
        if in_cluster and not strategy.extended.should_checkpoint:
            return f"{resolver.task_type}{resolver.task_id}"
    elif backend == "torch" and count(backend) > 1:
        rank = sys.modules["torch"].distributed.get_rank()
        if rank > 0:
            return f"worker{rank}"
    return None
