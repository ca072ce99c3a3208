"""Runs the examples of a Markdown page: `python tools/pages.py PAGE`.

A page's `python` blocks run in order, in one namespace and an empty folder. A `text` block right
after one is its expected output, where `...` matches anything. A block that cannot run here
follows a line `<!-- not run: the reason -->`.
"""

import contextlib
import doctest
import io
import re
import sys
import tempfile
import types
from collections.abc import Iterator
from pathlib import Path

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


def examples(page: Path) -> list[re.Match[str]]:
    return [block for block in BLOCK.finditer(page.read_text("utf-8")) if not block["skip"]]


def run_page(page: Path) -> None:
    """Raise AssertionError if an example prints something other than what the page shows."""
    if not (blocks := examples(page)):
        raise AssertionError(f"{page} has no example to run")
    # Frameworks look a function's module up by name, so the page must be a real module.
    module = sys.modules["example"] = types.ModuleType("example")
    with empty_folder():
        for block in blocks:
            line = block.string.count("\n", 0, block.start("code"))
            code = compile("\n" * line + block["code"], str(page), "exec")
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                exec(code, vars(module))
            want, got = block["output"], printed.getvalue()
            if want and not doctest.OutputChecker().check_output(want, got, FLAGS):
                raise AssertionError(f"{page}:{line} shows\n{want}but prints\n{got}")


if __name__ == "__main__":
    run_page(Path(sys.argv[1]).resolve())
