"""Runs every package's digits example, each in a process of its own, and prints what they print."""

import argparse
import subprocess
import sys
import textwrap
import time
from pathlib import Path

from projects import ROOT, Project, find_projects

# The story's order. Any other package follows.
ORDER = ["gpu_ops", "hooks", "ipu_outfeed", "profiler", "onnx_compat"]


def run_example(project: Project, out: Path) -> bool:
    print(f"\n== {project.name}: {project.metadata['description']}\n", flush=True)
    command = [sys.executable, str(project.folder / "examples" / "digits.py"), "--out", str(out)]
    # The frameworks log to stderr as they start, which only matters when an example fails.
    result = subprocess.run(command, capture_output=True, text=True)
    print(textwrap.indent(result.stdout.rstrip(), "   "), flush=True)
    if result.returncode:
        print(result.stderr, file=sys.stderr)
    return result.returncode == 0


def main() -> None:
    projects = find_projects()
    packages = list(dict.fromkeys([*ORDER, *projects]))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "demo", help="where files go")
    parser.add_argument("--only", nargs="+", choices=packages, default=packages, help="run these")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)

    start = time.perf_counter()
    if failed := [name for name in options.only if not run_example(projects[name], options.out)]:
        sys.exit(f"\nThe example failed for {', '.join(failed)}; its error is above.")
    print(f"\nDone in {time.perf_counter() - start:.0f} s. The files are in {options.out}.")


if __name__ == "__main__":
    main()
