"""What Python's threads do not tell in public."""

import threading


def package_of(thread: threading.Thread) -> str:
    """Return the top-level package of the code that a thread runs, as far as that is known."""
    code = getattr(thread, "_target", None) or type(thread)
    return str(getattr(code, "__module__", "")).partition(".")[0]
