"""`watch`: hooks that are cheap enough to leave on, in eager and in compiled code."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.compiler import is_compiling

from . import _private
from ._alarm import raise_if_bad
from ._attachment import Attachment, Hook, SharedSetting, register
from ._events import (
    INPUT_GRAD,
    MOST_MODULES,
    OUTPUT,
    OUTPUT_GRAD,
    WEIGHT_GRAD,
    EventLog,
    Mailbox,
    code_of,
)
from ._health import DTYPES, Health
from ._nested import tensors
from ._patterns import Pattern, named_modules, select
from ._sampler import Sampler
from ._values import REDUCIBLE, floats, widened

_compiler_sees_hooks = SharedSetting(_private.guarding_on_hooks)


def _is_simple(tensor: Tensor) -> bool:
    """Tell whether a gradient like `tensor` can be reduced as it is, without communication."""
    plain = tensor.layout == torch.strided and not hasattr(tensor, "to_local")
    return plain and tensor.dtype in REDUCIBLE and tensor.numel() > 0


class _Probe(list[int]):
    """The one hook on a tensor's gradient, with a code for each module that returns or takes it."""

    __slots__ = ("watch",)
    __torch_unserializable__ = True
    watch: "Watch"

    def __call__(self, gradient: Tensor | None) -> None:
        if gradient is not None and not (watch := self.watch)._removed:
            if watch._mail_version:
                watch._log.collect_mail()
            watch._log.record(gradient, self, True)


class _ModuleHook(Hook):
    def __init__(self, watch: "Watch", number: int, mailbox: Mailbox) -> None:
        self.watch, self.number, self.mailbox = watch, number, mailbox
        self.is_root = number == 0
        self.output_codes = [code_of(number, OUTPUT)]
        self.output_grad_code = code_of(number, OUTPUT_GRAD)
        self.input_grad_code = code_of(number, INPUT_GRAD)
        # As a tensor, so that blocks which are compiled one by one can share a graph.
        self.code = mailbox.forward.new_tensor(code_of(number, OUTPUT))

    def __call__(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if not is_compiling():
            self.watch._on_call(self, args, kwargs, output)
        elif not torch.compiler.is_exporting():
            self._trace(tensors((args, kwargs)), tensors(output))

    def _trace(self, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        for tensor in outputs:
            if (values := floats(tensor)) is not None:
                self.mailbox.on_output(widened(values), self.code)
        if not torch.is_grad_enabled():
            return
        inputs = [tensor for tensor in inputs if not any(tensor is t for t in outputs)]
        for role, group in (OUTPUT_GRAD, outputs), (INPUT_GRAD, inputs):
            always = self.is_root or role == INPUT_GRAD
            for tensor in group:
                if tensor.requires_grad and _is_simple(tensor):
                    self.mailbox.on_gradient(tensor, self.code, role, always=always)


# Where the model itself is not being traced, a hook would otherwise become a graph of its own.
_private.never_compile_alone(_ModuleHook.__call__.__code__)


class _UnshardHook(Hook):
    """Finds FSDP2's full weights, whose gradients are this rank's own, not yet the average."""

    def __init__(self, watch: "Watch", number: int) -> None:
        self.watch, self.number = watch, number

    def __call__(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if not is_compiling():
            self.watch._add_weights(module, self.number)


class Watch(Attachment):
    """Watches outputs and gradients until it is removed. See `watch`."""

    def __init__(self, model: nn.Module, pattern: Pattern, health_every: int) -> None:
        self._sampler = Sampler(health_every)
        super().__init__(select(model, pattern))
        modules = named_modules(model)
        if len(modules) > MOST_MODULES:
            raise ValueError(f"cannot watch {len(modules)} modules; pass a part of the model")
        self._names = list(modules)
        devices = (t.device for t in (*model.parameters(), *model.buffers()) if not t.is_meta)
        self._log = EventLog(next(devices, torch.device("cpu")))
        self._mail_version = 0
        self._backward = -1
        self._in_step = False
        self._weights: set[int] = set()
        self._install(modules)

    def _install(self, modules: dict[str, nn.Module]) -> None:
        numbers = {id(module): i for i, module in reversed(list(enumerate(modules.values())))}
        with self._installing() as sites:
            self._cleanup.enter_context(_compiler_sees_hooks())
            _private.forget_compiled_code()
            for site in sites:
                hook = _ModuleHook(self, numbers[id(site.module)], self._log.mailbox)
                self._handles.append(register(site.module, hook, before=False))
            inside = {id(module) for site in self._sites for module in site.module.modules()}
            for number, module in enumerate(modules.values()):
                if id(module) in inside:
                    self._add_weights(module, number)
                    if any(hasattr(p, "to_local") for p in module.parameters(recurse=False)):
                        unshard = _UnshardHook(self, number)
                        self._handles.append(register(module, unshard, before=True))

    def _add_weights(self, module: nn.Module, number: int) -> None:
        for weight in module.parameters(recurse=False):
            if nn.parameter.is_lazy(weight) or id(weight) in self._weights or not weight.is_leaf:
                continue
            if (weight.is_floating_point() or weight.is_complex()) and not weight.is_inference():
                self._weights.add(id(weight))
                hook = partial(self._on_weight_gradient, number, [code_of(number, WEIGHT_GRAD)])
                trained = weight.requires_grad  # a frozen weight may be thawed later
                weight.requires_grad_(True)
                self._handles.append(weight.register_post_accumulate_grad_hook(hook))
                weight.requires_grad_(trained)

    def _has_new_mail(self) -> bool:
        """Tell whether compiled code has run since we last asked."""
        seen, self._mail_version = self._mail_version, _private.version(self._log.mailbox.forward)
        return seen != self._mail_version

    def _on_call(self, hook: _ModuleHook, args: Any, kwargs: Any, output: Any) -> None:
        if _private.transforming() or _private.tracing():
            return
        outputs = (output,) if type(output) is Tensor else tensors(output)
        if _private.backward_id() == -1:  # and not a checkpoint's second run
            if not self._in_step:
                self._begin_step(hook)
            elif self._has_new_mail():
                self._log.collect_mail()
            self._in_step = not hook.is_root
            for tensor in outputs:
                self._log.record(tensor, hook.output_codes, False)
        for tensor in outputs:
            if self._sampler.active:
                self._sampler.on_output(hook.number, tensor)
            if tensor.requires_grad:
                self._expect_gradient(tensor, hook.output_grad_code)
        simple = not kwargs and len(args) == 1 and type(args[0]) is Tensor
        for tensor in args if simple else tensors((args, kwargs)):
            if tensor.requires_grad and tensor is not output:
                self._expect_gradient(tensor, hook.input_grad_code)

    def _begin_step(self, hook: _ModuleHook) -> None:
        self._log.next_step()
        # The "eager" backend leaves no sign of having run, except that no layer's hook was called.
        alone = hook.is_root and len(self._sites) > 1
        compiled = self._has_new_mail() or (alone and _private.compiled_something())
        if compiled:
            self._log.collect_mail()
        self._sampler.begin_step(self._weights, possible=not compiled)

    def _expect_gradient(self, tensor: Tensor, code: int) -> None:
        if not tensor.is_leaf:
            hooks = _private.gradient_hooks(tensor)
        elif isinstance(tensor, nn.Parameter) or not torch.is_grad_enabled():
            return
        else:  # A hook on a leaf would stay forever, but its node goes with the graph.
            node: Any = torch.autograd.graph.get_gradient_edge(tensor).node
            if self not in (hooks := node.metadata):
                node.register_prehook(lambda gradients: hooks[self](gradients[0]))
        if (probe := hooks.get(self)) is None:
            probe = hooks[self] = _Probe((code,))
            probe.watch = self
        elif code not in probe:
            probe.append(code)

    def _on_weight_gradient(self, number: int, codes: list[int], weight: Tensor) -> None:
        if (backward := _private.backward_id()) != self._backward:
            self._backward = backward
            self._in_step = False
            if backward != -1:
                # A compiled graph's weight gradients arrive after all that happened inside it.
                _private.after_backward(partial(self._end_backward, self._log.reserve_mail()))
        if (gradient := weight.grad) is not None:
            self._log.record(gradient, codes, True)
            if id(weight) in self._sampler.weights_left and not hasattr(gradient, "to_local"):
                self._sampler.on_weight_gradient(number, weight, gradient)

    def _end_backward(self, tick: int) -> None:
        self._has_new_mail()
        self._log.collect_mail(tick)
        self._log.next_step()

    def _unfired(self) -> list[str]:
        """Name modules only if none ran: a quiet part is covered by the module around it."""
        compiled_calls = _private.version(self._log.mailbox.forward)
        ran = self._sampler.steps or compiled_calls or self._backward != -1
        return [] if ran else super()._unfired()

    def check(self, *, group: "dist.ProcessGroup | None" = None, local: bool = False) -> None:
        """Raise `NonFiniteError` for the first NaN or Inf since the last check. One sync.

        Once `torch.distributed` is initialised, every rank of `group` must call this, and all
        raise the same error. With `local=True`, a rank checks itself alone.
        """
        self._in_step = False
        self._has_new_mail()
        collective = not local and dist.is_available() and dist.is_initialized()
        raise_if_bad(self._log, self._names, group, collective=collective)

    def health(self, dtype: torch.dtype = torch.float16) -> Health:
        """Tell how the values of the latest sampled step would fare in `dtype`."""
        if dtype not in DTYPES:
            raise ValueError(f"expected one of {', '.join(map(str, DTYPES))}, got {dtype!r}")
        return Health(self._sampler.on_host(self._names), dtype, self._sampler.sampled_step)


def watch(model: nn.Module, pattern: Pattern = "*", *, health_every: int = 200) -> Watch:
    """Watch the outputs and gradients of the matching modules for NaN and Inf.

    Each tensor costs one reduction, which stays on the device until `check()`. The first step, and
    then one in `health_every`, also takes the histograms for `health()`.

    >>> model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    >>> with watch(model) as watcher:
    ...     _ = nn.init.constant_(model[1].bias, torch.nan)
    ...     model(torch.ones(2)).sum().backward()
    ...     watcher.check()
    Traceback (most recent call last):
    trainrig.hooks._alarm.NonFiniteError: NaN in the output of 1 (forward pass); ...
    """
    return Watch(model, pattern, health_every)
