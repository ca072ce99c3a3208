"""The pieces of any text for a terminal: sections, wrapped sentences, notes and tables."""

import textwrap

from .wording import printable, shorten, shorten_path

_WIDTH = 100
_COLUMN_GAP = "  "
# A last column with one of these headings holds text, and is cut to this width.
_TEXT_HEADINGS = ("scope", "mostly in", "op")
_TEXT_WIDTH = 28
# The tables whose names are paths.
_PATH_TITLES = ("Scope", "Source line", "Device", "Module", "Rank", "Held by")


def join(sections: list[str]) -> str:
    """Put a blank line between the sections that are not empty."""
    return "\n\n".join(filter(None, sections))


def wrap(text: str, *, lead: str = "") -> str:
    """Break a sentence into lines, the first of which starts with `lead`."""
    return textwrap.fill(
        printable(text), _WIDTH, initial_indent=lead, subsequent_indent="  ", break_on_hyphens=False
    )


def notes(warnings: list[str]) -> str:
    """Return a paragraph for each warning."""
    return "\n".join(wrap(warning, lead="Note: ") for warning in warnings)


def table(header: list[str], rows: list[list[str]], *, left_out: int) -> str:
    """Align names to the left and figures to the right. Names give way if a line is too long."""
    lines = [header]
    for row in rows:
        lines.append(list(map(printable, row)))
    ends_in_text = header[-1] in _TEXT_HEADINGS
    if ends_in_text:
        fit_text = shorten_path if header[-1] == "scope" else shorten
        for line in lines:
            line[-1] = fit_text(line[-1], _TEXT_WIDTH)

    name_width, *widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    name_width = min(name_width, _WIDTH - sum(widths) - len(_COLUMN_GAP) * len(widths))
    fit_name = shorten_path if header[0] in _PATH_TITLES else shorten
    if ends_in_text:
        widths[-1] = 0  # with no padding before it, it is aligned to the left

    text = []
    for name, *figures in lines:
        cells = [fit_name(name, name_width).ljust(name_width), *map(str.rjust, figures, widths)]
        text.append(_COLUMN_GAP.join(cells).rstrip())
    if left_out > 0:
        text.append(f"and {left_out:,} more")
    return "\n".join(text)
