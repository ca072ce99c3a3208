"""`patch_tf2onnx`: mends tf2onnx for code that calls it directly, or through Keras's exporter.

A **fix** is one change to tf2onnx or Keras, with a **check** that tries the installed version for
the fault. `fixes` lists them all, and `patch` applies those that are needed and takes them back.
The largest are in `entry_points`: replacements for `from_function` and `from_keras`.

`export` uses none of this. It changes what it needs for the length of one call.
"""

# Pickles made with 0.1.0 look for these two here.
from .patch import Patch, patch_tf2onnx

__all__ = ["Patch", "patch_tf2onnx"]
