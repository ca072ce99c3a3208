"""Keras to ONNX, verified or refused."""
