"""PyTorch hooks that are right, and that name the op behind a NaN."""

from . import _old_paths
from ._compare.comparison import Comparison
from ._compare.run import compare
from ._core.attachment import Attachment, UnfiredHookWarning
from ._find_nan.finding import Finding, Link
from ._find_nan.run import find_nan
from ._health.report import Health
from ._manager import HookHandle, HookManager
from ._observe.attach import attach, edit
from ._observe.calls import Inputs
from ._observe.capture import Capture, capture
from ._watch.verdict import NonFiniteError
from ._watch.watcher import Watch, watch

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

_old_paths.install()
