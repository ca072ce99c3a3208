"""Suggests a cure where a fault has a well-known cause.

A wrong cure is worse than none, so an op's name is never enough. Each rule also looks at the
evidence, which is mostly the *operands*: the numbers from which a pointwise op made its first bad
element.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .._core import torch_private
from .elements import first_bad_index
from .locations import Location
from .ops import Op

MASKED_ROW = (
    "let every row attend to at least one position, or mask with torch.finfo(dtype).min in "
    "place of -inf; look for an empty or left-padded sequence"
)

_ROUNDING = 0.02  # how far rounding may take a value out of a domain, in bfloat16
_LOGARITHMS = ("log", "log2", "log10")
_DIVISIONS = ("div", "addcdiv", "reciprocal")
# Ops that reach Inf only when their true result is too large, and have no pole.
_GROWING_OPS = (
    *("add", "sub", "mul", "addcmul", "lerp", "sum", "cumsum", "prod", "index_add", "index_put"),
    *("mm", "bmm", "addmm", "baddbmm", "mv", "dot", "convolution", "convolution_backward"),
    *("linalg_vector_norm", "norm", "var", "std", "mean", "mse_loss", "to_copy", "copy"),
)


@dataclass
class Evidence:
    """The first bad element that an op made out of finite ones."""

    op: Op
    name: str  # of the op that ran, which in a backward pass is part of a derivative
    location: Location
    dtype: torch.dtype
    result: float
    operands: list[float | None]  # empty unless the op is pointwise; None if overwritten

    @property
    def argument(self) -> float:
        """The first operand, or NaN, which passes no test, if it is not known."""
        if not self.operands or self.operands[0] is None:
            return math.nan
        return self.operands[0]

    @property
    def divides_by_zero(self) -> bool:
        if self.name == "pow":
            exponent = self.operands[-1] if self.operands else None
            return self.argument == 0 and exponent is not None and exponent < 0
        if self.name in (*_DIVISIONS, "rsqrt"):
            return bool(self.operands) and self.operands[-1] == 0
        return False

    @property
    def overflows(self) -> bool:
        if not math.isinf(self.result):
            return False
        if self.name == "pow":
            return not self.divides_by_zero and self.argument != 0
        return self.name in _GROWING_OPS


def evidence_of(op: Op, location: Location, output: Tensor, bad: Tensor | None) -> Evidence:
    """Look at the values that `op` made bad by itself in `output`.

    `bad` marks them, or is None if all bad values there are the op's own.
    """
    index = first_bad_index(output, bad)
    return Evidence(
        op=op,
        name=torch_private.plain_name(op.name),
        location=location,
        dtype=output.dtype,
        result=float(output[index]),
        operands=op.operands_at(output, index),
    )


def suggest(evidence: Evidence) -> str | None:
    """Return a cure, if the cause is a known one."""
    phase = evidence.location.phase
    if phase == "backward":
        rules = [_infinite_slope, _float16_overflow]
    elif phase in ("optimizer", "communication"):
        rules = [_epsilon_in_float16, _float16_overflow]
    else:
        rules = [_nothing_to_average, _outside_domain, _zero_divisor, _exp, _float16_overflow]
    return next(filter(None, (rule(evidence) for rule in rules)), None)


def _nothing_to_average(evidence: Evidence) -> str | None:
    op, name = evidence.op, evidence.name
    if name in ("nll_loss_forward", "nll_loss2d_forward"):
        if (op.argument("target") == op.argument("ignore_index")).all():
            return (
                "every label is the ignore_index, so the loss is a mean over nothing; drop such "
                "batches, and check that truncation has not cut off all the labels"
            )
    elif name in ("mean", "mse_loss", "binary_cross_entropy_with_logits"):
        if op.tensors[0].numel() == 0:
            return "this is the mean of an empty selection; use sum() / max(count, 1)"
    elif name in ("var", "std", "var_mean", "std_mean") and math.isnan(evidence.result):
        subject = op.tensors[0]
        dims = op.argument("dim") or range(subject.dim())
        if math.prod(subject.shape[dim] for dim in dims) == 1:
            return "the sample variance of one value is 0 / 0; pass correction=0"
    elif name == "ctc_loss" and evidence.result == math.inf:
        return "a target is too long for its input; drop it, or pass zero_infinity=True"
    return None


def _outside_domain(evidence: Evidence) -> str | None:
    name, argument = evidence.name, evidence.argument
    if name in _LOGARITHMS and argument == 0:
        return (
            "this is the log of zero; use log_softmax or logsigmoid on the logits, or "
            "clamp(min=eps) before the log"
        )
    # Further out, the input is wrong, and a clamp would only hide that.
    if name in (*_LOGARITHMS, "sqrt", "rsqrt") and -_ROUNDING < argument < 0:
        return f"{name} got {argument:.3g}, which looks like rounding; clamp(min=eps) its input"
    if name in ("acos", "asin") and 1 < abs(argument) < 1 + _ROUNDING:
        return f"{name} got {argument:.9g}; clamp its input to [-1 + eps, 1 - eps]"
    if name == "atanh" and 1 <= abs(argument) < 1 + _ROUNDING:
        return f"atanh got {argument:.9g}; clamp its input to [-1 + eps, 1 - eps]"
    return None


def _zero_divisor(evidence: Evidence) -> str | None:
    if not evidence.divides_by_zero:
        return None
    cure = (
        "the divisor is zero; if it counts the tokens of an empty mask, clamp(min=1) it, and if "
        "it is a norm or a deviation, add an eps"
    )
    if evidence.dtype == torch.float16:
        cure += " of at least 1e-7, since float16 rounds 1e-8 to zero"
    return cure


def _exp(evidence: Evidence) -> str | None:
    if evidence.name in ("exp", "expm1", "exp2") and evidence.result == math.inf:
        return (
            "exp overflowed; use softmax, logsumexp, softplus or sigmoid, which cannot, or "
            "clamp(max=...) its input"
        )
    return None


def _infinite_slope(evidence: Evidence) -> str | None:
    if not evidence.divides_by_zero:
        return None
    forward_op = torch_private.plain_name(evidence.location.op)
    if forward_op in ("sqrt", "pow", "rsqrt", *_LOGARITHMS):
        return (
            f"the slope of {forward_op} is infinite at zero; add an eps to its input, since "
            "masking its result comes too late"
        )
    if forward_op in ("acos", "asin"):
        return f"the slope of {forward_op} is infinite at 1 and -1; clamp to [-1 + eps, 1 - eps]"
    return None


def _epsilon_in_float16(evidence: Evidence) -> str | None:
    epsilon = evidence.location.epsilon
    if evidence.dtype != torch.float16 or epsilon is None or not evidence.divides_by_zero:
        return None
    if torch.tensor(epsilon, dtype=torch.float16, device="cpu") != 0:
        return None
    return (
        f"the optimizer's eps of {epsilon:g} is zero in float16; keep the weights in float32 and "
        "use autocast, or pass eps=1e-4"
    )


def _float16_overflow(evidence: Evidence) -> str | None:
    has_small_divisor = evidence.name == "div" and bool(evidence.operands and evidence.operands[-1])
    if evidence.dtype != torch.float16 or not (evidence.overflows or has_small_divisor):
        return None
    cures = {
        "backward": "lower the loss scale, or use bfloat16",
        "optimizer": "keep the weights in float32 and use autocast",
        "communication": "send the gradients in bfloat16 or float32",
    }
    cure = cures.get(evidence.location.phase, "use bfloat16, or run this part in float32")
    return f"float16 ends at 65504; {cure}"
