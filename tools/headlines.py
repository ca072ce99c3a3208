"""Keeps the figures that the READMEs quote equal to those in docs/benchmarks.md.

A quoted figure is bold where it is measured. The README makes it the text of a link to that
section, as in `[1.65x](docs/benchmarks.md#a-whole-training-step)`.
"""

import re
from collections.abc import Iterator
from pathlib import Path

from markdown.extensions.toc import slugify

HEADING = re.compile(r"^#+ (.+)$", re.MULTILINE)
CODE = re.compile(r"^```.*?^```$|`[^`\n]*`", re.MULTILINE | re.DOTALL)
BOLD = re.compile(r"\*\*(.+?)\*\*", re.DOTALL)
LINK = re.compile(r"\[(?P<text>[^\]]+)\]\((?P<target>[^)#]*)(?:#(?P<anchor>[^)]*))?\)")
# Whole numbers are left alone, since they mostly describe the case, as in "512 tokens".
FIGURE = re.compile(r"\d+\.\d+|\d+(?:x\b|%)|\d[\d,]* of \d+")


def problems(root: Path) -> Iterator[str]:
    measured = bold_figures((root / "docs" / "benchmarks.md").read_text("utf-8"))
    for readme in [root / "README.md", *sorted(root.glob("packages/*/README.md"))]:
        for problem in readme_problems(readme.read_text("utf-8"), measured):
            yield f"{readme.relative_to(root)}: {problem}"


def sections(page: str) -> dict[str, str]:
    """Return the text from each heading to the next, by the heading's anchor."""
    # A comment in a block of code looks like a heading.
    page = CODE.sub(lambda code: "" if code[0].startswith("```") else code[0], page)
    _, *parts = HEADING.split(page)
    titles, texts = parts[::2], parts[1::2]
    return {slugify(title, "-"): text for title, text in zip(titles, texts, strict=True)}


def on_one_line(text: str) -> str:
    return " ".join(text.split())


def bold_figures(benchmarks: str) -> dict[str, list[str]]:
    figures = {}
    for anchor, text in sections(benchmarks).items():
        figures[anchor] = BOLD.findall(on_one_line(text))
    return figures


def is_quote(link: re.Match[str]) -> bool:
    return link["target"].endswith("benchmarks.md") and bool(re.search(r"\d", link["text"]))


def readme_problems(readme: str, measured: dict[str, list[str]]) -> Iterator[str]:
    for link in filter(is_quote, LINK.finditer(on_one_line(readme))):
        figures = measured.get(link["anchor"], [])
        if link["text"] not in figures:
            yield f"it quotes {link['text']!r}, but #{link['anchor']} has {figures} in bold"

    headlines = on_one_line(sections(readme).get("figures", ""))
    if not any(map(is_quote, LINK.finditer(headlines))):
        yield "it needs a section `## Figures` that quotes docs/benchmarks.md"
    unquoted = LINK.sub(lambda link: "" if is_quote(link) else link["text"], headlines)
    for figure in FIGURE.findall(CODE.sub("", unquoted)):
        yield f"{figure!r} under `## Figures` must link to where docs/benchmarks.md measures it"
