import collections
import sys

import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from torch.utils.checkpoint import checkpoint

from trainrig.ipu_outfeed import OutfeedFullError, OutfeedQueue

Pair = collections.namedtuple("Pair", "left right")


@pytest.fixture(params=["eager", "compiled"])
def compile(request):
    torch.compiler.reset()
    backend = "inductor" if request.config.getoption("--inductor") else "aot_eager"
    if request.param == "eager":
        return lambda function: function
    return lambda function: torch.compile(function, fullgraph=True, backend=backend)


@pytest.mark.slow
def test_a_training_loop_delivers_each_step_without_recompiling(queue, compile):
    weight = torch.tensor(8.0, requires_grad=True)

    @compile
    def forward():
        loss = weight * weight
        queue.enqueue({"loss": loss, "rest": Pair(weight, 7)})
        return loss

    for step in range(4):
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            (gradient,) = torch.autograd.grad(forward(), weight)
        with torch.no_grad():
            weight -= 0.25 * gradient
    got = queue.dequeue()
    assert_array_equal(got["loss"], [64, 16, 4, 1])
    assert_array_equal(got["rest"].left, [8, 4, 2, 1])
    assert_array_equal(got["rest"].right, [7] * 4)


@pytest.mark.slow
def test_an_import_between_steps_does_not_recompile(queue, compile, monkeypatch):
    for name in list(sys.modules):
        if name.partition(".")[0] == "keras":  # as in a program that uses torch alone
            monkeypatch.delitem(sys.modules, name)
    step = compile(lambda x: queue.enqueue(x))
    with torch.compiler.set_stance("default"):
        step(torch.tensor(1))
    monkeypatch.setitem(sys.modules, "imported_later", None)
    with torch.compiler.set_stance("fail_on_recompile"):
        step(torch.tensor(2))
    assert queue.dequeue().tolist() == [1, 2]


@pytest.mark.slow
def test_order_repeats_ragged_batches_and_other_queues(compile):
    @compile
    def step(queue, x):
        for _ in range(2):
            queue.enqueue(x)
        x.add_(1)
        queue.enqueue([x])

    for size in (3, 2, 4):
        queue = OutfeedQueue()
        step(queue, torch.zeros(size))
        assert [np.array(x).tolist() for x in queue] == [[0] * size, [0] * size, [[1] * size]]


@pytest.mark.slow
def test_bfloat16_keeps_its_type(queue, compile):
    with torch.inference_mode():
        compile(lambda x: queue.enqueue(x))(torch.tensor([1.5, 3], dtype=torch.bfloat16))
    assert_array_equal(queue.dequeue(), np.array([[1.5, 3]], ml_dtypes.bfloat16), strict=True)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    "convert",
    [torch.Tensor.detach, torch.Tensor.item, lambda x: x.detach().numpy()],
    ids=["tensor", "number", "numpy"],
)
def test_checkpointing_enqueues_once_and_hooks_still_do(queue, reentrant, convert):
    def cube(x):
        queue.enqueue(convert(x))
        return x**3

    x = torch.tensor(2.0, requires_grad=True)
    x.register_hook(lambda gradient: queue.enqueue(convert(gradient)))
    checkpoint(cube, x * 1, use_reentrant=reentrant).backward()
    assert_array_equal(queue.dequeue(), [2, 12])


@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.jacrev, torch.func.jacfwd])
@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_functional_derivatives_enqueue_once(queue, transform):
    assert transform(lambda x: queue.enqueue(x + 1) or x**3)(torch.tensor(2.0)) == 12
    assert_array_equal(queue.dequeue(), [3])


# torch 2.16 no longer exports its tracer, but still has it.
jit_trace = getattr(torch.jit, "trace", None) or torch.jit._trace.trace

REFUSED = {
    "enqueue it outside": lambda f, x: torch.vmap(torch.func.grad(f))(x),
    "use torch.compile": lambda f, x: jit_trace(f, x),
    "has no data": lambda f, x: f(x.to("meta")),
    "dense tensors": lambda f, x: f(torch.nested.nested_tensor([x, x[:1]])),
}


@pytest.mark.parametrize("message", REFUSED)
@pytest.mark.filterwarnings("ignore:.*(is deprecated|prototype stage)")
def test_what_could_not_be_read_is_refused_and_leaves_the_queue_usable(queue, message):
    queue.enqueue(7)
    with pytest.raises((NotImplementedError, TypeError), match=message):
        REFUSED[message](lambda x: queue.enqueue(x) or x, torch.ones(2))
    assert_array_equal(queue.dequeue(), [7])


def test_bfloat16_without_ml_dtypes_names_the_extra_and_stays_queued(queue, monkeypatch):
    queue.enqueue(torch.ones((), dtype=torch.bfloat16))
    with monkeypatch.context() as patch, pytest.raises(ModuleNotFoundError, match=r"\[torch\]"):
        patch.setitem(sys.modules, "ml_dtypes", None)
        queue.dequeue()
    assert queue.dequeue().tolist() == [1]


@pytest.mark.slow
def test_a_full_queue_stops_the_loop(compile):
    queue = OutfeedQueue(max_bytes=2 * 260)
    step = compile(lambda x: queue.enqueue(x))
    with pytest.raises(OutfeedFullError):
        for i in range(3):
            step(torch.tensor(float(i)))
    assert_array_equal(queue.dequeue(), [0, 1])


def test_closing_a_queue_frees_its_tensors(queue):
    queue.enqueue(torch.ones(3))
    (chunk,) = queue._buffer._chunks[None]
    assert torch.is_tensor(chunk.replicas[0][0])
    queue.close()
    assert type(chunk.replicas[0][0]) is np.ndarray
    assert_array_equal(queue.dequeue(), [[1, 1, 1]])


class Noting(torch.utils.data.Dataset):
    def __init__(self, note):
        self.note = note

    def __len__(self):
        return 1

    def __getitem__(self, index):
        self.note(index)
        return index


# JAX and Python 3.12 warn of any fork in a process that has threads.
@pytest.mark.filterwarnings("ignore:.*fork")
def test_an_enqueue_in_a_loaders_worker_is_refused(queue):
    loader = torch.utils.data.DataLoader(
        Noting(queue.enqueue), num_workers=1, multiprocessing_context="fork"
    )
    with pytest.raises(RuntimeError, match="from another process"):
        list(loader)
    list(torch.utils.data.DataLoader(Noting(queue.enqueue)))
    assert queue.dequeue().tolist() == [0]
