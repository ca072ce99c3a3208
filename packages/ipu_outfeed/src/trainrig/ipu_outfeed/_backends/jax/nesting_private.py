"""Keeps enqueues exact inside loops, branches and checkpoints that JAX transforms.

JAX's rules for those take liberties with effects. Importing this module wraps each such rule, and
a wrapper passes straight through unless the code at hand enqueues.

- Differentiating a scan *hoists* what does not depend on the loop out of it (jax-ml/jax#16637),
  so five steps would give one entry. We pin whatever enqueues to the loop.
- Differentiating a `while_loop` or a checkpoint runs its code twice. We take the enqueues out of
  the second copy.
- Under `vmap`, a mapped condition makes every lane run what any lane does. We refuse that.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
from jax._src import ad_checkpoint
from jax._src.interpreters import ad, batching, partial_eval
from jax._src.lax.control_flow import loops
from jax.extend.core import ClosedJaxpr, Jaxpr, Primitive, jaxpr_as_fun, jaxprs_in_params
from jax.extend.core.primitives import cond_p, custom_jvp_call_p, custom_vjp_call_p, scan_p, while_p

from ..._core import frameworks
from ..._core.frameworks import JAX
from ..._core.routes import Route
from ..._core.stack import Functions
from .private import EFFECT, PLACEHOLDER, Remat3, find_enqueues, outfeed_p, replay

Rule = Callable[..., Any]


def _enqueues(params: dict[str, Any]) -> bool:
    """Whether any of the code among a primitive's parameters enqueues."""
    return any(EFFECT in jaxpr.effects for jaxpr in jaxprs_in_params(params))


def _wrap_rule(table: Any, primitive: Any, wrapper: Rule) -> None:
    """Have JAX call `wrapper(rule, ...)` in place of the primitive's rule, if it has one."""
    if primitive in table:
        table[primitive] = functools.partial(wrapper, table[primitive])


def _wrap_function(owner: Any, name: str, wrapper: Rule) -> bool:
    """The same for a function or method. Return whether this JAX has it."""
    function = getattr(owner, name, None)
    if function is None:
        return False

    @functools.wraps(function)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(function, *args, **kwargs)

    setattr(owner, name, wrapped)
    return True


# Hoisting

# Stands for the equation in its parameter while a scan's body is searched for work to hoist.
_pinned_p = Primitive("pinned")
_pinned_p.multiple_results = True
# The route of the enqueues that `_scans_keep_enqueues` traces. They are never run.
_SELF_CHECK = cast(Route, "self-check")
# The rule for a scan under `jax.checkpoint`, which hoists by itself.
_SCAN_UNDER_REMAT = Functions.of(partial_eval.partial_eval_jaxpr_custom_rules.get(scan_p))


def _pin(body: Any) -> Any:
    """Return a scan's body with a stand-in for each equation that enqueues, at any depth."""
    eqns = []
    for eqn in body.jaxpr.eqns:
        if EFFECT in eqn.effects:
            eqn = eqn.replace(primitive=_pinned_p, params={"eqn": eqn})
        eqns.append(eqn)
    return body.replace(jaxpr=body.jaxpr.replace(eqns=eqns))


def _stay_in_loop(trace: Any, *operands: Any, eqn: Any) -> Any:
    """Leave the whole of a pinned equation in the loop, by having its operands count as unknown."""
    if eqn.primitive is outfeed_p:
        unknown = list(map(trace.instantiate_const, operands))
        return trace.default_process_primitive(outfeed_p, unknown, eqn.params)

    # Anything else goes into a `jit` with one more operand, since it may have none of its own.
    unknown = list(map(trace.instantiate_const, [trace.to_jaxpr_tracer(PLACEHOLDER), *operands]))
    jitted = jax.jit(lambda _, *args: replay(eqn, args))
    around = jax.make_jaxpr(jitted)(*[tracer.aval for tracer in unknown]).jaxpr
    (call,) = around.eqns
    results = trace.default_process_primitive(call.primitive, unknown, call.params)
    # A result that is simply one of the operands bypasses the call.
    values = dict(zip([*around.invars, *call.outvars], [*unknown, *results], strict=True))
    return [values[variable] for variable in around.outvars]


def _hoist(hoist: Rule, body: Any, *args: Any, **kwargs: Any) -> Any:
    if EFFECT in body.effects:
        body = _pin(body)
    return hoist(body, *args, **kwargs)


def _split_jaxpr(split: Rule, body: Any, *args: Any, **kwargs: Any) -> Any:
    """Many rules split a jaxpr with this function, and for one of them that is hoisting."""
    if EFFECT in body.effects:
        frame: Any = inspect.currentframe()
        if frame.f_back.f_back in _SCAN_UNDER_REMAT:  # the frame between is the wrapper's
            body = _pin(body)
    return split(body, *args, **kwargs)


def _check_scan(params: dict[str, Any]) -> None:
    """Refuse to differentiate a scan that enqueues, if JAX hoists where we do not see it.

    The functions that hoist may be absent because JAX has no need of them, as in 0.12, or because
    they have moved. A self-check tells which.
    """
    for body in jaxprs_in_params(params):
        routes = [route for route, _ in find_enqueues(body.eqns)]
        if routes and routes[0] is not _SELF_CHECK and not _scans_keep_enqueues():
            reason = "differentiating a scan moves an enqueue out of the loop"
            raise JAX.unsupported(reason, tool="enqueue in a differentiated scan")


def _differentiate_scan(rule: Rule, *args: Any, **params: Any) -> Any:
    _check_scan(params)
    return rule(*args, **params)


@functools.cache
def _scans_keep_enqueues() -> bool:
    """Trace the gradients of a scan that enqueues a constant, and see where the enqueue ends up."""

    # The constant is an argument, since `jax.ensure_compile_time_eval` would run a literal's
    # enqueue at once.
    def loop(start: Any, constant: Any) -> Any:
        def body(carry: Any, _: None) -> tuple[Any, None]:
            outfeed_p.bind(constant, route=_SELF_CHECK)
            return jax.lax.sin(carry), None

        return jax.lax.scan(body, start, length=2)[0]

    for function in (loop, jax.checkpoint(loop)):
        # With jit disabled, the scan would be unrolled. The leak checker objects to a constant.
        with jax.disable_jit(disable=False), jax.check_tracer_leaks(new_val=False):
            traced = jax.make_jaxpr(jax.grad(function))(1.0, PLACEHOLDER)
        in_the_loop = []
        for _, enclosing in find_enqueues(traced.eqns):
            in_the_loop.append(any(eqn.primitive is scan_p for eqn in enclosing))
        if in_the_loop != [True]:
            return False
    return True


# Code that runs twice


def _silenced(code: Any) -> Any:
    """Return a jaxpr, or a parameter of a primitive, without its enqueues."""
    if isinstance(code, Jaxpr) and EFFECT in code.effects:
        eqns = [_silenced_eqn(eqn) for eqn in code.eqns if eqn.primitive is not outfeed_p]
        return code.replace(eqns=eqns, effects=code.effects - {EFFECT})
    if isinstance(code, ClosedJaxpr) and EFFECT in code.effects:
        return code.replace(jaxpr=_silenced(code.jaxpr))
    if Remat3 is not None and isinstance(code, Remat3):
        return Remat3(**_silenced_params(code.params))
    if type(code) in (tuple, list):  # such as the branches of a cond
        return type(code)(map(_silenced, code))
    return code


def _silenced_params(params: dict[str, Any]) -> dict[str, Any]:
    return {name: _silenced(value) for name, value in params.items()}


def _silenced_eqn(eqn: Any) -> Any:
    if EFFECT not in eqn.effects:
        return eqn
    if eqn.primitive in (custom_jvp_call_p, custom_vjp_call_p):
        # Its rule is traced later, and would enqueue again.
        raise NotImplementedError(
            "cannot enqueue in a function with a custom derivative that JAX runs twice, as in a "
            "differentiated while_loop or under jax_remat3; enqueue outside that function"
        )
    return eqn.replace(params=_silenced_params(eqn.params), effects=eqn.effects - {EFFECT})


def _differentiate_while(rule: Rule, primals: Any, tangents: Any, **params: Any) -> Any:
    """Run the loop once for its values and entries, and once more in silence for its tangents.

    JAX's rule makes a single loop of both, which linearising then repeats whole.
    """
    if not _enqueues(params):
        return rule(primals, tangents, **params)
    silent = _silenced_params(params)
    if any(jaxpr.effects for jaxpr in jaxprs_in_params(silent)):
        raise NotImplementedError(
            "cannot enqueue in a differentiated while_loop that has other side effects, as those "
            "would happen twice; use scan, or remove them"
        )
    results = while_p.bind(*primals, **params)
    _, result_tangents = rule(primals, tangents, **silent)
    return results, result_tangents


def _split_while_under_remat(rule: Rule, saveable: Any, unknown: Any, kept: Any, eqn: Any) -> Any:
    if EFFECT not in eqn.effects or any(unknown):
        return rule(saveable, unknown, kept, eqn)
    _, recomputed, *rest = rule(saveable, unknown, kept, _silenced_eqn(eqn))
    return eqn, recomputed, *rest


def _init_remat3(init: Rule, self: Any, jaxpr: Any, *args: Any, **kwargs: Any) -> None:
    """Declare the effect, which JAX 0.10 does not, and so would drop or move the operation."""
    init(self, jaxpr, *args, **kwargs)
    if EFFECT in jaxpr.effects:
        self.effects = frozenset({*self.effects, EFFECT})


def _transform_remat3(
    transform: Rule, policy: Any, function: Any, *args: Any, **options: Any
) -> Any:
    """Take the enqueues out of the function that will recompute the forward pass."""
    results, recompute = transform(policy, function, *args, **options)

    # In JAX 0.12 that is a function bound to a jaxpr and then to arrays, which callers take apart.
    inner: Any = getattr(recompute, "func", None)
    if any(isinstance(bound, Jaxpr) for bound in getattr(inner, "args", ())):
        silent = functools.partial(inner.func, *_silenced(inner.args))
        return results, jax.tree_util.Partial(silent, *recompute.args)

    traced = jax.make_jaxpr(recompute)(*args)
    if EFFECT not in traced.effects:
        return results, recompute
    return results, jaxpr_as_fun(_silenced(traced))


def _refuse_remat3(*_args: Any, **_params: Any) -> None:
    raise JAX.lacks("remat_transform", tool="enqueue in a differentiated checkpoint")


# Mapped conditions


def _in_mapped_control_flow(name: str) -> NotImplementedError:
    return NotImplementedError(
        f"cannot enqueue in a {name} whose condition is mapped by vmap, as every lane would "
        "report steps that only some of them take; enqueue outside it, or use lax.map"
    )


def _batch_cond(rule: Rule, axis: Any, args: Any, mapped_axes: Any, **params: Any) -> Any:
    if mapped_axes[0] is not None and _enqueues(params):  # the first operand picks the branch
        raise _in_mapped_control_flow("cond or switch")
    return rule(axis, args, mapped_axes, **params)


def _batch_while(rule: Rule, axis: Any, args: Any, mapped_axes: Any, **params: Any) -> Any:
    if _enqueues(params) and _condition_is_mapped(axis, mapped_axes, params):
        raise _in_mapped_control_flow("while_loop")
    return rule(axis, args, mapped_axes, **params)


def _condition_is_mapped(axis: Any, mapped_axes: Sequence[Any], params: dict[str, Any]) -> bool:
    """Whether a loop's condition comes to depend on the mapped axis, in any of its steps."""
    # The operands are the constants of the condition, those of the body, and then the carry.
    mapped = [mapped_axis is not None for mapped_axis in mapped_axes]
    body_start = params["cond_nconsts"]
    carry_start = body_start + params["body_nconsts"]
    of_cond, of_body = mapped[:body_start], mapped[body_start:carry_start]

    carry, before = mapped[carry_start:], None
    while carry != before:
        before = carry
        _, after = batching.batch_jaxpr(params["body_jaxpr"], axis, of_body + carry, before)
        carry = list(after)
    _, (is_mapped,) = batching.batch_jaxpr(params["cond_jaxpr"], axis, of_cond + carry, [False])
    return bool(is_mapped)


def _install() -> None:
    partial_eval.custom_partial_eval_rules[_pinned_p] = _stay_in_loop
    _wrap_function(loops, "_scan_known_hoisting", _hoist)
    _wrap_function(partial_eval, "partial_eval_jaxpr_nounits", _split_jaxpr)
    _wrap_rule(ad.primitive_linearizations, scan_p, _differentiate_scan)
    _wrap_rule(partial_eval.custom_partial_eval_rules, scan_p, _differentiate_scan)
    _wrap_rule(ad.primitive_jvps, scan_p, _differentiate_scan)

    _wrap_rule(ad.primitive_jvps, while_p, _differentiate_while)
    _wrap_rule(partial_eval.partial_eval_jaxpr_custom_rules, while_p, _split_while_under_remat)
    if Remat3 is not None:
        _wrap_function(Remat3, "__init__", _init_remat3)
    remat3_rules = frameworks.lookup("jax._src.interpreters.remat:rules")
    if not _wrap_function(ad_checkpoint, "remat_transform", _transform_remat3) and remat3_rules:
        remat3_rules[outfeed_p] = _refuse_remat3

    _wrap_rule(batching.fancy_primitive_batchers, cond_p, _batch_cond)
    _wrap_rule(batching.fancy_primitive_batchers, while_p, _batch_while)


_install()
