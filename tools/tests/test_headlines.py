import pytest

import headlines

BENCHMARKS = """\
# Benchmarks

## A whole `step`

```sh
# a comment, and not a heading
```

| Speed | Memory |
|---|---|
| **1.65x** (1.56-1.67) | 0.41 |

It finds **107 of
107** faults.

## Attention

It runs **4.1x** as fast.
"""


def problems(figures):
    readme = (
        f"# toy\n\nIt needs Python 3.11.\n\n## Figures\n\n{figures}\n\n## Limits\n\nOver 2.5 GB.\n"
    )
    return list(headlines.readme_problems(readme, headlines.bold_figures(BENCHMARKS)))


def quote(figure, anchor="a-whole-step"):
    return f"[{figure}](../../docs/benchmarks.md#{anchor})"


def test_equal_figures_pass_wherever_their_lines_break():
    found = quote("107\n  of 107")
    assert problems(f"At 512 tokens and `p=0.1`, {quote('1.65x')}, finding {found}.") == []


@pytest.mark.parametrize(
    "stale",
    [quote("1.66x"), quote("1.6"), quote("0.41"), quote("4.1x"), quote("1.65x", "no-such-section")],
)
def test_a_figure_must_be_bold_in_the_section_that_it_links_to(stale):
    [problem] = problems(f"{quote('1.65x')} and {stale}")
    assert problem.startswith("it quotes")


@pytest.mark.parametrize("figure", ["0.41", "4x", "5%", "1,000 of 1", "[0.41](other.md)"])
def test_a_figure_without_its_link_is_named(figure):
    [problem] = problems(f"{quote('1.65x')} and {figure}")
    assert "must link to" in problem


def test_a_readme_without_headlines_does_not_pass():
    [problem] = problems("See the [benchmarks](../../docs/benchmarks.md).")
    assert "needs a section" in problem
