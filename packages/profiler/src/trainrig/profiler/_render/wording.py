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


def bytes_text(count: float) -> str:
    """Write a size to three figures.

    >>> bytes_text(512), bytes_text(1010 * 2**10), bytes_text(6_629_508_096)
    ('512 B', '0.986 MiB', '6.17 GiB')
    """
    return _scaled(count, 1024, ("B", "KiB", "MiB", "GiB", "TiB"))


def flops_text(count: float) -> str:
    """Write a number of floating-point operations to three figures.

    >>> flops_text(8_029_194_240)
    '8.03 GFLOP'
    """
    return _scaled(count, 1000, tuple(f"{prefix}FLOP" for prefix in ("", *"kMGTPE")))


def _scaled(count: float, base: int, units: tuple[str, ...]) -> str:
    for unit in units[:-1]:
        if abs(count) < _ROUNDS_TO_THOUSAND:
            return f"{count:.3g} {unit}"
        count /= base
    return f"{count:.3g} {units[-1]}"


def percent_text(share: float) -> str:
    """Write a share, with a decimal below a tenth.

    >>> percent_text(0.256), percent_text(0.0256)
    ('26%', '2.6%')
    """
    return f"{share:.1%}" if share < 1 / 10 else f"{share:.0%}"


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
