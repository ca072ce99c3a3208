"""Steps to write, and a reader of what was written."""

import csv

import numpy as np

from trainrig.ipu_outfeed import Step


def steps_of(*values, phase="train"):
    return [Step(phase, 0, i, i, value) for i, value in enumerate(values)]


def losses(*numbers, phase="train"):
    return steps_of(*({"loss": np.array(x, np.float32)} for x in numbers), phase=phase)


def read_csv(path):
    with path.open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))
