import textwrap

import pytest

from projects import Project, run

PYPROJECT = """\
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"

[project]
name = "trainrig-toy"
version = "0.1.0"  # kept as it is written
readme = "README.md"
license-files = ["LICENSE"]
dependencies = ["numpy>=2.0"]

[project.optional-dependencies]
plot = ["matplotlib>=3.9"]

[tool.hatch.build.targets.wheel]
packages = ["src/trainrig"]
"""


class Repository:
    """A git repository with one small package, `toy`."""

    def __init__(self, root):
        self.root, self.folder = root, root / "packages" / "toy"
        self.write("pyproject.toml", PYPROJECT)
        self.write("README.md", '```sh\npip install "./packages/toy[plot]"\n```\n')
        self.write("LICENSE", "terms\n")
        self.write("src/trainrig/toy/__init__.py", '__version__ = "0.1.0"\n__all__ = []\n')
        self.write("src/trainrig/toy/py.typed", "")
        self.git("init", "--quiet")

    @property
    def project(self):
        return Project.read(self.folder)

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))

    def edit(self, name, old, new):
        text = (self.folder / name).read_text()
        assert old in text
        self.write(name, text.replace(old, new))

    def git(self, *arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        unsigned = ["-c", "commit.gpgsign=false", "-c", "tag.gpgsign=false"]
        return run("git", *identity, *unsigned, *arguments, cwd=self.root)

    def tag(self, name):
        self.git("add", "--all")
        self.git("commit", "--quiet", "--message", name)
        self.git("tag", name)


@pytest.fixture
def repository(tmp_path):
    return Repository(tmp_path / "a repository")
