"""PyTorch hooks that are right, and that name the op behind a NaN."""

from ._attach import attach, edit
from ._attachment import Attachment, UnfiredHookWarning
from ._capture import Capture, capture
from ._find_nan import find_nan
from ._finding import Finding
from ._manager import HookHandle, HookManager

__all__ = [
    "Attachment",
    "Capture",
    "Finding",
    "HookHandle",
    "HookManager",
    "UnfiredHookWarning",
    "attach",
    "capture",
    "edit",
    "find_nan",
]
