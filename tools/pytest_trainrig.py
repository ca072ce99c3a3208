"""A pytest plugin that makes tests of Markdown pages, docstring examples and public_api.txt.

Docstring examples are taken from the installed package, so that they too test the wheel.
"""

import difflib
import doctest
import importlib
from collections.abc import Iterator
from pathlib import Path

import pytest

import pages
from projects import Project, write_atomically


class PageExamples(pytest.Item):
    """Runs the `python` blocks of a Markdown page."""

    def runtest(self) -> None:
        pages.run_page(self.path)


class DocstringExamples(pytest.Item):
    """Runs the `>>>` examples of one source file."""

    def runtest(self) -> None:
        _, _, within_src = self.path.with_suffix("").as_posix().rpartition("/src/")
        name = within_src.replace("/", ".")
        module = importlib.import_module(name.removesuffix(".__init__"))
        with pages.empty_folder():
            result = doctest.testmod(module, optionflags=pages.FLAGS, verbose=False)
        if result.failed or not result.attempted:
            message = f"{result.failed} of {result.attempted} examples in {name} failed"
            pytest.fail(message, pytrace=False)


class PublicApi(pytest.Item):
    """Compares public_api.txt with the code."""

    def runtest(self) -> None:
        # Imported here, so that running other tests does not need griffe.
        from public_api import describe

        found = describe(Project.read(self.path.parent))
        if self.config.getoption("update_api"):
            write_atomically(self.path, "".join(f"{line}\n" for line in found))
        listed = self.path.read_text("utf-8").splitlines()
        if found != listed:
            changes = difflib.unified_diff(listed, found, "listed", "in the code", lineterm="", n=0)
            advice = (
                "Programs written against a release must keep working. If they do, or the name "
                "was never released, record the change with pytest's --update-api."
            )
            message = "\n".join([f"{self.path} differs from the code:", *changes, advice])
            pytest.fail(message, pytrace=False)


def item_type(path: Path) -> type[pytest.Item] | None:
    if path.name == "public_api.txt":
        return PublicApi
    if path.suffix == ".md" and pages.examples(path):
        return PageExamples
    if path.suffix == ".py" and in_source(path) and ">>> " in path.read_text("utf-8"):
        return DocstringExamples
    return None


def in_source(path: Path) -> bool:
    return "/src/trainrig/" in path.as_posix()


class OneItem(pytest.File):
    """A file that counts as one test, of the kind that `item_type` picks."""

    def collect(self) -> Iterator[pytest.Item]:
        if kind := item_type(self.path):
            yield kind.from_parent(self, name=kind.__name__)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--update-api", action="store_true", help="rewrite public_api.txt")


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    return OneItem.from_parent(parent, path=file_path) if item_type(file_path) else None


@pytest.hookimpl(tryfirst=True)
def pytest_collect_directory(path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    # As a package, pytest would import a source folder a second time, beside the installed one.
    return pytest.Dir.from_parent(parent, path=path) if in_source(path) else None
