"""The `trainrig-profile` command. Each subcommand imports only what it needs."""

import argparse
import io
import json
import math
import os
import re
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from ._files import TraceError, check_writable, replacing
from ._finding import printable

_PROGRAM = "trainrig-profile"


def _seconds(text: str) -> float:
    found = re.fullmatch(r"(\d+\.?\d*|\.\d+)(ms|s)?", text)
    seconds = float(found[1]) / (1000 if found[2] == "ms" else 1) if found else 0
    if not 0 < seconds <= 86_400:
        raise argparse.ArgumentTypeError(f"expected a time such as 2, 2s or 500ms, got {text!r}")
    return seconds


def _percent(text: str) -> float:
    if not re.fullmatch(r"(\d+\.?\d*|\.\d+)%?", text) or math.isinf(float(text.rstrip("%"))):
        raise argparse.ArgumentTypeError(f"expected a percentage such as 10, got {text!r}")
    return float(text.rstrip("%"))


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a number of rows, got {text!r}")
    return int(text)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{_PROGRAM}: error: {printable(message)}; see {self.prog} --help\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog=_PROGRAM,
        description="Say why a step is slow. A TRACE is an .xplane.pb, Kineto or Chrome JSON "
        "(gzipped or not, 2 GiB at most when unpacked), or a log folder.",
        epilog="Exit status: 0 for success, 1 for a regression, 2 for an error.",
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    parsers = {}
    for run in (_summary, _diff, _capture, _export, _report):
        name = run.__name__[1:]
        parsers[name] = commands.add_parser(name, help=run.__doc__, description=run.__doc__)
        parsers[name].set_defaults(run=run)
    for name in ("summary", "export", "report"):
        parsers[name].add_argument("traces", nargs="+", metavar="TRACE", help="one for each rank")
    option = parsers["diff"].add_argument
    option("before", metavar="BEFORE")
    option("after", metavar="AFTER")
    option("--fail-above", type=_percent, metavar="PERCENT", help="exit 1 if this much slower")
    for name in ("summary", "diff"):
        parsers[name].add_argument("--json", action="store_true", help="print all of it as JSON")
        parsers[name].add_argument("--top", type=_count, default=10, help="rows a table (10)")
    option = parsers["capture"].add_argument
    option("targets", nargs="+", metavar="HOST:PORT")
    option("--duration", type=_seconds, default=2.0, help="in seconds, or such as 500ms (2)")
    option("--python-tracer", action="store_true", help="add every Python call, which is slow")
    for name, default, what in (
        ("capture", "profiles", "a log folder, or a .pb file for one host"),
        ("export", "perfetto.json.gz", "a .json or .json.gz file"),
        ("report", "report.html", "an HTML file"),
    ):
        parsers[name].add_argument(
            "-o", "--output", type=Path, default=Path(default), help=f"{what} ({default})"
        )
    return parser


def _show(result: Any, args: argparse.Namespace) -> None:
    print(json.dumps(result.to_dict(), indent=1) if args.json else result.to_text(top=args.top))


def _summary(args: argparse.Namespace) -> int:
    """print findings, then steps, devices, ops, annotations, scopes and source lines"""
    from ._summary import summarize

    _show(summarize(*args.traces), args)
    return 0


def _diff(args: argparse.Namespace) -> int:
    """print what changed per step between two runs, allowing for noise"""
    from ._diff import diff

    result = diff(args.before, args.after, fail_above=args.fail_above)
    _show(result, args)
    return int(result.regression)


def _capture(args: argparse.Namespace) -> int:
    """record running programs through their profiler servers"""
    # gRPC would log what the error message already says.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    from ._capture import capture

    targets = list(dict.fromkeys(args.targets))
    single = args.output.suffix == ".pb"
    if single and len(targets) > 1:
        raise TraceError(f"{args.output} can hold one host's trace; give a folder for several")
    runs = args.output / "plugins" / "profile"
    while (run := runs / time.strftime("%Y_%m_%d_%H_%M_%S")).exists():
        time.sleep(0.2)  # the last capture began within this second
    names = {target: re.sub(r"[^\w.-]", "_", target) + ".xplane.pb" for target in targets}
    paths = {target: args.output if single else run / name for target, name in names.items()}
    check_writable(paths[targets[0]])

    def started() -> None:
        print(f"Capturing for {args.duration:g} s; Ctrl-C stops early and keeps it.", flush=True)

    failures = []
    for target, result in capture(targets, args.duration, args.python_tracer, started).items():
        if isinstance(result, TraceError):
            failures.append(str(result))
            continue
        with replacing(paths[target]) as file:
            file.write(result)
        print(f"Wrote {paths[target]}")
    if failures:
        raise TraceError("; ".join(failures))
    return 0


def _load_for_output(args: argparse.Namespace) -> Any:
    from ._load import load_all

    traces = load_all(args.traces)
    if args.output.exists() and any(args.output.samefile(trace.path) for trace in traces):
        raise TraceError(f"{args.output} is the trace being read; give another name with -o")
    return traces


def _export(args: argparse.Namespace) -> int:
    """write every event as JSON for ui.perfetto.dev"""
    from ._export import export

    traces = _load_for_output(args)
    export(traces, args.output)
    print(f"Wrote {sum(map(len, traces)):,} events to {args.output}")
    for trace in traces:
        for warning in (*trace.warnings, *trace._raw.losses):
            print(f"Note: {printable(warning)}")
    return 0


def _report(args: argparse.Namespace) -> int:
    """write the summary as one self-contained HTML page"""
    from ._summary import summarize

    page = summarize(*_load_for_output(args)).to_html()
    with replacing(args.output) as file:
        file.write(page.encode())
    print(f"Wrote {args.output}")
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    # Nothing here multiplies matrices, and OpenBLAS's threads spin as they start.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status: int = args.run(args)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (TraceError, OSError) as error:
        print(f"{_PROGRAM}: error: {printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return status
