"""Every routine task, for every folder under packages/. `tools/nox --list` names them."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Sequence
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
PROJECTS = find_projects()
each_project = nox.parametrize("project", list(PROJECTS.values()), ids=list(PROJECTS))
# What the pytest plugins in tools/ import.
PLUGINS = ["griffe", "pytest"]


def group(project: Project, name: str) -> list[str]:
    return list(nox.project.dependency_groups(project.pyproject, name))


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
        needed = [r for project in projects for r in group(project, group_name)]
        install(session, *wheels, *needed, *also, constraints=constraints)
        # In a reused environment pip keeps the old build, since the version is the same.
        session.install("--force-reinstall", "--no-deps", *wheels)


def run_steps(
    session: nox.Session, project: Project, steps: list[dict[str, Any]], arguments: Sequence[str]
) -> None:
    """Run steps from a package's [tool.trainrig] table, with `arguments` added to each."""
    session.chdir(project.folder)
    for step in steps:
        paths = [str(TOOLS)]
        with tempfile.TemporaryDirectory() as overlay:
            if "overlay" in step:
                session.install("--no-deps", "--no-compile", "--target", overlay, *step["overlay"])
                paths.insert(0, overlay)
            env = {"PYTHONPATH": os.pathsep.join(paths), **step.get("env", {})}
            session.run(*step["run"], *arguments, env=env)


def ruff(session: nox.Session, *paths: str) -> None:
    session.run("ruff", "check", *paths)
    session.run("ruff", "format", "--check", *paths)


@nox.session
@each_project
def lint(session: nox.Session, project: Project) -> None:
    """Check style and formatting with ruff, tests included."""
    install(session, "ruff")
    ruff(session, str(project.folder))


@nox.session
def tools(session: nox.Session) -> None:
    """Lint, type-check and test the repository's own tools."""
    install(session, *PLUGINS, "build", "mypy", "nox", "ruff", "twine")
    ruff(session, "noxfile.py", "tools")
    sources = [str(path) for path in sorted(TOOLS.glob("*.py"))]
    session.run("mypy", "noxfile.py", *sources, env={"MYPYPATH": str(TOOLS)})
    session.run("pytest", "tools/tests", *session.posargs)


@nox.session
@each_project
def tests(session: nox.Session, project: Project) -> None:
    """Test the built wheel, alone in its own environment."""
    install_wheels(session, [project], "test", PLUGINS)
    run_steps(session, project, project.test_steps, session.posargs)


@nox.session
@each_project
def types(session: nox.Session, project: Project) -> None:
    """Check the source with mypy in strict mode."""
    install(session, "mypy", *group(project, "types"))
    source = str(project.folder / "src")
    session.run("mypy", source, env={"MYPYPATH": source})


@nox.session(default=False)
@each_project
def oldest(session: nox.Session, project: Project) -> None:
    """Test the wheel with each dependency at its declared lower bound."""
    for run in project.settings.get("oldest", [{}]):
        bounds = project.lower_bounds(run.get("extras", list(project.extras)))
        pins = [f"{n}=={v}" for n, v in bounds.items() if n not in run.get("unpinned", [])]
        # The usual constraints name the newest versions, which need newer dependencies.
        install_wheels(
            session, [project], run.get("group", "test"), PLUGINS + pins, Path(os.devnull)
        )
        run_steps(session, project, run.get("steps", project.test_steps), session.posargs)


@nox.session(python=["3.12", "3.13"], default=False)
def newer(session: nox.Session) -> None:
    """Test every wheel, or those named after `--`, on a newer Python, in one environment."""
    if unknown := set(session.posargs) - set(PROJECTS):
        session.error(f"no package {unknown.pop()!r}; choose from {', '.join(PROJECTS)}")
    projects = [PROJECTS[name] for name in session.posargs or PROJECTS]
    install_wheels(session, projects, "test", PLUGINS)
    failed = []
    for project in projects:
        try:
            run_steps(session, project, project.test_steps, [])
        except CommandFailed:
            failed.append(project.name)
    if failed:
        session.error(f"the tests of {', '.join(failed)} failed")


@nox.session(default=False)
@each_project
def bench(session: nox.Session, project: Project) -> None:
    """Run the benchmarks, or those named after `--`. The machine should be otherwise idle."""
    scripts = {p.stem: p for p in sorted(project.folder.glob("benchmarks/[!_]*.py"))}
    if unknown := set(session.posargs) - set(scripts):
        session.error(f"no benchmark {unknown.pop()!r}; choose from {', '.join(scripts)}")
    install_wheels(session, [project], "bench")
    # `install` leaves no bytecode, so a warm-up must be free to write what users' pip would have.
    env = {"PYTHONPATH": str(TOOLS), "PYTHONDONTWRITEBYTECODE": None}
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
    """Check the GitHub Actions workflow with actionlint, which must be on PATH."""
    session.run("actionlint")


@nox.session(default=False)
def demo(session: nox.Session) -> None:
    """Run each package's example on handwritten digits; files go to build/demo/."""
    install_wheels(session, list(PROJECTS.values()), "demo")
    session.run("python", "tools/demo.py", *session.posargs)


def add_task(project: Project, name: str, task: dict[str, Any]) -> None:
    def run(session: nox.Session) -> None:
        install_wheels(session, [project], task.get("group", "test"), PLUGINS)
        run_steps(session, project, task["steps"], session.posargs)

    run.__doc__ = task["help"]
    nox.session(name=name, default=False)(run)


for _project in PROJECTS.values():
    for _name, _task in _project.settings.get("tasks", {}).items():
        add_task(_project, _name, _task)
