"""The subcommands that work on traces and servers."""

import argparse
import json
import os
from typing import TYPE_CHECKING

from .._files import replacing
from .._render.wording import printable
from . import status

if TYPE_CHECKING:
    from .._analysis.diff import Diff
    from .._analysis.summary import Summary


def summary(args: argparse.Namespace) -> int:
    """print the step's budget, findings, and time by step, device, op and module"""
    from .._analysis.summary import summarize

    show(summarize(*args.traces, peak_tflops=args.peak_tflops), args)
    return status.SUCCESS


def diff(args: argparse.Namespace) -> int:
    """print what changed per step between two runs, allowing for noise"""
    from .._analysis.diff import DEFAULT_PERCENT, diff

    limit = args.fail_above
    if args.strict and limit is None:
        limit = DEFAULT_PERCENT
    result = diff(args.before, args.after, fail_above=limit)
    show(result, args)
    if result.regression:
        return status.REGRESSION
    if args.strict and result.verdict == "inconclusive":
        return status.INCONCLUSIVE
    return status.SUCCESS


def show(result: "Summary | Diff", args: argparse.Namespace) -> None:
    """Print a result as the display options ask."""
    if args.json:
        print(json.dumps(result.to_dict(), indent=1))
    else:
        print(result.to_text(top=args.top))


def capture(args: argparse.Namespace) -> int:
    """record running programs through their profiler servers"""
    # gRPC would log what the error message already says. It reads this as it is imported.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    from .._recording.client import capture_files

    def announce() -> None:
        print(f"Capturing for {args.duration:g} s; Ctrl-C stops early and keeps it.", flush=True)

    for path in capture_files(
        args.targets,
        args.duration,
        args.output,
        python_tracer=args.python_tracer,
        on_start=announce,
    ):
        print(f"Wrote {path}")
    return status.SUCCESS


def export(args: argparse.Namespace) -> int:
    """write every event as JSON for ui.perfetto.dev"""
    from .._export import export, load_for_output
    from .._formats.trace import table_of

    traces = load_for_output(args.traces, args.output)
    export(*traces, output=args.output)
    print(f"Wrote {sum(map(len, traces)):,} events to {args.output}")
    for trace in traces:
        for warning in (*trace.warnings, *table_of(trace).columns.losses):
            print(f"Note: {printable(warning)}")
    return status.SUCCESS


def report(args: argparse.Namespace) -> int:
    """write the summary as one self-contained HTML page"""
    from .._analysis.summary import summarize
    from .._export import load_for_output

    traces = load_for_output(args.traces, args.output)
    page = summarize(*traces, peak_tflops=args.peak_tflops).to_html()
    with replacing(args.output) as file:
        file.write(page.encode())
    print(f"Wrote {args.output}")
    return status.SUCCESS
