"""Tells whether a reduced file was exported from the weights that the model has now.

Rounding hides a small change, and a changed bias or a little more training can leave the results
within the bar. So `export` records a hash of the model's weights in the file.
"""

import hashlib

import numpy as np
import onnx

from ..._core.protos import FINGERPRINT_KEY, metadata_of
from ..._model.structures import to_array
from ..._model.tracing import Trace
from ..probing.probe import Notes
from ..verdict import Failure


def fingerprint_of(trace: Trace) -> str:
    """Return "count:hash" for the float variables that the model reads, whatever their order."""
    count, hashes = 0, []
    for variable in trace.function.variables:
        if variable.dtype.is_floating:
            values = np.ascontiguousarray(to_array(variable), "<f4")
            count += values.size
            hashes.append(hashlib.sha256(values.data).digest())
    return f"{count}:{hashlib.sha256(b''.join(sorted(hashes))).hexdigest()}"


def check_fingerprint(file: onnx.ModelProto, fingerprint: str, notes: Notes) -> None:
    """Raise Failure if the file has the fingerprint of other weights."""
    recorded = metadata_of(file).get(FINGERPRINT_KEY, "")
    # With another count, the model was given in another form, as with its adapters merged.
    if recorded.partition(":")[0] != fingerprint.partition(":")[0]:
        notes.gap("a change of a bias or a scale that is too small to show in results", warn=False)
    elif recorded != fingerprint:
        raise Failure("it was exported from other weights than the model has now; export it again")
