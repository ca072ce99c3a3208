"""PyTorch hooks that name the step, module, op and line behind a NaN.

- `FlightRecorder` catches the bad step of an unattended run, explains it and stores it.
  `load_incident` opens what it stored.
- `find_nan` names the op and line at the root of a NaN or Inf, in a step that you can repeat.
- `watch` stays on during training. It names the first module that goes bad, and tells how the
  run's values would fit 16 or 8 bits.
- `compare` finds the layer in which two versions of a model differ.
- `capture`, `attach` and `edit` keep, observe and replace outputs, inputs and gradients.
- `HookManager` is a list of callbacks.

You construct only `FlightRecorder` and `HookManager`. The tools return or raise the other classes.

Modules have the names of `named_modules()`, without the prefixes that `torch.compile`, DDP,
`DataParallel`, FSDP and `checkpoint_wrapper` add. A `pattern` selects among them:

| Pattern | Selects |
|---|---|
| `"blocks.3"` | The module of that name; `""` is the model itself |
| `"*.mlp"`, `"blocks.?"` | The names that match the glob; `*` also matches dots |
| `nn.Linear` | The instances of the class |
| `model.fc1` | That module |
| `lambda name, module: ...` | The modules for which it is true |
| A list of these | All that any item selects |

Containers without a `forward` are passed over. A pattern or a list item that selects nothing raises
`ValueError`. A module with two names is hooked once. `capture` lists its calls under each name that
matched, and the other tools use the first.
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

__version__ = "0.2.0"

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
