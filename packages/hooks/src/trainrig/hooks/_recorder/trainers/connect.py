"""Chooses the connection for a trainer."""

import sys
from typing import Any

from ..session import Session
from .hugging_face import connect_hugging_face
from .lightning import connect_lightning


def connect(trainer: Any, session: Session) -> None:
    """Have `session` see the steps of `trainer`."""
    if _is_trainer_of("transformers.trainer", trainer):
        connect_hugging_face(trainer, session)
        return
    for package in "lightning.pytorch", "pytorch_lightning":
        if _is_trainer_of(package, trainer):
            connect_lightning(trainer, session, package)
            return
    raise TypeError(
        f"expected a Trainer of transformers or Lightning, got {type(trainer).__name__}; in any "
        "other loop, use FlightRecorder(model, optimizer).run"
    )


def _is_trainer_of(package: str, trainer: Any) -> bool:
    return isinstance(trainer, getattr(sys.modules.get(package), "Trainer", ()))
