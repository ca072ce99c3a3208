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
    """Print a step's budget, findings, and time by op and module.

    Traces that ran together are taken as the ranks of one job. The notes at the end
    say what the traces lack, and so what the findings do not cover.
    """
    from .._analysis.summary import summarize

    show(summarize(*args.traces, peak_tflops=args.peak_tflops), args)
    return status.SUCCESS


def diff(args: argparse.Namespace) -> int:
    """Print what changed per step between two runs, allowing for noise.

    The verdict is "regression" if a slowdown above the limit is shown, "ok" if it is
    ruled out, and "inconclusive" if neither. Record 20 steps or more after warming
    up, in the same way and on the same kind of machine.

    It exits with 1 for a regression under --fail-above or --strict, and with 3 for an
    inconclusive verdict under --strict. With neither option, the limit is 10% and no
    verdict fails.
    """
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
    """Record running programs through their profiler servers.

    The servers may be this package's, JAX's or TensorFlow's, and all record at once.
    Ctrl-C ends the capture early and keeps its data.
    """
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
    """Write every span as JSON for ui.perfetto.dev.

    There is no cap on the number of events. Counters and flow arrows are left out.
    """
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
    """Write the summary as one HTML page that loads nothing else.

    The page adds each step's budget, and memory over time. Its tables sort, and hold
    the largest 1,000 rows.
    """
    from .._analysis.summary import summarize
    from .._export import load_for_output

    traces = load_for_output(args.traces, args.output)
    page = summarize(*traces, peak_tflops=args.peak_tflops).to_html()
    with replacing(args.output) as file:
        file.write(page.encode())
    print(f"Wrote {args.output}")
    return status.SUCCESS
