"""`enable`, which makes torch's own dropout functions ours for the whole process.

However a model drops, by a module, a function or C++, the call reaches one of a few `aten`
operators. We register kernels for those with torch's dispatcher.

- `_handle` is what users hold, and counts the calls.
- `_switch` knows whether the switch is on, and registers and removes the kernels.
- `_routes` decides for one call whether we can serve it, and does so.
- `_replay` has checkpointing recompute a call the way that it first went.
- `_private` holds what only this folder uses of torch's private API.
"""

from ._handle import EnableHandle
from ._switch import enable

__all__ = ["EnableHandle", "enable"]
