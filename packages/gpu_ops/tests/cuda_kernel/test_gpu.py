"""Needs a CUDA GPU. The torch and JAX tests have GPU cases of their own."""

import numpy as np
import pytest
import torch

from trainrig import gpu_ops
from trainrig.gpu_ops import graph
from trainrig.gpu_ops import torch as ours

from .. import layouts, reference

pytestmark = pytest.mark.usefixtures("gpu")


class ThroughCupy:
    """The array functions, run on device copies that have the host arrays' strides."""

    def __getattr__(self, name):
        import cupy

        def upload(value):
            if not isinstance(value, np.ndarray):
                return value
            owner = value
            while owner.base is not None:
                owner = owner.base
            memory = cupy.asarray(owner.ravel("K").view(np.uint8))
            start = memory.data + (value.ctypes.data - owner.ctypes.data if value.size else 0)
            return cupy.ndarray(value.shape, value.dtype, start, value.strides)

        def call(*args, **options):
            copies = {id(value): upload(value) for value in (*args, *options.values())}
            result = getattr(gpu_ops, name)(
                *(copies[id(value)] for value in args),
                **{key: copies[id(value)] for key, value in options.items()},
            )
            assert gpu_ops.kernel(result) == "cuda"
            if (out := options.get("out")) is None:
                return result.get()
            out[...] = result.get()
            return out

        return call


def test_cupy_arrays_equal_the_reference():
    layouts.check_shapes(ThroughCupy())
    layouts.check_special_values(ThroughCupy())


# Most cases compile a kernel of their own, so there are fewer of them than on the host.
@pytest.mark.parametrize(
    "check", [layouts.check_random_layouts, layouts.check_fused, layouts.check_whole_packs]
)
def test_cupy_arrays_in_any_layout(check):
    check(ThroughCupy(), 80)


def test_graph_nodes_run_on_the_given_stream():
    import cupy

    node, stream = graph.dropout2d_op(graph.placeholder_op("x"), 0.5), cupy.cuda.Stream()
    x = reference.values((4, 8, 3, 3))
    on_device = cupy.asarray(x)
    node.compute([on_device], on_device, stream)
    stream.synchronize()
    reference.assert_same_bits(
        on_device.get(), reference.apply("dropout2d", x, 0.5, seed=node.seed)
    )


def test_the_kernel_waits_for_the_callers_stream_on_every_device():
    want = ours.dropout(torch.ones(10_000), seed=1)
    for index in range(torch.cuda.device_count()):
        x = torch.zeros(10_000, device=index)
        ours.dropout(x)  # compiles
        torch.cuda.synchronize(index)
        with torch.cuda.stream(torch.cuda.Stream(index)):
            torch.cuda._sleep(200_000_000)
            assert torch.equal(ours.dropout(x.fill_(1), seed=1).cpu(), want)
        assert torch.equal(ours.dropout(x, seed=1).cpu(), want)


def test_a_cuda_graph_draws_a_new_mask_at_each_replay():
    x, captured = torch.ones(1000, device="cuda", requires_grad=True), torch.cuda.CUDAGraph()
    ours.dropout(x.detach().requires_grad_()).sum().backward()  # compiles both passes
    with torch.cuda.graph(captured):
        out = ours.dropout(x)
        (grad,) = torch.autograd.grad(out.sum(), x)
    masks = set()
    for _ in range(3):
        captured.replay()
        assert torch.equal(out, grad)
        masks.add(tuple(out.tolist()))
    assert len(masks) == 3


def test_a_cuda_graph_follows_a_seed_tensor():
    x, seed = torch.ones(1000, device="cuda"), torch.tensor(0, device="cuda")
    ours.dropout(x, seed=seed)
    with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
        out = ours.dropout(x, seed=seed)
    for value in (1, 2):
        seed.fill_(value)
        captured.replay()
        assert torch.equal(out, ours.dropout(x, seed=value))


def test_more_than_2_to_the_31_elements():
    x = torch.ones(2**31 + 1000, dtype=torch.float16, device="cuda")
    want = ours.dropout(x[-2000:].cpu(), seed=1, offset=len(x) - 2000)
    assert torch.equal(ours.dropout(x, inplace=True, seed=1)[-2000:].cpu(), want)
