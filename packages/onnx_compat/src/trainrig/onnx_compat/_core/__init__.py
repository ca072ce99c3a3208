"""What the other folders share. Nothing here knows about models, conversion or verification.

- `types`, `log` and `protos` hold an alias, the progress logger and readers of ONNX protos.
- `child` runs work in a child process, and `quiet` hides the warnings that our calls provoke.
- `swap` replaces an attribute of another library for the length of a `with` block.
- Each `<framework>_private` holds all that we use of that framework's private API. tf2onnx's is
  in `_convert`, so that verifying a file does not need tf2onnx.
- `internals` looks such names up when they are first needed. One that has moved stops only the
  work that needs it, with an error that names the framework and its version.
"""
