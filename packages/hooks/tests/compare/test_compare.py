import copy
from functools import partial
from math import inf, nan

import pytest
import torch
from torch import nn

from trainrig.hooks import capture, compare

from ..helpers import Fn, Wired, assert_identical, hook_count, mlp, script, sequential


def deep():
    def block():
        body = sequential(norm=nn.LayerNorm(32), fc=nn.Linear(32, 32), act=nn.ReLU(inplace=True))
        return Wired(
            lambda self, x: x + self.out(self.body(x) * 2), body=body, out=nn.Linear(32, 32)
        )

    return nn.Sequential(*(block() for _ in range(6)))


def errors(comparison, key="own_error"):
    return {record["module"]: record[key] for record in comparison.records}


def test_identical_models_have_no_error_even_in_training_mode():
    model = mlp(nn.Sequential(nn.BatchNorm1d(8), nn.Dropout()))
    x, state = torch.randn(5, 4), copy.deepcopy(model.state_dict())
    random_state = torch.get_rng_state()
    result = compare(model, copy.deepcopy(model), x)
    assert result.culprit is None
    assert set(errors(result).values()) == set(errors(result, "total_error").values()) == {0}
    assert_identical((model.state_dict(), torch.get_rng_state()), (state, random_state))
    assert hook_count(model) == 0


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_a_five_percent_weight_bug_stands_out_from_rounding(dtype):
    reference, x = deep(), torch.randn(8, 32)
    candidate = copy.deepcopy(reference).to(dtype)
    assert compare(reference, candidate, x).culprit is None
    candidate[2].body.fc.weight.data *= 1.05
    result = compare(reference, candidate, x)
    assert result.culprit == "2.body.fc"
    assert str(result).startswith("Culprit: 2.body.fc")
    own = errors(result)
    assert own.pop("2.body.fc") > 5 * max(own.values())
    assert errors(result, "total_error")["2.out"] > 0.03
    assert compare(reference, candidate, x, tolerance=0.1).culprit is None


def test_functional_code_between_children_is_the_parents_error():
    reference = deep()
    candidate = copy.deepcopy(reference)
    candidate[3].wiring = lambda self, x: x + self.out(self.body(x) * 2.01)
    result = compare(reference, candidate, torch.randn(8, 32))
    assert [name for name, error in errors(result).items() if error] == [result.culprit] == ["3"]


def test_overflow_is_blamed_where_it_happens():
    reference = mlp(Fn(lambda x: x * 1e4 * 1e4))
    result = compare(reference, copy.deepcopy(reference).half(), torch.randn(3, 4))
    assert (result.culprit, errors(result)["act"]) == ("act", inf)


@pytest.mark.parametrize("fill", [lambda dtype: -inf, lambda dtype: torch.finfo(dtype).min])
def test_masks_are_no_error_and_hide_none(fill):
    def masked(x):
        return x.masked_fill(torch.arange(8) > 5, fill(x.dtype))

    reference = mlp(sequential(mask=Fn(masked), softmax=nn.Softmax(-1)))
    candidate, x = copy.deepcopy(reference).half(), torch.randn(3, 4)
    assert compare(reference, candidate, x).culprit is None
    candidate.act.mask.fn = lambda x: masked(x * 1.1)
    assert compare(reference, candidate, x).culprit == "act.mask"


def test_module_that_works_by_writing_to_its_input():
    def wiring(self, x):
        self.act(x := self.fc1(x) + 1)
        return self.fc2(x)

    reference = Wired(wiring, **dict(mlp(nn.ReLU(inplace=True)).named_children()))
    assert compare(reference, copy.deepcopy(reference).half(), torch.randn(9, 4)).culprit is None


def test_modules_that_share_a_list_with_their_caller():
    def wiring(self, x, skips):
        self.down(self.fc(x) * 3, skips)
        return self.up(skips) + len(skips)

    down = Fn(lambda x, skips: skips.extend([x * 3, x * 5]) or x)
    reference = Wired(wiring, fc=nn.Linear(4, 4), down=down, up=Fn(lambda skips: skips.pop()))
    candidate, skips = copy.deepcopy(reference).half(), []
    assert compare(reference, candidate, torch.randn(3, 4), skips).culprit is None
    assert skips == []


def test_other_structure_keywords_and_shared_modules():
    shared = nn.Linear(4, 4)
    reference = Wired(lambda self, x: self.net(x), net=nn.Sequential(shared, shared, nn.Tanh()))
    candidate = copy.deepcopy(reference)
    candidate.net[2] = sequential(inner=nn.Hardtanh())
    result = compare(reference, candidate, x=torch.randn(3, 4))
    assert (result.culprit, result.skipped) == ("net.2", ["net.2.inner"])
    assert compare(reference, candidate, torch.randn(3, 4), pattern="net").culprit == "net"


def test_modules_called_a_different_number_of_times_are_not_paired():
    reference = Wired(lambda self, x: self.fc(x), fc=nn.Linear(4, 4))
    candidate = copy.deepcopy(reference)
    candidate.wiring = lambda self, x: torch.stack([self.fc(row) for row in x])
    result = compare(reference, candidate, torch.randn(3, 4))
    assert (result.culprit, result.skipped) == (None, ["fc"])


@pytest.mark.parametrize("wrap", [script, lambda m: torch.compile(m, backend="eager")])
def test_scripted_and_compiled_candidates(wrap):
    reference = mlp()
    assert compare(reference, wrap(copy.deepcopy(reference)), torch.randn(3, 4)).culprit is None


def test_bad_arguments():
    with pytest.raises(ValueError, match="same place and shape"):
        compare(nn.Linear(4, 2), nn.Linear(4, 3), torch.ones(4))
    with pytest.raises(ValueError, match="tolerance"):
        compare(mlp(), mlp(), torch.ones(4), tolerance=-1)


CHOICES = {
    "topk": lambda scores: scores.topk(2),
    "unsorted": lambda scores: scores.topk(2, sorted=False),
    "sort": lambda scores: [part[:, :2] for part in scores.sort(descending=True)],
    "max": lambda scores: [part[:, None] for part in scores.max(-1)],
    "argmin": lambda scores: (scores.amax(-1, True), (-scores).argmin(-1, keepdim=True)),
}


def mixture(choose, *, inside):
    """Eight experts, chosen `inside` the router or by the code around it."""

    def route(self, x):
        scores = nn.functional.linear(x, self.fc.weight, self.fc.bias).softmax(-1)
        return tuple(choose(scores)) if inside else scores

    def wiring(self, x):
        weights, chosen = self.router(x) if inside else choose(self.router(x))
        outputs = self.experts(x).unflatten(-1, (8, 16))
        return (outputs[torch.arange(len(x))[:, None], chosen] * weights[..., None]).sum(1)

    router = Wired(route, fc=nn.Linear(16, 8))
    return Wired(wiring, router=router, experts=nn.Linear(16, 8 * 16))


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("choose", CHOICES.values(), ids=CHOICES)
def test_a_router_is_blamed_for_a_wrong_choice_but_not_for_a_near_tie(choose, inside):
    reference, x = mixture(choose, inside=inside), torch.randn(256, 16)
    fc = reference.router.fc
    with torch.no_grad():  # two experts that bfloat16 cannot tell apart
        fc.weight[1], fc.bias[1] = fc.weight[0], fc.bias[0] + 1e-4
    candidate = copy.deepcopy(reference).bfloat16()
    result = compare(reference, candidate, x)
    assert result.culprit is None, result
    assert errors(result, "total_error")[""] > 0.1
    assert max(errors(result, "tolerance").values()) < 0.05

    wrong = mixture(lambda scores: choose(scores.roll(1, -1)), inside=inside)
    wrong.load_state_dict(reference.state_dict())
    assert compare(reference, wrong.bfloat16(), x).culprit == ("router" if inside else "")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("fill", [-torch.inf, -1e9, -1e4])
def test_a_mask_among_the_scores_does_not_make_every_choice_a_tie(fill, dtype):
    def router(tilt):
        def route(x):
            scores = (x + tilt * torch.arange(8).to(x)).masked_fill(torch.arange(8) > 5, fill)
            return x * torch.zeros_like(x).scatter(1, scores.topk(2).indices, 1)

        return Fn(route)

    reference, x = mlp(router(0)), torch.randn(64, 4)
    candidate = copy.deepcopy(reference).to(dtype)
    assert compare(reference, candidate, x).culprit is None
    candidate.act = router(0.3)
    assert compare(reference, candidate, x).culprit == "act"


def compiler_that_multiplies_by(factor):
    def backend(graph, example_inputs):
        return lambda *inputs: [result * factor for result in graph(*inputs)]

    return backend


@pytest.mark.parametrize("factor", [1, 1.01, nan])
@pytest.mark.parametrize("part", ["model", "layer", "function", "reference"])
def test_a_fault_that_only_the_compiled_code_has(part, factor):
    torch.compiler.reset()
    compile_ = partial(torch.compile, backend=compiler_that_multiplies_by(factor))
    reference = Wired(lambda self, x: self.body(x) + 1, body=mlp(Fn(lambda x: x.tanh())))
    candidate = copy.deepcopy(reference)
    if part == "layer":
        candidate.body.act = compile_(candidate.body.act)
    elif part == "function":
        candidate.body.act.fn = compile_(lambda x: x.tanh())
    elif part == "model":
        candidate = compile_(candidate)
    else:
        reference = compile_(reference)
    result = compare(reference, candidate, torch.randn(3, 4))
    assert result.culprit == (None if factor == 1 else "")
    assert "away from its eager one" in str(result)


def test_compiled_code_that_cannot_be_checked_is_reported():
    reference, x = mlp(nn.Dropout()), torch.randn(3, 4)
    candidate = torch.compile(copy.deepcopy(reference), backend="eager")
    with pytest.warns(RuntimeWarning, match=r"compiled code ran only eagerly.*call eval\(\)"):
        assert compare(reference, candidate, x).culprit is None
    with pytest.warns(RuntimeWarning, match="turned the compiler off"), capture(reference, ""):
        assert compare(reference.eval(), candidate.eval(), x).culprit is None


@pytest.mark.parametrize("finish", [lambda y: y, lambda y: y.argmax(-1)])
def test_two_models_that_are_both_nan_are_not_cleared_in_silence(finish):
    model = sequential(body=mlp(Fn(torch.log)), finish=Fn(finish))
    with pytest.warns(RuntimeWarning, match="NaN or Inf, first in the output of body.act"):
        result = compare(model, copy.deepcopy(model), torch.randn(3, 4))
    assert result.culprit is None
    assert "Note: the reference has NaN" in str(result)


def test_an_output_of_another_shape_is_reported():
    with pytest.warns(RuntimeWarning, match=r"output\[1\] has another shape"):
        compare(Fn(lambda x: (x, x)), Fn(lambda x: (x, x[1:])), torch.ones(3))


@pytest.mark.parametrize("wrapped", ["reference", "candidate"])
def test_layers_are_paired_across_a_wrappers_prefix(wrapped):
    models = {"reference": deep()}
    models["candidate"] = candidate = copy.deepcopy(models["reference"])
    candidate[2].body.fc.weight.data *= 1.05
    inner = Wired(lambda self, x: self.model(x), model=models[wrapped])
    models[wrapped] = Wired(lambda self, x: self.base(x), base=inner)
    prefix = "base.model." if wrapped == "reference" else ""
    assert compare(*models.values(), torch.randn(8, 32)).culprit == f"{prefix}2.body.fc"


@pytest.mark.parametrize("model", [nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 2))])
def test_a_model_that_was_cast_in_place_is_no_all_clear(model):
    with pytest.warns(RuntimeWarning, match="very same layers"):
        assert compare(model, model.bfloat16(), torch.ones(2).bfloat16()).culprit is None
