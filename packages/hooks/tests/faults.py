"""Planted faults and healthy controls for `find_nan`, shared with its benchmark.

A case is a function that returns `(model, step)`. In a fault, `# root` marks the line to blame.
"""

import inspect
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from math import inf, nan

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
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


def op_that_assigns(index):
    """Return the op that torch runs for `x[index] = inf`, which differs between 2.13 and 2.16."""
    x, names = torch.zeros(2), []

    class Names(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            names.append(op.overloadpacket.__name__)
            return op(*args, **(kwargs or {}))

    with Names():
        x[index] = inf
    return names[-1]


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


@fault(op_that_assigns(0))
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


class Weighted(nn.Module):
    """A suspect with one weight, and `fn(x, weight)` for its forward."""

    def __init__(self, weight, fn):
        super().__init__()
        self.weight, self.fn = nn.Parameter(weight), fn

    def forward(self, x):
        return self.fn(x, self.weight)


@fault("exp")
def overflow_that_turns_into_zero_before_a_log():
    def fn(x):
        e = (-200 * x).exp()  # root
        return (1 / (1 + e)).log()

    return net(fn)


@fault("pow")
def float16_norm_overflow_that_zeroes_a_row():
    def fn(x):
        x = (x * 300).half()
        squares = x.pow(2)  # root
        x = x * squares.mean(-1, keepdim=True).rsqrt()
        x = x.float().flip(-1).clone().mul_(3)
        return x / x.abs().sum(-1, keepdim=True)

    return net(fn)


@fault("exp")
def overflow_that_turns_into_zero_before_a_backward_sqrt():
    def fn(x):
        scale = (x.detach() * 200).exp()  # root
        return (x.square() / (1 + scale)).sqrt()

    return net(fn)


@fault("log")
def unrelated_fault_after_an_overflow_that_turned_finite():
    def fn(x):
        gate = 1 / (1 + (-200 * x.detach()).exp())
        return (x * gate - 0.5).log()  # root

    return net(fn)


@fault("log")
def log_of_masked_probabilities():
    def fn(x):
        p = x.masked_fill(torch.arange(8) > 5, -inf).softmax(-1)
        return p * p.log()  # root

    return net(fn)


@fault("masked_fill_", module="suspect.0")
def multihead_attention_on_an_empty_sequence():
    class Attend(nn.Sequential):
        def forward(self, x):
            empty = torch.tensor([[False], [True]]).expand(2, 6)
            return self[0](x, x, x, key_padding_mask=empty)[0]  # root

    return net(Attend(nn.MultiheadAttention(8, 2, batch_first=True)))


@fault("add")
def lowest_float16_plus_a_negative_score():
    def fn(x):
        mask = padding()[..., None].half() * torch.finfo(torch.half).min
        scores = -(x @ x.mT).abs().half() - 99
        scores = scores + mask  # root
        return scores.softmax(-1).float() @ x

    return net(fn)


@fault("_to_copy")
def large_negative_mask_cast_to_float16():
    def fn(x):
        scores = (x @ x.mT).half().masked_fill(causal(), -inf)
        mask = (padding()[:, None] * -1e9).half()  # root
        return (scores + mask).softmax(-1).float() @ x

    return net(fn)


@fault("masked_fill")
def fully_masked_row_in_a_handwritten_softmax():
    def fn(x):
        scores = (x @ x.mT).masked_fill(padding()[..., None], -inf)  # root
        e = (scores - scores.amax(-1, keepdim=True)).exp()
        return e / e.sum(-1, keepdim=True) @ x

    return net(fn)


@fault("masked_fill")
def left_padding_in_a_handwritten_softmax():
    def fn(x):
        scores = (x @ x.mT).masked_fill(causal(), -inf)
        scores = scores.masked_fill(padding()[:, None], -inf)  # root
        return (scores - scores.logsumexp(-1, keepdim=True)).exp() @ x

    return net(fn)


@fault("masked_fill")
def left_padding_with_the_row_maximum_subtracted():
    def fn(x):
        scores = (x @ x.mT).masked_fill(causal(), -inf)
        scores = scores.masked_fill(padding()[:, None], -inf)  # root
        return (scores - scores.amax(-1, keepdim=True)).softmax(-1) @ x

    return net(fn)


@fault(op_that_assigns(torch.tensor([True, False])))
def padding_assigned_to_a_mask_under_a_sliding_window():
    def fn(x):
        window = torch.zeros(6, 6).masked_fill(causal() | causal().mT.tril(-3), -inf)
        keys = torch.zeros(2, 6)
        keys[padding().flip(1) | padding().roll(2, 1)] = -inf  # root
        return (x @ x.mT + window + keys[:, None]).softmax(-1) @ x

    return net(fn)


@fault("full")
def causal_mask_that_covers_the_diagonal():
    def fn(x):
        mask = torch.full((6, 6), -inf).triu()  # root
        return (x @ x.mT + mask).softmax(-1) @ x

    return net(fn)


@fault("masked_fill")
def learned_temperature_on_masked_scores():
    def fn(x, temperature):
        scores = (x @ x.mT).masked_fill(causal(), -inf)  # root
        return (scores * temperature).softmax(-1) @ x

    return net(Weighted(torch.ones(()), fn))


@fault("masked_fill", module=None)
def label_smoothing_on_masked_logits():
    def loss(y):
        logits = y.flatten(0, 1).masked_fill(torch.arange(3) == 2, -inf)  # root
        return F.cross_entropy(logits, torch.zeros(12, dtype=torch.long), label_smoothing=0.1)

    return net(loss=loss)


@fault("exp")
def overflow_in_a_visible_score_after_one_in_a_masked_score():
    def fn(x):
        scores = x @ x.mT + (causal() * 200.0).exp()
        scores = scores + (torch.eye(6) * 200).exp()  # root
        return scores.masked_fill(causal(), -inf).softmax(-1) @ x

    return net(fn)


@fault("div_")
def augmented_assignment_to_a_slice():
    def fn(x):
        x = x.clone()
        x[:, ::2, 1] /= torch.arange(3)  # root
        return x

    return net(fn)


@fault("index_add_")
def float16_scatter_sum():
    def fn(x):
        rows = (x.flatten(0, 1).abs().clamp(1, 2) * 2e4).half()
        total = rows.new_zeros(3, 8)
        total.index_add_(0, torch.zeros(12, dtype=torch.long), rows)  # root
        return x + total.float().mean(0)

    return net(fn)


@fault("copy_")
def write_into_a_float16_cache():
    cache = torch.zeros(2, 9, 8, dtype=torch.half)

    def fn(x):
        cache[:, :3] = x[:, :3].detach()
        cache[:, 3:6] = x[:, 3:].detach() * 1e6  # root
        return x + cache[:, :6]

    return net(fn)


@fault("log")
def out_argument_on_a_column():
    def fn(x):
        table = torch.zeros(6, 8)
        torch.log(torch.arange(6.0) - 1, out=table[:, 2])  # root
        return x + table

    return net(fn)


@fault("reciprocal_")
def write_through_data_to_a_diagonal():
    def fn(x):
        x = x + 0
        x.data.diagonal(0, 1, 2).zero_().reciprocal_()  # root
        return x

    return net(fn)


@fault("sqrt")
def second_nan_written_over_the_first():
    def fn(x):
        out = x.clone()
        out[:, :2] = (-x[:, :2].detach().abs()).log()
        out[:, 0] = 0
        out[:, 1] = (-x[:, 1].abs()).sqrt()  # root
        return out

    return net(fn)


@fault("_foreach_div_")
def foreach_op_on_slices():
    def fn(x):
        scales = torch.ones(8)
        torch._foreach_div_([scales[:4], scales[4:]], [1, 0])  # root
        return x * scales

    return net(fn)


@fault("div")
def float16_normalize_whose_epsilon_is_zero():
    return net(lambda x: F.normalize((x * ~padding()[..., None]).half(), dim=-1).float())  # root


@fault("cumsum")
def float16_running_sum():
    return net(lambda x: (x.abs().clamp(1, 2) * 2e4).half().cumsum(1).float())  # root


@fault("convolution")
def float16_convolution():
    kernel = torch.full((6, 6, 1), 3e4, dtype=torch.half)
    return net(lambda x: F.conv1d(x.abs().half(), kernel).float())  # root


@fault("mm")
def recurrence_that_explodes():
    def fn(x):
        state = x.flatten(0, 1)
        for _ in range(20):
            state = state @ (torch.eye(8) * 1e3)  # root
            state = state + 1
        return state.view_as(x)

    return net(fn)


@fault("log")
def bfloat16_probability_that_rounds_to_one():
    return net(lambda x: (1 - (x * 9).bfloat16().sigmoid()).log().float())  # root


@fault("_weight_norm_interface", module="suspect.0.parametrizations.weight.0")
def weight_norm_of_a_zero_weight():
    class Call(nn.Sequential):
        def forward(self, x):
            return self[0](x)  # root

    layer = nn.Linear(8, 8)
    nn.init.zeros_(layer.weight)
    return net(Call(nn.utils.parametrizations.weight_norm(layer)))


@fault("log")
def forward_hook():
    suspect = nn.Tanh()
    suspect.register_forward_hook(lambda module, args, output: output.log())  # root
    return net(suspect)


@fault("log", module="")
def expression_over_several_lines():
    def between(x):
        return torch.add(
            x.abs().sqrt(),
            torch.log(x),  # root
        )

    return net(between=between)


@fault("log")
def caught_by_sampling():
    def fn(x):
        p = x.log().softmax(-1)  # root
        return x * torch.multinomial(p[0], 1)

    return net(fn)


@fault("exp")
def overflow_that_becomes_an_index():
    def fn(x):
        position = (200 * (x > 0)).exp()  # root
        return F.embedding(position.amax(-1).long(), torch.ones(9, 8))

    return net(fn)


@fault("div", module=None)
def loss_divided_by_a_count_of_zero():
    keep = torch.zeros(2, 6, 1, dtype=torch.bool)
    return net(loss=lambda y: (y.square() * keep).sum() / keep.sum())  # root


@fault("_ctc_loss", module=None)
def transcript_longer_than_the_input():
    def loss(y):
        text = torch.ones(2, 5, dtype=torch.long)
        return F.ctc_loss(y.transpose(0, 1).log_softmax(-1), text, (6, 6), (5, 5))  # root

    return net(loss=loss)


@fault("xlogy", module=None)
def log_probabilities_as_the_target_of_kl():
    def loss(y):
        log_p = y.log_softmax(-1)
        return nn.KLDivLoss(reduction="batchmean")(log_p, log_p.detach())  # root

    return net(loss=loss)


@fault("exp", module=None)
def infinite_term_with_a_weight_of_zero():
    def loss(y):
        extra = (y.detach() * 1e3).exp().mean()  # root
        return y.square().mean() + 0.0 * extra

    return net(loss=loss)


@fault("sum", module=None)
def float16_loss_with_finite_gradients():
    return net(loss=lambda y: (y.half() + 1e4).sum())  # root


@fault("_linalg_eigh", "backward")
def repeated_eigenvalues():
    def fn(x):
        gram = torch.eye(8) + 0 * x.mT @ x
        return x @ torch.linalg.eigh(gram).eigenvectors  # root

    return net(fn)


@healthy
def logsumexp_of_an_empty_row_that_is_dropped():
    def fn(x):
        scores = x.masked_fill(padding()[..., None], -inf)
        total = scores.logsumexp(-1, keepdim=True)
        return x + total.masked_fill(padding()[..., None], 0)

    return net(fn)


@fault("div", "backward")
def tiny_denominator():
    return net(lambda x: (x / (x * 0 + 1e-25)).sin())  # root


@fault("mm", "backward")
def float16_weight_gradient_overflow():
    def fn(x, weight):
        return x + ((x * 1e3).half() @ weight).float()  # root

    return net(Weighted(torch.zeros(8, 8).half(), fn), loss=lambda y: y.sum() * 1e3)


@fault("add", "backward", module=None)
def float16_gradient_summed_over_a_broadcast():
    return net(loss=lambda y: (y.half() + y.mean().half()).float().sum() * 6e4)  # root


@fault("sqrt", "backward")
def sqrt_assigned_through_a_mask():
    def fn(x):
        x = x.clone()
        low = x < 0
        x[low] = (x[low] * 0).sqrt()  # root
        return x

    return net(fn)


@fault("sqrt", "backward", module=None)
def gradient_penalty_at_zero():
    model, x = nn.Linear(8, 1), torch.randn(3, 8, requires_grad=True)
    nn.init.zeros_(model.weight)

    def step():
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        length = slope.square().sum(1).sqrt()  # root
        (length - 1).square().mean().backward()

    return model, step


@fault("pow", "backward")
def second_derivative_at_zero():
    model, _ = net(lambda x: (x * (x > 0)) ** 1.5)  # root
    x = torch.randn(2, 6, 8, requires_grad=True)

    def step():
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        slope.square().sum().backward()

    return model, step


@fault("div", "backward")
def gradient_hook():
    def fn(x):
        x = x * 1
        x.register_hook(lambda gradient: gradient / gradient.relu())  # root
        return x

    return net(fn)


@fault("sqrt", "backward")
def second_of_two_accumulated_batches():
    model, step = net(lambda x: (x.square() * scales.pop()).sqrt())  # root
    scales = [0, 1]
    return model, lambda: (step(), step())


@fault("asin", "backward")
def backward_inside_a_checkpoint():
    def fn(x):
        return (x * 30).tanh().asin()  # root

    return net(lambda x: checkpoint(fn, x, use_reentrant=False))


@healthy
def overflow_inside_a_handwritten_sigmoid():
    return net(lambda x: x / (1 + (-200 * x.detach()).exp()))


@healthy
def inverse_degree_of_an_isolated_node():
    def fn(x):
        scale = torch.arange(6.0).pow(-0.5)
        scale[scale == inf] = 0
        return x * scale[:, None]

    return net(fn)


@healthy
def nearest_neighbour_with_an_infinite_diagonal():
    def fn(x):
        distances = (x @ x.mT).masked_fill(torch.eye(6, dtype=torch.bool), inf)
        return x + distances.amin(-1, keepdim=True)

    return net(fn)


@healthy
def fused_attention_on_an_empty_row():
    keep = ~padding()[:, None, :, None].expand(2, 1, 6, 6)
    return net(lambda x: F.scaled_dot_product_attention(*[x[:, None]] * 3, keep)[:, 0])


@healthy
def metric_that_is_nan_beside_the_loss():
    def loss(y):
        (y.detach() > 99).sum().div(0).item()
        return y.square().mean()

    return net(loss=loss)


@fault("linalg_vector_norm")
def float16_norm_that_overflows_before_a_second_norm():
    def fn(x):
        x = (x.abs().clamp(1, 2) * 3e4).half()
        x = x / x.norm(dim=-1, keepdim=True)  # root
        x = F.dropout(x, 0.1) @ torch.eye(8).half()
        return (x / x.norm(dim=-1, keepdim=True)).float()

    return net(fn)


@fault("exp", module=None)
def softmax_whose_sum_overflows_in_the_loss():
    def loss(y):
        z = torch.cat([y.flatten(0, 1), torch.full((12, 1), 99.0)], 1)
        e = z.exp()  # root
        return -(e / e.sum(1, keepdim=True))[:, 0].log().mean()

    return net(loss=loss)


@fault("masked_fill_")
def row_masked_in_place_through_a_view():
    def fn(x):
        scores = (x @ x.mT).masked_fill(causal(), -inf)
        scores.view(12, 6)[7].masked_fill_(torch.arange(6) < 2, -inf)  # root
        return scores.log_softmax(-1).exp() @ x

    return net(fn)


@fault("log")
def empty_row_in_a_mask_made_by_log():
    def fn(x):
        mask = (~padding()).float().log()[:, None]  # root
        return ((x @ x.mT).masked_fill(causal(), -inf) + mask).softmax(-1) @ x

    return net(fn)


@fault("add")
def two_lowest_values_that_add_up_to_an_empty_row():
    def fn(x):
        lowest = torch.finfo(x.dtype).min
        mask = padding()[..., None] * lowest + torch.full((6, 6), lowest)  # root
        return (x @ x.mT + mask).softmax(-1) @ x

    return net(fn)


@fault("exp")
def overflow_that_survives_a_clamp_on_the_other_side():
    def fn(x):
        e = (x * 200).exp()  # root
        return F.layer_norm(e.clamp(min=1e-3).sort(-1).values.roll(1, 1), (8,))

    return net(fn)


@fault("mul_")
def float16_write_to_a_transposed_slice():
    def fn(x):
        small = x.half()
        small.mT[:, :4].mul_(1e-3)
        small.mT[:, 4:].mul_(6e4)  # root
        return small.float()

    return net(fn)


@fault("log", module="suspect.1")
def second_call_of_a_shared_function():
    def fn(x):
        return x.log()  # root

    return net(nn.Sequential(nn.Sigmoid(), Suspect(lambda x: fn(fn(x))), Suspect(fn)))


@fault("log")
def forward_of_a_custom_function():
    class Log(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.log()  # root

        @staticmethod
        def backward(ctx, gradient):
            return gradient

    return net(Log.apply)


@fault("var")
def variance_of_one_value():
    def fn(x):
        with warnings.catch_warnings(action="ignore"):
            return x / x[:, :1].var(1, keepdim=True)  # root

    return net(fn)


@fault("sqrt", "backward", module="")
def backward_fault_between_modules_before_an_in_place_op():
    return net(between=lambda x: (x * (x > 0)).sqrt().clone().add_(1).relu_())  # root


@fault("exp", "backward")
def float16_gradient_of_a_finite_exponential():
    def fn(x):
        large = (x.tanh() + 10).half().exp()  # root
        return (large.float() - large.detach()) + x

    return net(fn, loss=lambda y: y.sum() * 100)


@fault("index", "backward")
def float16_gradient_of_a_repeated_index():
    def fn(x):
        rows = x.half()[:, torch.zeros(600, dtype=torch.long)]  # root
        return x + (rows.float() - rows.detach()).sum(1, keepdim=True) * 1e3

    return net(fn, loss=torch.sum)


@fault("sqrt", "backward", module=None)
def weight_penalty_outside_the_model():
    model, x = nn.Linear(8, 2), torch.randn(3, 8)
    nn.init.zeros_(model.bias)

    def step():
        penalty = sum(p.square().sum().sqrt() for p in model.parameters())  # root
        (model(x).square().mean() + penalty).backward()

    return model, step


@fault("sqrt", "backward")
def backward_fault_after_a_harmless_overflow():
    def fn(x):
        gate = 1 / (1 + (-200 * x.detach()).exp())
        return x * gate + (x * gate * 0).sqrt()  # root

    return net(fn)


@healthy
def overflow_clamped_as_t5_does():
    return net(lambda x: (x * 1e5).half().clamp(-6e4, 6e4).float() / 6e4)
