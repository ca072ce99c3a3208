"""Generated calls of attention, and its definition in float64 NumPy to check them against."""

import dataclasses
import random

import numpy as np
import torch

from trainrig import gpu_ops
from trainrig.gpu_ops.torch import scaled_dot_product_attention

FUSED_DTYPES = [torch.float32, torch.bfloat16, torch.float16]

# The largest error, relative to the largest value of a result or to 1.
TOLERANCES = {
    torch.float64: 1e-12,
    torch.float32: 1e-5,
    torch.float16: 1e-3,
    torch.bfloat16: 1.5e-2,
}

# Around each vector width, tile and strip of the kernel, and its longest run of one sum.
LENGTHS = [1, 2, 3, 5, 7, 8, 15, 16, 17, 31, 33, 63, 64, 65, 70, 129, 140, 261]
WIDTHS = [1, 2, 3, 8, 15, 16, 17, 32, 40, 64, 80, 130]


@dataclasses.dataclass
class Case:
    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    out_grad: torch.Tensor
    mask: torch.Tensor | None = None
    p: float = 0.25
    causal: bool = False
    scale: float | None = None
    seed: int = 1
    offset: int = 0
    threads: int = 1

    def __repr__(self):
        def describe(value):
            if isinstance(value, torch.Tensor):
                return f"{value.dtype} {tuple(value.shape)} by {value.stride()}"
            return value

        return str({name: describe(value) for name, value in vars(self).items()})


def strided(rng, values):
    """Return a tensor of these values, in one of the layouts that models produce."""
    layout = rng.choice(["contiguous", "contiguous", "permuted", "sliced", "every other"])
    if layout == "contiguous":
        return values
    if layout == "permuted":
        order = rng.sample(range(values.dim()), values.dim())
        return torch.empty_permuted(values.shape, order, dtype=values.dtype).copy_(values)
    # What lies between the values would spoil the result if it were read.
    width = values.shape[-1]
    filler = True if values.dtype == torch.bool else torch.nan
    memory = torch.full((*values.shape[:-1], 2 * width + 1), filler, dtype=values.dtype)
    view = memory[..., 1 : width + 1] if layout == "sliced" else memory[..., 1::2]
    return view.copy_(values)


def random_mask(rng, shape, dtype):
    kind = rng.choice(["none", "boolean", "padding", "triangle", "bias", "bias with -inf"])
    if kind == "none":
        return None
    own_shape = [rng.choice([1, size]) for size in shape[:3]]
    own_shape.append(rng.choice([1, shape[3], shape[3], shape[3]]))
    own_shape = own_shape[rng.choice([0, 0, 1, 2]) :]
    if kind == "padding":
        lengths = torch.randint(own_shape[-1] + 1, (*own_shape[:-1], 1))
        return strided(rng, torch.arange(own_shape[-1]) < lengths)
    if kind == "triangle":
        return strided(rng, torch.ones(own_shape, dtype=torch.bool).tril(rng.randint(-3, 9)))

    # Some queries see no key at all.
    seen = (torch.rand(own_shape) < 0.7) & (torch.rand(*own_shape[:-1], 1) < 0.8)
    if kind == "boolean":
        return strided(rng, seen)
    bias = torch.randn(own_shape).to(rng.choice([dtype, torch.float32]))
    if kind == "bias with -inf":
        bias[~seen] = -torch.inf
    return strided(rng, bias)


def generate(number, dtype):
    rng = random.Random(number)
    torch.manual_seed(number)
    batch, key_heads, group = rng.choice([1, 1, 2, 3]), rng.choice([1, 2]), rng.choice([1, 1, 2, 3])
    queries, keys = rng.choice(LENGTHS), rng.choice(LENGTHS)
    key_width = rng.choice(WIDTHS)
    value_width = rng.choice([key_width, rng.choice(WIDTHS)])
    shapes = [
        (batch, key_heads * group, queries, key_width),
        (batch, key_heads, keys, key_width),
        (batch, key_heads, keys, value_width),
        (batch, key_heads * group, queries, value_width),
    ]
    return Case(
        *(strided(rng, torch.randn(shape).to(dtype)) for shape in shapes),
        mask=random_mask(rng, (batch, key_heads * group, queries, keys), dtype),
        p=rng.choice([0.1, 0.1, 0.1, 0.5, 0.5, 0.9, 1e-7, 1.0]),
        causal=rng.random() < 0.35,
        scale=rng.choice([None, None, None, 0.1, -0.05, 0.0]),
        seed=rng.getrandbits(64),
        # From the second, the number of Philox's block carries into its high half.
        offset=rng.choice([0, 0, 2**35 - 100, 2**63 + 3]),
        threads=rng.choice([1, 2, 3, 8]),
    )


def plain(case):
    """Return the output, and the gradients of query, key, value and an additive mask."""
    query, key, value, out_grad = (
        tensor.double().numpy() for tensor in (case.query, case.key, case.value, case.out_grad)
    )
    group = query.shape[1] // key.shape[1]
    key, value = key.repeat(group, axis=1), value.repeat(group, axis=1)
    scale = query.shape[-1] ** -0.5 if case.scale is None else case.scale

    scores = scale * query @ key.swapaxes(2, 3)
    if case.mask is not None and case.mask.dtype == torch.bool:
        scores = np.where(case.mask.numpy(), scores, -np.inf)
    elif case.mask is not None:
        scores = scores + case.mask.double().numpy()
    if case.causal:
        scores = np.where(np.tri(*scores.shape[2:], dtype=bool), scores, -np.inf)
    largest = scores.max(axis=3, keepdims=True)
    powers = np.exp(scores - np.where(np.isneginf(largest), 0, largest))
    weights = powers / np.maximum(powers.sum(axis=3, keepdims=True), 1)  # 1 or more, or else 0
    keep = gpu_ops.keep_mask(weights.shape, case.p, seed=case.seed, offset=case.offset)
    factors = keep / (1 - case.p) if case.p < 1 else np.zeros(keep.shape)

    def sum_groups(grad):
        return grad.reshape(len(grad), -1, group, *grad.shape[2:]).sum(axis=2)

    weight_grads = out_grad @ value.swapaxes(2, 3) * factors
    score_grads = weights * (weight_grads - (weights * weight_grads).sum(axis=3, keepdims=True))
    results = [
        (weights * factors) @ value,
        scale * score_grads @ key,
        sum_groups(scale * score_grads.swapaxes(2, 3) @ query),
        sum_groups((weights * factors).swapaxes(2, 3) @ out_grad),
    ]
    results = [torch.from_numpy(result) for result in results]
    if case.mask is not None and case.mask.is_floating_point():
        results.append(torch.from_numpy(score_grads).sum_to_size(case.mask.shape))
    return results


def run(case, function=scaled_dot_product_attention):
    """Return what `plain` does, from our function."""
    tensors = [case.query, case.key, case.value, case.mask]
    tensors = [
        t if t is None else t.detach().requires_grad_(t.is_floating_point()) for t in tensors
    ]
    threads = torch.get_num_threads()
    torch.set_num_threads(case.threads)
    try:
        options = {"enable_gqa": True, "seed": case.seed, "offset": case.offset}
        out = function(*tensors, case.p, case.causal, case.scale, **options)
        inputs = [t for t in tensors if t is not None and t.requires_grad]
        return [out.detach(), *torch.autograd.grad(out, inputs, case.out_grad)]
    finally:
        torch.set_num_threads(threads)


def check(case):
    names = ["output", "query's gradient", "key's gradient", "value's gradient", "mask's gradient"]
    tolerance = TOLERANCES[case.query.dtype]
    for name, got, want in zip(names, run(case), plain(case), strict=False):
        assert got.shape == want.shape, (name, case)
        # A float32 mask has a float32 gradient. Where the mask is the same along a row, that is a
        # sum of terms that cancel, so its error is relative to theirs.
        bound = tolerance * max(1, want.abs().max())
        if name == "mask's gradient":
            bound = max(bound, 1e-7 * case.out_grad.numel(), 1e-6)
        error = (got.double() - want).abs().max()
        assert error <= bound, f"the {name} is off by {error:.2g}, over {bound:.2g}: {case}"
