"""Sums over the replicas of whichever engine is running the step."""

import sys
from collections.abc import Sequence
from typing import Any


def _graphcore() -> Any:
    return sys.modules.get("tensorflow.python.ipu")


def _torch_group() -> Any:
    """Return the processes that share a batch, or None for all of them."""
    distribution = sys.modules["keras"].distribution.distribution()
    if distribution is None:
        return None
    return distribution.device_mesh.backend_mesh.get_group(distribution.batch_dim_name)


def count(backend: str) -> int:
    """Return the number of replicas among which a batch is split."""
    if backend == "tensorflow":
        return int(sys.modules["tensorflow"].distribute.get_strategy().num_replicas_in_sync)
    if backend == "torch":
        dist = sys.modules["torch"].distributed
        if dist.is_available() and dist.is_initialized():
            return int(dist.get_world_size(_torch_group()))
        return 1
    distribution = sys.modules["keras"].distribution.distribution()
    if distribution is None:
        return 1
    mesh = distribution.device_mesh
    return int(mesh.shape[list(mesh.axis_names).index(distribution.batch_dim_name)])


def check_count(backend: str, expected: int) -> None:
    # Graphcore's replicas are invisible to tf.distribute.
    if _graphcore() is None and count(backend) != expected:
        raise ValueError(
            f"num_replicas is {expected}, but the step runs on {count(backend)}; pass the real "
            "number, and build the model inside the distribution's scope"
        )


def total(backend: str, tensors: Sequence[Any]) -> list[Any]:
    """Return each tensor's sum over the replicas. JAX's arrays are global already."""
    if backend == "tensorflow" and (ipu := _graphcore()) is not None:
        return [ipu.cross_replica_ops.cross_replica_sum(tensor) for tensor in tensors]
    if backend == "jax" or count(backend) == 1:
        return list(tensors)
    if backend == "tensorflow":
        tf = sys.modules["tensorflow"]
        frozen = [tf.stop_gradient(tensor) for tensor in tensors]
        return list(tf.distribute.get_replica_context().all_reduce("SUM", frozen))
    sums = [tensor.detach().clone() for tensor in tensors]
    for tensor in sums:
        sys.modules["torch"].distributed.all_reduce(tensor, group=_torch_group())
    return sums


def worker_name(backend: str, model: Any) -> str | None:
    """Return a name for this process, or None if it is the only one or the chief."""
    if backend == "tensorflow":
        strategy = model.distribute_strategy
        resolver = strategy.cluster_resolver
        if resolver is None or not resolver.task_type or strategy.extended.should_checkpoint:
            return None
        return f"{resolver.task_type}{resolver.task_id}"
    if backend == "torch" and count(backend) > 1:
        rank = sys.modules["torch"].distributed.get_rank()
        return f"worker{rank}" if rank else None
    return None
