"""Releases one package: sets its version, and builds and checks its tag. Publishes nothing."""

import argparse
import hashlib
import re
import shutil
import tempfile
from pathlib import Path

from packaging.version import InvalidVersion, Version

import artefacts
from projects import ROOT, Project, ToolError, find_projects, run, write_atomically

PARTS = ("major", "minor", "patch")


def next_version(current: Version, wanted: str) -> Version:
    if wanted in PARTS:
        numbers, part = [current.major, current.minor, current.micro], PARTS.index(wanted)
        # 0.2.0rc1 is followed by 0.2.0.
        if not current.is_prerelease or any(numbers[part + 1 :]):
            numbers[part:] = [numbers[part] + 1] + [0] * (2 - part)
        return Version(".".join(map(str, numbers)))
    try:
        version = Version(wanted)
    except InvalidVersion:
        raise ToolError(f"expected {', '.join(PARTS)} or a version, got {wanted!r}") from None
    if version <= current:
        raise ToolError(f"{version} is not after the current version, {current}")
    return version


def bump(project: Project, wanted: str) -> Version:
    """Set the version in pyproject.toml and in `__init__.py`, and change nothing else."""
    version = next_version(Version(project.version), wanted)
    names = {project.folder / "pyproject.toml": "version", project.front_door: "__version__"}
    # Both texts are made before either is written, so that a refusal leaves the two in step.
    texts = {}
    for path, name in names.items():
        texts[path] = with_version(path, name, old=project.version, new=version)
    for path, text in texts.items():
        write_atomically(path, text)
    return version


def with_version(path: Path, name: str, *, old: str, new: Version) -> str:
    """Return the file's text with its line `name = "old"` changed to the new version."""
    line = rf"""^({name}\s*=\s*["']){re.escape(old)}(?=["'])"""
    text, count = re.subn(line, rf"\g<1>{new}", path.read_bytes().decode(), flags=re.MULTILINE)
    if count != 1:
        raise ToolError(f'expected one line `{name} = "{old}"` in {path}, got {count}')
    return text


def build(root: Path, tag: str) -> list[Path]:
    """Build the tagged package into dist/<tag>/, which appears only if every check passes."""
    package, _, version = tag.rpartition("-v")
    if package not in (projects := find_projects(root)):
        raise ToolError(
            f"expected a tag such as hooks-v0.1.0 for one of {', '.join(projects)}, got {tag!r}"
        )
    if tag not in run("git", "tag", cwd=root).splitlines():
        raise ToolError(f"there is no tag {tag}; commit the version, then run `git tag {tag}`")
    out = root / "dist" / tag
    out.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as tree, tempfile.TemporaryDirectory(dir=out.parent) as work:
        project = artefacts.check_out(root, f"refs/tags/{tag}", package, Path(tree))
        if project.version != version:
            raise ToolError(
                f"{tag} points at version {project.version} of {package}; "
                "move the tag to the commit that sets its version"
            )
        draft = Path(work) / tag
        files = artefacts.build(project, draft)
        sums = [f"{hashlib.sha256(f.read_bytes()).hexdigest()}  {f.name}\n" for f in files]
        (draft / "SHA256SUMS").write_text("".join(sums), "utf-8")
        shutil.rmtree(out, ignore_errors=True)
        draft.rename(out)
    return sorted(out.iterdir())


def main() -> None:
    projects = find_projects()
    parser = argparse.ArgumentParser(prog="release", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    bumping = commands.add_parser("bump", help="set a package's version")
    bumping.add_argument("package", choices=projects)
    bumping.add_argument("version", help="major, minor, patch, or a version such as 0.2.0rc1")
    building = commands.add_parser("build", help="build and check a tag into dist/TAG/")
    building.add_argument("tag", help="PACKAGE-vVERSION, such as hooks-v0.1.0")
    options = parser.parse_args()
    try:
        if options.command == "build":
            print(*build(ROOT, options.tag), sep="\n")
        else:
            name = options.package
            version = bump(projects[name], options.version)
            print(
                f"{name} is now {version}. To release it:\n"
                f'  git commit -m "Release {name} {version}" packages/{name}\n'
                f"  git tag {name}-v{version}\n"
                f"  tools/nox -s release -- build {name}-v{version}"
            )
    except ToolError as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")


if __name__ == "__main__":
    main()
