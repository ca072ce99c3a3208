"""PyTorch hooks that are right, and that name the op behind a NaN.

- `FlightRecorder` catches the bad step of an unattended run, explains it and stores it.
- `find_nan` names the op and line at the root of a NaN or Inf.
- `watch` stays on during training, and names the first module that goes bad.
- `compare` finds the layer in which two versions of a model differ.
- `capture`, `attach` and `edit` keep, observe and replace outputs, inputs and gradients.
- `HookManager` is a list of callbacks.
"""

from . import _old_paths
from ._compare.run import Comparison, compare
from ._core.attachment import Attachment, UnfiredHookWarning
from ._core.errors import NonFiniteError
from ._find_nan.finding import Finding, Link
from ._find_nan.run import find_nan
from ._health.report import Health
from ._manager import HookHandle, HookManager
from ._observe.attach import attach, edit
from ._observe.calls import Inputs
from ._observe.capture import Capture, capture
from ._recorder.incidents.incident import Incident, load_incident
from ._recorder.recorder import FlightRecorder
from ._watch.watcher import Watch, watch

__version__ = "0.1.0"

__all__ = [
    "Attachment",
    "Capture",
    "Comparison",
    "Finding",
    "FlightRecorder",
    "Health",
    "HookHandle",
    "HookManager",
    "Incident",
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
    "load_incident",
    "watch",
]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


_old_paths.install()
