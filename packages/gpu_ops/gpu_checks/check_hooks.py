"""The main paths of hooks, on the torch device named by the argument."""

import copy
import sys

import torch
from torch import nn

from trainrig import hooks


class Root(nn.Module):
    """Finite at 0, where its gradient is not."""

    def forward(self, x):
        return x.sqrt()


def main(device):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.Sigmoid(), Root(), nn.Linear(8, 1)).to(device)
    x = torch.randn(4, 8, device=device)

    def step():
        model(x).sum().backward()

    assert hooks.find_nan(model, step) is None
    with hooks.watch(model) as watch:
        step()
        watch.check()

    other = copy.deepcopy(model)
    assert hooks.compare(model, other, x).culprit is None
    nn.init.ones_(other[3].weight)
    assert hooks.compare(model, other, x).culprit == "3"

    # On a GPU the backward pass runs on a thread of its own, which the tools have to follow.
    nn.init.constant_(model[0].bias, -200)
    finding = hooks.find_nan(model, step)
    print(finding)
    assert (finding.module, finding.phase) == ("2", "backward")
    model.zero_grad()
    with hooks.watch(model) as watch:
        step()
        try:
            watch.check()
        except hooks.NonFiniteError as error:
            assert (error.module, error.phase) == ("2", "backward"), error
        else:
            raise AssertionError("watch missed an infinite gradient")


if __name__ == "__main__":
    main(sys.argv[1])
