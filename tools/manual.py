"""Builds the manual into build/manual/site/, and fails on a broken link or a page left out.

The READMEs live beside their packages, and the generator wants all pages in one folder. So they are
copied there under their paths in the repository, and one relative link works in both places.
"""

import argparse
import os
import re
import shutil
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import headlines
import public_api
from projects import ROOT, Project, ToolError, find_projects, run

CONFIG = "zensical.toml"
# What the manual consists of, or may link to.
SOURCES = [
    "README.md",
    "LICENSE",
    "docs/**/*",
    "packages/*/README.md",
    "packages/*/CHANGELOG.md",
    "packages/*/benchmarks/*.py",
    "packages/*/examples/*.py",
]
LOCAL_LINK = re.compile(r"\]\((?!https?:)([^)#]+)")


def build(root: Path) -> Path:
    """Check and build the manual of the repository at `root`, and return its first page."""
    settings = tomllib.loads((root / CONFIG).read_text("utf-8"))["project"]
    pages = root / settings["docs_dir"]
    projects = find_projects(root).values()

    shutil.rmtree(pages, ignore_errors=True)
    copy_sources(root, pages)
    problems = [
        *navigation_problems(settings["nav"], pages),
        *missing_files(pages),
        *headlines.problems(root),
    ]
    for project in projects:
        problems += reference_problems(project, pages / "docs" / "reference")
        write_command_help(project, pages / "docs" / "reference")
    if problems:
        raise ToolError("\n".join(problems))

    run(sys.executable, "-m", "zensical", "build", "--strict", "--clean", cwd=root)
    return root / str(settings["site_dir"]) / "index.html"


def copy_sources(root: Path, pages: Path) -> None:
    for pattern in SOURCES:
        for path in filter(Path.is_file, root.glob(pattern)):
            copy = pages / path.relative_to(root)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)


def navigation_problems(navigation: list[Any], pages: Path) -> Iterator[str]:
    listed = set(pages_in(navigation))
    present = {path.relative_to(pages).as_posix() for path in pages.rglob("*.md")}
    for name in sorted(present - listed):
        yield f"{name} is in no menu; add it to `nav` in {CONFIG}"
    for name in sorted(listed - present):
        yield f"`nav` in {CONFIG} lists {name}, which does not exist"


def pages_in(entry: str | list[Any] | dict[str, Any]) -> Iterator[str]:
    """Yield the pages of a menu entry: a page, a list of entries, or an entry under a title."""
    if isinstance(entry, str):
        yield entry
        return
    for child in entry.values() if isinstance(entry, dict) else entry:
        yield from pages_in(child)


def missing_files(pages: Path) -> Iterator[str]:
    """Name the links to files that are not there. The generator checks only pages and anchors."""
    for page in sorted(pages.rglob("*.md")):
        prose = headlines.CODE.sub("", page.read_text("utf-8"))
        for target in LOCAL_LINK.findall(prose):
            if not (page.parent / target).is_file():
                yield f"{page.relative_to(pages)} links to {target}, which is no file of the manual"


def reference_problems(project: Project, reference: Path) -> Iterator[str]:
    """Name what is public, and would be missing from the generated reference."""
    page = reference / f"{project.name}.md"
    lines = page.read_text("utf-8").splitlines()
    modules = set()
    for path, target in public_api.exports(public_api.load(project)):
        modules.add(path.rpartition(".")[0])
        if not target.has_docstring:
            yield f"{path} is public, and needs a docstring"
    for module in sorted(modules):
        if f"::: {module}" not in lines:
            yield f"docs/reference/{page.name} needs the line `::: {module}`"


def write_command_help(project: Project, reference: Path) -> None:
    """Add what `--help` prints, for a command and each of its subcommands, to its page."""
    for parser in public_api.parsers(project):
        with (reference / f"{parser.prog}.md").open("a", encoding="utf-8") as page:
            page.write(help_block(parser))
            for command in public_api.subcommands(parser):
                page.write(f"\n## {command.prog}\n{help_block(command)}")


def help_block(parser: argparse.ArgumentParser) -> str:
    return f"\n```text\n{parser.format_help()}```\n"


def main() -> None:
    # argparse wraps its help to the terminal, and the page should not depend on that.
    os.environ["COLUMNS"] = "88"
    # A command's parser loads no framework, so its source is enough.
    sys.path += [str(project.folder / "src") for project in find_projects().values()]
    try:
        print(f"The manual starts at {build(ROOT)}")
    except ToolError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
