"""The text of an event in a trace: the names that this package adds, and escaping.

XLA's TraceMe takes one label, `name#key=value,key=value#`, and has no way to quote. torch copies
names into its JSON unescaped. So any character that would corrupt either becomes a percent-escape:
`%2C` for ASCII, `%u00D800` for the rest, and `%_` for the empty string.
"""

import re
from collections.abc import Mapping

# Events that this package adds to a trace for its own reader.
BLOCK = "trainrig.block"  # JAX's block_until_ready; a trace that marks these starts with one
METADATA = "trainrig.metadata"  # inside a torch span, which has no metadata of its own
MODULE = "trainrig.module "  # followed by the path of the torch module whose call this is
READ = "trainrig.read "  # followed by the call that fetches a value from the device
RECOMPILE = "trainrig.recompile"  # a framework's reason for compiling again
THREAD = "trainrig.thread"  # ties together the lines that each framework keeps for one thread
WAIT = "trainrig.wait"  # a deliberate wait for the device

# How a recording's notes begin. They quote the program's own names, and are no sign of damage.
LACKS = "the trace lacks "
STEPS_ARE = "a step here is "
GAVE_WAY = f"{LACKS}torch's events from when the program started a profiler of its own"

# torch's RECOMPILE events are added after the run, on a line of this name.
DYNAMO_LINE = "Dynamo"
# The reason in a RECOMPILE event for `jax.jit(lambda ...)` inside a loop.
DEFINED_ANEW = "it is defined anew for each call, so jit's cache never holds it"
# A reason for recompiling names at most this many arguments.
MOST_ARGUMENTS_NAMED = 3

_EMPTY = "%_"
_CODE = r"[0-7][0-9A-F]|u[0-9A-F]{6}|_"
_ESCAPE = re.compile(f"%({_CODE})")

# Unsafe anywhere: TraceMe's `#`, what JSON must quote, surrogates, a space at either end (XLA
# strips those), and a `%` that would be read as an escape.
_UNSAFE_IN_NAME = re.compile(rf'[#"\\\x00-\x1f\x7f\ud800-\udfff]|^ | $|%(?={_CODE})')
# In metadata, XLA also splits at commas and equals signs, and pairs up quotes and brackets.
_UNSAFE_IN_KEY = re.compile(_UNSAFE_IN_NAME.pattern + r"|[,='()\[\]{}]")
# XLA turns a value that reads as a number into one, so "007" would come back as 7.
_START_OF_NUMBER = r"^(?=[-+]?(?:\.?[0-9][-+.\w]*|(?i:inf|infinity|nan))$)."
_UNSAFE_IN_TEXT = re.compile(f"{_UNSAFE_IN_KEY.pattern}|{_START_OF_NUMBER}")

_INTEGER = re.compile(r"-?[0-9]{1,19}")
_FLOAT = re.compile(r"-?([0-9]+(\.[0-9]*)?(e[-+]?[0-9]+)?|inf|nan)")


def _escape_character(match: re.Match[str]) -> str:
    character = match[0]
    if character.isascii():
        return f"%{ord(character):02X}"
    return f"%u{ord(character):06X}"


def _unescape_character(match: re.Match[str]) -> str:
    if match[0] == _EMPTY:
        return ""
    return chr(int(match[1].removeprefix("u"), 16))


def _escape(text: str, unsafe: re.Pattern[str]) -> str:
    return unsafe.sub(_escape_character, text) or _EMPTY


def escape_name(name: str) -> str:
    """Return an annotation's name in a form that every profiler keeps intact."""
    return _escape(name, _UNSAFE_IN_NAME)


def ascii_only(label: str) -> str:
    """Also escape whatever is not ASCII in a label that has been escaped."""
    if label.isascii():
        return label
    return re.sub(r"[^\x00-\x7f]", _escape_character, label)


def suffix(metadata: Mapping[str, object]) -> str:
    """Return what TraceMe expects after the name.

    >>> suffix({"shard": "007", "size": 7})
    '#shard=%3007,size=7#'
    """
    if not metadata:
        return ""
    pairs = []
    for key, value in metadata.items():
        # Only a string must be kept from reading as a number.
        unsafe = _UNSAFE_IN_TEXT if isinstance(value, str) else _UNSAFE_IN_KEY
        text = value if isinstance(value, str) else str(value)
        pairs.append(f"{_escape(key, _UNSAFE_IN_KEY)}={_escape(text, unsafe)}")
    return f"#{','.join(pairs)}#"


def unescape(text: str) -> str:
    """Undo the escaping of a name, key or value.

    >>> unescape(escape_name('50% of "#1"')), unescape("%3007")
    ('50% of "#1"', '007')
    """
    return _ESCAPE.sub(_unescape_character, text)


def parse_suffix(label: str) -> dict[str, object]:
    """Read a label's metadata as XLA would: numbers become numbers, and text stays escaped.

    >>> parse_suffix("load#shard=%3007,size=7#")
    {'shard': '%3007', 'size': 7}
    """
    metadata: dict[str, object] = {}
    pairs = label.partition("#")[2].removesuffix("#")
    for pair in pairs.split(","):
        key, _, text = pair.partition("=")
        metadata[key] = as_number(text)
    return metadata


def as_number(value: object) -> object:
    """Return the number that some text spells, and any other value as it is.

    >>> as_number("-7"), as_number("0.5"), as_number("n/a"), as_number(3)
    (-7, 0.5, 'n/a', 3)
    """
    if not isinstance(value, str):
        return value
    if _INTEGER.fullmatch(value):
        return int(value)
    return float(value) if _FLOAT.fullmatch(value) else value
