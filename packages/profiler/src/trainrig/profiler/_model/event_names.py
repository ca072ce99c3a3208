"""What the frameworks call their events.

Each pattern must match at the start of a name. These are names in files, which any version of a
framework may have written, so they cannot be checked against the installed one. The tests that
plant faults in real programs are what notices a change.
"""

import re

import numpy as np

from .. import _labels


def _any_of(*patterns: str) -> str:
    return "|".join(patterns)


# Ops

TORCH_OP = "aten::"
GLOO_OP = "gloo:"
# "model/dense/MatMul:MatMul", a node's path and its type.
TENSORFLOW_OP = r"[A-Za-z0-9_.][\w./>-]*:[A-Z_]\w*\Z"
# Ops of that form which only call other ops, wait for input or run Python.
TENSORFLOW_NO_WORK = (
    r".*:(__inference|\w*PartitionedCall|_?Xla(Run|Launch|Compile)|\w*IteratorGetNext"
    r"|(Stateless)?(While|If)\Z|_Recv|_Send|\w*PyFunc)"
)
TENSORFLOW_EAGER_OP = r"EagerLocalExecute: (?!__inference|_EagerConst|\w*Iterator)"
# torch files these under the category of ops, though they compute nothing.
TORCH_OVERHEAD = _any_of(
    r"autograd::engine|torch::autograd::|\w+Backward\d+\Z",
    r"TorchDynamo|Pregraph|AOTDispatcher|Python(DispatchMode|Subclass|TLSSnapshot)\Z",
    r"trainrig\.|record_param_comms|c10d::|\[memory\]",
)
COLLECTIVE = _any_of(
    # XLA
    r"%?(all[-_](reduce|gather|to[-_]all)|reduce[-_]scatter|collective[-_]|ragged[-_]all"
    r"|(send|recv)(-done)?\b|psum|pmean|ppermute)",
    r"nccl.*Kernel|rccl|mscclKernel|gloo:",  # the communication libraries
    r"[^:]*:(Collective(Reduce|Gather|Bcast|AllToAll)|Nccl)",  # TensorFlow
)
# The torch ops that start a collective. What they launch directly is one, whatever its name.
TORCH_COLLECTIVE_CALL = _any_of(
    r"record_param_comms|_?c10d(_functional\w*)?::|symm_mem::|\w*ccl:\w",
    r"\w+::\w*(all_?reduce|all_?gather|reduce_scatter|all_to_all)",
)
# For kernels that no such op launched: a function that is named after a collective, in front of
# any template's arguments. Inductor names its kernels after the ops near them, so those are not.
COLLECTIVE_KERNEL = (
    r"(?i)(?!triton_)(void )?(\(anonymous namespace\)::|\w+::)*\w*"
    r"(all_?reduce|all_?gather|reduce_?scatter|all_?to_?all|cross_device_reduce|nvshmem|deep_ep)"
)
# On a TPU an op's name says little, and its "hlo_category" is one of these.
COLLECTIVE_CATEGORIES = (
    "all-reduce",
    "all-gather",
    "all-to-all",
    "reduce-scatter",
    "all-reduce-scatter fusion",
    "collective-permute",
)
# Copies that have no category to say so. ROCm does some of them in kernels of its own.
COPY = _any_of(
    r"Mem(cpy|set)|dma|(Copy|Fill)(Host|Device|Buffer)|__amd_rocclr_(copy|fill)Buffer",
    r"%?(copy-(start|done)|infeed|outfeed)",
)
# On a stream, these only order it against another.
STREAM_WAIT = r"event_(wait|record)\Z|(Stream|Event|Context) (Sync|Wait Event)\Z"
KERNEL_LAUNCH = _any_of(
    r"(cuda|cu|hip)\w*(Launch(Cooperative)?Kernel|GraphLaunch)",
    r"(ur|pi)EnqueueKernelLaunch",
)
# On the host, these show that the work went to an accelerator.
ACCELERATOR_IN_USE = _any_of(
    KERNEL_LAUNCH,
    r"aten::(cudnn|miopen)_(convolution|batch_norm)|nccl:",
    r"\w*(Gpu|Tpu|StreamExecutor)\w*Executable::Execute",
)
CONTROL = r"%?(while|conditional|call)(\.\d+)?( |\Z)"
PAGEABLE_COPY_TO_HOST = r"Memcpy DtoH \((?!.*Pinned)"

# On a CPU, XLA closes the op "dot.3" with an event named "end: dot.3".
XLA_END_PREFIX = "end: "
XLA_POOL_TASK = "ThreadpoolListener::StartRegion"
XLA_PROGRAM_RUNNING = r"ThunkExecutor::Execute \(wait for completion"

# All that torch's .numpy(), .tolist() and np.asarray leave of themselves on a CPU.
TORCH_TO_NUMPY = r"aten::resolve_neg\Z"
# Printing a tensor runs these three, in this order.
TORCH_IS_FINITE = r"aten::isfinite\Z"
TORCH_MASKED_SELECT = r"aten::masked_select\Z"
TORCH_TRUTH_TEST = r"aten::is_nonzero\Z"

# Work on the host

_JAX_CALL_PREFIX = "PjitFunction("
JAX_CALL = re.escape(_JAX_CALL_PREFIX)
TORCH_CALL = "Torch-Compiled Region"
CALL = _any_of(JAX_CALL, TORCH_CALL)
TENSORFLOW_EAGER_CALL = "EagerExecute"
JAX_TRACING = "trace_to_jaxpr"
# The whole of one compilation by Dynamo, and the events that give its number, such as "3/1".
DYNAMO_COMPILE = r"_compile\.compile_inner|entire_frame_compile\Z"
DYNAMO_COMPILE_ID = rf"\w+_data: .*compile_id=\S*\d+/\d+|{TORCH_CALL}: \d+/\d+"
COMPILE = _any_of(
    r"backend_compile|lower_sharding_computation|trace_to_jaxpr_dynamic",  # JAX
    r"\w+Compiler::RunBackend",  # XLA
    r"tf\.function-graph_building",
    r".* \(dynamo_timed\)\Z|(dynamo|entire_frame_compile)\Z",  # torch
)
READ = _any_of(
    r"np\.asarray\(jax\.Array\)|ArrayImpl\._value|\w+Buffer::ToLiteral",  # JAX
    r"aten::(item|_local_scalar_dense|is_nonzero)\Z",  # torch
    re.escape(_labels.READ),
)
DELIBERATE_WAIT = re.escape(_labels.WAIT)
BUFFER_WAIT = r"\w+Buffer::Await"
# This one is recorded as two events, one at each end.
SPLIT_BUFFER_WAIT = r"CommonPjRtBuffer::Await\Z"
WAIT = _any_of(
    BUFFER_WAIT,
    r".*Block(Host)?UntilReady|\$\S+ block_until_ready\Z|WaitReady",
    r"(cuda|hip|cu)(Device|Stream|Event|Ctx)Synchronize",
    r"(cuda|hip)Memcpy(WithStream)?\Z",  # these wait for the stream, and then for the copy
    r"(ur|pi)(QueueFinish|Events?Wait)|ze\w+HostSynchronize|synchronizeStream\Z",
    DELIBERATE_WAIT,
)
# The frameworks' own data loaders, as the loop waits for a batch.
INPUT = r"enumerate\(DataLoader\)|IteratorGetNext\w*Op::DoCompute"
# An annotation loads input if its name has one of the first words, and none of the second.
INPUT_WORDS = frozenset(
    {"load", "loader", "loading", "dataloader", "data", "dataset", "input", "inputs", "batch"}
    | {"batches", "fetch", "prefetch", "next", "collate", "augment", "preprocess", "tokenize"}
)
MODEL_WORDS = frozenset(
    {"step", "forward", "backward", "model", "parallel", "loss", "norm", "embedding", "layer"}
    | {"checkpoint", "state", "weights", "log", "save", "run", "token", "all2all"}
)
# Ops that a model runs and a loader does not.
MODEL_OP = _any_of(
    r"aten::(linear|addmm|conv\dd|convolution|embedding|scaled_dot_product_attention)\Z",
    r"autograd::engine|Optimizer\.step",
)
TORCH_LOADER_WITH_WORKERS = r"enumerate\(DataLoader\)#_MultiProcessing"
# Framework calls that a loader makes, and that launch nothing.
HOST_WORK = r"aten::|\[memory\]|(cuda|cu|hip)(?!\w*Launch)[A-Z]"
COPY_TO_DEVICE = r"(Batched)?DevicePut|batched_device_put|shard_args?\Z"
COPY_CALL = _any_of(COPY_TO_DEVICE, r"(cuda|cu|hip)Memcpy")
TORCH_ALLOCATION = r"\[memory\]\Z"
TORCH_OUT_OF_MEMORY = r"\[OutOfMemory\]\Z"
XLA_ALLOCATION = r"MemoryAllocation\Z"
XLA_DEALLOCATION = r"MemoryDeallocation\Z"
# XLA's Python tracer writes "$train.py:12 forward".
XLA_PYTHON_CALL = r"\$"
# torch's writes "nn.Module: Linear_0" around a module.
TORCH_MODULE_PREFIX = "nn.Module: "
# A recording writes "trainrig.module Net.encoder.0", with the whole path.
MODULE_PATH = re.escape(_labels.MODULE)
ANY_MODULE = _any_of(MODULE_PATH, re.escape(TORCH_MODULE_PREFIX))
TORCH_BACKWARD = "autograd::engine"
# Old versions leave no event of the engine, only those of its nodes.
TORCH_ANY_BACKWARD = _any_of(TORCH_BACKWARD, r"torch::autograd::AccumulateGrad")
TORCH_BACKWARD_NODE = "autograd::engine::evaluate_function"
TORCH_OLD_BACKWARD_NODE = r"\w+Backward\d*\Z|torch::autograd::AccumulateGrad"
TORCH_OPTIMIZER = r"Optimizer\."
TORCH_OPTIMIZER_STEP = r"Optimizer\.step#"
TORCH_STEP = r"ProfilerStep#\d+\Z"
# Spans that torch adds itself, and that are as useful as a program's own annotations.
TORCH_ANNOTATION = r"enumerate\(DataLoader\)|Optimizer\.\w+#"
# Spans that torch files as annotations, and that are not.
TORCH_FALSE_ANNOTATION = r"(gloo|nccl):|\w+_data: .*compile_id="

# What the frameworks emit on the program's own threads, outside any other event of theirs.
RUNTIME = _any_of(
    r".*\w::[\w~]|end: |trainrig\.",  # any C++ method, XLA's end marks, and ours
    # JAX
    r"(Batched)?(DevicePut|CopyToDevice)|batched_(copy|device)_|shard_args?\Z|ParseArguments",
    r"ExecuteReplicated|trace_to_jaxpr|PJRT_|JaxCompiledFunction|ArrayImpl\.|pjit_call\Z",
    r"Wait for \w+ holds\Z",
    # TensorFlow
    r"TFE_|TF_|Eager(Execute|Local|Kernel|Copy)|ValidateInputTypeAndPlacement",
    r"(convert_to_tensor|tf\.constant|FunctionRun|SessionRun|DeleteIterator)\Z",
    r"Memory(A|Dea)llocation\Z",
    r"Memcpy[HDP]2[HDP]|(cu|cuda|hip)[A-Z]\w+\Z",  # the GPU's driver
    r"\w+_data: .*compile_id=",  # torch.compile
)

# Eager JAX compiles one small function per op, and these share their names across a program.
# They are NumPy's ufuncs and the following, some with a leading underscore.
_EAGER_JAX_OP = re.compile(
    r"dot|dot_general|einsum|broadcast_(in_dim|arrays)|convert_element_type|integer_pow|reshape"
    r"|squeeze|transpose|concatenate|(un)?stack|iota|copy|(multi_)?slice|gather|scatter(_|-|\Z).*"
    r"|dynamic_(slice|update|index).*|select_n|reduce_\w+|mul|sub|div|neg|max|min|rsqrt|mean|sum"
    r"|var|std|clip|round|where|pad|flip|roll_\w+|ravel|moveaxis|swapaxes|take(_along_axis)?"
    r"|(nan)?arg(max|min)|(arg)?sort|cum(sum|prod)(_with_promotion)?|linspace|tri[lu]|diag|norm"
    r"|outer|isclose|allclose|nan_to_num|median|average|one_hot|(log_)?(softmax|sigmoid)"
    r"|(leaky_)?relu6?|[cs]?elu|silu|softplus|(threefry|philox)\w+|random_(split|fold_in|bits|seed"
    r"|wrap|unwrap)|(truncated_)?normal(_real)?|uniform|bernoulli|randint|shuffle|gumbel|gamma"
)


def is_eager_op(function: str) -> bool:
    """Whether a function that JAX compiled is one of its own ops, run outside jit.

    >>> is_eager_op("_where"), is_eager_op("tanh"), is_eager_op("train_step")
    (True, True, False)
    """
    name = function.removeprefix("_")
    return bool(_EAGER_JAX_OP.fullmatch(name)) or isinstance(vars(np).get(name), np.ufunc)


def is_eager_call(event: str) -> bool:
    """Whether an event's name is that of a call of one of JAX's own ops."""
    return is_eager_op(function_name(event))


def is_input_name(annotation: str) -> bool:
    """Whether an annotation's name says that it loads input.

    >>> [is_input_name(name) for name in ("getNextBatch", "train_batch", "load_checkpoint")]
    [True, False, False]
    """
    words = {word.lower() for word in re.findall(r"[A-Z]?[a-z0-9]+|[A-Z]+(?![a-z])", annotation)}
    # "train_batch" trains on one, and "train_dataloader_next" fetches one.
    if words & {"train", "training", "eval", "process"} and words & INPUT_WORDS <= {"batch"}:
        return False
    return bool(words & INPUT_WORDS) and not words & MODEL_WORDS


def is_jax_call(event: str) -> bool:
    """Whether an event's name is that of a call of a jitted function."""
    return event.startswith(_JAX_CALL_PREFIX)


def function_name(event: str) -> str:
    """Return the function in the name of a call's event.

    >>> function_name("PjitFunction(train_step)"), function_name("train_step")
    ('train_step', 'train_step')
    """
    if is_jax_call(event):
        return event[len(_JAX_CALL_PREFIX) : -1]
    return event
