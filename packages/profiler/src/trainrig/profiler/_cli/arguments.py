"""The command's arguments."""

import argparse
import inspect
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from . import commands, script, status

_DECIMAL = r"\d+\.?\d*|\.\d+"
_LONGEST_CAPTURE_SECONDS = 24 * 60 * 60

_DESCRIPTION = """\
Say why a training step is slow. Only `run` needs a framework.

A TRACE is an .xplane.pb, or Kineto or Chrome JSON, gzipped or not and at most 2 GiB
when unpacked. It may also be a log folder, which gives its newest run."""

_EXIT_STATUSES = f"""\
exit status:
  {status.SUCCESS}    success
  {status.REGRESSION}    a regression, and nothing else
  {status.ERROR}    an error, told in one line; PYTHONDEVMODE=1 shows where an unexpected one arose
  {status.INCONCLUSIVE}    an inconclusive diff under --strict
  {status.INTERRUPTED}  Ctrl-C
  {status.BROKEN_PIPE}  the reader of the output, such as `head`, closed it
`run` also passes on its script's own status."""


class _OneLineErrors(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(status.fail(f"{message}; see {self.prog} --help"))


def parser() -> argparse.ArgumentParser:
    """Return the parser. It leaves the chosen subcommand's function in `run`."""
    root = _OneLineErrors(
        prog=status.PROGRAM,
        description=_DESCRIPTION,
        epilog=_EXIT_STATUSES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    subparsers = root.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Callable[[argparse.Namespace], int]) -> argparse.ArgumentParser:
        description = inspect.getdoc(run) or ""
        subparser = subparsers.add_parser(
            name,
            help=description.partition("\n")[0],
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        subparser.set_defaults(run=run)
        return subparser

    summary = command("summary", commands.summary)
    _add_traces(summary)
    _add_display_options(summary)
    _add_peak(summary)

    diff = command("diff", commands.diff)
    diff.add_argument("before", metavar="BEFORE", help="a trace, or a log folder with each rank's")
    diff.add_argument("after", metavar="AFTER", help="the same for the run to judge")
    diff.add_argument(
        "--fail-above",
        type=_percent,
        metavar="PERCENT",
        help="exit with 1 if AFTER is more than this much slower",
    )
    diff.add_argument(
        "--strict",
        action="store_true",
        help="exit with 3 if that is neither shown nor ruled out; alone, it uses a limit of 10",
    )
    _add_display_options(diff)

    capture = command("capture", commands.capture)
    capture.add_argument("targets", nargs="+", metavar="HOST:PORT", help="each program's server")
    capture.add_argument(
        "--duration", type=_seconds, default=2.0, help="in seconds, or such as 500ms (default: 2)"
    )
    capture.add_argument(
        "--python-tracer", action="store_true", help="add every Python call, which is slow"
    )
    _add_output(capture, "a log folder, or a .pb file for one host", default="profiles")

    export = command("export", commands.export)
    _add_traces(export)
    _add_output(export, "a .json or .json.gz file", default="perfetto.json.gz")

    report = command("report", commands.report)
    _add_traces(report)
    _add_output(report, "an HTML file", default="report.html")
    _add_peak(report)

    run = command("run", script.run)
    run.add_argument(
        "--skip", type=_count, default=5, help="steps of warm-up to leave out (default: 5)"
    )
    run.add_argument(
        "--steps", type=_positive_count, default=20, help="steps to record (default: 20)"
    )
    run.add_argument(
        "--memory", action="store_true", help="also record memory, for its peak and its growth"
    )
    _add_output(run, "the trace's file", default="profile.xplane.pb")
    _add_display_options(run)
    _add_peak(run)
    run.add_argument(
        "-m",
        dest="is_module",
        action="store_true",
        help="SCRIPT is a module's name, as for python -m",
    )
    # As one argument, since argparse would take a "--" out of the script's own.
    run.add_argument(
        "script", nargs=argparse.PARSER, metavar="SCRIPT", help="a Python file, and its arguments"
    )
    return root


def _add_traces(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "traces", nargs="+", metavar="TRACE", help="a trace for each rank, or their log folder"
    )


def _add_display_options(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--json", action="store_true", help="print JSON, with every row of every table"
    )
    command.add_argument(
        "--top", type=_count, default=10, help="rows to print of each table (default: 10)"
    )


def _add_peak(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--peak-tflops",
        type=_tflops,
        metavar="TFLOPS",
        help="one device's peak, to give FLOP/s as a share of it",
    )


def _add_output(command: argparse.ArgumentParser, what: str, *, default: str) -> None:
    command.add_argument(
        "-o", "--output", type=Path, default=Path(default), help=f"{what} (default: {default})"
    )


def _seconds(text: str) -> float:
    if found := re.fullmatch(f"({_DECIMAL})(ms|s)?", text):
        seconds = float(found[1])
        if found[2] == "ms":
            seconds /= 1000
        if 0 < seconds <= _LONGEST_CAPTURE_SECONDS:
            return seconds
    raise argparse.ArgumentTypeError(f"expected a time such as 2, 2s or 500ms, got {text!r}")


def _percent(text: str) -> float:
    found = re.fullmatch(f"({_DECIMAL})%?", text)
    if not found or math.isinf(float(found[1])):
        raise argparse.ArgumentTypeError(f"expected a percentage such as 10, got {text!r}")
    return float(found[1])


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number, got {text!r}")
    return int(text)


def _positive_count(text: str) -> int:
    if not _count(text):
        raise argparse.ArgumentTypeError("expected 1 or more, got 0")
    return int(text)


def _tflops(text: str) -> float:
    if not re.fullmatch(_DECIMAL, text) or not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a number above 0, such as 312, got {text!r}")
    return float(text)
