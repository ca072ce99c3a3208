"""PyTorch hooks that are right, and that name the op behind a NaN."""

from ._alarm import NonFiniteError
from ._attach import attach, edit
from ._attachment import Attachment, UnfiredHookWarning
from ._calls import Inputs
from ._capture import Capture, capture
from ._compare import compare
from ._comparison import Comparison
from ._find_nan import find_nan
from ._finding import Finding, Link
from ._health import Health
from ._manager import HookHandle, HookManager
from ._watch import Watch, watch

__all__ = [
    "Attachment",
    "Capture",
    "Comparison",
    "Finding",
    "Health",
    "HookHandle",
    "HookManager",
    "Inputs",
    "Link",
    "NonFiniteError",
    "UnfiredHookWarning",
    "Watch",
    "attach",
    "capture",
    "compare",
    "edit",
    "find_nan",
    "watch",
]
