import re
import shutil

import pytest

import manual
from projects import ROOT, ToolError

FIGURES = "## Figures\n\n[2x]({}docs/benchmarks.md#speed) as fast.\n"
NAVIGATION = """\
nav = ["README.md", { toy = ["packages/toy/README.md", "docs/reference/toy.md"] },
       "docs/benchmarks.md"]
"""
SOURCE = '''\
"""A toy."""

__all__ = ["double"]


def double(number: int, *, times: int = 2) -> int:
    """Return twice as much.

    >>> double(2)
    4
    """
'''


@pytest.fixture
def toy(repository, monkeypatch):
    """A repository whose manual builds, with the real settings."""
    settings = (ROOT / manual.CONFIG).read_text()
    settings = re.sub(r"(?ms)^nav = \[$.*?^\]\n", NAVIGATION, settings)
    settings = re.sub(r"(?ms)^paths = \[$.*?^\]\n", 'paths = ["packages/toy/src"]\n', settings)
    repository.write(f"../../{manual.CONFIG}", settings)
    repository.write("../../README.md", "# root\n\n" + FIGURES.format(""))
    repository.write("../../docs/benchmarks.md", "# Benchmarks\n\n## Speed\n\n**2x**\n")
    repository.write("../../docs/reference/toy.md", "# toy\n\n::: trainrig.toy\n")
    repository.write("README.md", "# toy\n\n" + FIGURES.format("../../"))
    repository.write("src/trainrig/toy/__init__.py", SOURCE)
    shutil.copytree(ROOT / "tools", repository.root / "tools")
    monkeypatch.setenv("PYTHONPATH", str(repository.root / "tools"))
    return repository


def link(toy, target):
    toy.edit("README.md", "# toy\n", f"# toy\n\nSee [this]({target}).\n")


def test_the_reference_has_signatures_docstrings_and_examples(toy):
    link(toy, "../../docs/reference/toy.md#trainrig.toy.double")
    site = manual.build(toy.root).parent
    page = (site / "docs" / "reference" / "toy.html").read_text()
    text = re.sub(r"<[^>]+>", "", page)
    assert "double(number: int, *, times: int = 2)" in text
    assert "Return twice as much." in text
    assert "&gt;&gt;&gt; double(2)" in text


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("../../docs/benchmarks.md#gone", "anchor does not exist"),
        ("../../docs/reference/toy.md#trainrig.toy.gone", "anchor does not exist"),
        ("../../docs/gone.md", "gone.md, which is no file"),
        ("../../docs/images/gone.png", "gone.png, which is no file"),
        ("../../docs", "docs, which is no file"),
    ],
)
def test_a_broken_link_fails(toy, target, message):
    link(toy, target)
    with pytest.raises(ToolError, match=message):
        manual.build(toy.root)


def test_what_the_manual_would_leave_out_is_named(toy):
    toy.write("../../docs/guides/orphan.md", "# Orphan\n")
    toy.write("src/trainrig/toy/extra.py", '__all__ = ["bare"]\n\n\ndef bare(): ...\n')
    toy.edit("../../docs/benchmarks.md", "2x", "3x")
    with pytest.raises(ToolError) as raised:
        manual.build(toy.root)
    assert str(raised.value).splitlines() == [
        "docs/guides/orphan.md is in no menu; add it to `nav` in zensical.toml",
        "README.md: it quotes '2x', but #speed has ['3x'] in bold",
        "packages/toy/README.md: it quotes '2x', but #speed has ['3x'] in bold",
        "trainrig.toy.extra.bare is public, and needs a docstring",
        "docs/reference/toy.md needs the line `::: trainrig.toy.extra`",
    ]
