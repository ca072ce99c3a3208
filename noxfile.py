"""Every routine task, for every folder under packages/. `tools/nox --list` names them."""

import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import nox

nox.options.default_venv_backend = "virtualenv"
nox.options.error_on_missing_interpreters = True
nox.options.reuse_venv = "yes"

ROOT = Path(__file__).parent.resolve()
PROJECTS = {
    path.parent.name: nox.project.load_toml(path)
    for path in sorted(ROOT.glob("packages/*/pyproject.toml"))
}
each_package = nox.parametrize("package", list(PROJECTS), ids=list(PROJECTS))


def folder(package: str) -> Path:
    return ROOT / "packages" / package


def settings(package: str) -> dict[str, Any]:
    return dict(PROJECTS[package].get("tool", {}).get("trainrig", {}))


def group(package: str, name: str) -> list[str]:
    return list(nox.project.dependency_groups(PROJECTS[package], name))


def install(session: nox.Session, *requirements: str) -> None:
    # Compiling every file of TensorFlow and torch takes longer than unpacking them.
    session.install("--no-compile", "--constraint", str(ROOT / "constraints.txt"), *requirements)


def install_wheels(session: nox.Session, packages: list[str], group_name: str) -> None:
    """Build each package's wheel and install it, with the named dependency group."""
    with tempfile.TemporaryDirectory() as out:
        sources = [str(folder(package)) for package in packages]
        session.run_install("pip", "wheel", "--no-deps", "--wheel-dir", out, *sources, silent=True)
        wheels = [str(wheel) for wheel in Path(out).glob("*.whl")]
        install(session, *wheels, *(r for p in packages for r in group(p, group_name)))
        # In a reused environment pip keeps the old build, since the version is the same.
        session.install("--force-reinstall", "--no-deps", *wheels)


def run_steps(session: nox.Session, package: str, steps: list[dict[str, Any]]) -> None:
    """Run steps from a package's [tool.trainrig] table, which docs/contributing.md describes."""
    session.chdir(folder(package))
    for step in steps:
        paths = [str(ROOT / "tools")]
        with tempfile.TemporaryDirectory() as overlay:
            if "overlay" in step:
                session.install("--no-deps", "--no-compile", "--target", overlay, *step["overlay"])
                paths.insert(0, overlay)
            env = {"PYTHONPATH": os.pathsep.join(paths), **step.get("env", {})}
            session.run(*step["run"], *session.posargs, env=env)


@nox.session
@nox.parametrize("package", [*PROJECTS, "root"], ids=[*PROJECTS, "root"])
def lint(session: nox.Session, package: str) -> None:
    """Check style and formatting with ruff, tests included."""
    install(session, "ruff")
    paths = ["noxfile.py", "tools"] if package == "root" else [str(folder(package))]
    session.run("ruff", "check", *paths, *session.posargs)
    session.run("ruff", "format", "--check", *paths)


@nox.session
@each_package
def tests(session: nox.Session, package: str) -> None:
    """Test the built wheel, alone in its own environment."""
    install_wheels(session, [package], "test")
    run_steps(session, package, settings(package).get("tests", [{"run": ["pytest"]}]))


@nox.session
@each_package
def types(session: nox.Session, package: str) -> None:
    """Check the source with mypy in strict mode."""
    install(session, "mypy", *group(package, "types"))
    source = str(folder(package) / "src")
    session.run("mypy", source, env={"MYPYPATH": source})


@nox.session(default=False)
@each_package
def bench(session: nox.Session, package: str) -> None:
    """Run the benchmarks, or those named after `--`. The machine should be otherwise idle."""
    install_wheels(session, [package], "bench")
    scripts = {p.stem: p for p in sorted(folder(package).glob("benchmarks/[!_]*.py"))}
    for name in session.posargs or scripts:
        if name not in scripts:
            session.error(f"{package} has no benchmark {name!r}; choose from {', '.join(scripts)}")
        session.run("python", str(scripts[name]), env={"PYTHONPATH": str(ROOT / "tools")})


@nox.session(default=False)
@each_package
def build(session: nox.Session, package: str) -> None:
    """Build the sdist, and the wheel from it, into dist/<package>/."""
    install(session, "build")
    out = ROOT / "dist" / package
    shutil.rmtree(out, ignore_errors=True)
    session.run("python", "-m", "build", "--outdir", str(out), str(folder(package)))


@nox.session(default=False)
def demo(session: nox.Session) -> None:
    """Run each package's example on handwritten digits; files go to build/demo/."""
    install_wheels(session, list(PROJECTS), "demo")
    session.run("python", "tools/demo.py", *session.posargs)


def add_task(package: str, name: str, task: dict[str, Any]) -> None:
    def run(session: nox.Session) -> None:
        install_wheels(session, [package], task.get("group", "test"))
        run_steps(session, package, task["steps"])

    run.__doc__ = task["help"]
    nox.session(name=name, default=False)(run)


for _package in PROJECTS:
    for _name, _task in settings(_package).get("tasks", {}).items():
        add_task(_package, _name, _task)
