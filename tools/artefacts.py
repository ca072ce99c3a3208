"""Builds a package's sdist and wheel from a git revision, and checks what they hold."""

import sys
import tarfile
import zipfile
from pathlib import Path

from projects import Project, ToolError, run


def check_out(root: Path, revision: str, package: str, into: Path) -> Project:
    """Copy a package as it stood at `revision`, so that no stray file reaches its artefacts."""
    run("git", "clone", "--quiet", "--shared", "--no-checkout", root, into)
    commit = run("git", "rev-parse", f"{revision}^{{commit}}", cwd=root).strip()
    run("git", "checkout", "--quiet", commit, "--", f"packages/{package}", cwd=into)
    return Project.read(into / "packages" / package)


def build(project: Project, out: Path) -> tuple[Path, Path]:
    """Return the checked sdist, and the wheel that was built from it, both in `out`."""
    run(sys.executable, "-m", "build", "--outdir", out, project.folder)
    [sdist], [wheel] = out.glob("*.tar.gz"), out.glob("*.whl")
    with tarfile.open(sdist) as tar, zipfile.ZipFile(wheel) as archive:
        in_sdist = {name.partition("/")[2] for name in tar.getnames()}
        in_wheel = {name for name in archive.namelist() if not name.endswith("/")}
    if found := problems(project, in_sdist, in_wheel):
        raise ToolError(f"the artefacts of {project.name} are faulty: {'; '.join(found)}")
    run(sys.executable, "-m", "twine", "check", "--strict", sdist, wheel)
    return sdist, wheel


def problems(project: Project, in_sdist: set[str], in_wheel: set[str]) -> list[str]:
    """Say what is wrong with artefacts that hold these files."""
    source, home = project.folder / "src", f"trainrig/{project.name}/"
    wanted = {path.relative_to(source).as_posix() for path in source.rglob("*") if path.is_file()}
    code = {name for name in in_wheel if ".dist-info/" not in name}

    found = [f"the wheel lacks {name}" for name in sorted({*wanted, home + "py.typed"} - code)]
    # Uninstalling would take a file outside the package's own folder away from its siblings.
    found += [f"{name} is outside {home}" for name in sorted(code) if not name.startswith(home)]
    found += [
        f"the sdist lacks {name}" for name in ("LICENSE", "README.md") if name not in in_sdist
    ]
    if not any(name.endswith("/LICENSE") for name in in_wheel - code):
        found.append("the wheel lacks LICENSE")
    # A build that cannot compile falls back to a pure wheel, which must never be released.
    compiled = any(name.endswith((".so", ".pyd")) for name in code)
    if (project.folder / "CMakeLists.txt").exists() and not compiled:
        found.append("the wheel lacks its extension module, so the C build failed")
    return found
