"""JAX, TensorFlow and torch behind one interface.

An *adapter* (`adapter`) is what annotations and recordings need of one framework. `registry` makes
one for each framework that the program has imported, and sends each annotation to those that are
recording. A framework is *staging* while it builds a program to run later, as `jax.jit` does.

Each adapter lives in `<framework>_private`, with every private name of that framework. It fetches
those through `lookup`, when a tool first needs them, so a name that has moved costs only that tool
and the message says which. `compilers_private` holds the marks that must be on our functions before
any framework is imported, and `python_private` what we use of Python's own private names.
`patching` wraps a framework's function for the length of a recording.

For torch, `torch_modules` names the calls of modules, and `torch_boundaries` finds the points at
which a capture may start or stop.
"""
