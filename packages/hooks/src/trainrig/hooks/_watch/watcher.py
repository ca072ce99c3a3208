"""`watch`: hooks that are cheap enough to leave on, in eager and in compiled code."""

import threading
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.compiler import is_compiling

from .._core import torch_private
from .._core.attachment import Attachment, Hook, SharedSetting, Site, register
from .._core.nested import tensors, tensors_among
from .._core.patterns import Pattern, named_modules, select
from .._find_nan.locations import backward_calls
from .._health.report import DTYPES, Health
from .._health.sampler import Sampler
from .codes import INPUT_GRAD, MOST_MODULES, OUTPUT, OUTPUT_GRAD, OUTSIDE, WEIGHT_GRAD, code_of
from .compiled import Mailbox, Sender
from .event_log import EventLog
from .verdict import raise_if_bad

_compiler_sees_hooks = SharedSetting(torch_private.guarding_on_hooks)
_LOSS_CODES = [code_of(OUTSIDE, OUTPUT)]


class _Probe:
    """The one hook on a tensor's gradient, with a code for each module that returns or takes it."""

    __slots__ = ("codes", "version", "watch")
    __torch_unserializable__ = True
    watch: "Watch"
    codes: list[int]
    version: int  # of the tensor when it was last reduced

    def __call__(self, gradient: Tensor | None) -> None:
        if gradient is not None and not (watch := self.watch)._removed:
            if torch_private.backward_id() != watch._backward:
                watch._begin_backward()
            if watch._mail_version:
                watch._log.collect_mail()
            watch._log.record(gradient, self.codes, True)


class _ModuleHook(Hook, Sender):
    def __init__(self, watch: "Watch", number: int, depth: int) -> None:
        super().__init__(watch._log.mailbox, code_of(number, OUTPUT), depth)
        self.watch, self.number = watch, number
        self.is_root = number == 0
        self.output_codes = [self.code]
        self.output_grad_code = code_of(number, OUTPUT_GRAD)
        self.input_grad_code = code_of(number, INPUT_GRAD)

    def __call__(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if not is_compiling():
            self.watch._on_call(self, args, kwargs, output)
        elif not torch.compiler.is_exporting():
            Sender.send(self, args, kwargs, output)  # self.send would add guards for each hook


# Where the model itself is not being traced, a hook would otherwise become a graph of its own.
torch_private.never_compile_alone(_ModuleHook.__call__.__code__)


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
        self._log = EventLog(Mailbox(list(modules.values()), next(devices, torch.device("cpu"))))
        self._mail_version = 0
        self._backward = -1
        self._thread = threading.get_ident()  # that runs the steps
        self._in_step = False
        self._weights: set[int] = set()
        self._install(_compiler_sees_hooks, partial(self._add_hooks, list(modules.values())))

    def _add_hooks(self, modules: list[nn.Module], sites: list[Site]) -> None:
        torch_private.forget_compiled_code()
        numbers = {id(module): number for number, module in reversed(list(enumerate(modules)))}
        around: list[str] = []  # the name prefixes of the watched modules that enclose a site
        for site in sites:
            name = site.names[0]
            around = [prefix for prefix in around if name.startswith(prefix)]
            hook = _ModuleHook(self, numbers[id(site.module)], len(around))
            around.append(name and f"{name}.")
            self._handles.append(register(site.module, hook, before=False))
        inside = {id(module) for site in self._sites for module in site.module.modules()}
        for number, module in enumerate(modules):
            if id(module) in inside:
                self._add_weights(module, number)
                if any(hasattr(p, "to_local") for p in module.parameters(recurse=False)):
                    self._handles.append(register(module, _UnshardHook(self, number), before=True))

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
        seen, self._mail_version = (
            self._mail_version,
            torch_private.version(self._log.mailbox.forward),
        )
        return seen != self._mail_version

    def _on_call(self, hook: _ModuleHook, args: Any, kwargs: Any, output: Any) -> None:
        if torch_private.transforming() or torch_private.tracing():
            return
        outputs = (output,) if type(output) is Tensor else tensors(output)
        first_run = torch_private.backward_id() == -1  # and not a checkpoint's second
        if first_run:
            if not self._in_step:
                self._begin_step(hook)
            elif self._has_new_mail():
                self._log.collect_mail()
            self._in_step = not hook.is_root
        for tensor in outputs:
            if self._sampler.active:
                self._sampler.on_output(hook.number, tensor)
            probe = tensor.requires_grad and self._expect_gradient(tensor, hook.output_grad_code)
            if probe:
                seen, probe.version = probe.version, torch_private.version(tensor)
                if seen == probe.version and not tensor.is_leaf:  # as a child returned it
                    continue
            if first_run:
                self._log.record(tensor, hook.output_codes, False)
        simple = not kwargs and len(args) == 1 and type(args[0]) is Tensor
        for tensor in args if simple else tensors_among((*args, *kwargs.values())):
            if tensor.requires_grad and tensor is not output:
                self._expect_gradient(tensor, hook.input_grad_code)

    def _begin_step(self, hook: _ModuleHook) -> None:
        self._log.next_step()
        self._thread = threading.get_ident()
        # The "eager" backend leaves no sign of having run, except that no layer's hook was called.
        alone = hook.is_root and len(self._sites) > 1
        compiled = self._has_new_mail() or (alone and torch_private.compiled_something())
        if compiled:
            self._log.collect_mail()
        self._sampler.begin_step(self._weights, possible=not compiled)

    def _expect_gradient(self, tensor: Tensor, code: int) -> _Probe | None:
        if not tensor.is_leaf:
            hooks = torch_private.gradient_hooks(tensor)
        elif isinstance(tensor, nn.Parameter) or not torch.is_grad_enabled():
            return None
        else:  # A hook on a leaf would stay forever, but its node goes with the graph.
            node: Any = torch.autograd.graph.get_gradient_edge(tensor).node
            if self not in (hooks := node.metadata):
                node.register_prehook(lambda gradients: hooks[self](gradients[0]))
        probe: _Probe | None = hooks.get(self)
        if probe is None:
            probe = hooks[self] = _Probe()  # without an __init__, which would double the cost
            probe.watch, probe.codes, probe.version = self, [code], -1
        elif code not in probe.codes:
            probe.codes.append(code)
        return probe

    def _begin_backward(self) -> None:
        """Record the loss, after what compiled code left of the forward pass."""
        self._backward = torch_private.backward_id()
        if self._backward == -1:  # FSDP2 calls the hooks of sharded weights itself
            return
        calls = backward_calls(self._thread)
        before_loss = self._log.reserve_tick()
        for root in torch_private.backward_ends(calls[-1])[0] if calls else ():
            if root.numel() == 1:
                self._log.record(root, _LOSS_CODES, True)
        if self._has_new_mail() or torch_private.compiled_something():
            self._log.collect_mail(before_loss)
        if len(calls) <= 1:  # and not a checkpoint's inner pass
            torch_private.after_backward(self._end_backward)

    def _on_weight_gradient(self, number: int, codes: list[int], weight: Tensor) -> None:
        if torch_private.backward_id() != self._backward:
            self._begin_backward()
        if not (log := self._log).mail_tick:
            # A compiled graph's weight gradients arrive after all that happened inside it.
            log.mail_tick = log.reserve_tick()
        self._in_step = False
        if (gradient := weight.grad) is not None:
            log.record(gradient, codes, True)
            if id(weight) in self._sampler.weights_left and not hasattr(gradient, "to_local"):
                self._sampler.on_weight_gradient(number, weight, gradient)

    def _end_backward(self) -> None:
        self._has_new_mail()
        self._log.collect_mail()
        self._log.next_step()

    def _unfired(self) -> list[str]:
        """Name modules only if none ran: a quiet part is covered by the module around it."""
        compiled_calls = torch_private.version(self._log.mailbox.forward)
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
    trainrig.hooks._watch.verdict.NonFiniteError: NaN in the output of 1 (forward pass); ...
    """
    return Watch(model, pattern, health_every)
