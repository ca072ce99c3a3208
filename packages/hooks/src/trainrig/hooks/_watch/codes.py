"""How compiled code writes down an event: as an integer, its *code*, which stays on the device.

    | module: 17 bits | role: 2 | kind: 2 |

An int64 has room for three codes. No code is 0, which stands for none.
"""

from .events import Subject

ROLE_SHIFT = 2
_MODULE_SHIFT = 4
_MODULE_OFFSET = 2  # makes the lowest number, OUTSIDE, a 1
_TWO_BITS = 0b11

CODE_BITS = 21
CODE_MASK = (1 << CODE_BITS) - 1
CODES_PER_CELL = 3
MOST_MODULES = (1 << (CODE_BITS - _MODULE_SHIFT)) - _MODULE_OFFSET


def code_of(module: int, role: int) -> int:
    """Return the code for a tensor in this role, with room for the kind to be added."""
    return ((module + _MODULE_OFFSET) << _MODULE_SHIFT) | (role << ROLE_SHIFT)


def decode(packed: int) -> list[tuple[Subject, int]]:
    """Return the subject and the kind of each code in `packed`.

    >>> [(subject.module, subject.role, kind) for subject, kind in decode(code_of(7, 2) + 1)]
    [(7, 2, 1)]
    """
    found = []
    while packed:
        code = packed & CODE_MASK
        module = (code >> _MODULE_SHIFT) - _MODULE_OFFSET
        role = (code >> ROLE_SHIFT) & _TWO_BITS
        found.append((Subject(module, role), code & _TWO_BITS))
        packed >>= CODE_BITS
    return found
