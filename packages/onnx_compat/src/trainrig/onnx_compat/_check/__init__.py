"""Verification: does an ONNX file compute what the model does?

1. `probes` chooses a few inputs and runs the model on them. A **probe** is one such set of inputs,
   with the outputs that the model gave. `inputs` invents the values.
2. `checker` runs the file on each probe in onnxruntime, through `session`, and `tolerance` decides
   whether two results agree. A file that does not pass raises a **Failure**.
3. `diagnose` turns a Failure into the VerificationError that users see, and names the layer.

Nothing here imports the converter. The reference is the model called directly, so a fault in
tracing or converting cannot also hide itself, and files from any exporter can be checked.
"""
