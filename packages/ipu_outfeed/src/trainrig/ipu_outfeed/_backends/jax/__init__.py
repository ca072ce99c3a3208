"""Enqueuing in JAX.

While JAX traces, `enqueue` binds a *primitive*: an operation of our own that becomes one equation
in the traced program, the *jaxpr* (`private`). Compiled as it is, that equation is a host callback.
For a captured Keras step, `harvest` takes it out of the jaxpr and returns its operands instead.

The other folders come in through `support`, which loads those two only if this JAX fits them.
"""
