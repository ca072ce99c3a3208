"""Every routine task, for every folder under packages/. `tools/nox --list` names them."""

import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import nox
from nox.command import CommandFailed

sys.path.insert(0, str(Path(__file__).resolve().parent / "tools"))
from projects import ROOT, Project, find_projects

nox.options.default_venv_backend = "virtualenv"
nox.options.error_on_missing_interpreters = True
nox.options.reuse_venv = "yes"

TOOLS = ROOT / "tools"
CONSTRAINTS = ROOT / "constraints.txt"
NO_CONSTRAINTS = Path(os.devnull)
PROJECTS = find_projects()
each_project = nox.parametrize("project", list(PROJECTS.values()), ids=list(PROJECTS))
# What the pytest plugins in tools/ import.
PLUGINS = ["griffe", "pytest"]
LINTERS = ["import-linter", "ruff"]
# ruff formats the signatures in the reference.
MANUAL = ["griffe", "mkdocstrings-python", "ruff", "zensical"]
# `install` compiles nothing, so the first import must be free to write the bytecode that it needs.
# Otherwise each process that a test starts would compile its framework again.
WRITE_BYTECODE = {"PYTHONDONTWRITEBYTECODE": None}

# One command from a package's [tool.trainrig] table, which docs/contributing.md describes.
Step = dict[str, Any]


def group(project: Project, name: str) -> list[str]:
    return list(nox.project.dependency_groups(project.pyproject, name))


def chosen_projects(session: nox.Session) -> list[Project]:
    """Return the packages named after `--`, or all of them."""
    if unknown := set(session.posargs) - set(PROJECTS):
        session.error(f"no package {unknown.pop()!r}; choose from {', '.join(PROJECTS)}")
    return [PROJECTS[name] for name in session.posargs or PROJECTS]


def install(session: nox.Session, *requirements: str, constraints: Path = CONSTRAINTS) -> None:
    # Compiling every file of TensorFlow and torch takes longer than unpacking them.
    session.install("--no-compile", "--constraint", str(constraints), *requirements)


def install_wheels(
    session: nox.Session,
    projects: Sequence[Project],
    group_name: str,
    also: Iterable[str] = (),
    constraints: Path = CONSTRAINTS,
) -> None:
    """Build each project's wheel and install it, with the named dependency group."""
    with tempfile.TemporaryDirectory() as out:
        sources = [str(project.folder) for project in projects]
        session.run_install("pip", "wheel", "--no-deps", "--wheel-dir", out, *sources, silent=True)
        wheels = [str(wheel) for wheel in Path(out).glob("*.whl")]
        needed = list(also)
        for project in projects:
            needed += group(project, group_name)
        install(session, *wheels, *needed, constraints=constraints)
        # In a reused environment pip keeps the old build, since the version is the same.
        session.install("--force-reinstall", "--no-deps", *wheels)


def run_steps(
    session: nox.Session, project: Project, steps: list[Step], arguments: Sequence[str]
) -> None:
    """Run steps from a package's [tool.trainrig] table, with `arguments` added to each."""
    session.chdir(project.folder)
    for step in steps:
        paths = [str(TOOLS)]
        with tempfile.TemporaryDirectory() as overlay:
            if "overlay" in step:
                session.install("--no-deps", "--no-compile", "--target", overlay, *step["overlay"])
                paths.insert(0, overlay)
            env = {"PYTHONPATH": os.pathsep.join(paths), **WRITE_BYTECODE, **step.get("env", {})}
            session.run(*step["run"], *arguments, env=env)


def run_tests(session: nox.Session, project: Project, arguments: Sequence[str] = ()) -> None:
    """Run all of a package's tests, after getting the browser if they need one."""
    if project.settings.get("browser"):
        session.run("python", str(TOOLS / "browser.py"))
    run_steps(session, project, project.test_steps, arguments)


def check_each(
    session: nox.Session, projects: Sequence[Project], check: Callable[[nox.Session, Project], None]
) -> None:
    """Check every project, also after one has failed, and then name those that failed."""
    failed = []
    for project in projects:
        try:
            check(session, project)
        except CommandFailed:
            failed.append(project.name)
    if failed:
        session.error(f"the checks of {', '.join(failed)} failed")


def ruff(session: nox.Session, *paths: str) -> None:
    session.run("ruff", "check", *paths)
    session.run("ruff", "format", "--check", *paths)


def run_linters(session: nox.Session, project: Project) -> None:
    session.chdir(project.folder)
    ruff(session, ".")
    session.run("lint-imports", "--no-cache", env={"PYTHONPATH": "src"}, silent=True)
    session.run("python", str(TOOLS / "layout.py"), project.name)


def run_quick_checks(session: nox.Session, project: Project) -> None:
    run_linters(session, project)
    run_steps(session, project, project.quick_steps, [])


@nox.session
@each_project
def lint(session: nox.Session, project: Project) -> None:
    """Check style, formatting, the direction of imports and the size of folders."""
    install(session, *LINTERS)
    run_linters(session, project)


@nox.session
def tools(session: nox.Session) -> None:
    """Lint, type-check and test the repository's own tools."""
    needed = ["build", "mypy", "nox", "playwright", "twine", "types-markdown"]
    install(session, *PLUGINS, *MANUAL, *needed)
    ruff(session, "noxfile.py", "tools")
    sources = [str(path) for path in sorted(TOOLS.glob("*.py"))]
    session.run("mypy", "noxfile.py", *sources, env={"MYPYPATH": str(TOOLS)})
    session.run("pytest", "tools/tests", *session.posargs)


@nox.session
def docs(session: nox.Session) -> None:
    """Build the manual into build/manual/site/. A broken link or a stale headline fails."""
    install(session, *MANUAL)
    session.run("python", "tools/manual.py", env={"PYTHONPATH": str(TOOLS)})


@nox.session
@each_project
def tests(session: nox.Session, project: Project) -> None:
    """Test the built wheel, alone in its own environment."""
    install_wheels(session, [project], "test", PLUGINS)
    run_tests(session, project, session.posargs)


@nox.session
@each_project
def types(session: nox.Session, project: Project) -> None:
    """Check the source with mypy in strict mode."""
    install(session, "mypy", *group(project, "types"))
    source = str(project.folder / "src")
    session.run("mypy", source, env={"MYPYPATH": source})


@nox.session(default=False)
def quick(session: nox.Session) -> None:
    """Lint and run the fast tests of every package, or of those named after `--`."""
    projects = chosen_projects(session)
    install_wheels(session, projects, "test", PLUGINS + LINTERS)
    check_each(session, projects, run_quick_checks)


@nox.session(default=False)
@each_project
def oldest(session: nox.Session, project: Project) -> None:
    """Test the wheel with each dependency at its declared lower bound."""
    for run in project.settings.get("oldest", [{}]):
        bounds = project.lower_bounds(run.get("extras", list(project.extras)))
        unpinned = run.get("unpinned", [])
        pins = [f"{name}=={version}" for name, version in bounds.items() if name not in unpinned]
        # The usual constraints name recent versions, which need newer dependencies.
        group_name = run.get("group", "test")
        install_wheels(session, [project], group_name, PLUGINS + pins, constraints=NO_CONSTRAINTS)
        if "steps" in run:
            run_steps(session, project, run["steps"], session.posargs)
        else:
            run_tests(session, project, session.posargs)


@nox.session(python=["3.12", "3.13"], default=False)
def newer(session: nox.Session) -> None:
    """Test every wheel, or those named after `--`, on a newer Python, in one environment."""
    projects = chosen_projects(session)
    install_wheels(session, projects, "test", PLUGINS)
    check_each(session, projects, run_tests)


# The newest JAX and NumPy need a newer Python than the packages do. A reused environment would keep
# the releases that it already has.
@nox.session(python="3.13", reuse_venv=False, default=False)
def newest(session: nox.Session) -> None:
    """Test every wheel, or those named after `--`, against the newest release of each framework."""
    projects = chosen_projects(session)
    install_wheels(session, projects, "test", PLUGINS, constraints=NO_CONSTRAINTS)
    names = [project.name for project in projects]
    try:
        check_each(session, projects, run_tests)
    finally:
        # Last, so that the verdict stands beside the releases that it covers.
        session.run("python", str(TOOLS / "newest.py"), *names)


@nox.session(default=False)
@each_project
def bench(session: nox.Session, project: Project) -> None:
    """Run the benchmarks, or those named after `--`. The machine should be otherwise idle."""
    scripts = {p.stem: p for p in sorted(project.folder.glob("benchmarks/[!_]*.py"))}
    if unknown := set(session.posargs) - set(scripts):
        session.error(f"no benchmark {unknown.pop()!r}; choose from {', '.join(scripts)}")
    install_wheels(session, [project], "bench")
    env = {"PYTHONPATH": str(TOOLS), **WRITE_BYTECODE}
    for name in session.posargs or scripts:
        session.run("python", str(scripts[name]), env=env)


@nox.session(default=False)
@each_project
def build(session: nox.Session, project: Project) -> None:
    """Build the sdist, and the wheel from it, into dist/<package>/."""
    install(session, "build")
    out = ROOT / "dist" / project.name
    shutil.rmtree(out, ignore_errors=True)
    session.run("python", "-m", "build", "--outdir", str(out), str(project.folder))


@nox.session(default=False)
def installs(session: nox.Session) -> None:
    """Install the committed packages as users do: each alone in three ways, then all together."""
    install(session, "build", "twine")
    session.run("python", "tools/installs.py", *session.posargs)


@nox.session(default=False)
def release(session: nox.Session) -> None:
    """`-- bump hooks minor` sets a version; `-- build hooks-v0.2.0` builds and checks a tag."""
    install(session, "build", "twine")
    session.run("python", "tools/release.py", *session.posargs)


@nox.session(default=False, venv_backend="none")
def workflow(session: nox.Session) -> None:
    """Check the GitHub Actions workflows with actionlint, which must be on PATH."""
    session.run("actionlint")


@nox.session(default=False)
def demo(session: nox.Session) -> None:
    """Run each package's example on handwritten digits; files go to build/demo/."""
    install_wheels(session, list(PROJECTS.values()), "demo")
    session.run("python", "tools/demo.py", *session.posargs, env=WRITE_BYTECODE)


def add_task(project: Project, name: str, task: dict[str, Any]) -> None:
    """Make a session of one table under a package's [tool.trainrig.tasks]."""

    def run(session: nox.Session) -> None:
        install_wheels(session, [project], task.get("group", "test"), PLUGINS)
        run_steps(session, project, task["steps"], session.posargs)

    run.__doc__ = task["help"]
    nox.session(name=name, default=False)(run)


for _project in PROJECTS.values():
    for _name, _task in _project.settings.get("tasks", {}).items():
        add_task(_project, _name, _task)
