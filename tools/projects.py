"""What the tools share: the folders under packages/, running a command and writing a file."""

import re
import shlex
import subprocess
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]


class ToolError(Exception):
    """A failure that a tool reports without a traceback."""


def run(*command: str | Path, cwd: Path | None = None) -> str:
    """Run a command and return what it printed; if it fails, raise with all of its output."""
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    if result.returncode:
        line = shlex.join(map(str, command))
        raise ToolError(f"`{line}` failed:\n{result.stdout}{result.stderr}".rstrip())
    return result.stdout


def write_atomically(path: Path, text: str) -> None:
    """Replace a file in one step, with the line endings that `text` has."""
    draft = path.with_name(f"{path.name}.new")
    draft.write_bytes(text.encode())
    draft.replace(path)


@dataclass(frozen=True)
class Project:
    """One folder under packages/, with its parsed pyproject.toml."""

    folder: Path
    pyproject: dict[str, Any]

    @classmethod
    def read(cls, folder: Path) -> "Project":
        return cls(folder, tomllib.loads((folder / "pyproject.toml").read_text("utf-8")))

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def module(self) -> str:
        return f"trainrig.{self.name}"

    @property
    def front_door(self) -> Path:
        """The `__init__.py` that holds the public names and `__version__`."""
        return self.folder / "src" / "trainrig" / self.name / "__init__.py"

    @property
    def metadata(self) -> dict[str, Any]:
        """The [project] table."""
        return dict(self.pyproject["project"])

    @property
    def version(self) -> str:
        return str(self.metadata["version"])

    @property
    def settings(self) -> dict[str, Any]:
        """The [tool.trainrig] table, which docs/contributing.md describes."""
        return dict(self.pyproject.get("tool", {}).get("trainrig", {}))

    @property
    def extras(self) -> dict[str, list[str]]:
        return dict(self.metadata.get("optional-dependencies", {}))

    @property
    def test_steps(self) -> list[dict[str, Any]]:
        return list(self.settings.get("tests", [{"run": ["pytest"]}]))

    @property
    def quick_steps(self) -> list[dict[str, Any]]:
        return list(self.settings.get("quick", [{"run": ["pytest", "-m", "not slow"]}]))

    def requirements(self, extras: Iterable[str]) -> list[str]:
        """Return what installing the project with these extras asks for."""
        requirements = list(self.metadata["dependencies"])
        for extra in extras:
            requirements += self.extras[extra]
        return requirements

    def lower_bounds(self, extras: list[str]) -> dict[str, str]:
        """Return the oldest version allowed of each dependency, with those of `extras`."""
        bounds = {}
        for requirement in self.requirements(extras):
            if not (match := re.fullmatch(r"([\w.-]+)>=([\d.]+)", requirement)):
                raise ToolError(
                    f"{self.name} requires {requirement!r}; expected a lower bound and nothing "
                    "else, as in 'numpy>=2.0'"
                )
            bounds[match[1]] = match[2]
        return bounds

    def readme_extras(self) -> str:
        """Return the extras in the README's first install line, as `[a,b]` or an empty string."""
        line = rf"""^pip install ["']?\./packages/{self.name}(\[[\w,-]+\])?"""
        readme = self.folder / "README.md"
        if not (match := re.search(line, readme.read_text("utf-8"), re.MULTILINE)):
            raise ToolError(f"{readme} needs a line `pip install ./packages/{self.name}`")
        return match[1] or ""


def find_projects(root: Path = ROOT) -> dict[str, Project]:
    folders = sorted(path.parent for path in root.glob("packages/*/pyproject.toml"))
    return {folder.name: Project.read(folder) for folder in folders}
