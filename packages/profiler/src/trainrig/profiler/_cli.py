"""The `trainrig-profile` command.

Each subcommand is a function that returns the exit status, and whose docstring is its help. It
imports only what it needs: `summary` must work without gRPC, and `--help` need not wait for NumPy.
"""

import argparse
import io
import json
import math
import os
import re
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from ._files import TraceError, check_writable, replacing
from ._render.wording import printable

if TYPE_CHECKING:
    from ._analysis.diff import Diff
    from ._analysis.summary import Summary
    from ._formats.trace import Trace

_PROGRAM = "trainrig-profile"

_SUCCESS = 0
_REGRESSION = 1
_ERROR = 2
# These two are what a shell reports for a death by SIGINT and by SIGPIPE.
_INTERRUPTED = 130
_BROKEN_PIPE = 141

_DECIMAL = r"\d+\.?\d*|\.\d+"
_LONGEST_CAPTURE_SECONDS = 24 * 60 * 60


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    args = parser().parse_args(argv)
    # Nothing here multiplies matrices, and OpenBLAS's threads spin as they start.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status: int = args.run(args)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader, such as `head`, has seen enough. Python would flush, and fail, again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE
    except (TraceError, OSError) as error:
        print(f"{_PROGRAM}: error: {printable(str(error))}", file=sys.stderr)
        return _ERROR
    except KeyboardInterrupt:
        return _INTERRUPTED
    return status


# The arguments


class _OneLineErrors(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(_ERROR, f"{_PROGRAM}: error: {printable(message)}; see {self.prog} --help\n")


def parser() -> argparse.ArgumentParser:
    """Return the parser. It leaves the chosen subcommand's function in `run`."""
    root = _OneLineErrors(
        prog=_PROGRAM,
        description="Say why a step is slow. A TRACE is an .xplane.pb, Kineto or Chrome JSON "
        "(gzipped or not, 2 GiB at most when unpacked), or a log folder.",
        epilog="Exit status: 0 for success, 1 for a regression, 2 for an error.",
    )
    commands = root.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Callable[[argparse.Namespace], int]) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=run.__doc__, description=run.__doc__)
        subparser.set_defaults(run=run)
        return subparser

    summary = command("summary", _summary)
    _add_traces(summary)
    _add_display_options(summary)

    diff = command("diff", _diff)
    diff.add_argument("before", metavar="BEFORE")
    diff.add_argument("after", metavar="AFTER")
    diff.add_argument(
        "--fail-above", type=_percent, metavar="PERCENT", help="exit 1 if this much slower"
    )
    _add_display_options(diff)

    capture = command("capture", _capture)
    capture.add_argument("targets", nargs="+", metavar="HOST:PORT")
    capture.add_argument(
        "--duration", type=_seconds, default=2.0, help="in seconds, or such as 500ms (2)"
    )
    capture.add_argument(
        "--python-tracer", action="store_true", help="add every Python call, which is slow"
    )
    _add_output(capture, "a log folder, or a .pb file for one host", default="profiles")

    export = command("export", _export)
    _add_traces(export)
    _add_output(export, "a .json or .json.gz file", default="perfetto.json.gz")

    report = command("report", _report)
    _add_traces(report)
    _add_output(report, "an HTML file", default="report.html")
    return root


def _add_traces(command: argparse.ArgumentParser) -> None:
    command.add_argument("traces", nargs="+", metavar="TRACE", help="one for each rank")


def _add_display_options(command: argparse.ArgumentParser) -> None:
    command.add_argument("--json", action="store_true", help="print all of it as JSON")
    command.add_argument("--top", type=_count, default=10, help="rows a table (10)")


def _add_output(command: argparse.ArgumentParser, what: str, *, default: str) -> None:
    command.add_argument(
        "-o", "--output", type=Path, default=Path(default), help=f"{what} ({default})"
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
        raise argparse.ArgumentTypeError(f"expected a number of rows, got {text!r}")
    return int(text)


# The subcommands


def _summary(args: argparse.Namespace) -> int:
    """print findings, then steps, devices, ops, annotations, scopes and source lines"""
    from ._analysis.summary import summarize

    _show(summarize(*args.traces), args)
    return _SUCCESS


def _diff(args: argparse.Namespace) -> int:
    """print what changed per step between two runs, allowing for noise"""
    from ._analysis.diff import diff

    result = diff(args.before, args.after, fail_above=args.fail_above)
    _show(result, args)
    return _REGRESSION if result.regression else _SUCCESS


def _show(result: "Summary | Diff", args: argparse.Namespace) -> None:
    if args.json:
        print(json.dumps(result.to_dict(), indent=1))
    else:
        print(result.to_text(top=args.top))


def _capture(args: argparse.Namespace) -> int:
    """record running programs through their profiler servers"""
    # gRPC would log what the error message already says. It reads this as it is imported.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    from ._recording.client import capture

    targets = list(dict.fromkeys(args.targets))
    paths = _capture_paths(targets, args.output)
    check_writable(paths[targets[0]])

    def announce() -> None:
        print(f"Capturing for {args.duration:g} s; Ctrl-C stops early and keeps it.", flush=True)

    results = capture(targets, args.duration, python_tracer=args.python_tracer, on_start=announce)
    # One host's failure must not cost the traces of the others.
    failures = []
    for target, result in results.items():
        if isinstance(result, TraceError):
            failures.append(str(result))
            continue
        with replacing(paths[target]) as file:
            file.write(result)
        print(f"Wrote {paths[target]}")
    if failures:
        raise TraceError("; ".join(failures))
    return _SUCCESS


def _capture_paths(targets: list[str], output: Path) -> dict[str, Path]:
    """Return each target's file. In a folder, that is a new run, laid out as XProf expects."""
    if output.suffix == ".pb":
        if len(targets) > 1:
            raise TraceError(f"{output} can hold one host's trace; give a folder for several")
        return {targets[0]: output}

    runs = output / "plugins" / "profile"
    while (run := runs / time.strftime("%Y_%m_%d_%H_%M_%S")).exists():
        time.sleep(0.2)  # the last capture began within this second
    paths = {}
    for target in targets:
        host = re.sub(r"[^\w.-]", "_", target)
        paths[target] = run / f"{host}.xplane.pb"
    return paths


def _export(args: argparse.Namespace) -> int:
    """write every event as JSON for ui.perfetto.dev"""
    from ._formats.perfetto import export
    from ._formats.trace import table_of

    traces = _load_for_output(args)
    export(traces, args.output)
    print(f"Wrote {sum(map(len, traces)):,} events to {args.output}")
    for trace in traces:
        for warning in (*trace.warnings, *table_of(trace).columns.losses):
            print(f"Note: {printable(warning)}")
    return _SUCCESS


def _report(args: argparse.Namespace) -> int:
    """write the summary as one self-contained HTML page"""
    from ._analysis.summary import summarize

    page = summarize(*_load_for_output(args)).to_html()
    with replacing(args.output) as file:
        file.write(page.encode())
    print(f"Wrote {args.output}")
    return _SUCCESS


def _load_for_output(args: argparse.Namespace) -> "list[Trace]":
    """Load the traces, and refuse an output that would replace one of them."""
    from ._formats.load import load_all

    traces = load_all(args.traces)
    if args.output.exists() and any(args.output.samefile(trace.path) for trace in traces):
        raise TraceError(f"{args.output} is the trace being read; give another name with -o")
    return traces
