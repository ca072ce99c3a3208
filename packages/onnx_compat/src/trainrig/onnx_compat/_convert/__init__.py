"""From a trace to ONNX."""
