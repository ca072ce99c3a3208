"""What Python does not tell in public about its threads and its imports."""

import sys
import threading


def has_been_imported(name: str) -> bool:
    """Whether a module's import has finished."""
    module = sys.modules.get(name)
    # A module is in sys.modules from the start of its import, while most of its names are missing.
    spec = getattr(module, "__spec__", None)
    return module is not None and not getattr(spec, "_initializing", False)


def package_of(thread: threading.Thread) -> str:
    """Return the top-level package of the code that a thread runs, as far as that is known."""
    code = getattr(thread, "_target", None) or type(thread)
    return str(getattr(code, "__module__", "")).partition(".")[0]
