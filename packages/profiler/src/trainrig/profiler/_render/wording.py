"""The way that times and names are written."""

_ELLIPSIS = "..."
# From here up, a number to three figures would read as 1e+03.
_ROUNDS_TO_THOUSAND = 999.5


def time_text(us: float) -> str:
    """Write microseconds to three figures.

    >>> time_text(0.5), time_text(999.9), time_text(41_260), time_text(1.5e9)
    ('0.5 us', '1 ms', '41.3 ms', '1500 s')
    """
    for unit, size in (("us", 1), ("ms", 1e3), ("s", 1e6)):
        if abs(us) / size < _ROUNDS_TO_THOUSAND:
            return f"{us / size:.3g} {unit}"
    return f"{us / 1e6:.0f} s"


def printable(text: str) -> str:
    r"""Spell out control characters, so that a name cannot steer a terminal or hide text.

    >>> print(printable("a\x1b[2J"))
    a\x1b[2J
    """
    return "".join(map(_printable_character, text))


def _printable_character(character: str) -> str:
    if character.isprintable():
        return character
    return character.encode("unicode_escape").decode()


def shorten(text: str, width: int) -> str:
    """Fit text in a width by cutting off its end."""
    if len(text) <= width:
        return text
    return text[: width - len(_ELLIPSIS)] + _ELLIPSIS


def shorten_path(path: str, width: int) -> str:
    """Fit a path in a width by cutting off its start, which says the least."""
    if len(path) <= width:
        return path
    return _ELLIPSIS + path[len(_ELLIPSIS) - width :]
