"""Checks the rules of a package's shape that ruff and import-linter do not: `layout.py PACKAGE`."""

import ast
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from projects import Project, find_projects

# Beyond this, a folder's listing no longer tells a newcomer what is in it.
MAX_MODULES_PER_FOLDER = 20
# Private, though no underscore says so.
PRIVATE_FRAMEWORK_PACKAGES = ("keras.src.", "tf_keras.src.", "tensorflow.python.")


def problems(project: Project) -> list[str]:
    """Return one line for each breach, starting with its place in the package."""
    found = list(crowded_folders(project))
    for path in sorted((project.folder / "src").rglob("*.py")):
        for line, name in imports(project, path):
            if problem := import_problem(project, path, name):
                found.append(f"{path.relative_to(project.folder)}:{line}: {problem}")
    return found


def crowded_folders(project: Project) -> Iterator[str]:
    modules = [*project.folder.glob("src/**/*.py"), *project.folder.glob("tests/**/*.py")]
    counts = Counter(path.parent.relative_to(project.folder) for path in modules)
    for folder, count in sorted(counts.items()):
        if count > MAX_MODULES_PER_FOLDER:
            yield f"{folder}: {count} modules, over {MAX_MODULES_PER_FOLDER}; group them by subject"


def imports(project: Project, path: Path) -> Iterator[tuple[int, str]]:
    """Yield the line and the full dotted name of all that a source file imports, lazily or not."""
    folders = path.relative_to(project.folder / "src").parent.parts
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield node.lineno, alias.name
        elif isinstance(node, ast.ImportFrom):
            origin: list[str] = []
            if node.level:
                # One dot is the file's own folder, and each further dot goes up by one.
                origin += folders[: len(folders) - node.level + 1]
            if node.module:
                origin.append(node.module)
            for alias in node.names:
                yield node.lineno, ".".join([*origin, alias.name])


def import_problem(project: Project, importer: Path, name: str) -> str | None:
    """Say what is wrong with importing `name` in the file `importer`, if anything is."""
    parts = name.split(".")
    if parts[:2] == ["trainrig", project.name]:
        if is_private(parts[-1]) and not is_module(project, parts):
            return f"{name} is private to its module; give it a plain name there"
    elif parts[0] == "trainrig":
        return f"{name} is in a sibling package, which users may not have installed"
    elif is_private_to_a_framework(name) and not importer.stem.endswith("private"):
        return f"{name} is a private API; use it in the framework's *private.py module"
    return None


def is_private(word: str) -> bool:
    return word.startswith("_") and not word.endswith("__")


def is_private_to_a_framework(name: str) -> bool:
    return any(map(is_private, name.split("."))) or name.startswith(PRIVATE_FRAMEWORK_PACKAGES)


def is_module(project: Project, parts: list[str]) -> bool:
    path = project.folder.joinpath("src", *parts)
    # An extension module is in the source as its stub.
    return path.is_dir() or path.with_suffix(".py").exists() or path.with_suffix(".pyi").exists()


if __name__ == "__main__":
    if found := problems(find_projects()[sys.argv[1]]):
        sys.exit("\n".join(found))
