"""Says which release of each dependency the named packages have here, and whether it is the newest.

pip settles for an older release without a word when another requirement caps it. Tests that pass
then say nothing about the newest one.
"""

import json
import sys
from collections.abc import Iterable

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from projects import Project, find_projects, run

# One distribution, as `pip list --format=json` describes it.
Distribution = dict[str, str]


def pip_list(*options: str) -> list[Distribution]:
    return list(json.loads(run(sys.executable, "-m", "pip", "list", "--format=json", *options)))


def dependency_names(projects: Iterable[Project]) -> set[str]:
    """Name what the projects require, their extras included."""
    names: set[str] = set()
    for project in projects:
        for requirement in project.requirements(project.extras):
            names.add(canonicalize_name(Requirement(requirement).name))
    return names


def report(
    names: set[str], installed: list[Distribution], outdated: list[Distribution]
) -> list[str]:
    """Return a line for each of the named dependencies."""
    versions = {canonicalize_name(entry["name"]): entry["version"] for entry in installed}
    newer = {canonicalize_name(entry["name"]): entry["latest_version"] for entry in outdated}
    lines = []
    for name in sorted(map(canonicalize_name, names)):
        if name not in versions:
            lines.append(f"{name}: NOT TESTED, since the tests do not install it")
        elif name in newer:
            lines.append(f"{name} {versions[name]}: held back, so {newer[name]} is NOT TESTED")
        else:
            lines.append(f"{name} {versions[name]}: the newest")
    return lines


if __name__ == "__main__":
    known = find_projects()
    wanted = dependency_names(known[name] for name in sys.argv[1:])
    print(*report(wanted, pip_list(), pip_list("--outdated")), sep="\n")
