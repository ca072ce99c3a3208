"""How one call of `enqueue` gets out of each framework's compiled code.

`dispatch.send` finds out which framework, if any, is tracing the caller, and passes the entry to
that framework's folder. Values that are already concrete go straight to `_core.delivery`.

A traced entry leaves the compiled code in one of two ways:

- As an extra *result* of the step, where `_keras` is capturing that step. This is nearly free.
- By a *side effect* of the compiled code: a host callback, a custom operator, or a write to a ring
  buffer. This works anywhere, also inside loops and branches.

Frameworks run user code at times when it must not enqueue: on made-up data to learn shapes, or a
second time to recompute activations. The `*private.py` modules recognise those times. They hold
every use of a framework's private API, and raise when a name that they need has moved.
"""
