"""Carry any text through TraceMe's `name#key=value,key=value#` format and torch's JSON writer."""

import re
from collections.abc import Mapping

# Events that this package adds to a trace for its own reader.
BLOCK = "trainrig.block"  # JAX's block_until_ready; a trace that marks these starts with one
METADATA = "trainrig.metadata"  # inside a torch span, which has no metadata of its own
READ = "trainrig.read "  # followed by the call that fetches a value from the device
RECOMPILE = "trainrig.recompile"  # a framework's reason for compiling again
THREAD = "trainrig.thread"  # ties together the lines that each framework keeps for one thread
WAIT = "trainrig.wait"  # a deliberate wait for the device
DEFINED_ANEW = "it is defined anew for each call, so jit's cache never holds it"

_CODE = r"[0-7][0-9A-F]|u[0-9A-F]{6}|_"
_ESCAPE = re.compile(f"%({_CODE})")
_ALWAYS = rf'[#"\\\x00-\x1f\x7f\ud800-\udfff]|^ | $|%(?={_CODE})'
_IN_NAME = re.compile(_ALWAYS)
_IN_KEY = re.compile(_ALWAYS + r"|[,='()\[\]{}]")
# XLA turns a value that reads as a number into one, so "007" would come back as 7.
_NUMBER = r"^(?=[-+]?(?:\.?[0-9][-+.\w]*|(?i:inf|infinity|nan))$)."
_IN_VALUE = re.compile(f"{_IN_KEY.pattern}|{_NUMBER}")


def _code(match: re.Match[str]) -> str:
    point = ord(match[0])
    return f"%{point:02X}" if point < 0x80 else f"%u{point:06X}"


def escape_name(name: str) -> str:
    return _IN_NAME.sub(_code, name) or "%_"


def ascii_only(label: str) -> str:
    return label if label.isascii() else re.sub(r"[^\x00-\x7f]", _code, label)


def _escape_value(value: object) -> str:
    if isinstance(value, str):
        return _IN_VALUE.sub(_code, value) or "%_"
    return _IN_KEY.sub(_code, str(value)) or "%_"


def suffix(metadata: Mapping[str, object]) -> str:
    """Return what TraceMe expects after the name."""
    if not metadata:
        return ""
    pairs = (f"{_IN_KEY.sub(_code, k) or '%_'}={_escape_value(v)}" for k, v in metadata.items())
    return f"#{','.join(pairs)}#"


def unescape(text: str) -> str:
    """Undo the escaping of a name, key or value.

    >>> unescape(escape_name('50% of "#1"')), unescape("%3007")
    ('50% of "#1"', '007')
    """
    return _ESCAPE.sub(lambda m: "" if m[1] == "_" else chr(int(m[1].lstrip("u"), 16)), text)


def parse_suffix(label: str) -> dict[str, object]:
    """Read a label's metadata as XLA would: numbers become numbers, and text stays escaped."""
    metadata: dict[str, object] = {}
    for pair in label.partition("#")[2].removesuffix("#").split(","):
        key, _, text = pair.partition("=")
        metadata[key] = text
        if re.fullmatch(r"-?[0-9]{1,19}", text):
            metadata[key] = int(text)
        elif re.fullmatch(r"-?([0-9]+(\.[0-9]*)?(e[-+]?[0-9]+)?|inf|nan)", text):
            metadata[key] = float(text)
    return metadata
