import hashlib
import zipfile

import pytest
from packaging.version import Version

import artefacts
import release
from projects import ToolError


@pytest.mark.parametrize(
    ("current", "wanted", "expected"),
    [
        ("1.2.3", "major", "2.0.0"),
        ("1.2.3", "minor", "1.3.0"),
        ("1.2.9", "patch", "1.2.10"),
        ("1.2.3", "1.3.0rc1", "1.3.0rc1"),
        ("1.3.0rc1", "patch", "1.3.0"),
        ("1.3.0rc1", "minor", "1.3.0"),
        ("1.3.0rc1", "major", "2.0.0"),
    ],
)
def test_next_version(current, wanted, expected):
    assert str(release.next_version(Version(current), wanted)) == expected


@pytest.mark.parametrize(
    ("wanted", "message"),
    [("0.1.0", "not after"), ("0.0.9", "not after"), ("mayor", "major, minor, patch")],
)
def test_a_bad_version_changes_nothing(repository, wanted, message):
    with pytest.raises(ToolError, match=message):
        release.bump(repository.project, wanted)
    assert repository.project.version == "0.1.0"


def test_bump_changes_only_the_version(repository):
    path = repository.folder / "pyproject.toml"
    before = path.read_bytes().replace(b"\n", b"\r\n")
    path.write_bytes(before)
    release.bump(repository.project, "minor")
    assert path.read_bytes() == before.replace(b'"0.1.0"', b'"0.2.0"')
    assert repository.project.front_door.read_text() == '__version__ = "0.2.0"\n__all__ = []\n'


def test_bump_refuses_versions_that_are_out_of_step(repository):
    repository.edit("src/trainrig/toy/__init__.py", "0.1.0", "0.0.9")
    with pytest.raises(ToolError, match=r'expected one line `__version__ = "0\.1\.0"`'):
        release.bump(repository.project, "minor")
    assert repository.project.version == "0.1.0"


def test_build_takes_the_tag_and_not_the_working_tree(repository):
    repository.tag("toy-v0.1.0")
    release.bump(repository.project, "minor")
    repository.write("src/trainrig/toy/_later.py", "")
    repository.tag("toy-v0.2.0")
    repository.write("src/trainrig/toy/_stray.py", "")

    sums, wheel, sdist = release.build(repository.root, "toy-v0.1.0")
    assert wheel == repository.root / "dist/toy-v0.1.0/trainrig_toy-0.1.0-py2.py3-none-any.whl"
    with zipfile.ZipFile(wheel) as archive:
        code = {name for name in archive.namelist() if name.endswith(".py")}
    assert code == {"trainrig/toy/__init__.py"}
    assert f"{hashlib.sha256(sdist.read_bytes()).hexdigest()}  {sdist.name}\n" in sums.read_text()


@pytest.mark.parametrize(
    ("tag", "message"),
    [
        ("v0.1.0", "expected a tag such as"),
        ("other-v0.1.0", "one of toy"),
        ("toy-v0.1.0", "git tag toy-v0.1.0"),
        ("toy-v0.3.0", "points at version 0.1.0"),
    ],
)
def test_a_wrong_tag_is_refused(repository, tag, message):
    repository.tag("toy-v0.3.0")
    with pytest.raises(ToolError, match=message):
        release.build(repository.root, tag)
    assert not list(repository.root.glob("dist/*"))


def test_a_faulty_wheel_leaves_no_files(repository):
    repository.write("src/trainrig/__init__.py", "")
    repository.tag("toy-v0.1.0")
    with pytest.raises(ToolError, match=r"trainrig/__init__\.py is outside trainrig/toy/"):
        release.build(repository.root, "toy-v0.1.0")
    assert not list(repository.root.glob("dist/*"))


def test_each_missing_file_is_named(repository):
    repository.write("CMakeLists.txt", "")
    assert artefacts.problems(repository.project, {"README.md"}, {"trainrig/toy/__init__.py"}) == [
        "the wheel lacks trainrig/toy/py.typed",
        "the sdist lacks LICENSE",
        "the wheel lacks LICENSE",
        "the wheel lacks its extension module, so the C build failed",
    ]
