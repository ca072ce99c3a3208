"""A pytest plugin that runs the examples in Markdown pages and in docstrings.

A page's `python` blocks run in order, in one namespace and an empty folder. A `text` block right
after one is its expected output, where `...` matches anything. A block that cannot run here
follows a line `<!-- not run: the reason -->`.

Docstring examples are taken from the installed package, so that they too test the wheel.
"""

import contextlib
import doctest
import importlib
import io
import re
import sys
import tempfile
import types
from collections.abc import Iterator
from pathlib import Path

import pytest

FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
BLOCK = re.compile(
    r"(?P<skip><!-- not run: [^\n]+ -->\s*)?^```python\n(?P<code>.*?)^```\n"
    r"(?:\s*^```text\n(?P<output>.*?)^```$)?",
    re.MULTILINE | re.DOTALL,
)


@contextlib.contextmanager
def empty_folder() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        yield


class PageExamples(pytest.Item):
    def runtest(self) -> None:
        text = self.path.read_text(encoding="utf-8")
        # Frameworks look a function's module up by name, so the page must be a real module.
        page = sys.modules["example"] = types.ModuleType("example")
        with empty_folder():
            for block in BLOCK.finditer(text):
                if block["skip"]:
                    continue
                line = text.count("\n", 0, block.start("code"))
                code = compile("\n" * line + block["code"], str(self.path), "exec")
                with contextlib.redirect_stdout(io.StringIO()) as printed:
                    exec(code, vars(page))
                want, got = block["output"], printed.getvalue()
                if want and not doctest.OutputChecker().check_output(want, got, FLAGS):
                    pytest.fail(f"{self.path}:{line} shows\n{want}but prints\n{got}", False)


class DocstringExamples(pytest.Item):
    def runtest(self) -> None:
        parts = self.path.with_suffix("").parts
        name = ".".join(parts[len(parts) - parts[::-1].index("src") :])
        module = importlib.import_module(name.removesuffix(".__init__"))
        with empty_folder():
            result = doctest.testmod(module, optionflags=FLAGS, verbose=False)
        if result.failed or not result.attempted:
            pytest.fail(f"{result.failed} of {result.attempted} examples in {name} failed", False)


class Examples(pytest.File):
    def collect(self) -> Iterator[pytest.Item]:
        kind = PageExamples if self.path.suffix == ".md" else DocstringExamples
        yield kind.from_parent(self, name="examples")


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    if file_path.suffix == ".md":
        found = any(not b["skip"] for b in BLOCK.finditer(file_path.read_text(encoding="utf-8")))
    elif file_path.suffix == ".py" and "/src/trainrig/" in file_path.as_posix():
        found = ">>> " in file_path.read_text(encoding="utf-8")
    else:
        found = False
    return Examples.from_parent(parent, path=file_path) if found else None


@pytest.hookimpl(tryfirst=True)
def pytest_collect_directory(path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    # As a package, pytest would import a source folder a second time, beside the installed one.
    in_source = "/src/trainrig/" in path.as_posix()
    return pytest.Dir.from_parent(parent, path=path) if in_source else None
