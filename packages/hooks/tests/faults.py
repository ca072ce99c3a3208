"""Planted faults and healthy controls for `find_nan`, shared with its benchmark.

A case is a function that returns `(model, step)`. In a fault, `# root` marks the line to blame.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from math import inf, nan

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint


@dataclass
class Fault:
    build: Callable
    op: str
    phase: str
    module: str | None

    @property
    def lineno(self):
        lines, start = inspect.getsourcelines(self.build)
        (offset,) = [i for i, line in enumerate(lines) if line.rstrip().endswith("# root")]
        return start + offset


FAULTS = {}
HEALTHY = {}


def fault(op, phase="forward", module="suspect"):
    def register(build):
        FAULTS[build.__name__] = Fault(build, op, phase, module)

    return register


def healthy(build):
    HEALTHY[build.__name__] = build


def causal():
    return torch.ones(6, 6, dtype=torch.bool).triu(1)


def padding():
    """True at the first two positions of the second sequence."""
    return torch.arange(6) < torch.tensor([[0], [2]])


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(8, 24)

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        return x + (q @ k.mT).masked_fill(causal(), -inf).softmax(-1) @ v


class Suspect(nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, x):
        return self.fn(x)


class Net(nn.Module):
    """The suspect sits between two attention layers with healthy causal masks."""

    def __init__(self, suspect, between):
        super().__init__()
        self.before, self.suspect, self.after = Attention(), suspect, Attention()
        self.head = nn.Linear(8, 3)
        self.between = between

    def forward(self, x):
        return self.head(self.after(self.between(self.suspect(self.before(x)))))


def net(fn=torch.tanh, *, between=lambda x: x, loss=lambda y: y.square().mean()):
    model = Net(fn if isinstance(fn, nn.Module) else Suspect(fn), between)
    x = torch.randn(2, 6, 8)
    return model, lambda: loss(model(x)).backward()


@fault("log")
def log_of_negative():
    return net(lambda x: x.log())  # root


@fault("log")
def log_of_zero():
    return net(lambda x: x.relu().log())  # root


@fault("exp")
def softmax_without_max():
    def fn(x):
        e = (x * 200).exp()  # root
        return e / e.sum(-1, keepdim=True)

    return net(fn)


@fault("div")
def zero_over_zero():
    return net(lambda x: x.relu() / x.relu())  # root


@fault("rsqrt")
def norm_without_epsilon():
    def fn(x):
        x = x * ~padding()[..., None]
        return x * x.square().mean(-1, keepdim=True).rsqrt()  # root

    return net(fn)


@fault("pow")
def fractional_power():
    return net(lambda x: x**1.5)  # root


@fault("acos")
def acos_out_of_range():
    return net(lambda x: torch.acos(x))  # root


@fault("mean")
def mean_of_nothing():
    return net(lambda x: x + x[x > 99].mean())  # root


@fault("mul")
def mask_times_infinity():
    return net(lambda x: (x @ x.mT + causal() * -inf).softmax(-1) @ x)  # root


@fault("_to_copy")
def float16_cast():
    def fn(x):
        small = (x * 1e5).half()  # root
        return small.float() / 1e5

    return net(fn)


@fault("bmm")
def float16_scores_under_a_mask():
    def fn(x):
        q = (x * 200).half()
        scores = q @ q.mT  # root
        return scores.masked_fill(causal(), -inf).softmax(-1).float() @ x

    return net(fn)


@fault("addmm", module="suspect.0")
def float16_autocast():
    class Autocast(nn.Sequential):
        def forward(self, x):
            with torch.autocast("cpu", torch.float16):
                return self[0](x).float()  # root

    suspect = Autocast(nn.Linear(8, 8))
    nn.init.constant_(suspect[0].weight, 3e4)
    return net(suspect)


@fault("pow")
def float16_variance():
    def fn(x):
        x = (x * 300).half()
        variance = x.pow(2).mean(-1, keepdim=True)  # root
        return (x / variance.sqrt() + variance * variance.rsqrt().detach()).float()

    return net(fn)


@fault("_to_copy")
def float8_cast():
    return net(lambda x: (x * 1e5).to(torch.float8_e5m2).float())  # root


@fault("log_")
def partial_in_place_op():
    def fn(x):
        x = x.clone()
        x[:, :2].abs_()
        x[:, 4, :3].log_()  # root
        x[:, 0] = 0
        return x

    return net(fn)


@fault("div")
def partial_write_beside_a_harmless_nan():
    def fn(x):
        out = torch.full((2, 6, 16), nan)
        out[..., :8] = x
        out[0, 3, :8] = x[0, 3] / 0  # root
        return out[..., :8]

    return net(fn)


@fault("copy_")
def assigned_constant():
    def fn(x):
        x = x.clone()
        x[0, 1, 2] = inf  # root
        return x

    return net(fn)


@fault("sqrt")
def real_nan_after_a_dropped_one():
    def fn(x):
        dropped = (-x.detach().abs()).log()
        kept = x.sqrt()  # root
        return torch.cat([dropped, kept], -1)[..., 8:]

    return net(fn)


@fault("reciprocal")
def real_inf_through_index_ops():
    def fn(x):
        table = torch.full((12, 8), nan)
        rows = x.flatten(0, 1).relu().reciprocal()  # root
        return table.index_copy(0, torch.arange(12).flip(0), rows).view_as(x)

    return net(fn)


@fault("masked_fill")
def fully_masked_row():
    def fn(x):
        scores = (x @ x.mT).masked_fill(padding()[..., None], -inf)  # root
        return scores.softmax(-1) @ x

    return net(fn)


@fault("masked_fill")
def left_padding_under_a_causal_mask():
    def fn(x):
        scores = (x @ x.mT).masked_fill(causal(), -inf)
        scores = scores.masked_fill(padding()[:, None], -inf)  # root
        return scores.softmax(-1) @ x

    return net(fn)


@fault("where")
def left_padding_before_a_causal_mask():
    def fn(x):
        scores = torch.where(padding()[:, None], -inf, x @ x.mT)  # root
        return (scores + torch.full((6, 6), -inf).triu(1)).softmax(-1) @ x

    return net(fn)


@fault("exp")
def real_inf_mixed_with_a_mask():
    def fn(x):
        mask = (~causal()).float().log()
        scores = (x @ x.mT * 20).exp()  # root
        return (scores + mask).softmax(-1) @ x

    return net(fn)


@fault("log")
def nan_through_fused_attention():
    def fn(x):
        q = x.log()[:, None]  # root
        mask = torch.zeros(6, 6).masked_fill(causal(), -inf)
        return F.scaled_dot_product_attention(q, q, q, mask)[:, 0]

    return net(fn)


@fault("sqrt", module="")
def functional_code_between_modules():
    return net(between=lambda x: x.sqrt())  # root


@fault("log", module=None)
def loss_outside_the_model():
    return net(loss=lambda y: -(y * 1e4).softmax(-1).log().mean())  # root


@fault("nll_loss_forward", module=None)
def every_label_ignored():
    labels = torch.full((12,), -100)
    return net(loss=lambda y: F.cross_entropy(y.flatten(0, 1), labels))  # root


@fault("exp")
def through_a_python_number():
    def fn(x):
        scale = (x * 200).exp().max().item()  # root
        return x * scale

    return net(fn)


@fault("log")
def caught_by_a_distribution():
    def fn(x):
        logits = x.log()  # root
        return torch.distributions.Categorical(logits=logits).probs

    return net(fn)


@fault("log")
def caught_by_a_factorisation():
    def fn(x):
        gram = x.log().mT @ x  # root
        return x @ torch.linalg.cholesky(gram)

    return net(fn)


@fault("masked_fill")
def entropy_of_masked_logits():
    def fn(x):
        logits = x.masked_fill(torch.arange(8) > 5, -inf)  # root
        return logits.softmax(-1) * logits.log_softmax(-1)

    return net(fn)


@fault("sqrt")
def where_hides_a_nan_until_backward():
    return net(lambda x: torch.where(x > 0, x.sqrt(), x))  # root


@fault("log")
def inside_a_checkpoint():
    def fn(x):
        return x.log()  # root

    return net(lambda x: checkpoint(fn, x, use_reentrant=False))


@fault("sqrt", "backward")
def sqrt_at_zero():
    return net(lambda x: (x - x.detach()).sqrt())  # root


@fault("sqrt", "backward")
def distance_to_itself():
    def fn(x):
        squares = (x[:, :, None] - x[:, None]).square().sum(-1)
        distances = squares.sqrt()  # root
        return distances.softmax(-1) @ x

    return net(fn)


@fault("acos", "backward")
def acos_at_one():
    return net(lambda x: (x * 20).tanh().acos())  # root


@fault("pow", "backward")
def power_at_zero():
    return net(lambda x: (x * (x > 0)) ** 0.3)  # root


@fault("log", "backward")
def where_hides_log_of_zero():
    return net(lambda x: torch.where(x > 0, (x * (x > 0)).log(), x))  # root


@fault("sqrt_", "backward")
def in_place_sqrt_on_a_view():
    def fn(x):
        x = x * (x > 0)
        x[:, :3].sqrt_()  # root
        return x.masked_fill(x.detach() > 99, 0)

    return net(fn)


@fault("_to_copy", "backward")
def float16_gradient_overflow():
    def fn(x):
        small = x.half()
        return small.float()  # root

    return net(fn, loss=lambda y: y.sum() * 1e7)


@fault("Ratio", "backward")
def custom_function():
    class Ratio(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient / gradient.relu()

    return net(lambda x: Ratio.apply(x))  # root


@fault("sqrt", "backward")
def backward_inside_a_reentrant_checkpoint():
    def fn(x):
        return (x * 0).sqrt()  # root

    return net(lambda x: checkpoint(fn, x, use_reentrant=True))


@fault("sqrt", "backward", module=None)
def root_mean_square_of_zero_error():
    return net(loss=lambda y: F.mse_loss(y, y.detach()).sqrt())  # root


@fault("sqrt", "backward")
def only_a_weight_gradient():
    class Scale(nn.Module):
        def __init__(self):
            super().__init__()
            self.variance = nn.Parameter(torch.zeros(8))

        def forward(self, x):
            return x + self.variance.sqrt()  # root

    return net(Scale())


@healthy
def causal_masks():
    return net()


@healthy
def additive_mask_in_a_buffer():
    class Masked(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(6))

        def forward(self, x):
            return (x @ x.mT + self.mask).softmax(-1) @ x

    return net(Masked())


@healthy
def mask_made_by_log():
    return net(lambda x: (x @ x.mT + (~causal()).float().log()).softmax(-1) @ x)


@healthy
def torch_transformer_with_padding():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    pad, x = padding().flip(1), torch.randn(2, 6, 8)
    return layer, lambda: layer(x, causal(), pad).sum().backward()


@healthy
def empty_rows_zeroed_afterwards():
    def fn(x):
        scores = (x @ x.mT).masked_fill(padding()[..., None], -inf)
        return scores.softmax(-1).masked_fill(padding()[..., None], 0) @ x

    return net(fn)


@healthy
def masked_logits_returned():
    model, x = nn.Linear(6, 6), torch.randn(6, 6)

    def step():
        logits = model(x).masked_fill(causal(), -inf)
        F.cross_entropy(logits, torch.zeros(6, dtype=torch.long)).backward()
        return logits

    return model, step


@healthy
def missing_targets():
    target = torch.randn(2, 6, 3).masked_fill(padding()[..., None], nan)
    return net(loss=lambda y: F.mse_loss(y[~target.isnan()], target[~target.isnan()]))


@healthy
def nan_overwritten_in_place():
    def fn(x):
        out = torch.full_like(x, nan)
        out[:, :3], out[:, 3:] = x[:, 3:], x[:, :3]
        return out

    return net(fn)


@healthy
def norm_at_zero():
    return net(lambda x: x + (x * 0).norm(dim=-1, keepdim=True))


@healthy
def masked_max_pooling():
    return net(lambda x: x + x.masked_fill(padding()[..., None], -inf).amax(1, keepdim=True))


@healthy
def float16_with_a_large_sum():
    return net(lambda x: x + torch.full_like(x, 6e4, dtype=torch.half).float() / 6e4)
