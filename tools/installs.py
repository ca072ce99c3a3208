"""Installs the committed packages as a new user would, in fresh venvs outside the checkout.

Each package is installed alone from its wheel, its sdist and a git URL, and must run its README's
examples. It must bring no sibling, and no framework that it does not declare. Then all share one
venv, where uninstalling any one must leave the others whole.
"""

import argparse
import contextlib
import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from packaging.utils import canonicalize_name

import artefacts
from projects import ROOT, Project, ToolError, find_projects, run

# Each of these is large, so a package brings one only if its own dependencies name it.
FRAMEWORKS = {"cupy", "jax", "keras", "matplotlib", "onnxruntime", "tensorflow", "torch"}


class Venv:
    def __init__(self, folder: Path) -> None:
        run(sys.executable, "-m", "venv", folder)
        self.folder = folder

    def run(self, program: str, *arguments: str | Path) -> str:
        return run(self.folder / "bin" / program, *arguments, cwd=self.folder)

    def install(self, *requirements: str) -> None:
        constraints = ROOT / "constraints.txt"
        self.run("pip", "install", "--no-compile", "--constraint", constraints, *requirements)

    def uninstall(self, project: Project) -> None:
        self.run("pip", "uninstall", "--yes", project.metadata["name"])
        if left := self.files(project):
            raise ToolError(f"uninstalling {project.name} left {', '.join(sorted(left))} behind")

    def files(self, project: Project) -> set[str]:
        found = self.folder.glob(f"lib/*/site-packages/trainrig/{project.name}/**/*")
        return {p.as_posix().rpartition("site-packages/")[2] for p in found if is_shipped(p)}

    def distributions(self) -> set[str]:
        listed = json.loads(self.run("pip", "list", "--format=json"))
        return {canonicalize_name(entry["name"]) for entry in listed}

    def load(self, project: Project) -> None:
        self.run("python", "-c", f"import {project.module}")
        for command in project.metadata.get("scripts", {}):
            self.run(command, "--help")

    def run_readme(self, project: Project) -> None:
        self.run("python", ROOT / "tools" / "pages.py", project.folder / "README.md")


def is_shipped(path: Path) -> bool:
    return path.is_file() and path.suffix != ".pyc"


@contextlib.contextmanager
def fresh_venv() -> Iterator[Venv]:
    with tempfile.TemporaryDirectory() as folder:
        yield Venv(Path(folder))


@contextlib.contextmanager
def step(title: str) -> Iterator[None]:
    print(f"{title} ... ", end="", flush=True)
    start = time.perf_counter()
    yield
    print(f"ok ({time.perf_counter() - start:.0f} s)", flush=True)


def requirement(project: Project, url: str) -> str:
    return f"{project.metadata['name']}{project.readme_extras()} @ {url}"


def unwanted(project: Project, installed: set[str]) -> set[str]:
    """Name the siblings and frameworks that installing the project, with no extras, brought."""
    declared = {project.metadata["name"], *project.lower_bounds([])}
    # CuPy's distributions are named for their CUDA, as in cupy-cuda13x.
    watched = {name for name in installed if name.split("-")[0] in {"trainrig", *FRAMEWORKS}}
    return watched - declared


def check_alone(project: Project, sdist: Path, wheel: Path) -> None:
    # The pip that comes with Python 3.11 refuses a git URL that has no host.
    repository = ROOT.as_uri().replace("file://", "file://localhost", 1)
    sources = {
        "wheel": wheel.as_uri(),
        "sdist": sdist.as_uri(),
        "git URL": f"git+{repository}#subdirectory=packages/{project.name}",
    }
    # The three ways share the venv for the sake of the frameworks, which take most of the time.
    with fresh_venv() as venv:
        with step(f"{project.name}: load with no extras"):
            venv.install(str(wheel))
            if extra := unwanted(project, venv.distributions()):
                raise ToolError(f"{project.name} brings {', '.join(sorted(extra))} along")
            venv.load(project)
            expected = venv.files(project)
        for name, url in sources.items():
            with step(f"{project.name}: run the README from the {name}"):
                venv.uninstall(project)
                venv.install(requirement(project, url))
                if odd := venv.files(project) ^ expected:
                    raise ToolError(f"the {name} and the wheel differ in {', '.join(sorted(odd))}")
                venv.run_readme(project)


def check_together(wheels: list[tuple[Project, Path]]) -> None:
    with fresh_venv() as venv:
        with step("together: run every README"):
            venv.install(*(requirement(project, wheel.as_uri()) for project, wheel in wheels))
            venv.run("pip", "check")
            for project, _ in wheels:
                venv.run_readme(project)
        expected = {project.name: venv.files(project) for project, _ in wheels}
        for leaving, wheel in wheels:
            with step(f"together: uninstall {leaving.name}"):
                venv.uninstall(leaving)
                for other in (project for project, _ in wheels if project is not leaving):
                    if venv.files(other) != expected[other.name]:
                        raise ToolError(f"uninstalling {leaving.name} changed {other.name}")
                    venv.load(other)
                venv.install(str(wheel))


def check(names: list[str], work: Path) -> None:
    folders = [f"packages/{name}" for name in names]
    if run("git", "status", "--porcelain", *folders, cwd=ROOT):
        raise ToolError("a git URL installs only what is committed; commit your changes first")
    wheels = []
    for name in names:
        with step(f"{name}: build"):
            project = artefacts.check_out(ROOT, "HEAD", name, work / name)
            sdist, wheel = artefacts.build(project, work / f"{name}-dist")
        check_alone(project, sdist, wheel)
        wheels.append((project, wheel))
    if len(wheels) > 1:
        check_together(wheels)


def main() -> None:
    names = list(find_projects())
    parser = argparse.ArgumentParser(prog="installs", description=__doc__)
    parser.add_argument("packages", nargs="*", default=names, help="default: all")
    chosen = list(dict.fromkeys(parser.parse_args().packages))
    if unknown := set(chosen) - set(names):
        parser.error(f"no package {unknown.pop()!r}; choose from {', '.join(names)}")
    os.environ.pop("PYTHONPATH", None)
    try:
        with tempfile.TemporaryDirectory() as work:
            check(chosen, Path(work))
    except ToolError as error:
        parser.exit(1, f"\n{parser.prog}: error: {error}\n")


if __name__ == "__main__":
    main()
