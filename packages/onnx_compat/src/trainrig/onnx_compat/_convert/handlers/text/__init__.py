"""Lookup tables and strings.

lookup   tables with integer or string keys, as in Keras's IntegerLookup and StringLookup
strings  comparisons and changes of case

ONNX can do little with text. Its one way from a string to a number is LabelEncoder, which finds the
string in a constant list, and both modules build on that. Hashing and splitting are refused; see
`refusals`.
"""

from . import lookup, strings

__all__ = ["lookup", "strings"]
