"""Reads an incident's file, and runs its step again."""

import contextlib
import dataclasses
import pickle
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..._core.values import is_distributed
from ..._find_nan.finding import Finding, Link
from ..._find_nan.run import RAN_EAGERLY
from ..ranks import Ranks
from ..replay.replayer import Replayer
from ..replay.start import Start, StepFunction
from ..signals.findings import untraced_finding, with_root
from ..signals.growth_origin import growth_origin
from ..signals.magnitudes import Place
from ..training import Training
from .encoding import decode

FORMAT = "trainrig.hooks incident"
VERSION = 1
_CPU = torch.device("cpu")


def read_file(path: Path) -> dict[str, Any]:
    """Return the file's contents. Its tensors are read from disk only when they are used."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; pass one of the .pt files in it")
    try:
        contents = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except FileNotFoundError:
        raise
    except (RuntimeError, OSError, pickle.UnpicklingError) as error:
        raise ValueError(
            f"{path} is cut off, damaged or not an incident; pass a .pt file that a "
            "FlightRecorder wrote"
        ) from error
    if not isinstance(contents, dict) or contents.get("format") != FORMAT:
        raise ValueError(f"{path} is not an incident; pass a .pt file that a FlightRecorder wrote")
    if contents["version"] > VERSION:
        raise ValueError(
            f"{path} has version {contents['version']} of the format, and this release reads up "
            f"to {VERSION}; upgrade trainrig-hooks"
        )
    return contents


class StoredStep:
    """The contents of one file."""

    def __init__(self, contents: dict[str, Any]) -> None:
        self._contents = contents

    def batch(self) -> Any:
        """Return the batch of the last stored step."""
        return decode(self._require("steps")[-1]["batch"], _CPU)

    def history(self) -> tuple[list[dict[str, Any]], list[tuple[int, str]]]:
        """Return the run's records, and the step and kind of each incident so far."""
        columns = self._contents["history"]
        rows = zip(*(column.tolist() for column in columns.values()), strict=True)
        return [dict(zip(columns, row, strict=True)) for row in rows], self._contents["marks"]

    def restore(self, training: Training) -> None:
        """Load the weights, and each optimizer's state."""
        if not self._contents["weights_are_finite"]:
            raise ValueError(
                "the weights were already ruined when this incident was stored; go back to a "
                "checkpoint, and give the recorder snapshot_every= for the future"
            )
        stored_optimizers = self._require("optimizers") if training.optimizers else []
        if len(stored_optimizers) != len(training.optimizers):
            raise ValueError(
                f"the run had {len(stored_optimizers)} optimizers, got {len(training.optimizers)}"
            )
        for target, values in self._matched_tensors(training):
            _copy(target, values)
        for optimizer, stored in zip(training.optimizers, stored_optimizers, strict=True):
            optimizer.load_state_dict(decode(stored["state"], training.device))

    def replay(self, training: Training, function: StepFunction) -> Finding | None:
        """Run what was stored, and look for the fault as the recorder did."""
        method = self._require("replay")
        replayer = Replayer(training)
        with self._loaded(training):
            if method == "update":
                return self._replay_update(training, replayer)
            starts = self._starts(function, training.device)
            unseen: list[str] = []
            if method == "growth":
                finding = self._replay_growth(training, replayer, starts[-1])
            else:
                finding, unseen = self._replay_step(training, replayer, starts)
            if finding is None:
                unseen += self._differences_from_the_run(training, replayer, starts)
        if unseen:
            message = f"the replay found nothing, but {'; '.join(unseen)}"
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        return finding

    def _replay_growth(
        self, training: Training, replayer: Replayer, start: Start
    ) -> Finding | None:
        usual = {Place(kind, name): size for kind, name, size in self._contents["usual"]}
        return growth_origin(training.modules, replayer.sample(start), usual)

    def _replay_step(
        self, training: Training, replayer: Replayer, starts: list[Start]
    ) -> tuple[Finding | None, list[str]]:
        """Return the finding, or else None and what that does not cover."""
        found = replayer.trace(starts)
        if found.finding:
            return self._with_earlier_cause(found.finding), []

        vitals = replayer.vitals(starts, Ranks(alone=True))
        if not vitals.is_finite:
            is_compiled = found.ran_compiled_code_eagerly
            return untraced_finding(training.modules[""], vitals, is_compiled=is_compiled), []
        # The second run has covered the compiled code.
        return None, [clause for clause in found.unseen if clause != RAN_EAGERLY]

    def _differences_from_the_run(
        self, training: Training, replayer: Replayer, starts: list[Start]
    ) -> list[str]:
        """Name the ways in which a healthy replay was another step than the stored one."""
        clauses = []
        if self._contents["weights"].keys() - training.named_weights().keys():
            clauses.append(
                "the run also trained weights outside the model, which did not get their stored "
                "values (pass its optimizer=)"
            )
        if not replayer.reaches_model(starts):
            clauses.append(
                "no weight of the model got a gradient (the function has to run the model that "
                "you pass, and call backward)"
            )
        return clauses

    def _with_earlier_cause(self, finding: Finding) -> Finding:
        """Add that an update had ruined the weights, which a replay of the step cannot know."""
        if self._contents["weights_are_finite"]:
            return finding
        if finding.op == "weight":
            return dataclasses.replace(finding, phase="optimizer")
        return with_root(Link(**self._contents["incident"]["finding"]["chain"][0]), finding)

    def _starts(self, function: StepFunction, device: torch.device) -> list[Start]:
        starts = []
        for step in self._require("steps"):
            random_state = decode(step["random_state"], _CPU)
            autocast = dict.fromkeys([device.type], step["autocast"]) if step["autocast"] else {}
            starts.append(Start(function, decode(step["batch"], device), random_state, autocast))
        return starts

    def _replay_update(self, training: Training, replayer: Replayer) -> Finding | None:
        stored = self._require("optimizers")[self._contents["failed_optimizer"]]
        weights = training.named_weights()
        if not training.optimizers:
            training.optimizers.append(_new_optimizer(stored, weights))
        (optimizer,) = training.optimizers
        with replayer.trial(), contextlib.ExitStack() as undo:
            undo.callback(optimizer.load_state_dict, optimizer.state_dict())
            optimizer.load_state_dict(decode(stored["state"], training.device))
            for name, gradient in self._require("gradients").items():
                weights[name].grad = gradient.to(weights[name].device, copy=True)
            finding = replayer.trace_update(optimizer)
        recorded = self._contents["incident"]["finding"]
        if finding and recorded and type(optimizer).__module__.startswith("torch."):
            # For an op inside torch, a finding has the line that called `step`. Ours says nothing.
            return _at_line(finding, recorded["filename"], recorded["lineno"])
        return finding

    @contextlib.contextmanager
    def _loaded(self, training: Training) -> Iterator[None]:
        """Give the model the run's values and modes, and afterwards its own again."""
        with contextlib.ExitStack() as undo:
            for target, values in self._matched_tensors(training):
                undo.callback(_copy, target, target.detach().to("cpu", copy=True))
                _copy(target, values)
            in_evaluation, trained = map(set, (self._contents["eval"], self._contents["trained"]))
            for name, module in training.modules.items():
                undo.callback(setattr, module, "training", module.training)
                module.training = name not in in_evaluation
            for name, weight in training.named_weights().items():
                undo.callback(weight.requires_grad_, weight.requires_grad)
                weight.requires_grad_(name in trained)
            yield

    def _matched_tensors(self, training: Training) -> list[tuple[Tensor, Tensor]]:
        """Pair the model's tensors with their stored values, or say why that cannot be done."""
        weights = training.named_weights()
        if any(map(is_distributed, weights.values())):
            raise ValueError(
                "the model is sharded, and the file holds whole tensors; pass the model as it is "
                "before fully_shard, in one process"
            )
        pairs = []
        for name, values in self._require("weights").items():
            if name not in weights and name.startswith("("):
                continue  # it belongs to the optimizer alone, and none was passed
            if name not in weights:
                raise ValueError(f"the model has no weight {name}; build it as the run did")
            if _form(weights[name]) != _form(values):
                raise ValueError(
                    f"{name} is {_form(weights[name])} in the model, and {_form(values)} in the "
                    "file; build the model as the run did"
                )
            pairs.append((weights[name], values))
        buffers = dict(training.named_buffers())
        for name, values in self._contents["buffers"].items():
            # One that differs in shape is a cache, which the model fills for itself.
            if name in buffers and buffers[name].shape == values.shape:
                pairs.append((buffers[name], values))
        return pairs

    def _require(self, part: str) -> Any:
        if part in self._contents["left_out"]:
            raise ValueError(self._contents["left_out"][part])
        return self._contents[part]


def _at_line(finding: Finding, filename: str, lineno: int) -> Finding:
    chain = [dataclasses.replace(link, filename=filename, lineno=lineno) for link in finding.chain]
    return dataclasses.replace(finding, filename=filename, lineno=lineno, chain=tuple(chain))


def _new_optimizer(stored: dict[str, Any], weights: dict[str, Tensor]) -> Optimizer:
    home, name = stored["class"]
    kind = getattr(torch.optim, name, None)
    has_all_weights = all(set(group) <= weights.keys() for group in stored["weights"])
    if kind is None or kind.__module__ != home or not has_all_weights:
        raise ValueError(f"the fault is in the update of a {name}; pass one as optimizer=")
    groups = [{"params": [weights[name] for name in group]} for group in stored["weights"]]
    optimizer: Optimizer = kind(groups)
    return optimizer


def _copy(target: Tensor, values: Tensor) -> None:
    if 0 not in target.stride() or not target.numel():  # an expanded view is a constant
        target.data.copy_(values)


def _form(tensor: Tensor) -> str:
    return f"{tensor.dtype} of shape {tuple(tensor.shape)}"
