"""The subcommand `run`: run a script as Python would, and record some of its steps."""

import argparse
import contextlib
import io
import os
import runpy
import sys
import threading
import traceback
from pathlib import Path

from .._files import TraceError
from . import commands, status


def run(args: argparse.Namespace) -> int:
    """Run an unmodified script, record some steps, and print their summary.

    The script may use torch, JAX, TensorFlow or Keras. It runs to its end, in this
    process. Put these options before its name, and its own arguments after it:

        trainrig-profile run --memory train.py --batch-size 32
        torchrun --nproc-per-node 2 -m trainrig.profiler run train.py

    A step is whatever the script repeats: its own StepTraceContext, or else a batch
    of Keras's fit, an optimiser's step, a gradient, or the call of a compiled function
    or a model. To see those calls, the frameworks' functions are wrapped, and jax.jit
    returns a stand-in for JAX's object. torch's shapes and modules are recorded, which
    lengthens a step of very small ops.

    The trace is written as soon as its steps are done. Each rank of a torch or JAX job
    adds its number, as in profile.rank1.xplane.pb, and rank 0 prints its own summary.
    The summary follows when the script ends, fails or gets Ctrl-C. After an exception,
    the trace also holds the step that failed. With --json, what the script prints from
    Python goes to standard error.

    The exit status is the script's, except that an exception or a status of 1 gives 2.
    So does a script that ends well with no steps recorded.
    """
    from .._window.finders.install import finding_loops
    from .._window.loop import Loop
    from .._window.window import Window

    script, *arguments = args.script[1:] if args.script[0] == "--" else args.script
    if not args.is_module:
        _check_script(Path(script), args.output)

    def announce(path: Path, loop: Loop) -> None:
        status.say(
            f"wrote {args.steps} steps ({loop.description}) to {path}; "
            "the summary follows when the script ends, or after Ctrl-C"
        )

    window = Window(
        args.output, skip=args.skip, steps=args.steps, memory=args.memory, on_complete=announce
    )
    process, stdout = os.getpid(), sys.stdout
    with finding_loops(window):
        # With --json, only the JSON may go to the standard output.
        with contextlib.redirect_stdout(sys.stderr if args.json else stdout):
            result = _run_as_main(script, arguments, is_module=args.is_module)
        has_failed = result not in (status.SUCCESS, status.INTERRUPTED)
        window.close(keep_last=has_failed)
    if os.getpid() != process:  # the script forked, and this is its child
        return result

    try:
        path = window.result()
    except TraceError as error:
        reason = str(error)
        if has_failed:
            reason += "; but first mend the script's own failure (our options go before its name)"
        status.fail(reason)
        return result or status.ERROR
    if not window.rank:
        from .._analysis.summary import summarize

        if isinstance(stdout, io.TextIOWrapper):  # a name may not fit the terminal's encoding
            stdout.reconfigure(errors="backslashreplace")
        commands.show(summarize(path, peak_tflops=args.peak_tflops), args)
        stdout.flush()
    status.say(f"the trace is in {path}")
    return result


def _check_script(script: Path, output: Path) -> None:
    if not script.exists():
        raise TraceError(f"cannot run {script}: no such file; give a Python file, without `python`")
    if output.exists() and output.samefile(script):
        raise TraceError(f"{output} is the script itself; give another name with -o")


def _run_as_main(script: str, arguments: list[str], *, is_module: bool) -> int:
    """Run a file or a module, and return the command's exit status for the way that it ended."""
    sys.argv = [script, *arguments]
    if not sys.flags.safe_path:
        sys.path[0] = str(Path.cwd() if is_module else Path(script).resolve().parent)
    try:
        if is_module:
            runpy.run_module(script, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(str(Path(script).absolute()), run_name="__main__")
        _join_own_threads()
    except SystemExit as exit_:
        return _status_of(exit_.code)
    except KeyboardInterrupt:
        return status.INTERRUPTED
    except Exception as error:
        _print_from_script(error)
        return status.ERROR
    return status.SUCCESS


def _join_own_threads() -> None:
    """Python would wait for these at exit, and the training loop may be on one."""
    from .._frameworks.python_private import package_of

    for thread in threading.enumerate():
        if not thread.daemon and package_of(thread) == "__main__":
            thread.join()


def _status_of(code: object) -> int:
    if code is None:
        return status.SUCCESS
    if not isinstance(code, int):
        print(code, file=sys.stderr)
        return status.ERROR
    return status.ERROR if code == status.REGRESSION else code


def _print_from_script(error: Exception) -> None:
    """Print a traceback without the frames that started the script."""
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        frames = frames.tb_next
    traceback.print_exception(type(error), error, frames)
