"""How often find_nan and torch's detect_anomaly name the op and line of a planted fault."""

import re
import sys
import warnings
from pathlib import Path

import torch

from benchlib import print_setup, print_table
from trainrig.hooks import find_nan

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import faults


def ours(model, step):
    found = find_nan(model, step)
    return found and (found.op, found.lineno)


def detect_anomaly(model, step):
    """Return the backward node that it names, and the innermost line of the case in its trace."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            with torch.autograd.detect_anomaly():
                step()
        except (IndexError, RuntimeError, ValueError) as error:
            node = re.search(r"Function '(?:.*::)?(\w+?)(?:Backward\d*)?' returned", str(error))
            traces = [str(w.message) for w in caught if "Error detected" in str(w.message)]
            if node and traces:
                return node[1], int(re.findall(r'faults\.py", line (\d+)', traces[0])[-1])
    return None


def same_op(got, want):
    got, want = (re.sub("_|forward", "", name.lower()) for name in (got, want))
    return got == want


def score(tool):
    exact = {"forward": 0, "backward": 0}
    lines = 0
    for fault in faults.FAULTS.values():
        torch.manual_seed(0)
        if found := tool(*fault.build()):
            lines += found[1] == fault.lineno
            exact[fault.phase] += same_op(found[0], fault.op) and found[1] == fault.lineno
    alarms = sum(tool(*build()) is not None for build in faults.HEALTHY.values())
    phases = [fault.phase for fault in faults.FAULTS.values()]
    return [
        f"{sum(exact.values())} of {len(phases)}",
        *(f"{count} of {phases.count(phase)}" for phase, count in exact.items()),
        f"{lines} of {len(phases)}",
        f"{alarms} of {len(faults.HEALTHY)}",
    ]


if __name__ == "__main__":
    print_setup("hooks: naming the cause", "torch")
    print_table(
        ["tool", "exact op and line", "forward", "backward", "line alone", "false alarms"],
        [["find_nan", *score(ours)], ["detect_anomaly", *score(detect_anomaly)]],
    )
