"""Patches to tf2onnx."""

from .patch import Patch, patch_tf2onnx

__all__ = ["Patch", "patch_tf2onnx"]
