"""A small run into which one fault can be planted, for a plain loop, `Trainer` and Lightning.

Each row of a batch carries its step's number, so a fault depends on the batch alone.
"""

import math

import torch
from torch import nn

ROWS = 8
FAULT_STEP = 40
# The kind, module, op and phase of the first incident, and the rows at fault.
EXPECTED = {
    "data": ("nonfinite", None, "input", "data", (3,)),
    "forward": ("nonfinite", "gate", "exp", "forward", (5,)),
    "backward": ("nonfinite", "length", "sqrt", "backward", (2,)),
    "optimizer": ("nonfinite", "stem", None, "optimizer", None),
    "spike": ("spike", "gain", "output", "forward", None),
    "drift": ("drift", "inner_gain", "output", "forward", None),
}


class Gate(nn.Module):
    def forward(self, x):
        e = x.exp()
        return e / (1 + e)


class Length(nn.Module):
    def forward(self, x):
        return x.square().sum(-1, keepdim=True).sqrt()


class Gain(nn.Module):
    def forward(self, x, factor):
        return x * factor


class Net(nn.Module):
    def __init__(self, fault=None, at=FAULT_STEP):
        super().__init__()
        torch.manual_seed(0)
        self.fault, self.at = fault, at
        self.stem = nn.Linear(6, 16, bias=False)
        self.length = Length()
        self.gate = Gate()
        self.drop = nn.Dropout(0.1)
        self.inner_gain = Gain()
        self.norm = nn.LayerNorm(16)
        self.gain = Gain()
        self.head = nn.Linear(16, 1)

    def forward(self, x, y, step):
        since = (step - self.at).float()[:, None]
        growth = 1.2 ** since.clamp(min=0) if self.fault == "drift" else 1
        jump = 1 + 300 * (since == 0) if self.fault == "spike" else 1
        hidden = self.stem(x)
        hidden = self.drop(self.gate(hidden) + 0.1 * self.length(hidden))
        hidden = self.gain(self.norm(self.inner_gain(hidden, growth)), jump)
        return {"loss": (self.head(hidden)[:, 0] - y).square().mean()}


def batch_at(step, fault=None, at=FAULT_STEP, seed=0):
    generator = torch.Generator().manual_seed(1000 * step + seed)
    x = torch.randn(ROWS, 6, generator=generator)
    y = x[:, 0] - x[:, 1] + torch.randn(ROWS, generator=generator)
    if step == at and fault == "data":
        x[3, 1] = math.nan
    if step == at and fault == "forward":
        x[5] *= 1000
    if step == at and fault == "backward":
        x[2] = 0
    return {"x": x, "y": y, "step": torch.full((ROWS,), step)}


def optimizer_for(model, fault=None):
    """Return AdamW and its schedule, which for an optimizer fault gives NaN at one step."""
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    at = getattr(model, "at", FAULT_STEP)
    rate = lambda step: math.nan if fault == "optimizer" and step == at else 1  # noqa: E731
    return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, rate)


def step_function(model):
    def forward_backward(batch):
        loss = model(**batch)["loss"]
        loss.backward()
        return loss

    return forward_backward


def train(model, optimizer, recorder, steps, fault=None, schedule=None, first=0):
    function = step_function(model)
    for step in range(first, steps):
        batch = batch_at(step, fault, getattr(model, "at", FAULT_STEP))
        recorder.run(function, batch) if recorder else function(batch)
        optimizer.step()
        optimizer.zero_grad()
        if schedule:
            schedule.step()


def steps_for(fault, at=FAULT_STEP):
    """Drift needs time, and must be reported well before it overflows, 240 steps on."""
    return at + (120 if fault == "drift" else 4)


def mismatches(incidents, fault, at=FAULT_STEP):
    """Return how the incidents differ from the one that `fault` should give."""
    if len(incidents) != 1:
        return [f"{len(incidents)} incidents: {incidents}"]
    (incident,) = incidents
    kind, module, op, phase, rows = EXPECTED[fault]
    pairs = {
        "step": (incident.step > at, True) if fault == "drift" else (incident.step, at),
        "kind": (incident.kind, kind),
        "module": (incident.module, module) if fault != "data" else (None, None),
        "op": (incident.finding.op, op or incident.finding.op),
        "phase": ((incident.phase, incident.finding.phase), (phase, phase)),
        "rows": (incident.rows, rows),
    }
    return [f"{name}: {got} for {want}" for name, (got, want) in pairs.items() if got != want]


class Batches(torch.utils.data.IterableDataset):
    """Row by row, for a trainer to collate."""

    def __init__(self, fault, steps, at=FAULT_STEP):
        self.fault, self.steps, self.at = fault, steps, at

    def __iter__(self):
        for step in range(self.steps):
            batch = batch_at(step, self.fault, self.at)
            for row in range(ROWS):
                yield {name: values[row] for name, values in batch.items()}
