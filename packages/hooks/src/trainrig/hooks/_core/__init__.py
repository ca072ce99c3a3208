"""What the tools share. Nothing here knows of any one tool.

A tool starts by asking `self_checks` whether this version of torch behaves as the tool needs. It
turns the user's pattern into named modules (`patterns`), and hooks them through an `attachment`,
which takes the hooks off again. Its hooks then find the tensors in a module's inputs and outputs
(`nested`), read their numbers (`values`) and wait for their `gradients`. A tool that runs the model
itself uses `restore` to leave no trace, and `stack` tells who is calling.

Every private name of torch that the package uses is in `torch_private`.

Terms:

- A *pattern* selects modules, by a glob, a class, the module itself or a predicate.
- A module's *name* is its dotted path in the model, without the prefixes that wrappers such as
  `torch.compile` add. The model itself is named "".
- A *site* is one hooked module, with all of its names that matched.
- A tensor's *values* are the floats that it holds in this process, as a plain tensor.
"""
