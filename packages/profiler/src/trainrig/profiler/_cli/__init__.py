"""The `trainrig-profile` command.

`arguments` declares the subcommands, and `commands` and `script` carry them out. Each is a function
that returns the exit `status`, and whose docstring is its help, printed as it is wrapped. It
imports only what it needs: `summary` must work without gRPC, and `--help` need not wait for NumPy.
"""

import io
import os
import sys
import traceback
from collections.abc import Sequence

from .._files import TraceError
from . import script, status
from .arguments import parser

__all__ = ["main", "parser"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    args = parser().parse_args(argv)
    if args.run is not script.run:  # a script must find its process as it would without us
        # Nothing here multiplies matrices, and OpenBLAS's threads spin as they start.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        if isinstance(sys.stdout, io.TextIOWrapper):  # a name may not fit the terminal's encoding
            sys.stdout.reconfigure(errors="backslashreplace")
    try:
        result: int = args.run(args)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader, such as `head`, has seen enough. Python would flush, and fail, again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return status.BROKEN_PIPE
    except (TraceError, OSError) as error:
        return status.fail(str(error))
    except MemoryError:
        return status.fail("out of memory; use a machine with more, or record fewer steps")
    except Exception as error:  # left to Python, it would exit as a regression does
        if sys.flags.dev_mode:
            traceback.print_exc()
        return status.fail(f"unexpected {error!r}; PYTHONDEVMODE=1 shows where")
    except KeyboardInterrupt:
        return status.INTERRUPTED
    return result
