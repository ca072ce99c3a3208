import subprocess
import sys

import pytest

from projects import ROOT, ToolError
from public_api import describe

CODE = "src/trainrig/toy/_code.py"


@pytest.fixture
def toy(repository):
    repository.write(
        "src/trainrig/toy/__init__.py",
        """
        from ._code import Handle, Result, helper, make
        __all__ = ["Handle", "Result", "make"]
        """,
    )
    repository.write(
        CODE,
        """
        import dataclasses

        class Base(dict):
            def __enter__(self): ...
            def __repr__(self): ...

        class Handle(Base):
            def __init__(self, size=1):
                self.size = size
                self._hidden = size
            @classmethod
            def of(cls, *sizes, exact): ...

        @dataclasses.dataclass
        class Result:
            value: int

        def helper(): ...
        def make(x, /, y=2, *, seed, **options): ...
        """,
    )
    repository.edit("pyproject.toml", "[tool.", '[tool.trainrig]\nreturned = ["Result"]\n[tool.')
    return repository


def test_the_list(toy):
    assert describe(toy.project) == [
        "trainrig.toy.Handle(size=1) class dict",
        "trainrig.toy.Handle.__enter__()",
        "trainrig.toy.Handle.of(*sizes, exact) classmethod",
        "trainrig.toy.Handle.size",
        "trainrig.toy.Result class",
        "trainrig.toy.Result.value",
        "trainrig.toy.make(x, /, y=2, *, seed, **options)",
    ]


def test_a_module_without_an_underscore_must_say_what_it_exports(toy):
    toy.write("src/trainrig/toy/extra.py", "def added(): ...")
    with pytest.raises(ToolError, match=r"toy\.extra looks public"):
        describe(toy.project)
    toy.write("src/trainrig/toy/extra.py", "__all__ = ['added']\ndef added(): ...")
    assert describe(toy.project)[-1] == "trainrig.toy.extra.added()"


def test_commands_are_listed(toy, monkeypatch):
    toy.edit(
        "pyproject.toml",
        "[tool.trainrig]",
        '[project.scripts]\nt = "toy_cli:main"\n[tool.trainrig]',
    )
    toy.write(
        "toy_cli.py",
        """
        import argparse

        def parser():
            parser = argparse.ArgumentParser(prog="t")
            show = parser.add_subparsers().add_parser("show")
            show.add_argument("files", nargs="+")
            show.add_argument("-n", "--top", default=10)
            show.add_argument("--kind", choices=["a"], required=True)
            return parser
        """,
    )
    monkeypatch.syspath_prepend(toy.folder)
    assert describe(toy.project)[-4:] == [
        "t show",
        "t show FILES nargs=+",
        "t show -n --top default=10",
        "t show --kind choices=['a'] required",
    ]


def test_a_change_fails_pytest_until_it_is_recorded(toy):
    def check(*options):
        command = [sys.executable, "-m", "pytest", "-c", ROOT / "pyproject.toml", *options]
        command += ["-p", "no:cacheprovider", "--rootdir", ".", "public_api.txt"]
        return subprocess.run(command, cwd=toy.folder, capture_output=True, text=True)

    toy.write("public_api.txt", "")
    assert check("--update-api").returncode == 0
    assert check().returncode == 0
    toy.edit(CODE, "y=2", "y=3")
    result = check()
    assert result.returncode == 1
    assert "-trainrig.toy.make(x, /, y=2, " in result.stdout
    assert "+trainrig.toy.make(x, /, y=3, " in result.stdout
