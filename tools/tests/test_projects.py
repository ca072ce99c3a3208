import itertools

import pytest
from packaging.version import Version

from projects import ROOT, ToolError, find_projects

PROJECTS = find_projects()
each_project = pytest.mark.parametrize("project", PROJECTS.values(), ids=PROJECTS)


def test_lower_bounds_include_the_chosen_extras(repository):
    assert repository.project.lower_bounds([]) == {"numpy": "2.0"}
    assert repository.project.lower_bounds(["plot"]) == {"numpy": "2.0", "matplotlib": "3.9"}


@pytest.mark.parametrize("requirement", ["numpy", "numpy>=2,<3", "numpy==2.0"])
def test_only_lower_bounds_are_allowed(repository, requirement):
    repository.edit("pyproject.toml", "numpy>=2.0", requirement)
    with pytest.raises(ToolError, match="expected a lower bound"):
        repository.project.lower_bounds([])


def test_readme_extras(repository):
    assert repository.project.readme_extras() == "[plot]"
    repository.edit("README.md", "[plot]", "")
    assert repository.project.readme_extras() == ""
    repository.write("README.md", "no install line")
    with pytest.raises(ToolError, match="needs a line"):
        repository.project.readme_extras()


@each_project
def test_layout(project):
    assert project.metadata["name"] == "trainrig-" + project.name.replace("_", "-")
    assert {"test", "types", "bench", "demo"} <= set(project.pyproject["dependency-groups"])
    expected = ["public_api.txt", "examples/digits.py", f"src/trainrig/{project.name}/py.typed"]
    expected += ["benchmarks", "tests", "CHANGELOG.md", f"../../docs/guides/{project.name}"]
    for kind in ("answers", "formats", "reference"):
        expected.append(f"../../docs/{kind}/{project.name}.md")
    assert [name for name in expected if not (project.folder / name).exists()] == []
    assert (project.folder / "LICENSE").read_bytes() == (ROOT / "LICENSE").read_bytes()


@each_project
def test_every_lower_bound_is_pinned_by_some_run_and_none_is_a_sibling(project):
    everything = list(project.extras)
    runs = project.settings.get("oldest", [{}])
    pinned = {name for run in runs for name in project.lower_bounds(run.get("extras", everything))}
    bounds = project.lower_bounds(everything)
    # An extra that clashes with the others has a task of its own, whose group pins it.
    for entry in itertools.chain(*project.pyproject["dependency-groups"].values()):
        name, _, version = str(entry).partition("==")
        if version and name in bounds and Version(version) == Version(bounds[name]):
            pinned.add(name)
    assert pinned == set(bounds)
    assert not [name for name in bounds if name.startswith("trainrig")]


@each_project
def test_the_two_versions_agree(project):
    assert f'\n__version__ = "{project.version}"\n' in project.front_door.read_text("utf-8")


@each_project
def test_imports_are_held_to_layers_and_to_no_cycles(project):
    contracts = project.pyproject["tool"]["importlinter"]["contracts"]
    assert {"layers", "acyclic_siblings"} <= {contract["type"] for contract in contracts}


@pytest.mark.parametrize("name", ["checks.yml", "newest.yml"])
def test_the_workflows_name_every_package(name):
    workflow = (ROOT / ".github/workflows" / name).read_text("utf-8")
    assert f"package: [{', '.join(PROJECTS)}]" in workflow
