"""Decide what each event is. What the frameworks call their events is known here."""

import re

import numpy as np

from . import _labels
from ._planes import HOST
from ._raw import Array, Raw
from ._split_events import join_split_events
from ._trace import Kind, Trace

_TF_OP = r"[A-Za-z0-9_.][\w./>-]*:[A-Z_]\w*\Z"
INPUT = r"enumerate\(DataLoader\)|IteratorGetNext\w*Op::DoCompute"
_COLLECTIVE = (
    r"%?(all[-_](reduce|gather|to[-_]all)|reduce[-_]scatter|collective[-_]|ragged[-_]all"
    r"|(send|recv)(-done)?\b|psum|pmean|ppermute)|nccl.*Kernel|rccl|mscclKernel|gloo:"
    r"|[^:]*:(Collective(Reduce|Gather|Bcast|AllToAll)|Nccl)"
)
_COLLECTIVE_CATEGORIES = (
    "all-reduce",
    "all-gather",
    "all-to-all",
    "reduce-scatter",
    "all-reduce-scatter fusion",
    "collective-permute",
)
_MEMORY = r".*(Memcpy|Sync)|Memset|dma|%?(copy-(start|done)|infeed|outfeed)"
_CONTROL = r"%?(while|conditional|call)(\.\d+)?( |\Z)"
_CALL = r"PjitFunction\(|Torch-Compiled Region"
_COMPILE = (
    r"backend_compile|lower_sharding_computation|trace_to_jaxpr_dynamic|\w+Compiler::RunBackend"
    r"|tf\.function-graph_building|.* \(dynamo_timed\)\Z|(dynamo|entire_frame_compile)\Z"
)
_READ = (
    r"np\.asarray\(jax\.Array\)|ArrayImpl\._value|\w+Buffer::ToLiteral"
    r"|aten::(item|_local_scalar_dense|is_nonzero)\Z|" + re.escape(_labels.READ)
)
_WAIT = (
    r"\w+Buffer::Await|.*Block(Host)?UntilReady|\$\S+ block_until_ready\Z|WaitReady"
    r"|(cuda|hip|cu)(Device|Stream|Event|Ctx)Synchronize|" + re.escape(_labels.WAIT)
)
# What the frameworks emit on the program's own threads, outside any other event of theirs.
_RUNTIME = (
    r".*\w::[\w~]|end: |trainrig\.|(Batched)?(DevicePut|CopyToDevice)|batched_(copy|device)_"
    r"|shard_args?\Z|ParseArguments|ExecuteReplicated|trace_to_jaxpr|PJRT_|JaxCompiledFunction"
    r"|ArrayImpl\.|TFE_|TF_|Eager(Execute|Local|Kernel|Copy)|ValidateInputTypeAndPlacement"
    r"|(convert_to_tensor|tf\.constant|FunctionRun|SessionRun|DeleteIterator|pjit_call)\Z"
    r"|Wait for \w+ holds\Z|Memory(A|Dea)llocation\Z"
    r"|Memcpy[HDP]2[HDP]|(cu|cuda|hip)[A-Z]\w+\Z|\w+_data: .*compile_id="
)
_TORCH_OVERHEAD = (
    r"autograd::engine|torch::autograd::|\w+Backward\d+\Z|TorchDynamo|Pregraph|AOTDispatcher"
    r"|trainrig\.|record_param_comms|c10d::|\[memory\]"
)
_TORCH_ANNOTATION = r"enumerate\(DataLoader\)|Optimizer\.\w+#"
_TORCH_RUNTIME = (
    *("cpu_op", "Operator", "cuda_runtime", "cuda_driver", "Runtime", "Trace", "overhead"),
    *("gpu_user_annotation", "cpu_instant_event", "python_function"),
)

# Eager JAX compiles one small function per op, and these share their names across a program.
# They are NumPy's ufuncs and the following, some with a leading underscore.
_JAX_OP = re.compile(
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
    name = function.removeprefix("_")
    return bool(_JAX_OP.fullmatch(name)) or isinstance(vars(np).get(name), np.ufunc)


def function_name(call: str) -> str:
    return call[len("PjitFunction(") : -1] if call.startswith("PjitFunction(") else call


def interpret(raw: Raw, path: str) -> Trace:
    trace = Trace(raw, path)
    if not len(trace):
        return trace
    on_device = _mark_device_ops(trace)
    _mark_host_events(trace, ~on_device)
    if not trace._devices:
        _mark_cpu_ops(trace, ~on_device)
    ops = trace._device >= 0
    trace._kind[ops] = Kind.COMPUTE
    if trace._devices != [HOST]:
        trace._kind[ops & trace._named(_MEMORY)] = Kind.MEMORY
    trace._kind[ops & trace._named(_CONTROL)] = Kind.CONTROL
    collective = trace._named(_COLLECTIVE) | trace._has("hlo_category", *_COLLECTIVE_CATEGORIES)
    trace._kind[ops & collective] = Kind.COMMUNICATION
    join_split_events(trace)
    if raw.escaped:
        spans = trace._of(Kind.ANNOTATION, Kind.STEP)
        for code in np.unique(trace._name[spans]).tolist():
            trace._names[code] = _labels.unescape(trace._names[code])
    return trace


def _mark_device_ops(trace: Trace) -> Array:
    """Assign the accelerators' ops to their devices, and return all events on those devices."""
    tracks = trace._raw.tracks
    devices = [re.search(r"/device:(?!CPU|CUSTOM)\S+.*", track.process) for track in tracks]
    streams = np.array([track.thread.startswith("Stream #") for track in tracks], bool)
    with_streams = {track.process for track, s in zip(tracks, streams, strict=True) if s}
    # Beside streams, "XLA Ops" is a line derived from them.
    op_lines = np.array([t.thread == "XLA Ops" and t.process not in with_streams for t in tracks])
    on_device = np.array([device is not None for device in devices], bool)
    ops = (on_device & (streams | op_lines.astype(bool)))[trace._track]
    ops &= ~trace._has("cat", "gpu_user_annotation", "overhead") & ~trace._has("stream", -1)
    used = np.unique(trace._track[ops]).tolist()
    names = {track: found[0] for track in used if (found := devices[track])}
    trace._devices = sorted(set(names.values()), key=lambda name: (len(name), name))
    table = np.full(len(tracks), -1)
    table[used] = [trace._devices.index(names[track]) for track in used]
    trace._device[ops] = table[trace._track[ops]]
    events: Array = on_device[trace._track]
    return events


def _mark_host_events(trace: Trace, host: Array) -> None:
    kind, declared = trace._kind, trace._has("declared")
    python = trace._named(r"\$") | trace._has("cat", "python_function")
    calls = trace._named(_CALL) | trace._has("tf_function_call")
    compiles = trace._named(_COMPILE)
    # XLA names the threads that it starts "pool/1234"; Kineto frames a trace in "Spans".
    elsewhere = trace._on_tracks(
        lambda track: (
            re.fullmatch(r"(?!main/|python).*/-?\d+", track.thread)
            or track.process in ("Spans", "Traces", "")
        )
    )
    runtime = trace._named(_RUNTIME) | trace._has("cat", *_TORCH_RUNTIME) | trace._has("hlo_op")
    runtime = (runtime | calls | compiles | trace._named(_READ)) & ~python & ~declared
    spans, torch = ~runtime & ~python & ~elsewhere, trace._has("cat", "user_annotation")
    spans &= trace._inside(runtime, spans) < 0
    spans |= torch & (trace._inside(compiles, torch) < 0)
    spans &= ~trace._named(r"(gloo|nccl):|\w+_data: .*compile_id=")
    spans |= declared | trace._named(_TORCH_ANNOTATION)
    kind[host & spans] = Kind.ANNOTATION
    kind[host & python & ~declared] = Kind.PYTHON
    kind[host & trace._named(_WAIT) & ~declared] = Kind.WAIT
    kind[host & trace._named(re.escape(_labels.WAIT))] = Kind.WAIT
    kind[host & trace._named(_READ)] = Kind.READ
    kind[host & calls & (~declared | trace._has("tf_function_call"))] = Kind.CALL
    kind[host & compiles & ~declared] = Kind.COMPILE
    kind[host & (trace._has("step_num") | trace._named(r"ProfilerStep#\d+\Z"))] = Kind.STEP
    # A copy to pageable host memory holds the host until the stream has drained.
    if (fetches := trace._named(r"Memcpy DtoH \((?!.*Pinned)")).any():
        correlation, _ = trace._attribute("correlation")
        kind[host & np.isin(correlation, correlation[fetches & (correlation >= 0)])] = Kind.READ


def _mark_cpu_ops(trace: Trace, host: Array) -> None:
    """With no accelerator in the trace, the ops that ran on the host are the device's work."""
    torch = trace._has("cat", "cpu_op", "Operator") & ~trace._named(_TORCH_OVERHEAD)
    unclaimed = trace._of(Kind.RUNTIME)
    tensorflow = trace._named(_TF_OP) & ~trace._named(
        r".*:(__inference|\w*PartitionedCall|_?Xla(Run|Launch|Compile)|\w*IteratorGetNext"
        r"|(Stateless)?(While|If)\Z|_Recv|_Send|\w*PyFunc)"
    )
    ops = (torch | tensorflow | trace._named("gloo:") | trace._has("hlo_op")) & unclaimed
    # Inductor's CPU kernels leave no events, so the region stands for them.
    ops |= trace._named("Torch-Compiled Region")
    ops &= host & ~trace._on_tracks(lambda track: track.thread.startswith("tf_data"))
    ops &= trace._inside(trace._of(Kind.COMPILE, Kind.READ) | trace._named(INPUT), ops) < 0
    # TensorFlow leaves no op event for most eager ops, only that of their execution.
    eager = host & trace._named(r"EagerLocalExecute: (?!__inference|_EagerConst|\w*Iterator)")
    eager &= trace._inside(trace._of(Kind.COMPILE), eager) < 0
    around = trace._inside(eager, ops)[ops]
    eager[around[around >= 0]] = False
    ops |= eager
    # An op that stops to compile, as a region with a graph break does, is not computing.
    paused = trace._of(Kind.COMPILE)
    while paused.any():
        around = trace._inside(ops, paused)[paused]
        paused[:] = False
        paused[around[around >= 0]] = True
        ops &= ~paused
    if ops.any():
        trace._devices = [HOST]
        trace._device[ops] = 0
