"""Arithmetic on the sizes of axes, some of which are known only at run time.

Every function returns None where the result has no simple formula, or an operand is None.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias


@dataclass(frozen=True)
class Formula:
    """`factor` times the product of the `symbols`, plus `offset`. A symbol names a dynamic axis."""

    symbols: tuple[str, ...]
    factor: int = 1
    offset: int = 0

    @property
    def name(self) -> str | None:
        """The symbol, if the formula is no more than that."""
        is_plain = len(self.symbols) == 1 and (self.factor, self.offset) == (1, 0)
        return self.symbols[0] if is_plain else None


Size: TypeAlias = int | Formula


def add(first: Size | None, second: Size | None) -> Size | None:
    """
    >>> add(add(Formula(("time",)), 2), -2).name
    'time'
    """
    if isinstance(first, int) and isinstance(second, int):
        return first + second
    if isinstance(first, int):
        first, second = second, first
    if isinstance(first, Formula) and isinstance(second, int):
        return Formula(first.symbols, first.factor, first.offset + second)
    return None


def subtract(first: Size | None, second: Size | None) -> Size | None:
    return add(first, -second) if isinstance(second, int) else None


def multiply(first: Size | None, second: Size | None) -> Size | None:
    if first is None or second is None:
        return None
    if isinstance(first, int):
        first, second = second, first
    if isinstance(second, int):
        if isinstance(first, int):
            return first * second
        return Formula(first.symbols, first.factor * second, first.offset * second) if second else 0
    assert isinstance(first, Formula)
    if first.offset or second.offset:
        return None
    return Formula(tuple(sorted(first.symbols + second.symbols)), first.factor * second.factor)


def product(sizes: Sequence[Size | None]) -> Size | None:
    result: Size | None = 1
    for size in sizes:
        result = multiply(result, size)
    return result


def rest(whole: Sequence[Size], parts: Sequence[Size | None]) -> Size | None:
    """Return the size that -1 stands for, in a reshape from `whole` whose other sizes are `parts`.

    >>> batch = Formula(("batch",))
    >>> rest([batch, 6, 4], [batch, 8]), rest([batch, 6], [6]).name
    (3, 'batch')
    """
    above: Counter[Size | None] = Counter(whole)
    below = Counter(parts)
    total = product(list((above - below).elements()))
    divisor = product(list((below - above).elements()))
    if divisor == 1:
        return total
    if total is None or not divisor:
        return None

    dividend, part = _as_formula(total), _as_formula(divisor)
    symbols = Counter(dividend.symbols)
    symbols.subtract(part.symbols)
    is_exact = not dividend.factor % part.factor and not dividend.offset % part.factor
    if not is_exact or part.offset or min(symbols.values(), default=0) < 0:
        return None
    if dividend.offset and part.symbols:
        return None
    factor, left = dividend.factor // part.factor, tuple(sorted(symbols.elements()))
    return Formula(left, factor, dividend.offset // part.factor) if left else factor


def _as_formula(size: Size) -> Formula:
    return Formula((), size) if isinstance(size, int) else size
