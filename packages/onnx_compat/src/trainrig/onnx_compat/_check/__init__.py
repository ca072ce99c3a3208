"""Verification: does an ONNX file compute what the model does?

1. `facts` reads from the model's graph where a file could go wrong.
2. `probing` chooses inputs and runs the model on them. A **probe** is one such set of inputs, with
   the outputs that the model gave.
3. `verdict` runs the file on each probe, through `session` in the child process `worker`.
   `tolerance` decides whether two results agree, and `noise` whether rounding explains that they
   do not. A file that does not pass raises a **Failure**.
4. `weights` compares the weights with the file's `copies`, and `coverage` and `branches` say what
   was covered.
5. `diagnose` turns a Failure into the VerificationError that users see, and names the layer.

`checker` runs steps 1 to 4, and `state` adds several chunks for a stateful model. `reduced` takes
its place for a file of reduced precision. `backends` warns of what a saved model may have computed
otherwise where it was trained.

Nothing here imports the converter. The reference is the model called directly, so a fault in
tracing or converting cannot also hide itself, and files from any exporter can be checked.
"""
